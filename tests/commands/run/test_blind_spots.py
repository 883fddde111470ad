"""`run` says what it could not see, and its gate does not pass a run that it could not judge."""

import json
import re
import subprocess
import sys

import pytest

from gpumem_exporter.analysis.account.history import DeviceSample, MissingProbe, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.analysis.oom.causes import Neighbour
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.render.account import json_output, page, text
from tests.commands.run.test_watching import run_program, watching
from tests.support.exporter import COMMAND, environment, run
from tests.support.probed import POOL_FOLDER

GIB = 2**30
POOL = Pool("torch", 0, "a", GIB, GIB, GIB, 2 * GIB)


def flat_run(record_at=lambda now: None, seconds=40, missing=None, error=None, used=3 * GIB):
    """Judge one process whose figure in the driver is flat."""
    history = RunHistory(0)
    history.started(1, "python").missing_probe = missing
    history.probe_errors = {1: error} if error else {}
    memory, holders = Memory(80 * GIB, used, 80 * GIB - used), (Neighbour(1, "python", used),)
    for now in (quarter / 4 for quarter in range(4 * seconds)):
        history.add_samples([DeviceSample(now, Card(0, "GPU-a", "H100"), memory, holders)])
        if record := record_at(now):
            history.add_record(1, record)
    history.ended(1, seconds)
    return judge(history, ["python"], 0, seconds)


def reading(now, pool=POOL, notes=()):
    return Record(now, pools=(pool._replace(samples=((now, pool.live_bytes),)),), notes=notes)


def loses_its_pool(now):
    return reading(now) if now < 15 else Record(now, notes=("torch changed",))


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({"error": "it has no ctypes"}, "it has no ctypes"),
        ({"missing": MissingProbe("python -I")}, "python -I"),
        ({"record_at": lambda now: Record(now, notes=("torch is too old",))}, "torch is too old"),
        ({"record_at": loses_its_pool}, "torch changed"),
        ({"record_at": lambda now: now < 15 and reading(now)}, "no reading in the last 25s"),
    ],
)
def test_unseen_pools_are_unknown_and_every_output_says_why(situation, reason):
    account = flat_run(**situation)
    assert (account.processes[0].verdict, bool(account.inconclusive)) == ("unknown", True)
    assert all(reason in output.render(account) for output in (text, json_output, page))


@pytest.mark.parametrize(
    "situation",
    [
        {"record_at": reading},
        {"record_at": lambda now: reading(now, notes=("torch keeps no stacks",))},
        {"missing": MissingProbe("it is not a Python program", expected=True)},
    ],
)
def test_a_process_that_was_seen_as_well_as_it_can_be_is_judged(situation):
    account = flat_run(**situation)
    assert (account.processes[0].verdict, account.inconclusive) == ("steady", "")


def test_a_run_that_is_too_short_is_inconclusive():
    account = flat_run(reading, seconds=5)
    assert (account.processes[0].verdict, bool(account.inconclusive)) == ("too_short", True)


def test_memory_that_a_framework_counts_but_has_unmapped_is_not_held():
    asleep = Pool("torch", 0, "a", 131 * GIB, 131 * GIB, 131 * GIB, 131 * GIB)
    [process] = flat_run(lambda now: reading(now, asleep), used=70 * GIB).processes
    assert (process.peak_bytes, process.devices[0].peak_live_bytes) == (70 * GIB, 70 * GIB)


def test_a_gate_that_saw_no_gpu_process_exits_2(tmp_path):
    done = run("run", "--fail-on-leak", "--json", tmp_path / "a.json", "--", "true")
    assert done.returncode == 2
    assert json.loads((tmp_path / "a.json").read_text())["inconclusive"] in done.stderr


def test_a_probes_error_is_shown_once_and_as_text():
    script = r'printf "7 no \033[2Jmemfd\nnoise\n8 no \033[2Jmemfd\n" >>"$GPUMEM_PROBE_ERRORS"'
    done = run("run", "--", "sh", "-c", script)
    assert (done.returncode, "\x1b" in done.stderr) == (0, False)
    assert re.findall(r"could not see PID (\d+): no .*memfd", done.stderr) == ["7"]


def test_the_command_survives_when_run_can_start_no_thread():
    limits = 'ulimit -s 8000000; ulimit -v 6000000; exec "$@"'  # no room for a thread's stack
    command = [*COMMAND, "run", "--fail-on-leak", "--", "sh", "-c", "sleep 0.3; echo done"]
    done = subprocess.run(
        ["sh", "-c", limits, "sh", *command], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "done\n")
    assert "could not start a thread" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("python", "reason"),
    [
        ([sys.executable, "-uI"], "python -I"),
        (
            ["env", "PYTHONPATH=/elsewhere", "LD_PRELOAD=", sys.executable],
            "PYTHONPATH was replaced",
        ),
    ],
)
def test_a_gpu_process_without_the_probe_is_told_why(python, reason, tmp_path, driver):
    source = "import os, time; print(os.getpid(), flush=True); time.sleep(3)"
    with watching(tmp_path, driver, *python, "-c", source) as (pid, finish):
        driver.charge(pid, 1000)
        [process] = finish()["processes"]
    assert reason in process["notes"][0]


def test_the_probe_is_kept_when_a_script_replaces_pythonpath(tmp_path):
    (tmp_path / "own.py").write_text("import counted_pool; counted_pool.CountedPool().allocate(7)")
    source = "import own, time; time.sleep(2)"
    script = f"export PYTHONPATH={tmp_path}:{POOL_FOLDER}; {sys.executable} -c '{source}' | cat"
    assert "7 MiB live" in run("run", "--", "sh", "-c", script).stderr


@pytest.mark.parametrize("value", ["0", "off"])
def test_the_probe_can_be_turned_off(value):
    finds_record = "import os; os.system(f'ls -l /proc/{os.getpid()}/fd | grep -c gpumem-probe')"
    counts = [
        run("run", "--", sys.executable, "-c", finds_record, env={"GPUMEM_PROBE": mode}).stdout
        for mode in (value, "")
    ]
    assert counts == ["0\n", "1\n"]


@pytest.mark.long
@pytest.mark.parametrize("edit", ["before", "after"])
def test_an_edited_script_shows_the_text_that_ran_or_a_note(edit, tmp_path):
    source = f"""
        import pathlib, time
        from counted_pool import CountedPool
        def edit(when):
            time.sleep(1)
            if when == {edit!r}:
                pathlib.Path(__file__).write_text("edited\\n" * 30)
        edit("before")
        CountedPool().allocate(1)
        import atexit; atexit.register(edit, "after")
        raise RuntimeError("CUDA error: out of memory")
    """
    _, account = run_program(tmp_path, source)
    [process] = account["processes"]
    shown = process["out_of_memory"]["site"]["source"]
    noted = any("changed during the run" in note for note in process["notes"])
    ran = 'raise RuntimeError("CUDA error: out of memory")'
    assert (shown, noted) == (("", True) if edit == "before" else (ran, False))


@pytest.mark.long
def test_a_real_probe_that_cannot_start_is_reported():
    source = "import sys; sys.modules['ctypes'] = None; import gpumem_probe"
    done = run("run", "--fail-on-leak", "--", sys.executable, "-S", "-c", source)
    assert done.returncode == 2
    assert re.search(r"could not see PID \d+.*: ModuleNotFoundError.*ctypes", done.stderr)


@pytest.mark.long
def test_a_real_probe_that_stops_midway_does_not_pass_the_gate(tmp_path):
    source = """
        import time
        from counted_pool import CountedPool, probe
        CountedPool().allocate(100)
        time.sleep(11)
        sample, probe._sample_and_publish = probe._sample_and_publish, lambda: 1 / 0
        time.sleep(1)
        probe._sample_and_publish = sample
    """
    done, account = run_program(tmp_path, source, "--fail-on-leak")
    [process] = account["processes"]
    assert (done.returncode, process["verdict"]) == (2, "unknown")
    assert "ZeroDivisionError" in process["notes"][0]
