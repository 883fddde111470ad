"""The walk in real PyTorch and JAX, on the CPU. The programs are in walks_on_cpu.py."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.tools import ROOT

MIB = 2**20
WEIGHTS = 2 * (512 * 512 + 512) * 4
LEAKS = {  # the path, its reason, its trend, and the bytes that five steps add
    "kept_graph": ("total", "autograd_graph", "accumulating", 15 * MIB),
    "carried_state": ("state", "autograd_graph", "accumulating", 10 * MIB),
    "kept_view": ("vectors[*]", "view", "accumulating", 5 * MIB),
    "numpy_view": ("rows[*]", "view", "accumulating", 5 * MIB),
    "object_column": ("column[*]", "reference", "accumulating", 5 * MIB),
    "inside_a_library": ("<Collector>.outputs[*]", "reference", "accumulating", 5 * MIB),
    "generator_that_runs_and_waits": (
        "stream.<locals>.kept[*]",
        "reference",
        "accumulating",
        5 * MIB,
    ),
    "kept_weights": ("best[*]", "reference", "accumulating", 5 * WEIGHTS),
    "models_of_a_sweep": ("runs[*]", "reference", "accumulating", 5 * WEIGHTS),
    "hook_that_appends": ("outputs[*]", "hook", "accumulating", 5 * MIB),
    "hooks_never_removed": ("net._forward_hooks[*]", "hook", "accumulating", 5 * MIB),
    "concatenated": ("predictions", "reference", "enlarging", 5 * MIB),
    "jax_list": ("history[*]", "reference", "accumulating", 5 * MIB),
    "jax_static_argument": ("<Evaluator>", "native", "accumulating", 5 * MIB),
}
OTHERS = [
    "in_a_librarys_variable",
    "failure_in_building_a_model",
    "failure_in_a_forward_pass",
    "failure_after_unexplained_memory",
    "failure_in_the_optimizer",
    "hostile",
    "beside_training",
]


@pytest.fixture(scope="module")
def results():
    command = [ROOT / ".tools/frameworks/bin/python", Path(__file__).with_name("walks_on_cpu.py")]
    variables = {"PYTHONPATH": f"{ROOT / 'exporter'}:{ROOT}", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, *LEAKS, *OTHERS], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {name: json.loads(text) for name, text in json.loads(done.stdout).items()}


@pytest.mark.parametrize("case", LEAKS)
def test_what_keeps_the_memory_is_named_first(case, results):
    first = next(iter(results[case].values()))
    assert (first["path"], first["reason"], first["trend"]) == LEAKS[case][:3]
    assert first["growth_bytes"] == pytest.approx(LEAKS[case][3], rel=0.001)


def test_a_jitted_function_that_keeps_compiling_is_named(results):
    cache = results["jax_static_argument"]["evaluate.<compilation cache>"]
    assert (cache["count"], cache["trend"], cache["memory"]) == (5, "accumulating", "unknown")


def test_an_attribute_of_the_users_object_is_the_users_although_a_library_holds_it(results):
    found = results["in_a_librarys_variable"]
    whose = {path: each["in_library"] for path, each in found.items()}
    assert whose == {"model.outputs[*]": False, "model.chain.datasets[*]": True}


def test_a_failure_is_split_into_parts(results):
    contents = results["failure_in_a_forward_pass"]
    parts = contents["breakdown"]
    assert parts["parameters"] == parts["gradients"] == contents["trainable_bytes"] == WEIGHTS
    assert parts["optimizer"] == pytest.approx(2 * WEIGHTS, rel=0.001)
    assert sum(parts.values()) == 48 * MIB
    facts = [contents[key] for key in ("phase", "optimizer", "parameter_type", "model_training")]
    assert facts == ["forward", "AdamW", "float32", True]


def test_a_forgotten_tensor_and_a_graph_of_earlier_steps_are_not_activations(results):
    largest = results["failure_in_a_forward_pass"]["largest"]
    others = {each["path"]: each["reason"] for each in largest if each["part"] == "other"}
    assert others == {"total": "autograd_graph", "forgotten": "reference", "inputs": "reference"}


def test_the_input_that_outgrew_its_usual_shape_comes_first(results):
    assert results["failure_in_a_forward_pass"]["inputs"][0] == {
        "path": "inputs",
        "shape": [2048, 512],
        "usual_shape": [64, 512],
        "fed_to_model": True,
    }


def test_a_failure_says_what_earlier_walks_left_unexplained_outside_a_backward_pass(results):
    [(_, unexplained)] = results["failure_after_unexplained_memory"]["unexplained_before"]
    assert unexplained == pytest.approx(7 * MIB, rel=0.02)


def test_what_no_variable_holds_in_an_optimizers_step_is_the_optimizers(results):
    contents = results["failure_in_the_optimizer"]
    assert contents["phase"] == "optimizer"
    assert contents["breakdown"]["optimizer"] == pytest.approx(10 * MIB - 2 * WEIGHTS, rel=0.02)


def test_what_no_variable_holds_while_a_model_is_built_is_its_parameters(results):
    assert results["failure_in_building_a_model"]["breakdown"]["parameters"] == 10 * MIB


def test_no_override_or_hook_runs_and_no_tensor_is_kept(results):
    hostile = results["hostile"]
    assert (hostile["calls"], hostile["kept"]) == (0, False)
    assert hostile["retainers"]["packed"]["bytes"] == pytest.approx(16 * MIB, rel=0.001)


def test_walks_from_another_thread_do_not_change_training(results):
    assert results["beside_training"]["same"]
    assert results["beside_training"]["walks"] > 10


def test_a_gradient_that_is_being_freed_is_not_read_after_a_broken_pause():
    command = [ROOT / ".tools/frameworks/bin/python", Path(__file__).with_name("overtaken.py")]
    output = subprocess.check_output(command, env={"PYTHONPATH": f"{ROOT}:{ROOT}/exporter"})
    assert int(output) == 4 * MIB
