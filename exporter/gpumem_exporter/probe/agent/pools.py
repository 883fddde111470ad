"""One pool's figures over time, and the rule for when its stacks are worth recording."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

from .cuda import CUDA
from .framework import Counters, Framework
from .pace import Pace
from .sites import SiteHistory


class Trigger:
    """Says when stacks are worth their cost: while the floor of live bytes keeps rising.

    It looks at the floors of windows of several lengths, each four times the last, so as to notice
    a leak in every step as well as one in every epoch.
    """

    # For each window length, how many earlier floors the newest must exceed. Short ones are noisy.
    _FLOORS_KEPT = (40, 12, 6, 6, 6, 6, 6)

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._floors: list[deque[int]] = [deque(maxlen=kept) for kept in self._FLOORS_KEPT]
        # For each window length, the time and the pool's peak at the ends of the last windows.
        self._ends = [deque([(monotonic(), 0)], maxlen=3) for _ in self._FLOORS_KEPT]
        self._count = 0
        self.until = 0.0

    def add(self, now: float, floor: int, peak: int, swing: int) -> None:
        """Adds the lowest live bytes of one publishing interval.

        A few samples can miss the floor by a step's `swing`, so a rise has to stand out from that
        unless the peak rose too.
        """
        self._count += 1
        for level, (floors, ends) in enumerate(zip(self._floors, self._ends)):
            if self._count % 4**level:
                return
            floors.append(floor)
            ends.append((now, peak))
            latest, least = list(floors)[-4:], self._pace.rise_bytes
            if len(latest) >= 3 and floor == max(floors):
                rise = min(latest[-1] - latest[-2], latest[-2] - latest[-3])
                doubt = 0 if peak >= ends[0][1] + least else 4 * swing / 4**level
                if rise >= least + doubt:
                    self.until = max(self.until, now + 2.5 * (now - ends[-2][0]))
            floor = min(latest)


class Pool:
    """One framework's memory on one device."""

    def __init__(self, framework: Framework, device: int, pace: Pace) -> None:
        self.framework, self.device, self.uuid = framework, device, CUDA.uuid(device)
        self.counters = Counters(0)
        self.limit: int | None = None
        self.peak = self.failures = self.allocations = self.new_allocations = 0
        self.allocated_at = monotonic()
        self.lowest: int | None = None  # since the last record
        self.samples: deque[tuple[float, int]] = deque(maxlen=32 if pace.eager else 0)
        self.trigger, self.sites = Trigger(pace), SiteHistory()
        self.live_when_listed = 0
        self._falls: deque[int] = deque([0], maxlen=32)  # of live bytes, between two samples
        self._past: deque[tuple[float, int, int]] = deque(maxlen=4)  # time, peak and live bytes

    def add(self, counters: Counters) -> None:
        now, before = monotonic(), self.counters
        if counters.allocations is None or before.allocations is None:
            allocations = int(counters.live > before.live)
        else:
            allocations = max(0, counters.allocations - before.allocations)
        if allocations:
            self.allocations += allocations
            self.new_allocations += allocations
            self.allocated_at = now
        self._falls.append(max(0, before.live - counters.live))
        self.counters = counters
        self.peak = max(self.peak, counters.peak, counters.live)
        if not self._past or now >= self._past[-1][0] + 1:
            self._past.append((now, self.peak, counters.live))
        self.lowest = counters.live if self.lowest is None else min(self.lowest, counters.live)
        self.samples.append((round(now, 3), counters.live))

    def end_interval(self, now: float) -> None:
        """Gives the trigger what was sampled since the last record."""
        floor = self.counters.live if self.lowest is None else self.lowest
        self.trigger.add(now, floor, self.peak, max(self._falls))

    def usual_peak(self) -> int | None:
        """The peak as it was some seconds ago, before a step that is failing now."""
        earlier = [peak for time, peak, _ in self._past if time <= monotonic() - 2]
        return earlier[-1] if earlier else None

    def live_when_refused(self) -> int:
        """The live bytes while the allocation that has just failed was being tried.

        XLA tries for seconds, and has freed the failed computation's memory when it raises.
        """
        since = max(self.allocated_at, monotonic() - self.framework.retry_seconds)
        return max([self.counters.live, *(live for time, _, live in self._past if time >= since)])

    def read_limit(self) -> None:
        with suppress(Exception):  # older versions can't say
            self.limit = self.framework.limit(self.device)

    def facts(self) -> dict[str, Any]:
        return {
            "framework": self.framework.name,
            "device": self.device,
            "gpu_uuid": self.uuid,
            "live_bytes": self.counters.live,
            "reserved_bytes": self.counters.reserved,
            "limit_bytes": self.limit,
        }

    def describe(self) -> dict[str, Any]:
        return {
            **self.facts(),
            "lowest_bytes": self.counters.live if self.lowest is None else self.lowest,
            "peak_bytes": self.peak,
            "fragmented_bytes": self.counters.fragmented,
            "allocations": self.allocations,
            "failures": self.failures,
            "sites": self.sites.top,
            "samples": list(self.samples),
            "preallocated": self.framework.is_preallocated(self.counters, self.limit),
            "loaded_at": self.framework.loaded_at.get(self.device),
        }
