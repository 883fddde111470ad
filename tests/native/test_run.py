"""Native programs under `run`, on the stand-in libcuda. They run side by side, to save time."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import standin
from tests.support.exporter import COMMAND, environment, run
from tests.support.native import PROGRAMS, UUIDS, marked_line
from tests.support.tools import running

SOLVER, CYCLES, MIB = PROGRAMS / "solver.c", 130, 2**20


def place(site):
    return Path(site["file"]).name, site["line"]


@pytest.fixture(scope="module")
def solver(toolchain):
    return toolchain.compile("solver.c")


@pytest.fixture(scope="module")
def accounts(toolchain, solver, library, tmp_path_factory):
    """Each program's account as JSON and as text. The driver lists only `streams`."""
    folder = tmp_path_factory.mktemp("accounts")
    shared = ("library.c", "-shared", "-fPIC")
    commands = {mode: [solver, mode, CYCLES] for mode in ("leak", "managed", "pool", "streams")}
    commands |= {mode: [solver, mode, 180] for mode in ("pinned", "fatal")}
    commands["no_lines"] = [toolchain.compile("solver.c", "-g0", name="no_lines"), "leak", CYCLES]
    for name, flags in {"debug": (), "stripped": ("-s",)}.items():
        built = toolchain.compile(*shared, *flags, name=f"lib{name}.so")
        commands[name] = [sys.executable, PROGRAMS / "caller.py", built, CYCLES]
    driver = standin.Driver(folder / "driver", library)
    driver.devices[0].uuid = UUIDS[0]
    driver.save()
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(
                running(
                    [*COMMAND, "run", "--json", folder / name, "--", *map(str, command)],
                    env=environment(driver.environment if name == "streams" else {}),
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
            for name, command in commands.items()
        }
        began = time.monotonic()
        while runs["streams"].poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(runs["streams"].pid).children():
                    if child.name() == "solver":
                        driver.charge(child.pid, 500 + 50 * (time.monotonic() - began))
            time.sleep(0.2)
        texts = {name: each.communicate()[1] for name, each in runs.items()}
    return {
        name: json.loads((folder / name).read_text())["processes"][0] | {"text": texts[name]}
        for name in commands
    }


@pytest.mark.long
def test_a_leak_is_named_by_the_caller_of_its_wrapper(accounts):
    account = accounts["leak"]
    [site] = account["sites"]
    assert (account["verdict"], account["grew_in"]) == ("leak", "driver")
    assert (place(site), site["function"]) == (("solver.c", marked_line(SOLVER)), "build_setup")
    assert [frame["function"] for frame in site["stack"]] == ["grab", "build_setup", "main"]
    # Growth counts from the first reading, which comes late on a busy machine.
    assert 12 * MIB * CYCLES < site["growth_bytes"] < site["bytes"] <= 24 * MIB * CYCLES
    assert site["bytes"] % (24 * MIB) == 0
    assert f"called from tests/native/programs/solver.c:{marked_line(SOLVER, 'CALLER')}" in (
        account["text"].replace(f"{PROGRAMS.parents[2]}/", "")
    )
    assert "grab(24 * MIB)" in account["text"]
    assert account["advice"].startswith("Free what is allocated at solver.c:")


@pytest.mark.long
@pytest.mark.parametrize(("mode", "grew_in"), [("managed", "driver"), ("pinned", "host")])
def test_memory_that_the_driver_does_not_charge_is_judged_too(accounts, mode, grew_in):
    account = accounts[mode]
    assert (account["verdict"], account["grew_in"]) == ("leak", grew_in)
    assert place(account["sites"][0]) == ("solver.c", marked_line(SOLVER, mode.upper()))
    assert account["sites"][0]["native"] == mode


@pytest.mark.long
def test_a_pool_that_levels_off_is_no_leak(accounts):
    assert accounts["pool"]["verdict"] in ("levelled_off", "steady")
    assert accounts["pool"]["native"]["device_bytes"] >= 750 * MIB


@pytest.mark.long
def test_growth_that_no_call_explains_is_called_that_and_streams_are_counted(accounts):
    account = accounts["streams"]
    assert account["verdict"] == "leak"
    assert place(account["sites"][0]) == ("solver.c", marked_line(SOLVER, "STREAMS"))
    assert CYCLES / 2 < account["native"]["streams"] <= CYCLES
    assert "No traced call explains" in account["text"]
    assert "Destroy each stream" in account["advice"]


@pytest.mark.long
def test_a_leak_that_fills_the_card_is_the_cause(accounts):
    death, line = accounts["fatal"]["out_of_memory"], marked_line(SOLVER, "FATAL")
    assert (death["cause"], death["certain"]) == ("leak", True)
    assert f"solver.c:{line}" in death["why"]


@pytest.mark.long
def test_a_program_without_lines_is_named_by_its_symbol(accounts):
    [site] = accounts["no_lines"]["sites"]
    assert (*place(site), site["function"]) == ("no_lines", None, "build_setup")
    assert "no_lines:build_setup" in accounts["no_lines"]["advice"]


@pytest.mark.long
def test_pythons_line_is_above_the_native_frames(accounts):
    script = PROGRAMS / "caller.py"
    own, caller = (("caller.py", marked_line(script, mark)) for mark in ("LEAK", "CALLER"))
    [site] = accounts["debug"]["sites"]
    assert place(site) == ("library.c", marked_line(PROGRAMS / "library.c"))
    assert [place(frame) for frame in site["stack"][-2:]] == [own, caller]

    [site] = accounts["stripped"]["sites"]
    assert (place(site), site["function"]) == (own, "entraîner")
    inner = [(Path(frame["file"]).name, frame["function"]) for frame in site["stack"][:2]]
    assert inner == [("libstripped.so", None), ("libstripped.so", "fit_model")]
    assert "through fit_model in libstripped.so" in accounts["stripped"]["text"]


def account_of(tmp_path, *command, env=None):
    done = run("run", "--json", tmp_path / "run.json", "--", *command, env=env)
    return done, json.loads((tmp_path / "run.json").read_text())["processes"][0]


@pytest.mark.parametrize(
    ("mode", "size"), [("huge", 200000 * MIB), ("negative", 2**64 - 3)], ids=["huge", "negative"]
)
def test_a_failure_on_an_empty_card_has_its_size_stack_and_cause(solver, tmp_path, mode, size):
    done, account = account_of(tmp_path, solver, mode, 5)
    death = account["out_of_memory"]
    assert (done.returncode, death["cause"], death["requested_bytes"]) == (1, "large_request", size)
    lines = [frame["line"] for frame in death["site"]["stack"]]
    assert lines[1:] == [marked_line(SOLVER, mode.upper() + " "), marked_line(SOLVER, "CALLER")]
    assert place(death["site"]) == ("solver.c", lines[1])
    assert ("negative" in death["advice"]) == (mode == "negative")


def test_a_failure_to_pin_is_one_of_host_ram(solver, tmp_path):
    death = account_of(tmp_path, solver, "huge_pinned", 5)[1]["out_of_memory"]
    assert (death["memory"], death["site"]["function"]) == ("host", "build_setup")


def test_a_failure_that_it_recovers_from_is_no_death(solver, tmp_path):
    _, account = account_of(tmp_path, "sh", "-c", f"{solver} probing 25; exit 1")
    assert (account["out_of_memory"], account["failed_allocations"]) == (None, 1)


def test_without_binutils_the_library_is_named_and_the_account_says_why(solver, tmp_path):
    (tmp_path / "cat").symlink_to(shutil.which("cat"))
    done, account = account_of(tmp_path, solver, "huge", 5, env={"PATH": str(tmp_path)})
    assert place(account["out_of_memory"]["site"]) == ("solver", None)
    assert "binutils" in done.stderr
