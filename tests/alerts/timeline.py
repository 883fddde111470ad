"""Simulated nodes through the real detector, findings and metrics, and the leak rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.commands.backtest.records import Moment
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.snapshot import Device, Holding, HostMemory, Owner, Process, Snapshot
from gpumem_exporter.node.leaks import LeakTracker
from gpumem_exporter.render import metrics
from tests.alerts.promtool import Evaluated, groups, metrics_read_by, scraped_rows

GIB = 2**30
_TIME_LEFT = "holder:gpumem_time_left_seconds:min"
_LEAK_GROUPS = ("gpumem-policy", "gpumem-leaks", "gpumem-leak-tickets", "gpumem-growth")


@dataclass
class Program:
    """Each curve gives GiB by the minute. Where `gpu` and `ram` give None, it is not running."""

    gpu: Callable = lambda minute: None
    pid: int = 1
    owner: dict = field(default_factory=dict)
    ram: Callable = lambda minute: None
    headroom: Callable = lambda minute: None
    facts: dict = field(default_factory=dict)
    pool: Callable = lambda minute: None  # what its probe says
    quiet_seconds: float | None = None


@dataclass
class Node:
    """One GPU. With no `total`, it has no memory of its own."""

    programs: list[Program]
    total: float | None = 80
    uncharged: Callable = lambda minute: 0
    available: Callable = lambda minute: 500
    scrape_seconds: int = 60
    scrape_fails: Callable = lambda minute: False
    labels: dict = field(default_factory=dict)
    snapshots: dict = field(default_factory=dict)  # by second, once it has been played

    def play(self, name, minutes):
        tracker, findings = LeakTracker(60, boot_id=name), Findings()
        for second in range(0, 60 * minutes + 1, self.scrape_seconds):
            if not self.scrape_fails(second / 60):
                snapshot = self._snapshot(name, second / 60)._replace(time=second)
                keys = {pid: (pid, 0) for pid in snapshot.processes}
                snapshot = tracker.update(snapshot, keys, second, {}, findings.history.workloads)
                self.snapshots[second] = findings.update(snapshot, keys, second)

    def _snapshot(self, name, minute):
        def size(curve):
            return None if curve(minute) is None else round(curve(minute) * GIB)

        processes, holdings = {}, []
        for each in self.programs:
            if (used := size(each.gpu)) is not None:
                pools = tuple(filter(None, [each.pool(minute)]))
                holdings.append(Holding(each.pid, used, None, each.quiet_seconds, pools=pools))
            if used is not None or size(each.ram) is not None:
                processes[each.pid] = Process(
                    Owner(each.pid, **each.owner),
                    host_memory_bytes=size(each.ram),
                    host_headroom_bytes=size(each.headroom),
                    **each.facts,
                )
        used = sum(holding.used_bytes for holding in holdings) + size(self.uncharged)
        total = self.total and round(self.total * GIB)
        memory = Memory(total, used, max(0, total - used)) if total else None
        device = Device(Card(0, f"GPU-{name}"), memory=memory, holdings=tuple(holdings))
        ram = HostMemory(512 * GIB, size(self.available))
        return Snapshot(True, None, "", (device,), processes, host_memory=ram)

    def rows(self, name, minutes, wanted):
        """The rules are evaluated each minute, and see the latest scrape."""
        latest = {}
        for minute in range(minutes + 1):
            if snapshot := self.snapshots.get(60 * minute - 60 * minute % self.scrape_seconds):
                latest[minute] = snapshot
        target = {"job": "any", "instance": name, "case": name, **self.labels}
        return scraped_rows(latest, target, wanted, range(minutes + 1))

    def moments(self):
        """What `backtest` would read from a store of the raw gauges."""
        for second, snapshot in self.snapshots.items():
            (device,), processes = snapshot.devices, snapshot.processes

            def owner(pid, processes=processes):
                return tuple(sorted(metrics.definition.owner_labels(processes[pid].owner).items()))

            held = {owner(each.pid): each.used_bytes for each in device.holdings}
            if device.memory:
                held[()] = device.memory.used - sum(held.values())
                total, free = device.memory.total, device.memory.free
                quotas = {owner(pid): it.gpu_quota_bytes(total) for pid, it in processes.items()}
                yield Moment(second, "gpu", (), total, free, held, quota_bytes=quotas)
            else:
                yield Moment(second, "gpu", (), *snapshot.host_memory, held, shares_ram=True)
            ram = {owner(pid): it for pid, it in processes.items() if it.host_memory_bytes}
            yield Moment(
                second,
                "host",
                (),
                *snapshot.host_memory,
                {labels: it.host_memory_bytes for labels, it in ram.items()},
                {k: it.host_headroom_bytes for k, it in ram.items() if it.host_headroom_bytes},
            )


class Timeline(Evaluated):
    """`self[node]` is {(alertname, pid): [the minutes in which it fired]}."""

    def __init__(self, nodes, minutes, texts=(), rule_groups=None):
        self.nodes, rows = nodes, []
        rule_groups = rule_groups or [each for each in groups() if each["name"] in _LEAK_GROUPS]
        for name, node in nodes.items():
            node.play(name, minutes)
            rows += node.rows(name, minutes, metrics_read_by(rule_groups))
        super().__init__(rows, minutes, rule_groups, _TIME_LEFT, texts)
        self.time_left = defaultdict(dict)  # in minutes, by node and minute
        for minute, labels, seconds in self.samples(_TIME_LEFT):
            self.time_left[labels["case"]][minute] = seconds / 60

    def __getitem__(self, name):
        return self.fired(("alertname", "pid"), case=name)

    def page(self, name, minute):
        """Return all the text of a node's one GPUMemoryLeak page."""
        (said,) = self.annotations("GPUMemoryLeak", minute, case=name)
        return " ".join(said.values())
