"""`run` on realistic programs, and on those that did not fit once its first advice is followed.

Needs 80 GB on an empty card, nvcc, and the programs' imports. Accounts, logs and recordings go to
$ZOO_OUTPUT, if that is set. tests/commands/run/test_replay.py plays the recordings back.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.gpu.programs.truth import ADVICE_FOLLOWED, FOLDER, TRUTHS, check
from tests.gpu.recorded import start_recorded

ROOM_GIB, CONTEXT_GIB, SIDE_BY_SIDE = 76, 0.8, 24
FIXED_GIB = {"nofit_card": 32, "jax_beside_torch": 42}


def job(name, fixed, tools):
    """Returns the program's room on the card, the name of its files, its command and its folder."""
    truth = TRUTHS[name]
    gib = ROOM_GIB if truth.get("alone") else truth.get("gib", 3) + CONTEXT_GIB
    if fixed:
        _, before, after = ADVICE_FOLLOWED[name]
        source = (FOLDER / f"{name}.py").read_text()
        assert source.count(before) == 1
        (tools / f"{name}.py").write_text(source.replace(before, after))
        return FIXED_GIB.get(name, gib), f"{name}-fixed", ["python", f"{name}.py"], tools
    if (FOLDER / f"{name}.cu").exists():
        subprocess.run(["nvcc", "-g", "-O1", "-o", tools / name, FOLDER / f"{name}.cu"], check=True)
        return gib, name, [name], FOLDER
    return gib, name, truth.get("command", f"python {name}.py").split(), FOLDER


@pytest.fixture(scope="module")
def output(request, tmp_path_factory):
    tools = tmp_path_factory.mktemp("programs")
    output = Path(os.getenv("ZOO_OUTPUT", tools)).resolve()
    output.mkdir(exist_ok=True)
    shutil.copy(FOLDER / "common.py", tools)
    waiting = [
        job(item.callspec.params["name"], "advice" in item.name, tools)
        for item in request.session.items
        if item.module is request.module
    ]
    running = {}
    while waiting or running:
        running = {child: gib for child, gib in running.items() if child.poll() is None}
        room = ROOM_GIB - sum(running.values()) if len(running) < SIDE_BY_SIDE else 0
        if fitting := next((each for each in waiting if each[0] <= room), None):
            waiting.remove(fitting)
            gib, name, command, folder = fitting
            running[start_recorded(command, folder, output / name, tools)] = gib
        time.sleep(0.1)
    return output


def account(output, name):
    print((output / f"{name}.log").read_text()[-3000:])
    return json.loads((output / f"{name}.json").read_text())


@pytest.mark.parametrize("name", TRUTHS)
def test_the_account_is_right(name, output):
    check(name, account(output, name))


@pytest.mark.parametrize("name", ADVICE_FOLLOWED)
def test_following_the_first_advice_makes_it_fit(name, output):
    fixed = account(output, f"{name}-fixed")
    assert (fixed["exit_status"], fixed["processes"][0]["failed_allocations"]) == (0, 0)
    assert fixed["processes"][0]["verdict"] != "leak"
