"""What filled a pool, and the advice that follows from it."""

import pytest

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.analysis.oom.causes import Circumstances, Neighbour, explain
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Contents, Input, Retainer

GIB = 2**30


def death(parts, growth=None, **facts):
    """A pool with a limit of 40 GiB holds `parts`, in GiB, and fails on one more."""
    contents = Contents(100, {part: gib * GIB for part, gib in parts.items()}, **facts)
    live = sum(contents.breakdown.values())
    failure = FailedAllocation(100, "torch", 0, "", GIB, live, live, 40 * GIB, contents=contents)
    record = Record(100, "out_of_memory", (), failure)
    return explain(Circumstances(record, growth, total_bytes=80 * GIB))


def training(gib, **more):
    return {"optimizer": "AdamW", "trainable_bytes": gib * GIB, "parameter_type": "float32"} | more


def holding(gib, path, reason="reference", **facts):
    return {"largest": (Retainer(path, reason, bytes=gib * GIB, **facts),)}


STATE = {"parameters": 12, "gradients": 12, "optimizer": 16}
STEP = {"parameters": 2, "optimizer": 4, "activations": 34}
KEPT = {"parameters": 8, "other": 32}
SAVED = training(2, graph_bytes=33 * GIB, phase="forward")


@pytest.mark.parametrize(
    ("explanation", "first"),
    [
        (death(STATE, **training(12, phase="optimizer")), "Use an optimizer with less state"),
        (
            death(
                {"parameters": 9, "gradients": 9, "optimizer": 22}, **training(9, phase="optimizer")
            ),
            "Pass fused=True to AdamW: frees 9.0 GiB",
        ),
        (death(STEP, **SAVED), "Use activation checkpointing"),
        (death(STEP, **SAVED, model_training=False), "Evaluate under torch.no_grad(): frees 33.0"),
        (
            death(STEP, **SAVED, inputs=(Input("ids", (8, 4000), (8, 300), True),)),
            "Truncate or split such inputs, so that ids has no more elements than 8 x 300",
        ),
        (
            death({"parameters": 40}, parameter_type="float32"),
            "Keep the model in bfloat16: frees 20",
        ),
        (death({"parameters": 40}, parameter_type="bfloat16"), "Quantize the weights"),
        (death(KEPT, **holding(32, "checkpoint[*]")), "Delete checkpoint once it is used"),
        (death(KEPT, **holding(32, "replay[*]", capacity=9000)), "Lower the capacity of replay"),
        (death(KEPT, **holding(32, "past_key_values.layers[*].keys")), "Generate fewer tokens"),
    ],
)
def test_the_first_advice_follows_from_the_split(explanation, first):
    assert explanation.cause == "does_not_fit"
    assert explanation.steps[0].startswith(first)


def test_a_batch_of_one_is_never_told_to_be_smaller():
    explanation = death(STEP, **SAVED, inputs=(Input("ids", (1, 64), (1, 64), True),))
    assert "batch" not in explanation.advice
    assert explanation.split == "34.0 GiB activations, 4.0 GiB optimizer state, 2.0 GiB parameters"


@pytest.mark.parametrize("reason", ["autograd_graph", "garbage", "traceback", "workspace"])
def test_memory_that_no_step_needs_is_a_leak_however_fast_it_came(reason):
    explanation = death(KEPT, **holding(32, "total", reason))
    assert (explanation.cause, explanation.leaked_bytes) == ("leak", 32 * GIB)


def test_the_graph_of_the_failing_step_is_no_leak():
    own_graph = holding(33, "loss", "autograd_graph", part="activations")
    assert death(STEP, **SAVED, **own_graph).cause == "does_not_fit"


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ({"unexplained_before": ((98, GIB),)}, "does_not_fit"),
        ({"unexplained_before": ((97, GIB), (99, 30 * GIB))}, "does_not_fit"),  # temporaries
        (holding(33, "x", "autograd_graph", part="activations"), "does_not_fit"),
        ({"unexplained_before": ((98, 30 * GIB),)}, "leak"),
        ({"unexplained_before": ((70, GIB),)}, "leak"),  # from before most of the growth
        (holding(33, "x", "autograd_graph", part="activations", estimated=True), "leak"),
        ({}, "leak"),
    ],
)
def test_a_rising_curve_is_the_failing_steps_own_only_if_a_walk_shows_that(evidence, cause):
    assert death(STEP, Finding("growing", 32 * GIB, 32), **evidence).cause == cause


def on_a_full_card(*pools, **reading):
    failure = FailedAllocation(100, "torch", 0, "", GIB, 18 * GIB, 18 * GIB, None, GIB // 2)
    record = Record(100, "out_of_memory", pools, failure)
    return explain(Circumstances(record, total_bytes=80 * GIB, **reading))


@pytest.mark.parametrize("reading", [{}, {"used_bytes": GIB, "free_bytes": 79 * GIB}])
def test_another_frameworks_preallocation_is_named_and_is_no_neighbour(reading):
    jax = Pool("jax", 0, "", 2**23, 2**23, reserved_bytes=60 * GIB, preallocated=True)
    explanation = on_a_full_card(jax, **reading)
    assert explanation.cause == "does_not_fit"
    assert "JAX in the same process had preallocated 60.0 GiB" in explanation.why
    assert explanation.steps[0] == "Set XLA_PYTHON_CLIENT_PREALLOCATE=false: frees 60.0 GiB."


def test_no_neighbour_is_blamed_from_a_stale_reading():
    assert on_a_full_card(used_bytes=GIB, free_bytes=79 * GIB).cause == "unknown"
    failure = FailedAllocation(100, "torch", 0, "", GIB, 78 * GIB, 78 * GIB, None, GIB // 2)
    gone = [Neighbour(7, "ann's python", 60 * GIB)]
    facts = Circumstances(Record(100, failure=failure), None, False, GIB, 80 * GIB, 19 * GIB, gone)
    assert explain(facts).cause == "does_not_fit"
