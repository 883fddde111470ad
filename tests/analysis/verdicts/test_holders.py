"""The verdict and advice that a process gets."""

import pytest

from gpumem_exporter.analysis.verdicts.advice import advise
from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import (
    Device,
    Holding,
    Location,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
)
from gpumem_exporter.render import metrics
from tests.support.exporter import Scrape
from tests.support.snapshots import CARD, holding_alone


def idle_for(seconds):
    return Holding(7, 2**30, 0, quiet_seconds=seconds, still_seconds=seconds)


@pytest.mark.parametrize(
    ("info", "command"),
    [
        (ProcessInfo(1, container_id="ab" * 32, runtime="docker"), "docker stop abababababab"),
        (ProcessInfo(1, container_id="ab" * 32, runtime="rootless-docker"), "kill 7"),
        (ProcessInfo(1, scheduler="slurm", job_verified=True), "kill 7"),  # perhaps an array's ID
        (ProcessInfo(1, systemd_unit="cron.service"), "kill 7"),
        (ProcessInfo(1, scheduler="lsf", job_verified=True), "bkill '3[1]'"),
        (ProcessInfo(), ""),
    ],
)
def test_advice_is_no_broader_than_the_evidence(info, command):
    process = Process(Owner(7, job_id="3[1]" if info.scheduler else ""), info, parent_pid=1)
    assert advise(process, CARD, Location()).command == command


@pytest.mark.parametrize(
    ("elsewhere", "verdict"),
    [
        (Holding(7, 1, 9, 0, True), "active"),
        (Holding(7, 1), "unknown"),
        (idle_for(4000), "idle"),
    ],
)
def test_a_side_context_is_idle_only_if_its_process_is(elsewhere, verdict):
    snapshot = holding_alone(Process(Owner(7)), idle_for(9000), elsewhere)
    assert judge(snapshot)[0].rows[0].verdict == verdict


@pytest.mark.parametrize(
    ("job_id", "program", "gpu", "waits"),
    [
        ("77", "a.py", 1, True),
        ("78", "a.py", 1, False),
        ("77", "b.py", 1, False),
        ("77", "a.py", 0, False),
    ],
)
def test_the_rank_that_waits_is_not_to_be_killed(job_id, program, gpu, waits):
    idle = Process(Owner(7, job_id="77"), ProcessInfo(1), parent_pid=1, program="a.py")
    busy = idle._replace(owner=Owner(8, job_id=job_id), program=program)
    holdings = [[idle_for(9000)], []]
    holdings[gpu].append(Holding(8, 2**29, 9000, 0, True))
    devices = [Device(Card(n, f"GPU-{n}"), holdings=tuple(it)) for n, it in enumerate(holdings)]
    snapshot = Snapshot(False, None, "1", tuple(devices), {7: idle, 8: busy})
    row = judge(snapshot)[0].rows[0]
    assert (row.verdict, row.free_command) == ("idle", "" if waits else "kill 7")
    served = Scrape(metrics.render(snapshot)).labels("process_advice_info", pid=7)
    assert served.get("free_command", "") == row.free_command
