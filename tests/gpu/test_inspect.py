"""A real server with no probe pages, and the page's command names its variable.

Prometheus's time runs 60 times faster.
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import psutil

from tests.support.exporter import environment, run, serving
from tests.support.stack import stack
from tests.support.tools import HTTP, eventually, running

SERVER = Path(__file__).with_name("leaking_server.py")


def ask(port, path):
    """Return the answer, and the seconds that it took."""
    began = time.monotonic()
    with HTTP.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
        return response.read(), time.monotonic() - began


def test_a_paged_server_is_inspected_while_it_goes_on_answering(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    answers, done = [], Event()
    with (
        running([sys.executable, SERVER], env=environment(), **pipes) as server,
        serving(tmp_path, config="growth: {step_seconds: 1}") as exporter,
        stack(f"127.0.0.1:{exporter.port}", tmp_path, 60) as servers,
        ThreadPoolExecutor() as threads,
    ):
        port = int(server.stdout.readline())

        def load():
            while not done.wait(0.01):
                answers.append(ask(port, "/leak" if len(answers) % 20 == 0 else "/"))

        def pages():
            alerts = [it for it in servers.notified() if it["labels"].get("pid") == str(server.pid)]
            return [it for it in alerts if it["labels"]["alertname"] == "GPUMemoryLeak"]

        loading = threads.submit(load)
        try:
            action = eventually(pages, timeout=65)[0]["annotations"]["action"]
            command = re.search(r"`gpumem-exporter (inspect [^`]+)`", action)[1].split()
            before, thread_count = len(answers), psutil.Process(server.pid).num_threads()
            result = run(*command, "--seconds=10", f"--json={tmp_path}/account.json")
            during = [seconds for _, seconds in answers[before:]]
        finally:
            done.set()
        loading.result()
        slowest = max(seconds for _, seconds in answers[10:before])
        print(action, result.stdout, result.stderr, sep="\n")
        print(f"{len(during)} answers, the slowest in {max(during):.3f} s; {slowest:.3f} s before")
        assert result.returncode == 0
        assert len(during) > 100
        assert {answer for answer, _ in answers} == {ask(port, "/")[0]}
        assert psutil.Process(server.pid).num_threads() == thread_count
        server.terminate()
        assert server.stderr.read() == b""
    [process] = json.loads((tmp_path / "account.json").read_text())["processes"]
    assert (process["verdict"], process["retainers"][0]["path"]) == ("leak", "service.answers[*]")
    assert process["sites"][0]["source"].endswith("# allocates")
