"""Simulated jobs through the exporter's real findings and metrics, and the shipped rules.

A node is a function from the minute to its GPUs, or to None if that scrape fails.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.snapshot import (
    Allocation,
    Device,
    Owner,
    Process,
    Snapshot,
    SourceStatus,
)
from tests.alerts.promtool import FILES, Evaluated, groups, metrics_read_by, row, scraped_rows

GIB = 2**30
_KEPT = "owner:.*:by_state|process:gpumem_stalled:seen"
_SIGN_OF_LIFE = 0.001


class Load(NamedTuple):
    """What a GPU reads under a program. Utilisation is any whole percentage in its range."""

    percent: tuple[int, int]
    memory_percent: int
    watts: float


# Measured on an H100 with a limit of 700 W.
ASLEEP = Load((0, 0), 0, 125)
WAITING_KERNEL = Load((100, 100), 0, 126)
WIDE_WAITING_KERNEL = Load((100, 100), 0, 139)
TRANSFORMER = Load((97, 99), 25, 596)
SMALL_PROGRAMS = {
    "graph-of-tiny-kernels": Load((99, 99), 0, 135),
    "lstm": Load((92, 94), 1, 138),
    "eigenproblems": Load((97, 98), 0, 147),
    "mlp": Load((5, 6), 0, 126),
}


@dataclass
class Held:
    """A process on a GPU."""

    pid: int
    owner: dict
    gib: float = 30
    active: float | None = 60  # seconds a minute, 0.001 for a sign of life, None if unknown
    facts: dict = field(default_factory=dict)  # of its Process
    outside: bool = False


@dataclass
class Gpu:
    held: list[Held] = field(default_factory=list)
    given: list[Allocation] | None = None
    load: Load | None = TRANSFORMER
    limit_watts: float = 700
    mig_of: int | None = None  # the card that it is an instance of
    gib: float = 80
    blind: bool = False


def given(owner, gpus=1, **more):
    return Allocation(Owner(0, **owner), gpus, 0, **more)


def rank(pid, owner, load, **more):
    """A GPU with one process, which is active unless the GPU is at rest."""
    return Gpu([Held(pid, owner, active=60 * (load != ASLEEP))], load=load, **more)


class Exporter:
    """Turns a node's GPUs into snapshots. A failed scrape is a restart, with the state file."""

    def __init__(self, name, node, speed=1):
        self._speed = speed
        self._name, self._node, self._random = name, node, random.Random(name)
        self._activity, self._findings, self._minute = defaultdict(ActivityHistory), Findings(), 0

    def snapshot(self, minute, unix_time=None):
        elapsed, self._minute = minute - self._minute, minute
        if (gpus := self._node(minute)) is None:
            for key, history in self._activity.items():
                self._activity[key] = (
                    ActivityHistory.load(dump) if (dump := history.dump()) else history
                )
            return None
        processes = {
            each.pid: Process(Owner(each.pid, **{"command": "python"} | each.owner), **each.facts)
            for gpu in gpus
            for each in gpu.held
        }
        is_read = any(gpu.given is not None for gpu in gpus)
        sources = (SourceStatus("allocations", 0),) * is_read
        devices = tuple(self._device(*each, 60 * minute, elapsed) for each in enumerate(gpus))
        snapshot = Snapshot(True, None, "", devices, processes, sources=sources)
        snapshot = snapshot._replace(time=unix_time or 60 * minute, speed=self._speed)
        return self._findings.update(snapshot, {pid: (pid, 0) for pid in processes}, 60 * minute)

    def _device(self, index, gpu, now, minutes):
        holdings = []
        for each in gpu.held:
            works = each.active not in (None, 0, _SIGN_OF_LIFE)
            activity = {each.pid: each.active * minutes} if works else {}
            holding = self._activity[index, each.pid].record(
                each.pid,
                round(each.gib * GIB),
                None if each.active is None else activity,
                now,
                threads_ran=each.active == _SIGN_OF_LIFE,
            )
            holdings.append(holding._replace(outside_allocation=each.outside))
        total, used = round(gpu.gib * GIB), sum(each.used_bytes for each in holdings)
        card = Card(index, f"GPU-{self._name}-{index}")
        if gpu.mig_of is not None:
            card = Card(gpu.mig_of, f"MIG-{self._name}-{index}")
        device = Device(
            card,
            blind=gpu.blind,
            memory=Memory(total, used, total - used),
            holdings=tuple(holdings),
            allocations=None if gpu.given is None else tuple(gpu.given),
        )
        if gpu.load is None or gpu.mig_of is not None:
            return device
        return device._replace(
            utilization=self._random.randint(*gpu.load.percent) / 100,
            memory_utilization=gpu.load.memory_percent / 100,
            power_watts=round(gpu.load.watts * self._random.uniform(0.97, 1.03), 1),
            power_limit_watts=gpu.limit_watts,
        )


class Played(Evaluated):
    """Each case is a list of nodes, in a cluster of its own name. They are n0, n1 and so on."""

    def __init__(self, cases, minutes, texts=(), rule_groups=None):
        rule_groups = rule_groups or groups(
            *(name for name in FILES if name not in ("leaks", "health"))
        )
        wanted, times, rows = metrics_read_by(rule_groups), range(minutes + 1), []
        for cluster, nodes in cases.items():
            for number, node in enumerate(nodes):
                exporter = Exporter(f"n{number}", node)
                target = {"cluster": cluster, "job": "any", "instance": f"n{number}"}
                snapshots = {at: taken for at in times if (taken := exporter.snapshot(at))}
                rows += scraped_rows(snapshots, target, wanted, times)
                rows.append(row("up", target, {at: at in snapshots for at in times}, times))
        super().__init__(rows, minutes, rule_groups, _KEPT, texts)

    def alerts(self, case):
        """Return {alertname: the minutes in which it fired on any node}."""
        return self.fired(cluster=case)

    def total(self, case, name, *by):
        """Add up the samples of a series, by these labels."""
        sums = defaultdict(float)
        for _, labels, value in self.samples(name, cluster=case):
            sums[tuple(labels.get(label, "") for label in by)] += value
        return dict(sums)
