"""When a process counts as active, quiet, barely used or idle.

*Work* is GPU time that the driver reports, or an allocation that the process's probe counts. A
*sign of life* is weaker: the process's GPU memory changed, or its threads ran (which
node/cpu_activity.py measures). A process is idle only when it shows neither.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from typing import Literal

from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.readings import BUFFER_SECONDS
from gpumem_exporter.model.snapshot import Holding
from gpumem_exporter.model.units import duration

Activity = Literal["idle", "barely_used", "active", "quiet", "unknown"]

IDLE_SECONDS = 3600  # with no work and no sign of life
BARELY_USED_SECONDS = 180  # of work in IDLE_SECONDS
MIN_IDLE_BYTES = 2**30  # a smaller idle holder, such as a display server, needs no attention

_ACTIVE_WITHIN_SECONDS = 120
_JUST_NOW_SECONDS = 15
_RECENT_SECONDS = 600
# An hourly job may start this late without counting as idle. Meanwhile it is judged by the hour
# that ended _LOOK_BACK_SECONDS ago, which contains its last run.
_LATE_SECONDS, _LOOK_BACK_SECONDS = 300, 600
# A sign of life adds this to the active seconds. It is invisible on a graph, but keeps the counter
# from being flat.
_SIGN_OF_LIFE_SECONDS = 0.001
_BUCKET_SECONDS = 30
# The clocks run on through a restart of the exporter or the driver. After a longer gap than this,
# the process may well have worked unseen, and they start again.
_BRIDGED_GAP_SECONDS = 900
# After a gap that took much of the last ten minutes, the process gets a minute to show its work.
_LONG_GAP_SECONDS, _SETTLING_SECONDS = 300, 60


class ActivityHistory:
    """The recent work and signs of life of one process on one GPU."""

    def __init__(self) -> None:
        self._active_seconds = 0.0
        self._seen_active = False
        self._in_a_gap = True
        self._recorded_at: float | None = None
        self._watched_since = self._quiet_since = self._still_since = self._settled_at = 0.0
        self._used: int | None = None
        self._allocations: int | None = None
        # When each bucket of work began, and the active seconds before it.
        self._starts, self._totals = array("d"), array("d")

    def record(
        self,
        pid: int,
        used: int | None,
        activity: dict[int, float] | None,
        now: float,
        pools: tuple[Pool, ...] = (),
        threads_ran: bool = False,
    ) -> Holding:
        """Add a sample. `activity` has the driver's seconds of work by PID, or None if unknown."""
        if activity is None:
            self._in_a_gap = True
            return Holding(pid, used)
        allocations = sum(pool.allocations for pool in pools) if pools else None
        before = self._recorded_at
        if before is None or (self._in_a_gap and now - before > _BRIDGED_GAP_SECONDS):
            before = self._quiet_since = self._watched_since = self._still_since = now
            self._used, self._allocations, self._seen_active = used, allocations, False
        elif self._in_a_gap and now - before > _LONG_GAP_SECONDS:
            self._settled_at = now + _SETTLING_SECONDS
        if pid in activity:
            self._quiet_since, self._seen_active = now, True
            self._add(activity[pid], now)
        elif allocations and self._allocations is not None and allocations > self._allocations:
            self._quiet_since, self._seen_active = before, True
            self._add(min(now - before, BUFFER_SECONDS), now)
        elif threads_ran or used != self._used:
            self._add(_SIGN_OF_LIFE_SECONDS, now)
        self._used, self._recorded_at, self._in_a_gap = used, now, False
        self._allocations = self._allocations if allocations is None else allocations
        knows_recent = now >= max(self._watched_since + _RECENT_SECONDS, self._settled_at)
        return Holding(
            pid,
            used,
            self._active_seconds,
            now - self._quiet_since,
            self._seen_active,
            still_seconds=now - self._still_since,
            barely_used=self._is_barely_used(now),
            active_seconds_1h=self._work_since(now - IDLE_SECONDS),
            active_seconds_10m=self._work_since(now - _RECENT_SECONDS) if knows_recent else None,
        )

    def dump(self) -> list[float]:
        """Return the numbers for `load`, or none if the process has never been watched."""
        if self._recorded_at is None:
            return []
        times = (self._recorded_at, self._watched_since, self._quiet_since, self._still_since)
        counts = (-1 if each is None else each for each in (self._used, self._allocations))
        # The counter starts again at 0. One that went back only a little would read as a leap.
        totals = (total - self._active_seconds for total in self._totals)
        return [*times, self._seen_active, *counts, *self._starts, *totals]

    @classmethod
    def load(cls, numbers: Iterable[float]) -> "ActivityHistory":
        """Raises ValueError if the numbers are not from `dump`."""
        history = cls()
        recorded_at, watched, quiet, still, seen_active, used, allocations, *buckets = numbers
        if len(buckets) % 2:
            raise ValueError("a bucket is cut short")
        history._recorded_at, history._watched_since = recorded_at, watched
        history._quiet_since, history._still_since = quiet, still
        history._seen_active = bool(seen_active)
        history._used = None if used < 0 else int(used)
        history._allocations = None if allocations < 0 else int(allocations)
        history._starts.extend(buckets[: len(buckets) // 2])
        history._totals.extend(buckets[len(buckets) // 2 :])
        return history

    def _add(self, seconds: float, now: float) -> None:
        if not self._starts or now - self._starts[-1] >= _BUCKET_SECONDS:
            self._starts.append(now)
            self._totals.append(self._active_seconds)
            lapsed = bisect_right(self._starts, now - IDLE_SECONDS - _LOOK_BACK_SECONDS)
            del self._starts[:lapsed], self._totals[:lapsed]
        self._active_seconds += seconds
        self._still_since = now

    def _work_since(self, time: float) -> float:
        first = bisect_right(self._starts, time)
        return self._active_seconds - self._totals[first] if first < len(self._totals) else 0

    def _is_barely_used(self, now: float) -> bool:
        still = now - self._still_since
        if now - self._watched_since < IDLE_SECONDS or self._still_since == self._watched_since:
            return False
        if still >= IDLE_SECONDS + _LATE_SECONDS:
            return False
        until = now if still < IDLE_SECONDS else now - _LOOK_BACK_SECONDS
        worked = self._work_since(until - IDLE_SECONDS) - self._work_since(until)
        return worked < BARELY_USED_SECONDS


def judge_activity(holdings: list[Holding]) -> tuple[Activity, str]:
    """Return a verdict, and its wording, for a process with these holdings on all its GPUs.

    A rank's small context on another GPU is not idle while the rank works on its own.
    """
    quiet = still = math.inf
    is_unknown = is_barely_used = False
    has_rested = True  # on each GPU, for long enough to be idle or barely used
    for holding in holdings:
        if holding.quiet_seconds is None:
            is_unknown = True
            continue
        works = holding.seen_active and not holding.barely_used
        if works and holding.quiet_seconds < _ACTIVE_WITHIN_SECONDS:
            return "active", "active"
        quiet, still = min(quiet, holding.quiet_seconds), min(still, holding.still_seconds or 0)
        is_barely_used |= holding.barely_used
        has_rested &= holding.barely_used or (holding.still_seconds or 0) >= IDLE_SECONDS
    if is_unknown:
        return "unknown", "activity unknown"
    only_threads_run = still < _ACTIVE_WITHIN_SECONDS <= quiet
    if has_rested:
        if not is_barely_used:
            return "idle", f"idle for {duration(still)}"
        if only_threads_run:
            return "barely_used", "barely used: it runs, but the driver sees no work"
        return "barely_used", f"barely used, last {duration(still)} ago" if still else "barely used"
    if quiet < _JUST_NOW_SECONDS:
        return "quiet", "quiet just now"
    return "quiet", f"quiet for {duration(quiet)}{', but it runs' if only_threads_run else ''}"
