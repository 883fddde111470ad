"""The measurements of a command's processes, kept in bounded memory."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from gpumem_exporter.analysis.oom.causes import Neighbour
from gpumem_exporter.analysis.oom.exits import Demand
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.native import MEMORY_KINDS, Trace
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.source_code import Excerpt

Point = tuple[float, int]  # seconds, bytes

MAX_EXCERPTS = 1000  # for each process

_MAX_POINTS = 8000
_RECENT_SAMPLES = 100
_LAST_SECONDS = 3
# A pool counts unmapped memory if it exceeds the driver's figure in so many samples in a row.
_SAMPLES_ABOVE_DRIVER = 10
_MAX_UNPROBED = 100
_FRESH_SECONDS = 2  # a reading of the driver says nothing of a failure that is further away
_MAX_WORKER_RETAINERS = 16
_MAX_TRACES = 200


class Curve:
    """Bytes over time, in a bounded number of points.

    When the curve is full, its older half is thinned to its lowest points, where a leak shows.
    """

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.peak = 0

    def add(self, seconds: float, value: int) -> None:
        if self.points and seconds <= self.points[-1][0]:
            return
        self.points.append((seconds, value))
        self.peak = max(self.peak, value)
        if len(self.points) >= _MAX_POINTS:
            self._thin()

    def at(self, seconds: float) -> int:
        """Return the last value up to that time, or 0 before the first."""
        index = bisect_right(self.points, seconds, key=itemgetter(0))
        return self.points[index - 1][1] if index else 0

    def floor(self, seconds: float, span: float = 1) -> int:
        """Return the lowest value in the `span` seconds up to that time."""
        recent = (value for at, value in self.points if seconds - span <= at <= seconds)
        return min(recent, default=self.at(seconds))

    def _thin(self) -> None:
        """Thin by time, not by count, so that the oldest hours keep their share of points."""
        old, new = self.points[: _MAX_POINTS // 2], self.points[_MAX_POINTS // 2 :]
        width = (old[-1][0] - old[0][0]) / (_MAX_POINTS // 4)
        lowest: dict[int, Point] = {}
        for point in old:
            slot = int((point[0] - old[0][0]) / width)
            lowest[slot] = min(lowest.get(slot, point), point, key=itemgetter(1))
        self.points = [*lowest.values(), *new]


class DeviceSample(NamedTuple):
    """One reading of a device's memory, with every process that holds some."""

    time: float
    card: Card
    memory: Memory | None
    holders: tuple[Neighbour, ...]

    @property
    def free_bytes(self) -> float:
        return self.memory.free if self.memory else math.inf

    def used_by(self, pid: int) -> int | None:
        return next((holder.used_bytes for holder in self.holders if holder.pid == pid), None)


class HostSample(NamedTuple):
    """One reading of the host RAM of the command's processes."""

    time: float
    resident: Mapping[int, int]  # by PID: its anonymous and shared memory, without file pages
    private: Mapping[int, int]  # by PID: the part that it does not share, as a fork does
    kernel_kills: int | None  # a running count of the machine's out-of-memory kills
    limit_bytes: int | None  # of the command's cgroup


class LostProcess(NamedTuple):
    """A process that was gone at a reading of host RAM, with its size at the reading before."""

    time: float
    pid: int
    held_bytes: int
    limit_bytes: int | None
    killed_by_kernel: bool | None  # None if the kernel's count can't be read


class MissingProbe(NamedTuple):
    """Why a process has no probe record."""

    reason: str
    expected: bool = False  # it is not Python, or the user turned the probe off
    uses_cuda: bool = False  # it has loaded the CUDA driver's library


@dataclass
class PoolHistory:
    """All that was measured of one framework's pool on one device."""

    last: Pool
    live: Curve = field(default_factory=Curve)
    reserved: Curve = field(default_factory=Curve)
    peak: Curve = field(default_factory=Curve)  # the highest live bytes so far
    allocations: Curve = field(default_factory=Curve)  # a running count: a measure of work done
    sites: deque[tuple[float, tuple[Site, ...]]] = field(default_factory=lambda: deque(maxlen=200))


@dataclass
class ProcessHistory:
    """All that was measured of one process."""

    pid: int
    command: str
    parent: int | None = None
    ended_at: float | None = None
    record: Record | None = None
    missing_probe: MissingProbe | None = None
    first_failure_at: float | None = None
    excerpts: dict[tuple[str, int], Excerpt] = field(default_factory=dict)  # by file and line
    pools: dict[tuple[str, int], PoolHistory] = field(default_factory=dict)
    # Its workers are its descendants that use no GPU, such as a data loader's.
    host: Curve = field(default_factory=Curve)  # its host RAM with theirs
    workers_host: Curve = field(default_factory=Curve)
    workers_retainers: dict[str, Retainer] = field(default_factory=dict)  # by path; the largest
    lost: LostProcess | None = None  # it or a worker: the kernel's victim, else the last to exit
    traces: list[Trace] = field(default_factory=list)  # thinned as they age
    # Its outstanding native memory outside the pools, by kind and device.
    traced: dict[tuple[str, str], Curve] = field(default_factory=lambda: defaultdict(Curve))
    # These are by the device's UUID.
    driver: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    outside_pools: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    demand: dict[str, Demand] = field(default_factory=lambda: defaultdict(Demand))
    at_failure: dict[str, DeviceSample] = field(default_factory=dict)
    samples_above_driver: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    # Of its last seconds, on any device.
    last_samples: deque[DeviceSample] = field(default_factory=deque)

    @property
    def used_gpu(self) -> bool:
        return bool(self.driver or self.pools or self.first_failure_at or self.traced)

    @property
    def failure(self) -> FailedAllocation | None:
        return self.record.failure if self.record else None

    @property
    def retainers(self) -> tuple[Retainer, ...]:
        return self.record.retainers if self.record else ()

    @property
    def loaded_at(self) -> float:
        """When it last loaded a model, which grows just as a leak does."""
        return max((pool.last.loaded_at or 0 for pool in self.pools.values()), default=0)

    def work_until(self, time: float) -> int:
        """Return the number of allocations so far. Unlike the clock, it stops with the load."""
        return sum(pool.allocations.at(time) for pool in self.pools.values())

    @property
    def may_use_cuda(self) -> bool:
        """For a process with no figures: it has loaded CUDA, or a framework that can't be read."""
        if self.missing_probe:
            return self.missing_probe.uses_cuda
        return bool(self.record and self.record.notes)

    def counts_unmapped_memory(self, uuid: str) -> bool:
        """Return whether its pools have counted memory that the driver says it did not hold."""
        return self.samples_above_driver.get(uuid, 0) >= _SAMPLES_ABOVE_DRIVER

    def pools_on(self, uuid: str) -> list[PoolHistory]:
        here = self.record.pools_on(uuid, only_gpu=len(self.driver) == 1) if self.record else ()
        return [self.pools[pool.framework, pool.device] for pool in here]

    def reserved_on(self, uuid: str) -> int | None:
        """Return its pools' reserved bytes on a device, or None if a pool does not report them."""
        sizes = [pool.last.reserved_bytes for pool in self.pools_on(uuid)]
        return None if not sizes or None in sizes else sum(filter(None, sizes))


class RunHistory:
    """All that was measured during one run."""

    def __init__(self, started_at: float) -> None:
        self.started_at = started_at
        self.processes: list[ProcessHistory] = []  # those that used a GPU
        self.cards: dict[str, Card] = {}  # by UUID
        self.total_bytes: dict[str, int] = {}  # by UUID
        self.card_used: dict[str, Curve] = defaultdict(Curve)  # by UUID
        self.driver_problem = ""
        self.watch_problem = ""  # why `run` itself stopped watching
        self.tracer_problem = ""  # why native allocations were not traced
        self.probe_errors: dict[int, str] = {}  # by PID: why its probe did not start, or stopped
        self.kernel_victims: deque[tuple[str, LostProcess]] = deque(maxlen=3)  # with the command
        self._host_samples: deque[HostSample] = deque(maxlen=2)
        self._in_last_host_sample: dict[int, tuple[str, ProcessHistory | None]] = {}
        self._ended_unprobed: list[ProcessHistory] = []
        self._running: dict[int, ProcessHistory] = {}
        self._recent_samples: deque[DeviceSample] = deque(maxlen=_RECENT_SAMPLES)

    @property
    def listed_by_driver(self) -> bool:
        """Whether the driver uses our PIDs. If so, a process that it never listed used no GPU."""
        return any(process.driver for process in self.processes)

    def started(self, pid: int, command: str, parent: int | None = None) -> ProcessHistory:
        """Add a process, or change the command of one that is running."""
        process = self._running.setdefault(pid, ProcessHistory(pid, command, parent))
        process.command = command
        return process

    def ended(self, pid: int, now: float) -> None:
        process = self._running.pop(pid)
        process.ended_at = now
        if _is_unprobed(process):
            self._ended_unprobed = _cuda_first([*self._ended_unprobed, process])[:_MAX_UNPROBED]

    def keep_only(self, pid: int) -> ProcessHistory:
        """List this process alone, whether or not it was seen to use a GPU."""
        known = (*self.processes, *self._running.values(), *self._ended_unprobed)
        ended = ProcessHistory(pid, "", ended_at=self.started_at)
        self.processes = [next((each for each in known if each.pid == pid), ended)]
        return self.processes[0]

    def unprobed(self) -> list[ProcessHistory]:
        """Return the processes whose probe failed, and which the driver did not list either."""
        return _cuda_first([*self._ended_unprobed, *filter(_is_unprobed, self._running.values())])

    def add_samples(self, samples: Iterable[DeviceSample]) -> None:
        for sample in samples:
            self._recent_samples.append(sample)
            self.cards[sample.card.uuid] = sample.card
            if sample.memory:
                self.total_bytes[sample.card.uuid] = sample.memory.total
                self.card_used[sample.card.uuid].add(sample.time, sample.memory.used)
            for holder in sample.holders:
                if process := self._running.get(holder.pid):
                    self._keep(process)
                    process.driver[sample.card.uuid].add(sample.time, holder.used_bytes)
                    demand = process.demand[sample.card.uuid]
                    demand.add(sample.time, holder.used_bytes, sample.memory)
                    process.last_samples.append(sample)
                    while process.last_samples[0].time < sample.time - _LAST_SECONDS:
                        process.last_samples.popleft()
                    self._update_at_failure(process, sample)

    @staticmethod
    def _update_at_failure(process: ProcessHistory, sample: DeviceSample) -> None:
        """Prefer a reading from just after a failure if it is fuller than the one before."""
        failure = process.failure
        if failure and sample.memory and sample.time - failure.time <= _FRESH_SECONDS:
            known = process.at_failure.get(sample.card.uuid)
            if not known or sample.free_bytes < known.free_bytes:
                process.at_failure[sample.card.uuid] = sample

    def add_host_sample(self, sample: HostSample) -> None:
        """Add each process's RAM to that of the GPU process that it is, or that it works for."""
        self._note_losses(sample)
        owners = {pid: self._gpu_process_of(pid) for pid in sample.resident if pid in self._running}
        of_workers: dict[int, int] = defaultdict(int)
        for pid, owner in owners.items():
            if owner and owner.pid != pid:
                of_workers[owner.pid] += sample.private[pid]
        for pid, owner in owners.items():
            if owner and owner.pid == pid:
                owner.host.add(sample.time, sample.resident[pid] + of_workers[pid])
                owner.workers_host.add(sample.time, of_workers[pid])
        self._host_samples.append(sample)
        self._in_last_host_sample = {
            pid: (self._running[pid].command, owner) for pid, owner in owners.items()
        }

    def _note_losses(self, sample: HostSample) -> None:
        """Note the largest process that is gone. The kernel counts a kill before the exit."""
        if not (gone := self._in_last_host_sample.keys() - sample.resident.keys()):
            return
        earlier, last = self._host_samples[0], self._host_samples[-1]
        pid = max(gone, key=last.resident.__getitem__)
        killed = None
        if sample.kernel_kills is not None and earlier.kernel_kills is not None:
            killed = sample.kernel_kills > earlier.kernel_kills
        lost = LostProcess(sample.time, pid, last.resident[pid], last.limit_bytes, killed)
        command, owner = self._in_last_host_sample[pid]
        if killed:  # so that this kill is not counted again for the next exit
            self._host_samples.clear()
            self.kernel_victims.append((command, lost))
        if owner and (killed or not (owner.lost and owner.lost.killed_by_kernel)):
            owner.lost = lost

    def _gpu_process_of(self, pid: int) -> ProcessHistory | None:
        """Return the process itself or its nearest ancestor that uses a GPU."""
        process = self._running.get(pid)
        for _ in self._running:  # a reused PID can make a loop of parents
            if not process or process.used_gpu:
                return process
            process = self._running.get(process.parent or 0)
        return None

    def add_trace(self, pid: int, trace: Trace) -> None:
        process = self._running[pid]
        for each in trace.outstanding:
            place = each.kind, each.gpu_uuid
            if each.kind in MEMORY_KINDS and (each.bytes or place in process.traced):
                self._keep(process)
                process.traced[place].add(trace.time, each.bytes)
        if len(process.traces) >= _MAX_TRACES:
            del process.traces[1 : _MAX_TRACES // 2 : 2]
        process.traces.append(trace)

    def add_record(self, pid: int, record: Record) -> None:
        process = self._running[pid]
        before, earlier_failure = process.record, process.failure
        reserved_before = {uuid: process.reserved_on(uuid) for uuid in process.driver}
        process.record = record
        if record.pools or record.failure:
            self._keep(process)
        elif record.retainers and (owner := self._gpu_process_of(pid)) and owner is not process:
            self._add_workers_retainers(owner, record.retainers)
        for pool in record.pools:
            self._add_pool(process, record.time, pool)
        for uuid, reserved in reserved_before.items():
            # The driver and the probe are read at different moments, so their figures can be
            # compared only while the pools' size does not change.
            if before and reserved is not None and reserved == process.reserved_on(uuid):
                for seconds, used in process.driver[uuid].points[-10:]:
                    if before.time <= seconds <= record.time:
                        self._compare_with_driver(process, uuid, seconds, used - reserved)
        for file, line, source, cell in record.cell_lines:
            if len(process.excerpts) < MAX_EXCERPTS:
                process.excerpts[file, line] = Excerpt({line: source}, cell=cell)
        failure = record.failure
        if failure and not (earlier_failure and earlier_failure.time == failure.time):
            process.first_failure_at = process.first_failure_at or failure.time
            nearest_last = sorted(
                self._recent_samples, key=lambda sample: -abs(sample.time - failure.time)
            )
            process.at_failure = {
                sample.card.uuid: sample
                for sample in nearest_last
                if abs(sample.time - failure.time) <= _FRESH_SECONDS
            }

    @staticmethod
    def _add_workers_retainers(owner: ProcessHistory, retainers: Iterable[Retainer]) -> None:
        known = owner.workers_retainers
        for retainer in retainers:
            before = known.get(retainer.path)
            has_room = before or len(known) < _MAX_WORKER_RETAINERS
            if has_room and retainer.growth_bytes > (before.growth_bytes if before else 0):
                known[retainer.path] = retainer

    @staticmethod
    def _compare_with_driver(process: ProcessHistory, uuid: str, now: float, outside: int) -> None:
        if outside < 0:
            process.samples_above_driver[uuid] += 1
            return
        process.outside_pools[uuid].add(now, outside)
        if not process.counts_unmapped_memory(uuid):
            process.samples_above_driver[uuid] = 0

    def _keep(self, process: ProcessHistory) -> None:
        """List a process at its first use of a GPU. A build can start thousands that use none."""
        if not process.used_gpu:
            self.processes.append(process)

    def _add_pool(self, process: ProcessHistory, now: float, pool: Pool) -> None:
        history = process.pools.setdefault((pool.framework, pool.device), PoolHistory(pool))
        history.last = pool
        for seconds, live_bytes in pool.samples or [(now, pool.lowest_bytes)]:
            history.live.add(seconds, live_bytes)
        history.peak.add(now, pool.peak_bytes)
        history.allocations.add(now, pool.allocations)
        if pool.reserved_bytes is not None:
            history.reserved.add(now, pool.reserved_bytes)
        if pool.sites and not (history.sites and history.sites[-1][1] == pool.sites):
            history.sites.append((now, pool.sites))


def _is_unprobed(process: ProcessHistory) -> bool:
    if process.used_gpu:
        return False
    if process.missing_probe:
        return not process.missing_probe.expected
    return bool(process.record and process.record.notes)


def _cuda_first(processes: list[ProcessHistory]) -> list[ProcessHistory]:
    return sorted(processes, key=lambda process: not process.may_use_cuda)
