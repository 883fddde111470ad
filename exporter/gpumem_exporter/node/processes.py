"""Follows each process that the driver charges: whose it is, and whether it is an orphan."""

import math
import time
from collections.abc import Collection, Sequence

from gpumem_exporter.config import Config
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.programs import SPAWNED_WORKER
from gpumem_exporter.model.readings import DeviceReading
from gpumem_exporter.model.snapshot import (
    Owner,
    Process,
    ProcessInfo,
    ProcessKey,
    SourceStatus,
    Ties,
)
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.cgroup import Placement
from gpumem_exporter.sources.host.facts import Host, MemoryLimit, Stat
from gpumem_exporter.sources.host.mps import mps_quota
from gpumem_exporter.sources.host.table import Entry, ProcessTable
from gpumem_exporter.sources.kubernetes.pods import Pods

from .cgroups import LimitWatch
from .forks import KeeperSearch, TieFinder
from .orphans import OrphanWatch
from .owners import Identity, Resolver
from .state import FirstLabels, KnownOrphan
from .watchlist import Watchlist

_PROGRAM_REREAD_SECONDS = 60


class TrackedProcess:
    """One process, from its first sighting until neither the driver nor the kernel knows it."""

    def __init__(self, pid: int, orphan_watch: OrphanWatch) -> None:
        self.pid, self.orphan_watch = pid, orphan_watch
        self.cards: Collection[Card] = ()  # the devices on which the driver charges it
        self.entry: Entry | None = None  # None until it has been seen alive
        self.stat: Stat | None = None  # None unless it was read in this round
        self.identity: Identity | None = None
        self.start_time: float | None = None
        self.sightings = self.times_missing = 0
        self.dead = False
        self.keepers: list[Entry] = []  # once it has exited, the forks that keep its memory
        self.saved: KnownOrphan | None = None  # what was known of it before a restart
        # Unlike an owner label, its program's name may change. A dead process keeps its last.
        self.program, self.program_read_at = "", -math.inf
        self.program_command = ""  # the kernel's name at that time, which changes with the title
        self.described: Process | None = None  # in the last round

    @property
    def key(self) -> ProcessKey:
        """Its PID and start time. The latter is -1 if the process could never be read."""
        if self.entry:
            return self.entry.key
        return self.saved.key if self.saved else (self.pid, -1.0)

    @property
    def minors(self) -> list[int | None]:
        return [card.minor for card in self.cards]

    @property
    def resident_bytes(self) -> int | None:
        return self.stat.resident_bytes if self.stat and self.stat.state != "Z" else None


class ProcessTracker:
    """Turns the driver's PIDs into `Process` records, through exits and reused PIDs."""

    def __init__(self, host: Host, accounts: Accounts, pods: Pods, config: Config) -> None:
        self._host = host
        self._table = ProcessTable(host)
        self._limits = LimitWatch(host, config.growth.step_seconds)
        self._grace_seconds = config.orphans.grace_seconds
        allowed = (*config.kubernetes.pod_labels, *config.kubernetes.pod_annotations)
        pods_name_users = any(label == "user" for _, label in allowed)
        self._resolver = Resolver(host, self._table, accounts, pods, pods_name_users)
        self.slurm_steps = self._resolver.steps
        self._watchlist = Watchlist(config.processes.watch, host, self._table)
        self.search = KeeperSearch(host, self._table)
        self._ties = TieFinder(host, self._table)
        self.tracked: dict[int, TrackedProcess] = {}
        self.statuses: list[SourceStatus] = []
        self.saved_labels: dict[ProcessKey, FirstLabels] = {}  # from before a restart
        self.saved_orphans: dict[int, KnownOrphan] = {}  # the same, by PID

    def update(self, readings: Sequence[DeviceReading]) -> dict[int, Process]:
        """Return the processes that are on a GPU or match `processes.watch`, by PID."""
        began = time.monotonic()
        charged: dict[int, list[Card]] = {}
        mps_clients = set()
        for reading in readings:
            for context in reading.contexts or ():
                charged.setdefault(context.pid, []).append(reading.card)
                if context.shares_activity:
                    mps_clients.add(context.pid)
        readable_gpus = {reading.card.gpu for reading in readings if reading.contexts is not None}

        stats = self._table.refresh(charged.keys() | self._watchlist.pids())
        self._watchlist.refresh()
        present = charged.keys() | self._watchlist.pids()
        stats |= self._table.reread(present - stats.keys())
        self.slurm_steps.refresh()

        self._forget(present, readable_gpus)
        self.search.begin(charged)
        tracked = [self._observe(pid, stats, charged.get(pid, ())) for pid in sorted(present)]
        self._detect_reused_pids(tracked)
        self._identify(tracked)
        identities = [process.identity for process in tracked if process.identity]
        self._resolver.fill_in(identities)
        now = self._host.uptime()
        limits = self._limits.read({identity.placement for identity in identities}, now)
        living = {each.pid: each.identity for each in tracked if each.identity and each.stat}
        self._name_programs(living, now)
        programs = {process.pid: process.program for process in tracked}
        ties = self._ties.find(living.values(), charged, programs)
        processes = {
            process.pid: self._describe(process, now, limits, ties, process.pid in mps_clients)
            for process in tracked
            # Most likely it was exiting as we read it, and would leave a nameless series behind.
            if process.identity or process.saved or process.sightings > 1
        }
        if readable_gpus:
            self.saved_orphans = {}
        self.statuses = [
            SourceStatus("proc", time.monotonic() - began, self._host.problem()),
            *self._resolver.statuses(identities),
        ]
        return processes

    def is_alive(self, key: ProcessKey) -> bool:
        process = self.tracked.get(key[0])
        return bool((process and process.key == key) or self._table.get(key))

    def first_labels(self) -> tuple[FirstLabels, ...]:
        """Return the labels to save, so that each process keeps its series after a restart."""
        labels = dict(self.saved_labels)
        for process in self.tracked.values():
            if process.identity:
                key, owner = process.key, process.identity.owner
                labels[key] = FirstLabels(*key, owner.command, owner.job_id, owner.job_name)
        return tuple(labels.values())

    def known_orphans(self) -> tuple[KnownOrphan, ...]:
        """Return what to save, so that an orphan is still one, and its owner's, after a restart."""
        known = dict(self.saved_orphans)
        for process in self.tracked.values():
            watch, last = process.orphan_watch, process.described
            if watch.since and last:
                names = (last.owner, last.info, last.program)
                keepers = tuple(keeper.key for keeper in process.keepers)
                known[process.pid] = KnownOrphan(
                    process.key, watch.since, watch.abandoned, *names, keepers
                )
        return tuple(known.values())

    def _restore(self, process: TrackedProcess, entry: Entry | None) -> None:
        """Apply what was saved of this process, unless its PID is another's by now."""
        saved = self.saved_orphans.get(process.pid)
        if saved and (entry.key == saved.key if entry else "owner_dead" in saved.since):
            process.saved, process.program = saved, saved.program
            process.orphan_watch.restore(saved.since, saved.abandoned)
            if not entry:
                process.dead, process.times_missing = True, 1

    def _track(self, pid: int) -> TrackedProcess:
        return TrackedProcess(pid, OrphanWatch(self._host, self._table, self._grace_seconds))

    def _forget(self, present: Collection[int], readable_gpus: Collection[int]) -> None:
        """Drop ended processes. Labels outlast a driver outage, and a time without any GPU."""
        self.saved_labels = {
            key: labels for key, labels in self.saved_labels.items() if self._table.get(key)
        }
        self.tracked = {
            pid: process
            for pid, process in self.tracked.items()
            if pid in present
            or (process.entry and self._table.get(process.entry.key))
            or any(card.gpu not in readable_gpus for card in process.cards)
        }

    def _observe(
        self, pid: int, stats: dict[int, Stat | None], cards: Collection[Card]
    ) -> TrackedProcess:
        process = self.tracked.get(pid) or self._track(pid)
        entry = self._table.entries.get(pid) if stats.get(pid) else None
        if entry and (process.times_missing or process.entry not in (None, entry)):
            # The PID was reused, but the memory may still be the dead owner's.
            if cards and self._is_still_charged(process, entry):
                entry = None
            else:
                process = self._track(pid)
        self.tracked[pid] = process
        if not process.sightings and pid in stats:
            self._restore(process, entry)
        process.cards = cards
        process.sightings += 1
        process.stat = entry.stat if entry else None
        if entry and not process.entry:
            process.entry, process.start_time = entry, self._host.wall_time(entry.stat.started)
        if not entry and pid in stats:
            process.times_missing += 1
        return process

    def _is_still_charged(self, process: TrackedProcess, successor: Entry) -> bool:
        """Return whether a reused PID's memory is still its dead owner's, not the successor's."""
        if any(self._table.get(keeper.key) for keeper in process.keepers):
            return True
        if process.dead:
            return not self.search.has_a_gpu_open(successor)
        return bool(process.entry and self.search.descendants(process.key, process.minors))

    def _detect_reused_pids(self, tracked: list[TrackedProcess]) -> None:
        """Mark as dead each owner whose PID was reused before we first saw it."""
        new = {
            process.entry: process.minors
            for process in tracked
            if process.entry and process.cards and process.sightings == 1
        }
        for entry in self.search.successors(new) if new else ():
            process = self.tracked[entry.pid]
            process.entry = process.stat = process.start_time = None
            process.dead, process.times_missing = True, 1

    def _identify(self, tracked: list[TrackedProcess]) -> None:
        unnamed = [each.entry for each in tracked if each.entry and each.stat and not each.identity]
        for pid, identity in self._resolver.identify(unnamed).items():
            self.tracked[pid].identity = identity
            if names := self.saved_labels.pop(identity.entry.key, None):
                identity.restore_labels(names)
        for process in tracked:
            is_zombie = process.stat is not None and process.stat.state == "Z"
            # Missing once is an ordinary exit between the driver's answer and ours.
            if process.times_missing > 1 or (is_zombie and process.cards):
                self._find_keepers(process)

    def _find_keepers(self, process: TrackedProcess) -> None:
        process.keepers = self.search.descendants(process.key, process.minors) or self._strays(
            process
        )
        if process.saved and not process.keepers:  # their descent was seen before the restart
            keepers = filter(None, map(self._table.get, process.saved.keepers))
            process.keepers = [
                each for each in keepers if self.search.may_keep(each, process.minors)
            ]
        if process.times_missing:
            # In a PID namespace of our own, a PID that we never saw may live outside it.
            process.dead |= bool(
                process.entry or process.keepers or self._host.in_host_pid_namespace
            )
        if not process.identity and (forks := self._of_one_owner(process.keepers, None)):
            process.identity = forks[0]
            process.identity.owner = forks[0].owner._replace(pid=process.pid)

    def _strays(self, process: TrackedProcess) -> list[Entry]:
        # A fork is no older than the process that it was forked from.
        _, started = process.key
        strays = [
            fork for fork in self.search.strays(process.minors) if fork.stat.started >= started
        ]
        return [stray.entry for stray in self._of_one_owner(strays, process.identity)]

    def _of_one_owner(self, entries: list[Entry], owner: Identity | None) -> list[Identity]:
        """Identify those with the owner's user and cgroup. Without an owner, all must agree."""
        found = list(self._resolver.identify(entries).values())
        if owner:
            return [
                each for each in found if (each.uid, each.placement) == (owner.uid, owner.placement)
            ]
        return found if len({(each.uid, each.placement) for each in found}) == 1 else []

    def _name_programs(self, living: Collection[int], now: float) -> None:
        """Read each program's name once a minute, and at once if the kernel's name has changed."""
        due = {}
        for process in (self.tracked[pid] for pid in living):
            is_stale = now - process.program_read_at >= _PROGRAM_REREAD_SECONDS
            entry = process.entry
            if entry and (is_stale or process.program_command != entry.stat.command):
                due[process.pid] = entry
        names = self._host.programs(due)
        spawned = [due[pid] for pid, name in names.items() if name == SPAWNED_WORKER]
        parents = self._host.programs({entry.first_parent for entry in spawned})
        for entry in spawned:
            if not entry.adopted_by and (parent := parents.get(entry.first_parent)):
                names[entry.pid] = f"{parent} worker"
        for pid, name in names.items():
            process = self.tracked[pid]
            process.program, process.program_read_at = name, now
            process.program_command = due[pid].stat.command

    def _describe(
        self,
        process: TrackedProcess,
        now: float,
        limits: dict[Placement, MemoryLimit],
        ties: dict[int, Ties],
        is_mps_client: bool,
    ) -> Process:
        identity, stat, entry = process.identity, process.stat, process.entry
        job_running = self._resolver.job_is_running(identity) if identity else None
        reason, abandoned = None, False
        if process.cards:
            reason, abandoned = process.orphan_watch.update(
                entry if stat else None, identity, process.dead, job_running, now
            )
        resident, limit = process.resident_bytes, None
        if identity and resident is not None:
            limit = limits.get(identity.placement, identity.container_limit)
        keepers = process.keepers if reason in ("owner_dead", "zombie") else ()
        # An orphan's pod, job or own process may be gone, and with them the source of its labels.
        saved = process.saved
        is_readable = identity and stat and (identity.owner.pod or not (saved and saved.owner.pod))
        known = identity if is_readable else saved or identity
        quota = identity.gpu_quota if identity else None
        if identity and is_mps_client:
            quota = quota or mps_quota(identity.mps_limits, process.cards)
        process.described = Process(
            owner=known.owner if known else Owner(process.pid),
            info=known.info if known else ProcessInfo(),
            parent_pid=stat.parent if stat else None,
            start_time=process.start_time,
            age_seconds=now - entry.stat.started if entry else None,
            stopped=stat.state in "Tt" if stat else None,
            orphan_reason=reason,
            abandoned=abandoned,
            keeper_pids=tuple(sorted(keeper.pid for keeper in keepers)) if keepers else (),
            host_memory_bytes=resident,
            host_limit_bytes=limit.limit if limit else None,
            host_headroom_bytes=limit.headroom if limit else None,
            job_running=job_running,
            gpu_quota=quota,
            program=process.program,
            container_pid=identity.container_pid if identity and stat else None,
            ties=ties.get(process.pid)
            or Ties(fork_is_stopped=any(keeper.stat.state in "Tt" for keeper in keepers)),
        )
        return process.described
