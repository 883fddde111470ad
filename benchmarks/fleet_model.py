"""A few simulated nodes, as the exporter would show them. fleet.py copies them to a fleet."""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.model.hardware import Card, Memory, Xid
from gpumem_exporter.model.snapshot import (
    Allocation,
    Death,
    Device,
    Holding,
    HostMemory,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
    SourceStatus,
    StateStatus,
)
from gpumem_exporter.node.leaks import LeakTracker
from gpumem_exporter.render.metrics import families

NODES, GPUS_PER_NODE, PROCESSES_PER_GPU = 4, 8, 2
MINUTES = 38 * 60
NOW = MINUTES - 45  # the minute at which the fleet is loaded
COPY = "NODE"  # in a label's value, this becomes the number of the copy
_MIB = 1 << 20
_CARD_MIB, _HOST_MIB, _LIMIT_MIB, _OVERHEAD_MIB = 81920, 1 << 20, 65536, 20
_JOB_MINUTES = 8 * 60
_SOURCES = ("driver", "driver_processes", "proc", "users", "kubernetes", "allocations", "state")

Labels = tuple[tuple[str, str], ...]
Series = dict[Labels, dict[int, float]]  # values by minute
Shape = Callable[[int, random.Random], float]  # MiB, by age in minutes

_SHAPES: dict[str, Shape] = {
    "flat": lambda age, r: 30000,
    "idle": lambda age, r: 8000,
    "noisy": lambda age, r: r.uniform(20000, 30000),
    "sawtooth": lambda age, r: 10000 + 1000 * (age % 20),
    "pool": lambda age, r: 30000 - 20000 * 0.6 ** (age // 40),
    "leak": lambda age, r: 10000 + 17 * age,
}
_MIX = {"flat": 42, "idle": 6, "noisy": 5, "sawtooth": 3, "pool": 6, "leak": 2}
# Each takes one GPU of those whose processes are all flat, so that every rule has work to do.
_TROUBLES = ("spins", "spins", "waits", "replica spins", "replica works", "left", "misplaced")
_WORKLOADS = {
    "spins": "hung",
    "waits": "hung",
    "replica spins": "served",
    "replica works": "served",
}
_ONSET = NOW - 130


class Slot(NamedTuple):
    """A place on a GPU, and the processes that follow one another in it."""

    number: int
    shape: str
    trouble: str = ""

    def at(self, minute: int, r: random.Random) -> tuple[Process, int, bool]:
        """Return the process, its GPU memory, and whether it is busy.

        Every other GPU gets a new job each eight hours.
        """
        gpu_number, is_second = divmod(self.number, PROCESSES_PER_GPU)
        trouble, run, age = self.trouble if minute >= _ONSET else "", 0, minute
        if gpu_number % 2 and self.shape != "leak" and not self.trouble:
            run, age = divmod(minute + 37 * gpu_number, _JOB_MINUTES)
        # On a quarter of the GPUs both processes belong to one pod.
        is_one_pod = gpu_number % 4 == 1 or self.trouble in _WORKLOADS
        job = f"job-{gpu_number if is_one_pod else 100 + self.number}"
        pid, pod = 10000 + 100 * run + self.number, f"{job}-{COPY}-{run}-5d8f7c9b6"
        loaded = min(1, (age + 1) / 4)
        busy = self.shape != "idle" and trouble not in ("waits", "left")
        held = 2 * int(loaded * _SHAPES[self.shape](age, r) // 2)
        # Host RAM never stands still in a busy process, and in one in four it creeps up.
        creep = 300 * math.log1p(age / 10) * (self.number % 4 == 0)
        resident = round(6000 * loaded + busy * (r.randrange(100) + creep))
        team = "team-1" if self.trouble in _WORKLOADS else f"team-{gpu_number % 5}"
        workload = f"{_WORKLOADS.get(self.trouble, job)}-{COPY}"
        process = Process(
            Owner(pid, "python", f"user-{job}", team, pod, "main", workload),
            ProcessInfo(1000, pod_uid=pod.zfill(36), container_id=pod.zfill(64)),
            start_time=60 * (minute - age),
            age_seconds=60 * age,
            stopped=trouble == "left" and not is_second,
            orphan_reason="pod_deleted" if trouble == "left" and is_second else None,
            host_memory_bytes=resident * _MIB,
            host_limit_bytes=_LIMIT_MIB * _MIB,
            host_headroom_bytes=(_LIMIT_MIB - resident) * _MIB,
        )
        return process, held * _MIB, busy


def _slots(node: int) -> list[Slot]:
    shapes = [shape for shape, count in _MIX.items() for _ in range(count)]
    random.Random(1).shuffle(shapes)
    pairs = enumerate(zip(shapes[::2], shapes[1::2], strict=True))
    flat = [gpu for gpu, pair in pairs if pair == ("flat", "flat")]
    troubles = {
        flat[place * len(flat) // len(_TROUBLES)]: trouble
        for place, trouble in enumerate(_TROUBLES)
    }
    each = len(shapes) // NODES
    return [
        Slot(number, shapes[number], troubles.get(number // PROCESSES_PER_GPU, ""))
        for number in range(node * each, (node + 1) * each)
    ]


def _device(card: Card, processes: list[Process], holdings: list[Holding], trouble: str) -> Device:
    pods = list({process.owner.pod: process for process in processes}.values())
    allocations = [
        Allocation(pod.owner, 1 / len(pods), pod.start_time, pod_uid=pod.info.pod_uid)
        for pod in pods
    ]
    total, unattributed = _CARD_MIB * _MIB, _OVERHEAD_MIB * _MIB
    if trouble == "misplaced":  # its last share was given to a pod that does not use it
        absent = allocations[-1].owner._replace(pod=f"absent-{COPY}", workload="")
        allocations[-1] = allocations[-1]._replace(owner=absent)
        holdings[-1] = holdings[-1]._replace(outside_allocation=True)
        unattributed = 2048 * _MIB
    used = unattributed + sum(holding.used_bytes or 0 for holding in holdings)
    loads = {"spins": (1, 0, 126), "replica spins": (1, 0, 126), "waits": (0, 0, 125)}
    utilization, memory_utilization, watts = loads.get(trouble, (0.93, 0.45, 410))
    return Device(
        card,
        memory=Memory(total, used, total - used, 0),
        holdings=tuple(holdings),
        unattributed_bytes=unattributed,
        utilization=utilization,
        power_watts=watts,
        power_limit_watts=700,
        memory_utilization=memory_utilization,
        allocations=tuple(allocations),
    )


class _Node:
    def __init__(self, number: int) -> None:
        self._number, self._slots, self._random = number, _slots(number), random.Random(number)
        self._activity: dict[int, ActivityHistory] = defaultdict(ActivityHistory)

    def snapshot(self, minute: int) -> Snapshot:
        processes, devices = {}, []
        for gpu in range(GPUS_PER_NODE):
            slots = self._slots[gpu * PROCESSES_PER_GPU :][:PROCESSES_PER_GPU]
            on_gpu, holdings = [], []
            for process, held, busy in (slot.at(minute, self._random) for slot in slots):
                pid = process.owner.pid
                work = {pid: 60.0} if busy else {}
                holdings.append(self._activity[pid].record(pid, held, work, 60 * minute))
                on_gpu.append(process)
                processes[pid] = process
            uuid = f"GPU-{self._number}{gpu}c1f0e2-7b3d-4e5f-8a9b-5d8f7c9b{COPY}"
            card = Card(gpu, uuid, "Simulated 80GB", f"00000000:{gpu + 1:02X}:00.0")
            trouble = slots[0].trouble if minute >= _ONSET else ""
            devices.append(_device(card, on_gpu, holdings, trouble))
        resident = sum(process.host_memory_bytes or 0 for process in processes.values())
        sources = tuple(SourceStatus(name, 0.001) for name in _SOURCES)
        return Snapshot(
            simulated=True,
            failure=None,
            driver_version="simulated",
            devices=tuple(devices),
            processes=processes,
            host_memory=HostMemory(_HOST_MIB * _MIB, _HOST_MIB * _MIB - resident),
            sources=sources,
            state=StateStatus("restored", sources[-1]),
        )


def _with_a_crash(snapshot: Snapshot) -> Snapshot:
    """Add an application's Xid and an out-of-memory exit, both of the last ten minutes."""
    card, process = snapshot.devices[0].card, next(iter(snapshot.processes.values()))
    time, owner = snapshot.time // 600 * 600, process.owner._replace(pid=9999)
    death = Death(time, card, owner, _MIB, "leak", "It leaked.", "Fix the leak.", certain=True)
    return snapshot._replace(xids=(Xid(card.gpu, card.uuid, 31, 1, time),), deaths=(death,))


def scraped(number: int, first_minute: int) -> Series:
    """Return a node's metrics from `first_minute`, which is Unix time 0.

    The exporter's own detector and findings see the node's whole life.
    """
    node, name = _Node(number), f"n{number}-{COPY}"
    leaks, findings = LeakTracker(60, name), Findings()
    target = {"job": "gpumem", "instance": name, "node": name}
    series: Series = defaultdict(dict)
    for minute in range(MINUTES):
        snapshot = node.snapshot(minute)._replace(time=60 * (minute - first_minute))
        if number == 0 and minute >= _ONSET:
            snapshot = _with_a_crash(snapshot)
        keys = {pid: (pid, 0.0) for pid in snapshot.processes}
        snapshot = findings.update(leaks.update(snapshot, keys, 60 * minute), keys, 60 * minute)
        if minute < first_minute:
            continue
        series[(("__name__", "up"), *sorted(target.items()))][minute] = 1
        for sample in (sample for family in families(snapshot) for sample in family.samples):
            labels = {"__name__": sample.name, **target, **sample.labels}
            if COPY not in labels.get("_limit", COPY):  # no two nodes have the same limit
                labels["_limit"] += COPY
            series[tuple(sorted(labels.items()))][minute] = sample.value
    return series
