"""`run` on real PyTorch and JAX, as far as they go without a GPU. tests/frameworks/run sets up."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.exporter import COMMAND, environment
from tests.support.tools import ROOT

PYTHON = ROOT / ".tools/frameworks/bin/python"
HERE = Path(__file__).parent

UNTOUCHED = """
import sys, time, torch, jax
model = torch.nn.Linear(8, 8)
for batch in torch.utils.data.DataLoader(torch.ones(16, 8), 4, num_workers=2):
    model(batch).sum().backward()
time.sleep(1)
print(torch.cuda.is_initialized(), jax._src.xla_bridge.backends_are_initialized())
try:
    jax.numpy.ones(2**46).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error.args[0].split(":")[0])
"""


@pytest.fixture
def account(tmp_path):
    def of(*arguments):
        command = [*COMMAND, "run", "--json", tmp_path / "a.json", "--", PYTHON, *arguments]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert "Traceback (most recent call last)" not in done.stderr
        return done, json.loads((tmp_path / "a.json").read_text())["processes"]

    return of


def test_on_the_cpu_the_probe_starts_nothing_and_reports_nothing(account):
    done, processes = account("-c", UNTOUCHED)
    assert (done.returncode, done.stdout, processes) == (0, "False False\nRESOURCE_EXHAUSTED\n", [])


@pytest.mark.parametrize("program", ["torch_on_cpu.py", "jax_on_cpu.py"])
def test_the_users_line_is_named(program, account):
    done, [process] = account(HERE / program, "leak")
    assert (done.returncode, process["verdict"], process["notes"]) == (0, "leak", [])
    assert process["sites"][0]["file"] == str(HERE / program)
    assert process["sites"][0]["source"].endswith("# leaks")


def test_a_failure_that_jax_raises_and_the_program_catches_is_seen(account):
    _, [process] = account(HERE / "jax_on_cpu.py", "fail")
    assert process["out_of_memory"]["requested_bytes"] == 2**48
    assert process["out_of_memory"]["site"]["source"].endswith("# fails")
