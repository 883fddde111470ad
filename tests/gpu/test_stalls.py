"""A trainer that falls into a waiting kernel gets a ticket, and healthy programs get none.

Time runs 60 times faster, in the exporter's findings and in the rules, so a minute is one reading
of the driver. The programs run one after another, alone on the GPU, for about 90 seconds each.
$SPEED sets another speed, which must divide 30,000.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import fast_exporter
from tests.support.exporter import environment, serving
from tests.support.stack import stack
from tests.support.tools import running

SPEED = int(os.environ.get("SPEED", "60"))
PROGRAMS = Path(__file__).with_name("stalling.py")
HEALTHY = ["graph_of_tiny_kernels", "eigenproblems", "lstm", "mlp", "transformer"]


@pytest.fixture
def exporter(tmp_path):
    with serving(tmp_path, command=fast_exporter.command(SPEED)) as started:
        started.until(lambda scrape: scrape.value("up") == 1)
        yield started


@pytest.mark.parametrize("program", ["waiting_kernel", *HEALTHY])
def test_only_the_waiting_kernel_is_called_stalled(program, exporter, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        running([sys.executable, PROGRAMS, program], env=environment({}), **pipes) as child,
        stack(exporter.url.removeprefix("http://"), tmp_path, SPEED) as servers,
    ):
        assert child.stdout.readline()
        time.sleep(35 * 60 / SPEED)
        child.stdin.write(b"\n")
        time.sleep(40 * 60 / SPEED)
        assert child.poll() is None
        for reading in ("utilization_ratio", "memory_utilization_ratio", "power_watts"):
            print(program, reading, servers.query(f"avg_over_time(gpumem_device_{reading}[10m])"))
        print(program, exporter.scrape().find("rank_spinning_power_ratio"))
        node = json.loads(exporter.get("/api/v1/node"))
        stalls = [
            each for each in servers.notified() if each["labels"]["alertname"] == "GPUJobStalled"
        ]
    said = [alert["annotations"]["summary"].endswith(" has stalled") for alert in stalls]
    assert said == [True] * (program not in HEALTHY)
    verdicts = [row["verdict"] for gpu in node["gpus"] for row in gpu["processes"]]
    assert ("stalled" in verdicts) == (program not in HEALTHY)
