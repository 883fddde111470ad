"""Feeds each snapshot to the leak detector, and adds its findings and the time left."""

import math
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from gpumem_exporter.analysis.findings.workloads import MemoryKind, Workloads, owners_workload
from gpumem_exporter.analysis.growth.history import History, Past
from gpumem_exporter.analysis.growth.outlook import Holder, Holders, Kind, Limit, Observation
from gpumem_exporter.analysis.growth.pools import add_pools, grows_outside_pools, process_outlook
from gpumem_exporter.model.growth import Outlook
from gpumem_exporter.model.hardware import MemorySample
from gpumem_exporter.model.snapshot import (
    Cgroup,
    CgroupPart,
    Device,
    Holding,
    Owner,
    Process,
    ProcessKey,
    Snapshot,
    Workers,
)

_MIN_UNCHARGED_BYTES = 512 * 2**20  # less may be the driver's own
# A quiet process whose RAM moved this much, this recently, is taken to be loading a model.
_LOADING_BYTES, _LOADING_SECONDS = 64 * 2**20, 120
_ABSENT_CGROUP_STEPS = 10  # a job may go this long without a process on a GPU

_RamJumps = dict[ProcessKey, tuple[int, float]]  # a process's RAM, and when that last jumped


@lru_cache(maxsize=4096)
def _name(*parts: object) -> str:
    """Return a short, stable ID for a limit, which becomes part of a label."""
    return f"{zlib.crc32(repr(parts).encode(errors='replace')):08x}"


def _is_growing(outlook: Outlook | None) -> bool:
    return outlook is not None and outlook.finding.trend == "growing"


def _unless_steady(outlook: Outlook | None) -> Outlook | None:
    """Drop a steady holder's outlook, unless its memory is full: a leak may have stopped there."""
    if not outlook:
        return None
    is_full = outlook.spare_bytes is not None or outlook.pool_spare_bytes is not None
    return outlook if is_full or outlook.finding.trend != "steady" else None


def _own_quota(process: Process) -> int:
    """Return the bytes of a quota that applies to the process alone, or 0."""
    quota = process.gpu_quota
    return quota.bytes if quota and quota.is_per_process else 0


class _Observer:
    """Turns one snapshot into the detector's `Observation`: each holder, with its limits."""

    def __init__(
        self, snapshot: Snapshot, keys: Mapping[int, ProcessKey], now: float, node: str
    ) -> None:
        self._snapshot, self._keys, self._node = snapshot, keys, node
        self.observation = Observation(now)
        self.ram_jumps: _RamJumps = {}
        self.workers: dict[str, dict[Holder, Owner]] = {}  # by UUID: each group, with one owner
        self._ram: tuple[Limit, ...] = ()
        if memory := snapshot.host_memory:
            self._ram = (Limit.of(f"node-{node}", memory.available, memory.total, is_ram=True),)

    def add_earlier_lives(self, workloads: Workloads) -> None:
        """Add how long each holder's workload lasted, if it leaked until it ran out."""
        snapshot, keys, lives = self._snapshot, self._keys, self.observation.earlier_lives
        holders: list[tuple[MemoryKind, int, tuple[object, ...]]] = [
            ("gpu", holding.pid, (device.card.uuid, *keys[holding.pid]))
            for device in snapshot.devices
            for holding in device.holdings or ()
        ]
        holders += [("host", pid, keys[pid]) for pid in snapshot.processes]
        for memory, pid, key in holders:
            process = snapshot.processes[pid]
            workload = owners_workload(memory, process.owner, process.name)
            threat = workloads.threat(workload, self.observation.time, process.age_seconds or 0)
            if threat and threat.leaked:
                lives[memory, key] = threat.life_seconds
        for cgroup in snapshot.cgroups:
            if life := lives.get(("host", keys[cgroup.owner.pid])):
                lives["cgroup", (cgroup.id,)] = life

    def add_host_ram(self, earlier_jumps: _RamJumps) -> None:
        """Add each process's RAM, and each cgroup's under the limits of its oldest process."""
        observation, keys = self.observation, self._keys
        for pid, process in self._snapshot.processes.items():
            if (size := process.host_memory_bytes) is None:
                continue
            earlier, jumped_at = earlier_jumps.get(keys[pid], (size, -math.inf))
            jumped = abs(size - earlier) >= _LOADING_BYTES
            self.ram_jumps[keys[pid]] = (size, observation.time if jumped else jumped_at)
            limits = self._ram
            if (headroom := process.host_headroom_bytes) is not None:
                total = process.host_limit_bytes
                group = (process.owner.worker_group, process.info.systemd_unit, total)
                name = f"cgroup-{_name(self._node, group)}"
                limits += (Limit.of(name, headroom, total or 0, is_ram=True),)
            observation.add(("host", keys[pid]), size, limits)
        for cgroup in self._snapshot.cgroups:
            holder: Holder = ("cgroup", (cgroup.id,))
            limits = observation.limits["host", keys[cgroup.owner.pid]]
            observation.add(holder, cgroup.held_bytes, limits)
            observation.members[holder] = [("host", keys[pid]) for pid in cgroup.pids]
            observation.shared[holder] = cgroup.shared_bytes

    def add_device(self, device: Device, samples: Sequence[MemorySample]) -> None:
        observation, processes = self.observation, self._snapshot.processes
        uuid, memory = device.card.uuid, device.memory
        # A GPU with no memory of its own, such as a GB10, uses the node's.
        shared = (Limit.of_gpu(uuid, memory.free, memory.total),) if memory else self._ram
        groups: dict[tuple[str, ...], list[Holding]] = {}
        for holding in device.holdings or ():
            if holding.used_bytes is not None:
                groups.setdefault(processes[holding.pid].owner.worker_group, []).append(holding)
        owners = self.workers[uuid] = {}
        charged = 0
        for group, holdings in groups.items():
            process, limits = processes[holdings[0].pid], shared
            together = sum(holding.used_bytes or 0 for holding in holdings)
            charged += together
            quota = process.gpu_quota_bytes(memory.total if memory else None)
            if quota and not _own_quota(process):
                limits += (Limit.of(f"quota-{_name(uuid, group)}", quota - together, quota),)
            for holding in holdings:
                self._add_process(uuid, holding, limits, samples)
            if len(holdings) > 1 and process.owner.user:
                holder: Holder = ("workers", (uuid, *group))
                observation.add(holder, together, limits)
                observation.workers[holder], owners[holder] = len(holdings), process.owner
        # On coherent memory the remainder is the OS's, which gives it back on demand.
        if memory and memory.used - charged > _MIN_UNCHARGED_BYTES and not device.card.coherent:
            observation.add(("device", (uuid,)), memory.used - charged, shared)

    def _add_process(
        self,
        uuid: str,
        holding: Holding,
        limits: tuple[Limit, ...],
        samples: Sequence[MemorySample],
    ) -> None:
        observation, key, used = self.observation, self._keys[holding.pid], holding.used_bytes or 0
        holder: Holder = ("gpu", (uuid, *key))
        if own := _own_quota(self._snapshot.processes[holding.pid]):
            limits += (Limit.of(f"quota-{_name(uuid, key)}", own - used, own),)
        observation.add(holder, used, limits)
        sizes = [sample.used_bytes.get(holding.pid) for sample in samples]
        if sizes.count(used) < len(sizes):
            observation.earlier[holder] = [
                (sample.time, size) for sample, size in zip(samples, sizes, strict=True) if size
            ]
        # Weights pass through host RAM on their way to a GPU that does no work yet.
        _, jumped_at = self.ram_jumps.get(key, (0, -math.inf))
        is_loading = holding.quiet_seconds and observation.time - jumped_at < _LOADING_SECONDS
        if is_loading or any(pool.loaded_at for pool in holding.pools):
            observation.loading.add(holder)
        if holding.pools:
            add_pools(observation, (uuid, *key), holding.pools, f"pool-{_name(uuid, key)}")


class LeakTracker:
    """Follows the growth of every holder on a node. `Holders` explains the kinds of holder."""

    def __init__(self, step_seconds: float, boot_id: str) -> None:
        self.holders = Holders(step_seconds)
        self._node = _name(boot_id)
        self._devices_that_grew: set[str] = set()
        self._ram_jumps: _RamJumps = {}
        self._keys: Mapping[int, ProcessKey] = {}
        self._cgroups: dict[str, tuple[int, float]] = {}  # by ID: its owner's PID, and when seen
        self._now = 0.0
        self._observing = threading.Lock()  # separate, so no graph waits for a slow driver

    def update(
        self,
        snapshot: Snapshot,
        keys: Mapping[int, ProcessKey],
        now: float,
        samples: Mapping[str, list[MemorySample]] = {},
        workloads: Workloads | None = None,
    ) -> Snapshot:
        """Return the snapshot with its outlooks.

        `keys` has each PID's process key. `samples` has each device's samples since the previous
        snapshot, by UUID. `workloads` has those that ran out of memory before.
        """
        observer = _Observer(snapshot, keys, now, self._node)
        if workloads and workloads.by_key:
            observer.add_earlier_lives(workloads)
        observer.add_host_ram(self._ram_jumps)
        for device in snapshot.devices:
            observer.add_device(device, samples.get(device.card.uuid, ()))
        observation, self._ram_jumps = observer.observation, observer.ram_jumps
        self._forget_absent_cgroups(snapshot, now)
        with self._observing:
            outlooks, self._keys, self._now = self.holders.observe(observation), keys, now
        return snapshot._replace(
            devices=tuple(
                self._with_outlooks(each, observer, outlooks) for each in snapshot.devices
            ),
            processes={
                pid: process._replace(host_outlook=outlook)
                if (outlook := _unless_steady(outlooks.get(("host", keys[pid]))))
                else process
                for pid, process in snapshot.processes.items()
            },
            cgroups=tuple(
                self._cgroup_outlook(each, observation, outlooks) for each in snapshot.cgroups
            ),
            followed_holders=len(outlooks),
        )

    def past(self, kind: Kind, uuid: str, owner: Owner, seconds: float) -> Past:
        """Return a holder's last `seconds`, up to the latest snapshot. Any thread may ask."""
        with self._observing:
            process = self._keys.get(owner.pid, ())
            keys = {"host": process, "workers": (uuid, *owner.worker_group), "device": (uuid,)}
            keys["cgroup"] = tuple(id for id, (pid, _) in self._cgroups.items() if pid == owner.pid)
            detector = self.holders.detectors.get((kind, keys.get(kind, (uuid, *process))))
            return detector.history.past(self._now, seconds) if detector else Past([], [])

    def history_behind(self, holding: Holding, uuid: str, key: ProcessKey) -> History | None:
        """Return a growing process's history: that of its live bytes, if it is they that grow."""
        if not _is_growing(holding.outlook):
            return None
        kind = "pool" if holding.pools and not holding.grows_outside_pools else "gpu"
        detector = self.holders.detectors.get((kind, (uuid, *key)))
        return detector.history if detector else None

    def history_on(self, uuid: str, key: ProcessKey) -> History | None:
        """Return the history of what the driver charges to a process."""
        detector = self.holders.detectors.get(("gpu", (uuid, *key)))
        return detector.history if detector else None

    def forget_the_ended(self, is_alive: Callable[[ProcessKey], bool]) -> int:
        """Drop the histories of ended processes, and return the number of those processes."""
        ended = set()
        # Only the key of a single process's holder ends in numbers: its PID and start time.
        for name, key in list(self.holders.detectors):
            if isinstance(key, tuple) and not isinstance(key[-1], str) and not is_alive(key[-2:]):
                self.holders.forget((name, key))
                ended.add(key[-2:])
        return len(ended)

    def _forget_absent_cgroups(self, snapshot: Snapshot, now: float) -> None:
        known = self._cgroups | {each.id: (each.owner.pid, now) for each in snapshot.cgroups}
        oldest = now - _ABSENT_CGROUP_STEPS * self.holders.step_seconds
        for name in [name for name, (_, at) in known.items() if at < oldest and snapshot.devices]:
            del known[name]
            for each in {("cgroup", (name,)), ("shared", (name,))} & self.holders.detectors.keys():
                self.holders.forget(each)
        self._cgroups = known

    def _cgroup_outlook(
        self, cgroup: Cgroup, observation: Observation, outlooks: Mapping[Holder, Outlook]
    ) -> Cgroup:
        holder: Holder = ("cgroup", (cgroup.id,))
        if not (outlook := _unless_steady(outlooks[holder])):
            return cgroup
        if not _is_growing(outlook):
            return cgroup._replace(outlook=outlook)
        whole, shared, own = (
            self.holders.rate(holders, outlook.finding.seconds)
            for holders in ([holder], [("shared", holder[1])], observation.members[holder])
        )
        rates: dict[CgroupPart, float] = {
            "shared_memory": shared,
            "gpu_processes": own,
            "other_processes": whole - shared - own,
        }
        return cgroup._replace(outlook=outlook, grows_in=max(rates, key=rates.__getitem__))

    def _with_outlooks(
        self, device: Device, observer: _Observer, outlooks: Mapping[Holder, Outlook]
    ) -> Device:
        uuid = device.card.uuid
        uncharged = outlooks.get(("device", (uuid,)))
        if _is_growing(uncharged):
            self._devices_that_grew.add(uuid)
        elif not uncharged:
            self._devices_that_grew.discard(uuid)
        is_full = uncharged is not None and uncharged.spare_bytes is not None
        holdings = []
        for holding in device.holdings or ():
            key = (uuid, *self._keys[holding.pid])
            if outlook := _unless_steady(process_outlook(key, outlooks)):
                outside = grows_outside_pools(key, outlooks, self.holders)
                holding = holding._replace(outlook=outlook, grows_outside_pools=outside)
            holdings.append(holding)
        return device._replace(
            holdings=device.holdings and tuple(holdings),
            workers=tuple(
                Workers(owner, observer.observation.workers[holder], outlooks[holder])
                for holder, owner in observer.workers[uuid].items()
            ),
            uncharged=uncharged if uuid in self._devices_that_grew or is_full else None,
        )
