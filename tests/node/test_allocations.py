"""How any scheduler's record is joined with the devices, and shown."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_exporter.analysis.merge import with_history
from gpumem_exporter.commands.demo.simulation import Simulation
from gpumem_exporter.model.hardware import Card, Instance
from gpumem_exporter.model.ledger import Ledger
from gpumem_exporter.model.snapshot import (
    Allocation,
    Device,
    Holding,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
)
from gpumem_exporter.node.allocations import AllocationTracker
from gpumem_exporter.render import metrics, who_table
from gpumem_exporter.render import node_json as report
from tests.support.exporter import Scrape

WHOLE = Device(Card(0, "GPU-0"), holdings=())
SPLIT = Device(Card(1, "GPU-1"), partitioned=True)
SMALL, LARGE = (
    Device(Card(1, f"MIG-{n}", parent_uuid="GPU-1"), holdings=(), instance=Instance(n, n / 7))
    for n in (3, 4)
)
JOB, POD = Owner(0, user="ann", job_id="41"), Owner(0, namespace="ml", pod="book")
IN_JOB = Process(JOB._replace(pid=7), ProcessInfo(job_verified=True), job_running=True)


def tracker_of(*ledgers):
    tracker = AllocationTracker()
    tracker.sources = [SimpleNamespace(read=lambda devices, it=it: it) for it in ledgers]
    return tracker


def node(process=None):
    whole = WHOLE._replace(holdings=(Holding(7, 2**30),) if process else ())
    return Snapshot(False, None, "1", (whole, SPLIT, SMALL, LARGE), {7: process} if process else {})


grants = st.builds(
    Allocation, st.sampled_from("123").map(lambda n: Owner(0, job_id=n)), st.floats(0.01, 1)
)
ledgers = st.dictionaries(
    st.sampled_from(["GPU-0", "GPU-1", "MIG-3", "MIG-4"]), st.lists(grants, max_size=4)
).map(Ledger)


@pytest.mark.long
@settings(max_examples=50)
@given(st.lists(ledgers, min_size=1, max_size=2))
def test_no_card_counts_twice_and_no_series_comes_twice(ledgers):
    scrape = Scrape(metrics.render(tracker_of(*ledgers).update(node())))
    for gpu in (0, 1):
        assert sum(it.value for it in scrape.find("device_allocation_gpus", gpu=gpu)) < 1 + 1e-9
    assert len({(it.name, *it.labels.items()) for it in scrape.samples}) == len(scrape.samples)


def test_whoever_has_a_split_card_has_its_instances():
    _, split, *instances = tracker_of(Ledger({"GPU-1": [Allocation(JOB)]})).update(node()).devices
    assert split.allocations is None
    assert [it.allocations[0].gpus for it in instances] == pytest.approx([3 / 7, 4 / 7])


def test_a_lost_gpu_with_no_name_gives_its_job_no_other():
    snapshot = node()._replace(devices=(WHOLE, Device(Card(2, ""), up=False)))
    devices = tracker_of(Ledger({"": [Allocation(JOB)]})).update(snapshot).devices
    assert [device.allocations for device in devices] == [None, None]


def test_a_gpu_is_free_only_if_every_scheduler_here_says_so():
    free, silent = Ledger({"GPU-0": []}), Ledger({}, problem="down")
    assert tracker_of(free, None).update(node()).devices[0].allocations == ()
    assert tracker_of(free, silent).update(node()).devices[0].allocations is None
    nobody = tracker_of(None, None).update(node())
    assert nobody.devices[0].allocations is None
    assert "neither Slurm nor a kubelet" in nobody.sources[0].problem


@pytest.mark.parametrize(
    ("process", "known", "outside"),
    [
        (IN_JOB, True, True),
        (IN_JOB, False, False),
        (IN_JOB._replace(info=ProcessInfo()), True, False),  # only its own word
        (IN_JOB._replace(job_running=False), True, False),  # of an earlier run
        (IN_JOB._replace(owner=IN_JOB.owner._replace(command="nvidia-cuda-mps")), True, False),
        (Process(POD._replace(pid=7, job_id="9")), True, True),
        (Process(POD._replace(pid=7), orphan_reason="pod_deleted"), True, False),
    ],
)
def test_outside_its_allocation_takes_positive_evidence(process, known, outside):
    ledger = Ledger({"MIG-3": [Allocation(JOB)]}, {JOB.job, POD.job} if known else ())
    scrape = Scrape(metrics.render(tracker_of(ledger).update(node(process))))
    assert bool(scrape.find("process_outside_allocation")) == outside


def test_a_pod_keeps_the_user_of_its_first_process():
    tracker = tracker_of(Ledger({"GPU-0": [Allocation(POD._replace(user="root"), pod_uid="u")]}))
    owners = (POD._replace(pid=7, user=name) for name in ("1000", "1001"))
    visitors = [None, *(Process(owner, ProcessInfo(pod_uid="u")) for owner in owners), None]
    users = [tracker.update(node(it)).devices[0].allocations[0].owner.user for it in visitors]
    assert users == ["root", "1000", "1000", "1000"]


@pytest.mark.parametrize(
    ("process", "used"),
    [
        (IN_JOB, True),
        (None, False),
        (Process(POD._replace(pid=7)), False),
        (Process(Owner(7)), None),
    ],
)
def test_who_says_unused_only_where_it_can_tell(process, used):
    allocation = Allocation(JOB._replace(job_name="a\x1b[2Jb"), 0.25)
    served = tracker_of(Ledger({"GPU-0": [allocation]})).update(node(process))
    snapshot = with_history(node(process), report.parse(report.render(served).encode()))
    whole, split, *_ = json.loads(report.render(snapshot))["gpus"]
    assert (whole["allocations"][0]["used"], split["allocations"]) == (used, None)
    ending = ", unused." if used is False else "."
    assert f"job 41 (a\ufffd[2Jb) of ann, 25% of the card{ending}" in who_table.render(snapshot)


def test_the_demo_has_unused_gpus_and_a_job_that_stalls():
    simulation = Simulation(["unused-gpus", "empty-notebook", "stalled-job"], began=1e9)
    before, after = (Scrape(metrics.render(simulation.snapshot_at(minute))) for minute in (0, 90))
    assert len(before.find("device_allocation_info", job_id=4411)) == 4
    assert len(before.find("process_memory_used_bytes", job_id=4411)) == 1
    assert before.labels("device_allocation_info", gpu=12)["namespace"] == "notebooks"
    assert not before.find("process_memory_used_bytes", gpu=12)
    assert after.value("device_utilization_ratio", gpu=13) == 1
    for gauge in ("device_power_watts", "device_memory_utilization_ratio"):
        assert after.value(gauge, gpu=13) < before.value(gauge, gpu=13) / 2
