"""Judges whether a process that has exited ran out of GPU memory or of host RAM.

The exporter sees no error, and an exit status only in a pod. Without a probe, it infers a GPU's
failure from a device that was full just as the process wanted more. `run` goes by the same rule.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpumem_exporter.analysis.growth import Detector
from gpumem_exporter.analysis.growth.extent import whole_growth
from gpumem_exporter.analysis.growth.history import History
from gpumem_exporter.model.endings import Ending
from gpumem_exporter.model.growth import Finding
from gpumem_exporter.model.hardware import Card, Memory, MemorySample
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.snapshot import Holding, Process

from .causes import Circumstances, Explanation, Neighbour, card_was_full, died_of_memory, explain

_TEAR_DOWN_SECONDS = 5  # from a failed allocation until the driver has the memory back
_SQUEEZED_SECONDS = 30  # an exit this soon after others filled the device is blamed on that


class Demand:
    """When a process last took more of a device, and when the device last became full."""

    def __init__(self) -> None:
        self._used, self._was_full = 0, False
        self._rose_at = self._filled_at = -math.inf

    def add(self, time: float, used_bytes: int | None, memory: Memory | None) -> None:
        is_full = bool(memory and card_was_full(memory.total, memory.free))
        if (used_bytes or 0) > self._used:
            self._rose_at = time
        if is_full and not self._was_full:
            self._filled_at = time
        self._used, self._was_full = used_bytes or 0, is_full

    def wanted_more(self, left_at: float) -> bool:
        """Return whether it was still allocating at the end, or others had just filled the device.

        This rules out a server that took the whole device at its start, and later ended.
        """
        squeezed = self._filled_at > max(self._rose_at, left_at - _SQUEEZED_SECONDS)
        return squeezed or self._rose_at >= left_at - _TEAR_DOWN_SECONDS


def probably_ran_out(
    memory: Memory | None, growth: Finding | None, demand: Demand, left_at: float
) -> bool:
    """Judge an exit that no probe explains. `memory` is the fullest of its last seconds."""
    if not (memory and card_was_full(memory.total, memory.free, growth)):
        return False
    return bool(growth and growth.is_growing) or demand.wanted_more(left_at)


class Sighting(NamedTuple):
    """A live process on a device, in one snapshot."""

    card: Card
    process: Process
    holding: Holding
    history: History | None = None  # of the figure that its outlook is about


class Departure(NamedTuple):
    """The end of a process's stay on one device."""

    last_seen: Sighting
    left_at: float  # seconds since boot
    samples: Sequence[MemorySample]  # the device's recent ones, up to the last with the process
    processes: Mapping[int, Process]  # all that there were at that time, by PID

    @property
    def pid(self) -> int:
        return self.last_seen.holding.pid

    @property
    def fullest_sample(self) -> MemorySample:
        """The fullest of its last seconds. The very last sample may show it half torn down."""
        since = self.left_at - _TEAR_DOWN_SECONDS
        present = [sample for sample in self.samples if self.pid in sample.used_bytes]
        last = [sample for sample, later in pairwise(present) if later.time > since]
        return min(reversed([*last, present[-1]]), key=_free_bytes)


def likeliest_departure(departures: Sequence[Departure], record: Record | None) -> Departure:
    """Choose one of a process's devices: the one that its probe saw fail, or else the fullest."""
    uuid = record.failure.gpu_uuid if record and record.failure else ""
    named = [each for each in departures if uuid and each.last_seen.card.uuid.endswith(uuid)]
    return min(named or departures, key=lambda departure: _free_bytes(departure.fullest_sample))


def explain_exit(
    departure: Departure, record: Record | None, ending: Ending | None = None
) -> Explanation | None:
    """Return why the process ran out of memory, or None if nothing shows that it did."""
    sample, growth = departure.fullest_sample, _final_growth(departure, record)
    memory, outside_pools = sample.memory, departure.last_seen.holding.grows_outside_pools
    if not (record and died_of_memory(record, ending.status if ending else None)):
        if ending and ending.is_clean:
            return None
        # A probe would have seen a framework's failure, so only a native library's is inferred.
        if record and not outside_pools and (record.pools or record.ending == "exited"):
            return None
        if not probably_ran_out(memory, growth, _demand(departure), departure.left_at):
            return None
        record = record._replace(failure=None) if record else None
    neighbours = [
        Neighbour(pid, _describe(departure.processes.get(pid)), size)
        for pid, size in sample.used_bytes.items()
        if pid != departure.pid and size
    ]
    used = sample.used_bytes[departure.pid]
    total, free = (memory.total, memory.free) if memory else (None, None)
    facts = Circumstances(record, growth, outside_pools, used, total, free, neighbours)
    sites = [site for site in departure.last_seen.holding.leaking_sites if site.native]
    return explain(facts._replace(native_sites=sites))


def _final_growth(departure: Departure, record: Record | None) -> Finding | None:
    """Return the growth that led up to the exit, if there was any.

    A leak can kill within two minutes, before the node's detector has seen enough. In that case
    the probe's sites decide, or else a finer detector over the last samples.
    """
    outlook = departure.last_seen.holding.outlook
    age = departure.last_seen.process.age_seconds or 0
    if outlook and outlook.is_growing:
        history = departure.last_seen.history
        points = history.past(departure.left_at, age).points if history else []
        return whole_growth(outlook.finding, points)
    if record and record.pools:  # the driver's figure would include their cache
        sites = [site for pool in record.pools for site in pool.sites if site.growing]
        return Finding("growing", sum(site.growth_bytes for site in sites), age) if sites else None
    detector, end = Detector(step_seconds=0.5), departure.fullest_sample.time
    for sample in departure.samples:
        if sample.time <= end and (size := sample.used_bytes.get(departure.pid)):
            detector.add(sample.time, size)
    detector.add(max(end, departure.left_at - _TEAR_DOWN_SECONDS) + 0.5, detector.history.latest)
    if not detector.finding().is_growing:
        return None
    return whole_growth(detector.finding(), detector.history.past(end, age).points)


def _demand(departure: Departure) -> Demand:
    demand = Demand()
    for index, sample in enumerate(departure.samples):
        # Nothing says when the first sample's figures came about.
        time = sample.time if index else -math.inf
        demand.add(time, sample.used_bytes.get(departure.pid), sample.memory)
    return demand


def _free_bytes(sample: MemorySample) -> float:
    return sample.memory.free if sample.memory else math.inf


def _describe(process: Process | None) -> str:
    if not process:
        return "another process"
    owner = process.owner
    name = f"{process.name} of {owner.user}"
    if owner.pod:
        return f"{name} in {owner.pod}"
    return f"{name} in job {owner.job_id}" if owner.job_id else name
