"""`run` when the real kernel kills a process for host RAM. Needs the sandbox of host.sh."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.exporter import COMMAND, environment
from tests.support.probed import POOL_FOLDER

PROGRAM = """
import multiprocessing, sys, time
from counted_pool import CountedPool
cache = []

def load():
    while True:
        cache.append(bytearray(b"1") * 2**22)
        time.sleep(0.08)

pool = CountedPool()
pool.allocate(100)
if sys.argv[1] == "itself":
    load()
worker = multiprocessing.get_context("fork").Process(target=load)
worker.start()
worker.join()
sys.exit(1)
"""


@pytest.mark.parametrize(("victim", "words"), [("itself", "killed it "), ("worker", "its worker")])
def test_a_leak_that_the_kernel_ends_is_explained(victim, words, tmp_path):
    (group := Path("/sys/fs/cgroup/memory", f"run-{victim}")).mkdir()
    (group / "memory.limit_in_bytes").write_text(str(800 * 2**20))
    (group / "memory.swappiness").write_text("0")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    enter = ["sh", "-c", f'echo $$ >{group}/cgroup.procs; exec "$@"', "-"]
    command = [*COMMAND, "run", "--json", tmp_path / "a.json", sys.executable, program, victim]
    path = {"PYTHONPATH": f"{POOL_FOLDER}:{environment()['PYTHONPATH']}"}
    subprocess.run([*enter, *command], env=environment(path), timeout=120)
    [process] = json.loads((tmp_path / "a.json").read_text())["processes"]
    death = process["out_of_memory"]
    assert (death["cause"], death["memory"], death["certain"]) == ("leak", "host", True)
    assert words in death["why"]
    assert "under a limit of 800 MiB" in death["why"]
    assert (process["grew_in"], process["retainers"][0]["path"]) == ("host", "cache[*]")
