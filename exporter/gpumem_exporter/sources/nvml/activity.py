"""Turns a GPU's short buffer of utilisation samples into seconds of work for each process."""

from collections.abc import Callable

from gpumem_exporter.model.readings import BUFFER_SECONDS

from .direct_calls import Utilization

_LATE_SAMPLE_SECONDS = 1
_CLOCK_STEP_SECONDS = 1


class ActivityCounter:
    """Adds up the seconds for which each process worked on one GPU."""

    def __init__(self, wall: float, monotonic: float) -> None:
        self._wall, self._monotonic = wall, monotonic
        self._cursor = wall - BUFFER_SECONDS
        self._distrust_until = monotonic
        self._seconds: dict[int, float] = {}
        self._sample_known = self._period_known = True

    def sample(
        self, read: Callable[[float], list[Utilization] | None], wall: float, monotonic: float
    ) -> None:
        """Count the work in the samples that `read` returns, given the time to start from."""
        elapsed = monotonic - self._monotonic
        if abs(wall - self._wall - elapsed) > _CLOCK_STEP_SECONDS:
            # The wall clock was stepped. Samples carry wall-clock times, so the buffer is out of
            # order until all of them have been replaced.
            self._distrust_until = monotonic + BUFFER_SECONDS
        self._wall, self._monotonic = wall, monotonic
        if monotonic < self._distrust_until:
            self._cursor = wall
            self._sample_known = self._period_known = False
            return

        rows = read(self._cursor)
        fresh = [row for row in rows or () if row.timestamp > self._cursor]
        latest = wall + BUFFER_SECONDS
        plausible = [row for row in fresh if row.percent <= 100 and row.timestamp <= latest]
        self._sample_known = rows is not None and plausible == fresh and elapsed <= BUFFER_SECONDS
        self._period_known &= self._sample_known
        self._cursor = max(
            self._cursor, wall - _LATE_SAMPLE_SECONDS, *(row.timestamp for row in plausible)
        )
        # A row with 0% is not activity: the driver keeps giving one for the last process that ran.
        for pid in {row.pid for row in plausible if row.percent}:
            self._seconds[pid] = self._seconds.get(pid, 0) + min(elapsed, BUFFER_SECONDS)

    def take(self) -> dict[int, float] | None:
        """Return the seconds of work by PID since the last call, or None if some went unseen."""
        seconds = self._seconds if self._period_known else None
        self._seconds, self._period_known = {}, self._sample_known
        return seconds
