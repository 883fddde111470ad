"""`run` on every program of the zoo. Needs 80 GB on an empty card, nvcc, and the zoo's imports.

Accounts, logs and recordings go to $ZOO_OUTPUT, if that is set. The recordings are the ones that
tests/commands/run/test_replay.py plays back.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.gpu.recorded import start_recorded
from tests.gpu.zoo.cases import CASES, FOLDER, LEFT_FREE, check
from tests.support.tools import running

SIDE_BY_SIDE = 32


def run_case(case, tools, output):
    words = case.command.split()
    starts = {
        "native": ["native"],
        "torchrun": ["python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
    }
    command = [*starts.get(words[0], ["python", words[0]]), *words[1:]]
    library = {"ZOO_LIBRARY": str(tools / "libnative.so")}
    start_recorded(command, FOLDER, output / case.name, tools, library).wait()


@pytest.fixture(scope="module")
def output(request, tmp_path_factory):
    tools = tmp_path_factory.mktemp("zoo")
    output = Path(os.getenv("ZOO_OUTPUT", tools)).resolve()
    output.mkdir(exist_ok=True)
    for flags in (["-o", "native"], ["-o", "libnative.so", "-shared", "-Xcompiler=-fPIC"]):
        subprocess.run(["nvcc", FOLDER / "native.cu", *flags], cwd=tools, check=True)
    chosen = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.module is request.module
    ]
    with ThreadPoolExecutor(SIDE_BY_SIDE) as executor:
        shared = [case for case in chosen if case.card == "shared"]
        list(executor.map(lambda case: run_case(case, tools, output), shared))
    for case in chosen:
        if case.card == "alone":
            run_case(case, tools, output)
        elif case.card in LEFT_FREE:
            with running(
                [tools / "native", -LEFT_FREE[case.card], "1", "100"], stdout=subprocess.PIPE
            ) as neighbour:
                neighbour.stdout.readline()
                run_case(case, tools, output)
    return output


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_account_is_right(case, output):
    print((output / f"{case.name}.log").read_text()[-3000:])
    check(case, json.loads((output / f"{case.name}.json").read_text()))
