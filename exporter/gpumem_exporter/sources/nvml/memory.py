"""Polls one device's memory, and the processes that hold it, between two readings.

Asking for the device's used memory costs about a fiftieth of listing its processes. So the used
memory is polled every second, and the processes are listed only when it has changed, and
less often while it only creeps.
"""

import time
from collections import deque
from typing import Any

import pynvml

from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.readings import MAX_SAMPLES, Context, DeviceReading, Sample

from .direct_calls import ListCalls, PollingCalls, UnknownLayoutError
from .errors import if_offered, is_fatal

_Sizes = dict[int, int | None]  # bytes by PID

_COMPUTE, _GRAPHICS, _MPS = "Compute", "Graphics", "MPSCompute"
_ALL_LISTS_SECONDS = 60  # a process list that was empty is read again after this long
# The driver's own overhead moves a little as processes allocate.
_OVERHEAD_DRIFT_BYTES = 64 * 2**20
_WITHOUT_TOTAL_SECONDS = 4.5  # a device with no memory figures (GB10) is listed every fifth poll
# A list costs most while a process allocates, so growth this small waits for up to five polls.
_CREEP_BYTES, _CREEP_SECONDS = 32 * 2**20, 4.5
# The worker can't answer the exporter during an NVML call, so a slow device is polled less often.
_SLOW_SECONDS, _PAUSE_PER_SLOW_SECOND = 0.5, 10


def uptime() -> float:
    """Return the seconds since boot. This clock is never stepped, and runs during a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _memory(handle: Any) -> Memory | None:
    if new := if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        total, used, free, reserved = new.total, new.used, new.free, new.reserved
        # nvml.h is unclear on whether `used` includes the driver's reserve, but the sum shows it.
        includes_reserve = used + free >= total
        return Memory(total, max(0, used - reserved) if includes_reserve else used, free, reserved)
    if old := if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle):
        return Memory(old.total, old.used, old.free)
    return None


def _merge(lists: list[_Sizes]) -> _Sizes:
    """Merge process lists. Each has a process's whole memory, so sizes are never added."""
    merged = dict(lists[0])
    for sizes in lists[1:]:
        for pid, size in sizes.items():
            known = merged.get(pid)
            merged[pid] = size if known is None else max(known, size or 0)
    return merged


def _unattributed(memory: Memory | None, sizes: _Sizes) -> int | None:
    """Return the used bytes that are charged to no listed process."""
    if memory is None or None in sizes.values():
        return None
    return memory.used - sum(filter(None, sizes.values()))


class MemoryPoller:
    """Reads one device's memory, and keeps the changes that it saw between readings."""

    def __init__(self, card: Card, lists: ListCalls, polling: PollingCalls) -> None:
        self._card, self._lists, self._polling = card, lists, polling
        self._handles: list[Any] = []  # one, or one for each compute instance under MIG
        self._memory: Memory | None = None
        self._steady_record: bytes | None = None  # `_memory` as the driver's raw record
        self._sizes: _Sizes | None = None  # None before the first reading
        self._changes: deque[tuple[float, Memory | None, _Sizes]] = deque(maxlen=MAX_SAMPLES)
        self._just_changed = False
        self._next_poll = self._recorded_at = 0.0
        self.has_new_process = False  # a poll found a process that no reading has had yet
        # The rest is as of the last time that all three process lists were read.
        self._all_listed_at = float("-inf")
        self._kinds_in_use = [_COMPUTE]
        self._mps_clients: set[int] = set()
        self._unattributed: int | None = None

    def read(self, handles: list[Any]) -> DeviceReading:
        """Read the memory and the processes now. Raises NVMLError if the device is lost."""
        self._handles, began, self.has_new_process = handles, uptime(), False
        memory = _memory(handles[0])
        try:
            sizes = self._list_processes(memory, drift=0)
        except UnknownLayoutError:
            problem = "its process records have a layout that we do not know; update the driver"
        except pynvml.NVMLError as error:
            if is_fatal(error):
                raise
            problem = f"listing its processes failed with '{error}'"
        else:
            self._record(began, memory, sizes)
            contexts = (Context(pid, size, pid in self._mps_clients) for pid, size in sizes.items())
            return DeviceReading(self._card, memory=memory, contexts=tuple(contexts))
        self._record(began, memory, None)
        return DeviceReading(self._card, memory=memory, problem=problem)

    def poll(self) -> bool:
        """Record any change in memory. Return whether the slower process lists had to be read.

        An error only leaves the figures unknown; the next `read` reports it.
        """
        began = uptime()
        if began < self._next_poll:
            return False
        memory = sizes = record = None
        # The used memory and the lists are not read at the same instant, so after a change the
        # processes are listed once more.
        if not self._just_changed:
            record = self._polling.memory_record(self._handles[0])
            if record and record == self._steady_record and uptime() - began < _SLOW_SECONDS:
                return False
        try:
            memory = _memory(self._handles[0])
            steady = memory and memory == self._memory and not self._just_changed
            if steady and uptime() - began < _SLOW_SECONDS:
                self._steady_record = record
                return False
            if self._only_creeps(memory) and uptime() - began < _SLOW_SECONDS:
                return False
            # After a MIG reconfiguration, the handle may be another instance's.
            if self._card.parent_uuid and not self._is_same_instance():
                memory = None
            else:
                sizes = self._list_processes(memory, _OVERHEAD_DRIFT_BYTES)
        except (pynvml.NVMLError, UnknownLayoutError):
            pass
        self.has_new_process |= bool(sizes and sizes.keys() - (self._sizes or ()))
        self._record(began, memory, sizes)
        return True

    def samples(self, now: float) -> tuple[Sample, ...]:
        return tuple(Sample(now - at, memory, sizes) for at, memory, sizes in self._changes)

    def forget(self, until: float) -> None:
        while self._changes and self._changes[0][0] <= until:
            self._changes.popleft()

    def _only_creeps(self, memory: Memory | None) -> bool:
        """Return whether the change is small, and follows a recent one."""
        if not (memory and self._memory and self._just_changed):
            return False
        is_recent = uptime() - self._recorded_at < _CREEP_SECONDS
        return is_recent and 0 < memory.used - self._memory.used < _CREEP_BYTES

    def _is_same_instance(self) -> bool:
        try:
            return bool(pynvml.nvmlDeviceGetUUID(self._handles[0]) == self._card.uuid)
        except pynvml.NVMLError:
            return False

    def _record(self, began: float, memory: Memory | None, sizes: _Sizes | None) -> None:
        if sizes is None:  # a failed list does not mean that the processes have exited
            sizes = dict.fromkeys(self._sizes or ())
            self._all_listed_at = float("-inf")
        changed = self._sizes is not None and (memory != self._memory or sizes != self._sizes)
        if changed:
            self._changes.append((began, memory, sizes))
            self._steady_record = None
        self._memory, self._sizes, self._just_changed = memory, sizes, changed
        self._recorded_at, took = began, uptime() - began
        pause = took * _PAUSE_PER_SLOW_SECOND if took >= _SLOW_SECONDS else 0
        self._next_poll = began + max(pause, 0 if memory else _WITHOUT_TOTAL_SECONDS)

    def _list_processes(self, memory: Memory | None, drift: int) -> _Sizes:
        """List the processes. Lists that were empty are skipped while the others add up.

        `drift` is how far the unattributed bytes may move before all lists are read again.
        """
        found = {kind: self._list_of(kind) for kind in self._kinds_in_use}
        sizes = _merge([*found.values()])
        unattributed = _unattributed(memory, sizes)
        if (
            unattributed is not None
            and self._unattributed is not None
            and abs(unattributed - self._unattributed) <= drift
            and sizes.keys() == (self._sizes or {}).keys()
            and uptime() - self._all_listed_at < _ALL_LISTS_SECONDS
        ):
            return sizes
        found |= {kind: self._list_of(kind) for kind in (_GRAPHICS, _MPS) if kind not in found}
        sizes = _merge([*found.values()])
        self._all_listed_at, self._unattributed = uptime(), _unattributed(memory, sizes)
        self._kinds_in_use = [kind for kind in found if found[kind] or kind == _COMPUTE]
        self._mps_clients = set(found[_MPS])
        return sizes

    def _list_of(self, kind: str) -> _Sizes:
        if kind == _COMPUTE:
            return _merge([self._lists.processes(handle, kind) for handle in self._handles])
        lists = (if_offered(self._lists.processes, handle, kind) for handle in self._handles)
        return _merge([sizes or {} for sizes in lists])
