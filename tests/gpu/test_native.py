"""`run` on native programs, side by side. Needs nvcc for CUDA 13, binutils, PyTorch, CuPy and JAX.

Accounts, logs and recordings go to $ZOO_OUTPUT, if that is set. No test takes managed memory.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.recorded import start_recorded

FOLDER = Path(__file__).with_name("native")
BUILDS = {
    "static": ["-g", "-O2"],
    "shared": ["-g", "-O2", "--cudart=shared", "--default-stream=per-thread"],
    "no_lines": ["-O2"],
}
LEAKS = "pitched ordered arrays pinned linked thrust virtual threads streams graphs contexts"
NAMED = [*(f"static-{name}" for name in LEAKS.split()), "shared-ordered", "shared-pitched"]
HEALTHY = ["static-pool", "static-tidy", "static-resets"]
FAILING = ["static-huge", "static-negative"]
PYTHON = ["beside_torch", "pools", "profiled"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    built = tmp_path_factory.mktemp("native")
    output = Path(os.getenv("ZOO_OUTPUT", built)).resolve()
    output.mkdir(exist_ok=True)

    def start(name, *command):
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return start_recorded(command, FOLDER, output / name, built, variables)

    runs = [start(name, sys.executable, FOLDER / "frameworks.py", name) for name in PYTHON]
    compilers = [
        subprocess.Popen(["nvcc", *flags, "-o", built / name, FOLDER / "cases.cu", "-lcuda"])
        for name, flags in BUILDS.items()
    ]
    assert not any(compiler.wait() for compiler in compilers)
    for name in [*NAMED, *HEALTHY, *FAILING, "no_lines-virtual"]:
        build, case = name.split("-")
        runs.append(start(name, built / build, case))
    for each in runs:
        each.wait()
    return output


def account(output, name, status=0):
    print((output / f"{name}.log").read_text()[-3000:])
    whole = json.loads((output / f"{name}.json").read_text())
    assert whole["exit_status"] == status
    return whole["processes"][0]


def assert_is_marked(site, name):
    line = Path(site["file"]).read_text().splitlines()[site["line"] - 1]
    assert line.endswith((f"// {name.partition('-')[2]}", f"# {name}"))


@pytest.mark.parametrize("name", [*NAMED, "beside_torch"])
def test_a_leak_gets_its_line(output, name):
    process = account(output, name)
    assert process["verdict"] == "leak"
    assert_is_marked(process["sites"][0], name)


def test_a_leak_without_debug_information_gets_its_function(output):
    site = account(output, "no_lines-virtual")["sites"][0]
    assert (Path(site["file"]).name, site["line"]) == ("no_lines", None)
    assert site["function"] == "grow_mapping"


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_no_leak(output, name):
    assert account(output, name)["verdict"] in ("steady", "levelled_off")


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_gets_its_size_line_and_cause(output, name):
    death = account(output, name, status=1)["out_of_memory"]
    assert (death["cause"], death["requested_bytes"] >= 300000 * 2**20) == ("large_request", True)
    assert_is_marked(death["site"], name)


def test_the_frameworks_pools_are_not_counted_twice(output):
    native = account(output, "pools")["native"]
    assert native["pool_bytes"] >= 3 * 2**30
    assert native["device_bytes"] < 2**28


def test_torchs_profiler_still_records_kernels(output):
    account(output, "profiled")
