"""`run` from end to end: real processes, the real probe, and the stand-in driver."""

import json
import re
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest

from tests.support.exporter import COMMAND, environment, run
from tests.support.probed import POOL_FOLDER
from tests.support.tools import running

pytestmark = pytest.mark.long

WORKERS = """
    import multiprocessing, sys, time

    def work(leaks):
        from counted_pool import CountedPool
        pool = CountedPool()
        time.sleep(0.3)
        pool.allocate(500)
        for _ in range(220):
            pool.allocate(2 * leaks)  # leaks
            time.sleep(0.05)

    if __name__ == "__main__":
        for method, leaks in (("spawn", 1), ("fork", 1), ("fork", 0)):
            multiprocessing.get_context(method).Process(target=work, args=(leaks,)).start()
"""


@contextmanager
def watching(folder, driver, *command):
    """Yields the PID that the command prints first, and a way to end it and get the account."""
    arguments = [*COMMAND, "run", "--json", folder / "a.json", "--", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running(arguments, env=environment(driver.environment), **pipes) as process:

        def finish():
            process.communicate("\n")
            return json.loads((folder / "a.json").read_text())

        yield int(process.stdout.readline()), finish


def run_program(folder, source, *flags, env=None, python=sys.executable):
    (program := folder / "program.py").write_text(textwrap.dedent(source))
    path = {"PYTHONPATH": f"{POOL_FOLDER}:{environment()['PYTHONPATH']}"}
    done = run(
        "run", "--json", folder / "a.json", *flags, "--", python, program, env=path | (env or {})
    )
    return done, json.loads((folder / "a.json").read_text())


def test_workers_in_another_environment_are_followed_and_fail_the_gate(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    done, account = run_program(
        tmp_path, WORKERS, "--fail-on-leak", python=tmp_path / "venv/bin/python"
    )
    assert done.returncode == 3
    *leaking, healthy = account["processes"]
    assert [process["verdict"] for process in leaking] == ["leak", "leak"]
    assert (healthy["verdict"], healthy["sites"]) == ("steady", [])
    for process in leaking:
        assert process["sites"][0]["source"].endswith("# leaks")
        assert 15 < process["growth_bytes_per_second"] / 2**20 < 45
    assert "program.py:10" in done.stderr


def test_a_death_is_explained_where_the_driver_has_other_pids(tmp_path, driver):
    driver.charge(4_000_000, 600)
    source = """
        import time
        from counted_pool import CountedPool
        time.sleep(2)
        CountedPool(limit_mib=100).allocate(900)
    """
    done, account = run_program(tmp_path, source, "--fail-on-leak", env=driver.environment)
    [process] = account["processes"]
    death = process["out_of_memory"]
    assert (done.returncode, death["cause"]) == (1, "large_request")
    assert (death["requested_bytes"], death["site"]["function"]) == (900 * 2**20, "allocate")
    assert "did not list these processes" in account["notes"][0]


def test_a_program_with_no_python_leaks_until_the_card_is_full(tmp_path, driver, puppet):
    driver.charge(puppet().pid, 70_000)
    with watching(tmp_path, driver, "sh", "-c", "echo $$; read _; exit 1") as (pid, finish):
        for step in range(1, 101):
            driver.charge(pid, 110 * step)
            time.sleep(0.1)
        [process] = finish()["processes"]
    assert (process["pid"], process["verdict"], process["sites"]) == (pid, "leak", [])
    assert (process["out_of_memory"]["cause"], process["out_of_memory"]["certain"]) == (
        "leak",
        False,
    )


def test_a_daemon_that_fills_the_card_is_found_and_is_no_death(tmp_path, driver):
    script = "(sleep 30 >/dev/null & echo $!); read _"
    with watching(tmp_path, driver, "sh", "-c", f"sleep 0.5; {script}") as (pid, finish):
        driver.charge(pid, 81_000, device=1)
        time.sleep(3)
        [process] = finish()["processes"]
    subprocess.run(["sh", "-c", f"kill {pid}"], check=True)
    assert (process["still_running"], process["out_of_memory"]) == (True, None)
    assert (process["peak_bytes"], process["devices"][0]["gpu"]) == (81_000 * 2**20, 1)


def test_the_example_is_marked_as_simulated(tmp_path):
    done = run("run", "--example", "--json", tmp_path / "a.json")
    account = json.loads((tmp_path / "a.json").read_text())
    assert (done.returncode, account["simulated"], "SIMULATED" in done.stderr) == (0, True, True)
    assert [process["verdict"] for process in account["processes"]] == ["leak", "steady"]
    assert account["processes"][0]["out_of_memory"]["cause"] == "leak"
    assert account["processes"][0]["retainers"][0]["path"] == "previews[*]"
    amounts = re.findall(r"(?:grew by |tensors \(|leaked )(\S+ GiB)", done.stderr)
    assert (len(amounts), len(set(amounts))) == (3, 1)


def test_host_ram_that_leaks_in_a_forked_worker_is_named(tmp_path):
    source = """
        import multiprocessing, time
        from counted_pool import CountedPool
        cache = []

        def load():
            for _ in range(170):
                cache.append(bytearray(b"1") * 2**22)
                time.sleep(0.1)

        worker = multiprocessing.get_context("fork").Process(target=load)
        pool = CountedPool()
        worker.start()
        while worker.is_alive():
            pool.allocate(1)
            del pool.blocks[1:]
            time.sleep(0.1)
    """
    done, account = run_program(tmp_path, source, "--fail-on-leak")
    [process] = account["processes"]
    assert (done.returncode, process["grew_in"]) == (3, "host"), done.stderr
    assert process["retainers"][0]["path"] == "cache[*]"
    assert 500 < process["growth_bytes"] / 2**20 < 750


def test_growth_that_is_marked_as_expected_passes_the_gate(tmp_path):
    done, account = run_program(
        tmp_path, WORKERS, "--fail-on-leak", "--expect-growth=program.py:10"
    )
    verdicts = [process["verdict"] for process in account["processes"]]
    assert (done.returncode, verdicts) == (0, ["growing", "growing", "steady"])
    assert "needs a name" in run("run", "--expect-growth= ", "true").stderr
