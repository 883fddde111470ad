"""Remembers which workloads ran out of memory, through their restarts. `backtest` uses this too."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import Owner, Process, Relapse, Snapshot

MemoryKind = Literal["gpu", "host"]

MOST_WORKLOADS = 256
# A workload is forgotten after this many of its lives without running out, within these bounds.
_QUIET_LIVES, _LEAST_KEPT_SECONDS, _MOST_KEPT_SECONDS = 3, 86400, 14 * 86400
_SAME_EVENT_SECONDS = 600  # the ranks of one job run out together, and that is one time
_CLEARED_LIVES = 2  # a process that has lasted this many of the earlier lives is out of danger


def workload_key(memory: MemoryKind, labels: Mapping[str, str], program: str) -> str:
    """Identify a program across its restarts, which change its PID, its pod and its job's ID."""
    namespace, workload, pod = (labels.get(name, "") for name in ("namespace", "workload", "pod"))
    names = ("container",) if workload else ("pod", "container") if pod else ("user", "job_name")
    return "/".join((memory, namespace, workload, *(labels.get(n, "") for n in names), program))


def owners_workload(memory: MemoryKind, owner: Owner, program: str) -> str:
    return workload_key(memory, owner._asdict(), program)


class Workload(msgspec.Struct, array_like=True):
    """What is kept of a workload that ran out. Its size is the same however often that happens."""

    recurrence: Recurrence
    ran_out_at: float
    process: str  # the last to run out

    @property
    def kept_until(self) -> float:
        lives = _QUIET_LIVES * self.recurrence.life_seconds
        return self.ran_out_at + min(max(lives, _LEAST_KEPT_SECONDS), _MOST_KEPT_SECONDS)


class Workloads(msgspec.Struct):
    """The workloads that ran out lately, by `workload_key`, from the least recent to the most."""

    by_key: dict[str, Workload] = {}

    def add(
        self, key: str, process: str, now: float, life_seconds: float, leaked: bool = True
    ) -> Recurrence:
        """Count that a process ran out at this age, unless that has been counted."""
        times, seconds = 1, life_seconds
        if earlier := self._find(key, now):
            since = now - earlier.ran_out_at
            was_alive = since < life_seconds
            if was_alive and (process == earlier.process or since < _SAME_EVENT_SECONDS):
                return earlier.recurrence
            times, seconds = earlier.recurrence.times + 1, earlier.recurrence.seconds + since
        self.by_key.pop(key, None)
        recurrence = Recurrence(times, seconds, life_seconds, leaked)
        self.by_key[key] = Workload(recurrence, now, process)
        if len(self.by_key) > MOST_WORKLOADS:
            # One-off jobs go first, so that a flood of them can't push out a service.
            once = (key for key, each in self.by_key.items() if each.recurrence.times == 1)
            oldest_once = next(once, key)
            del self.by_key[next(iter(self.by_key)) if oldest_once == key else oldest_once]
        return recurrence

    def recurrence(self, key: str, now: float) -> Recurrence | None:
        workload = self._find(key, now)
        return workload.recurrence if workload else None

    def threat(self, key: str, now: float, age_seconds: float) -> Recurrence | None:
        """Return the workload's record, unless a process of this age has outlived its pattern."""
        found = self.recurrence(key, now)
        return found if found and age_seconds < _CLEARED_LIVES * found.life_seconds else None

    def forget_lapsed(self, now: float) -> None:
        self.by_key = {key: each for key, each in self.by_key.items() if now <= each.kept_until}

    def _find(self, key: str, now: float) -> Workload | None:
        workload = self.by_key.get(key)
        return workload if workload and workload.ran_out_at <= now <= workload.kept_until else None


def count_deaths(
    snapshot: Snapshot, workloads: Workloads, counted: dict[str, Recurrence], now: float
) -> Snapshot:
    """Count each out-of-memory exit once, and add to it how often its workload had run out."""
    deaths, before = [], dict(counted)
    counted.clear()
    for death in snapshot.deaths:
        key, pid = f"{death.owner.pid}/{death.time}", str(death.owner.pid)
        if key in before:
            counted[key] = before[key]
        elif death.age_seconds:
            workload = owners_workload(memory_of(death.card), death.owner, death.name)
            leaked = death.cause == "leak"
            counted[key] = workloads.add(workload, pid, now, death.age_seconds, leaked)
        deaths.append(death._replace(recurrence=counted.get(key)))
    return snapshot._replace(deaths=tuple(deaths))


def mark_relapses(snapshot: Snapshot, workloads: Workloads, now: float) -> Snapshot:
    """Add the workloads that ran out of memory lately, and mark their processes."""
    workloads.forget_lapsed(now)
    if not workloads.by_key:
        return snapshot

    def threat(memory: MemoryKind, process: Process) -> Recurrence | None:
        workload = owners_workload(memory, process.owner, process.name)
        return workloads.threat(workload, now, process.age_seconds or 0)

    processes = {
        pid: each._replace(ran_out_of_gpu=threat("gpu", each), ran_out_of_ram=threat("host", each))
        for pid, each in snapshot.processes.items()
    }
    relapses = []
    for key, workload in workloads.by_key.items():
        memory, namespace, name, _ = key.split("/", 3)
        if name:
            kind: MemoryKind = "host" if memory == "host" else "gpu"
            relapses.append(Relapse(kind, namespace, name, workload.recurrence))
    return snapshot._replace(processes=processes, relapses=tuple(relapses))


def memory_of(card: Card | None) -> MemoryKind:
    return "gpu" if card else "host"
