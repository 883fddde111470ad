"""The metrics that are served are those that the reference lists."""

import re

from gpumem_exporter.model.growth import LEVELLED_OFF, Finding, Outlook, Recurrence
from gpumem_exporter.model.hardware import Failure, Xid
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import (
    Allocation,
    Cgroup,
    Death,
    Fault,
    GpuQuota,
    Holding,
    Leak,
    Location,
    Loss,
    Owner,
    Process,
    ProcessInfo,
    SourceStatus,
    Spin,
    StateStatus,
    Tenant,
    Waste,
)
from gpumem_exporter.render import metrics
from tests.support.exporter import Scrape
from tests.support.snapshots import CARD, LEAK, POOL, holding_alone
from tests.support.tools import ROOT


def with_every_finding(process):
    process = process._replace(
        owner=process.owner._replace(pod=""), ran_out_of_gpu=Recurrence(1, 1, 1)
    )
    in_pod = Process(
        process.owner._replace(pid=8, pod="p"), stopped=True, ran_out_of_gpu=Recurrence(1, 1, 1)
    )
    plateau, ratchet = Outlook(LEVELLED_OFF, 1), Outlook(Finding("growing", 3, 3, stairs=3), 1)
    holdings = [
        holding
        for pid in (7, 8)
        for holding in (
            Holding(pid, 1, outlook=plateau, spin=Spin(0.1, True, True)),
            Holding(pid, 1, active_seconds_10m=0, outlook=ratchet),
        )
    ]
    snapshot = holding_alone(process, *holdings)
    tenants = tuple(Tenant.of(each, 1) for each in (process, in_pod))
    devices = tuple(
        device._replace(
            allocations=(Allocation(in_pod.owner, 1, 1, "a", "b", unused="idle"),),
            waste=(Waste(in_pod.owner, "idle", 1, in_pod.owner),),
            mean_free_share=0.01,
            least_unattributed_bytes=2**30,
            loss=Loss(1, (79,), tenants),
        )
        for device in snapshot.devices
    )
    card = devices[1].card
    return snapshot._replace(
        devices=devices,
        processes={7: process, 8: in_pod},
        leaks=tuple(Leak("gpu", card, each, 1, 1, "a.py:1", False, 1, 1) for each in tenants),
        faults=(Fault(Xid(0, "GPU-0", 31, 1, 1), "application", tenants, in_pod.owner),),
        deaths=(Death(1, CARD, process.owner, 1, "leak", "why", "advice", False, "a.py", "c"),),
        probes_denied=1,
        accounts={process.owner.job_id: ("a", "b")},
    )


def test_the_metrics_reference_is_true(simulation):
    text = (ROOT / "docs/metrics.md").read_text()
    cells = dict(re.findall(r"^\| `?(\w+)`? \|([^|]*)\|", text, re.MULTILINE))
    documented = {
        name: set(
            re.findall(
                r"\w+",
                re.sub(r"\b(device|owner|group|allocation|names)\b", lambda m: cells[m[1]], labels),
            )
        )
        for name, labels in cells.items()
        if name.startswith("gpumem_")
    }
    assert documented.keys() == {f"gpumem_{name}" for name in metrics.HELP}

    everything = Process(
        Owner(7, *"abcdefgh"), ProcessInfo(1, *"abcdefg"), 1, 1, 1, True, "zombie", (8,), 1, 1, 1
    )
    full = holding_alone(
        everything._replace(gpu_quota=GpuQuota(1), abandoned=True),
        Holding(
            7,
            1,
            1,
            outlook=LEAK,
            peak_bytes=1,
            pools=(POOL,),
            outside_allocation=True,
            retainers=(Retainer("kept", growth_bytes=1),),
        ),
    )
    death = Death(1, CARD, everything.owner, 1, "leak", "why", "advice", True)
    full = full._replace(deaths=(death,), death_counts=(((CARD, "leak", True), 1),))
    full = full._replace(state=StateStatus("restored", SourceStatus("state", 0)))
    instance = full.devices[0]._replace(card=CARD._replace(parent_uuid="GPU-1"))
    given = Allocation(everything.owner, 1, 1, *"abcde")
    instance = instance._replace(allocations=(given,), memory_utilization=1)
    full = full._replace(devices=(instance,), failure=Failure("timeout", ""))
    full = full._replace(location=Location("node", "monitoring", "exporter"))
    full = full._replace(cgroups=(Cgroup("id", everything.owner, (7,), 2, 1),))
    unseen = holding_alone(Process(Owner(7)))
    unseen = unseen._replace(devices=(unseen.devices[0]._replace(blind=True),))
    served = {}
    for snapshot in (full, unseen, simulation[-1], with_every_finding(everything)):
        for sample in Scrape(metrics.render(snapshot)).samples:
            served.setdefault(sample.name, set()).update(sample.labels)
    assert served == documented
