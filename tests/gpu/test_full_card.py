"""A server that runs out of memory and survives keeps its page. Time runs 60 times faster.

Each case takes under two minutes. `-k fraction` needs only 5 GiB, and can share the GPU.
"""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.exporter import environment, serving
from tests.support.probed import with_probe
from tests.support.stack import stack
from tests.support.tools import eventually, running

SPEED = 60
PLATEAU_SECONDS = 45  # a pool that has been flat for this long has levelled off
SERVER = Path(__file__).with_name("filling.py")


@pytest.mark.parametrize("limit_gib", [4, 0], ids=["its_fraction", "the_card"])
def test_a_server_that_fills_its_memory_and_survives_keeps_its_page(tmp_path, limit_gib):
    env = environment(with_probe() if limit_gib else {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        running([sys.executable, SERVER, str(limit_gib)], env=env, **pipes) as server,
        serving(tmp_path, config="growth: {step_seconds: 1}") as exporter,
        stack(f"127.0.0.1:{exporter.port}", tmp_path, SPEED) as servers,
    ):

        def notified():
            return [each for each in servers.notified() if each["labels"].get("pid") == pid]

        def detail():
            found = exporter.scrape().find("leak_time_left_seconds", pid=pid, kind="gpu")
            return " ".join(each.labels.get("_detail", "") for each in found)

        pid = str(server.pid)
        assert server.stdout.readline()
        server.stdin.write(b"\n")
        assert server.stdout.readline()
        time.sleep(PLATEAU_SECONDS)

        scrape = exporter.scrape()
        print(detail(), *(each["annotations"] for each in notified()), sep="\n")
        assert server.poll() is None
        assert "It has reached its limit" in detail()
        assert scrape.value("leak_time_left_seconds", pid=pid, kind="gpu") == 0
        assert scrape.value("leak_least_time_left_seconds", pid=pid, _pace="fast") == 0
        assert scrape.value("headroom_ratio", pid=pid) is None
        assert {each["labels"]["alertname"] for each in notified()} == {"GPUMemoryLeak"}
        firing = servers.api("alerts")["alerts"]
        (page,) = (each for each in firing if each["labels"].get("pid") == pid)
        assert page["annotations"]["summary"].endswith("out of memory now")

        server.stdin.write(b"\n")
        eventually(lambda: "reached its limit" not in detail(), timeout=15)
