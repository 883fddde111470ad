"""Decides when the probe walks: at a slow beat, when memory rises, at a failure and at exit.

Allowances keep the walks to a fixed small share of the program's time.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections.abc import Callable, Collection, Mapping
from time import monotonic, process_time, thread_time
from types import TracebackType
from typing import Any

from .arrays import HOST, Place
from .interpreter import unobserved
from .pace import Allowance, Pace
from .pause import collection_disabled
from .pools import Pool
from .sites import stack_of_backward
from .walker import Failure, Snapshot, Walker

_SECONDS_TO_AWAIT_BACKWARD, _SAMPLES_TO_AWAIT_BACKWARD = 2, 8  # a walk waits for both
_SAME_FAILURE_SECONDS = 0.1
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_RISE = 0.02  # of the highest level that has been walked
_HOST_RISE_BYTES = 32 * 2**20


def resident_bytes() -> int:
    """Zero where /proc can't be read."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * _PAGE_BYTES
    except OSError:
        return 0


class Schedule:
    """Walks come at a slow beat, which leaves the allowance full for when memory rises."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.walking = Allowance(0.4, 0.002)
        self.searching = Allowance(0.3, 0.001)
        self.failing = Allowance(0.3, 0.002)
        self._highest: dict[object, int] = {}
        self._last_at, self._cost = monotonic(), 0.0
        self._cpu_at, self._own_cpu_at = process_time(), 0.0

    def _busy_seconds(self) -> float:
        """The CPU time of the program's threads since the last walk. For the probe's thread."""
        return process_time() - self._cpu_at - max(0, thread_time() - self._own_cpu_at)

    def is_due(self, levels: Mapping[tuple[Place, str], int]) -> bool:
        """`levels` are the live and the reserved bytes of each place."""
        waited, fullness = monotonic() - self._last_at, self.walking.fullness()
        if fullness <= 0:
            return False
        if any(size >= self._next_level(key) for key, size in levels.items()):
            return waited >= 5 * self._cost / max(fullness, 0.1) ** 2
        beat = max(self._pace.walk_seconds, 1.25 * self._cost / self.walking.share)
        return waited >= beat and self._busy_seconds() > 0.002

    def _next_level(self, key: tuple[Place, str]) -> float:
        least = _HOST_RISE_BYTES if key[0] == HOST else self._pace.rise_bytes
        highest = self._highest.get(key, 0)
        return highest + max(least, highest * _RISE)

    def walked(
        self, levels: Mapping[tuple[Place, str], int], seconds: float, search_seconds: float
    ) -> None:
        # A pause costs nothing while the program waits, as it does for data or for a request.
        elapsed = monotonic() - self._last_at
        busy = min(1, max(0.1, self._busy_seconds() / elapsed))
        search_seconds = min(seconds, search_seconds)
        self._cost = (seconds - search_seconds) * busy
        self.walking.spend(self._cost)
        self.searching.spend(search_seconds * busy)
        for key, size in levels.items():
            self._highest[key] = max(size, self._highest.get(key, 0))
        self._last_at, self._cpu_at, self._own_cpu_at = monotonic(), process_time(), thread_time()


class Walking:
    """Makes the probe's walks, and holds their findings for its record."""

    def __init__(self, pace: Pace, snapshot: Snapshot, note: Callable[[str, object], None]) -> None:
        self._pace, self._note = pace, note
        self._walker, self._schedule = Walker(snapshot), Schedule(pace)
        self._is_broken = False
        self._due_since = self._failed_at = self._resident_at = 0.0
        self._resident = self._modules = self._samples_due = 0
        self._contents: dict[Place, dict[str, Any]] = {}
        self._caches: dict[str, tuple[int, int]] = {}
        self.findings: dict[str, Any] = {}  # the record's `retainers` and `walks`

    def walk_if_due(self, pools: Collection[Pool]) -> float:
        """For the probe's thread. Returns the CPU seconds that a walk took."""
        now = monotonic()
        if now >= self._resident_at + self._pace.publish_seconds:
            self._resident, self._resident_at = resident_bytes(), now
        levels = {(HOST, "live"): self._resident}
        for pool in pools:
            levels[_place(pool), "live"] = pool.counters.live
            levels[_place(pool), "reserved"] = pool.counters.reserved or 0
        modules, self._modules = self._modules, len(sys.modules)
        is_importing = modules != self._modules  # which raises resident memory, and is no leak
        if self._is_broken or is_importing or not self._schedule.is_due(levels):
            return 0
        self._due_since, self._samples_due = self._due_since or now, self._samples_due + 1
        if stack_of_backward() and (
            now < self._due_since + _SECONDS_TO_AWAIT_BACKWARD
            or self._samples_due < _SAMPLES_TO_AWAIT_BACKWARD
        ):
            return 0  # graphs and gradients can't be read during it
        began, self._due_since, self._samples_due = thread_time(), 0, 0
        self._walk(pools, may_search=self._schedule.searching.fullness() > 0)
        seconds = thread_time() - began
        self._schedule.walked(levels, seconds, self._walker.search_seconds)
        return seconds

    def contents(
        self, pools: Collection[Pool], failed: Pool, trace: TracebackType | None
    ) -> dict[str, Any] | None:
        """What fills the pool. If failures come too often to walk each, that of an earlier one."""
        allowance, place = self._schedule.failing, _place(failed)
        is_new = monotonic() > self._failed_at + _SAME_FAILURE_SECONDS
        if trace or (is_new and allowance.fullness() > 0):
            began = thread_time()
            self._walk_on_programs_thread(
                pools, Failure(place, failed.live_when_refused(), get_ident(), trace)
            )
            allowance.spend(thread_time() - began)
            self._failed_at, contents = monotonic(), self._walker.contents
            if contents and not self._is_broken:
                self._contents[place] = {**contents, "usual_peak_bytes": failed.usual_peak()}
        return self._contents.get(place)

    def walk_at_exit(self, pools: Collection[Pool]) -> None:
        """Shows whether the program has let go of what grew."""
        if self._pace.eager and self._walker.history.is_growing():
            self._walk_on_programs_thread(pools, None)

    def _walk_on_programs_thread(self, pools: Collection[Pool], failure: Failure | None) -> None:
        with collection_disabled():
            unobserved(lambda: self._walk(pools, bool(failure), failure))()

    def _walk(
        self, pools: Collection[Pool], may_search: bool, failure: Failure | None = None
    ) -> None:
        if self._is_broken:
            return
        live = {_place(pool): pool.counters.live for pool in pools}
        if self._schedule.searching.fullness() > 0.6:  # the rest is kept for the GPU's memory
            live[HOST] = self._resident
        try:
            if not failure:  # cuFFT may be failing with its cache locked
                frameworks = {pool.framework for pool in pools}
                self._caches = dict(pair for each in frameworks for pair in each.caches().items())
            self._walker.walk(live, may_search, failure, self._caches)
            uuids = {_place(pool): pool.uuid for pool in pools}
            self.findings = self._walker.describe(self._pace.eager, uuids)
        except Exception as error:
            self._is_broken, self.findings = True, {}
            self._note("the walk", f"stopped by {error!r}")


def _place(pool: Pool) -> Place:
    return pool.framework.name, pool.device
