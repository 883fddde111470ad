"""What the node itself remembers of one process on one GPU, for `who` and the page.

This is a hint for someone at a terminal. The alerts come from the rules, which see much more.
"""

from itertools import pairwise

from gpumem_exporter.model import Holding, Trend

_FLOOR_SECONDS = 300
_WINDOWS = (1, 3, 9)  # in floors; four of them make a trend
_KEPT_FLOORS = 72
_LEVEL_FLOORS = 6
_MIN_RISE = 8 * 2**20
_LEVELLED_GROWTH = 1.25


def find_trend(floors: list[int]) -> tuple[Trend | None, float | None]:
    """Floors, not peaks: a leak is memory that never comes back."""
    for width in _WINDOWS:
        if len(recent := floors[-4 * width :]) == 4 * width:
            lows = [min(recent[at : at + width]) for at in range(0, 4 * width, width)]
            rises = [after - before for before, after in pairwise(lows)]
            # A filling pool rises too, but by less each time.
            sustained = min(rises) >= max(_MIN_RISE, 0.6 * rises[0])
            if sustained and floors[-1] - lows[-1] >= (_MIN_RISE if width > 1 else 0):
                return "growing", sum(rises) / (3 * width * _FLOOR_SECONDS)
    level = floors[-_LEVEL_FLOORS:]
    steps = sum(after - before >= _MIN_RISE for before, after in pairwise(floors))
    flat = steps >= 2 and max(level) - min(level) < _MIN_RISE
    return ("levelled_off" if flat and level[-1] > _LEVELLED_GROWTH * floors[0] else None), None


class History:
    def __init__(self, now: float) -> None:
        self._active_seconds = 0.0
        self._quiet_since: float | None = None
        self._seen_active = False
        self._floors: list[int] = []
        self._floor: int | None = None
        self._floor_began = now
        self._trend: tuple[Trend | None, float | None] = (None, None)

    def record(
        self, pid: int, used: int | None, activity: dict[int, float] | None, now: float
    ) -> Holding:
        if used is not None:
            self._follow_floor(used, now)
        if activity is None:  # time that went unwatched is not quiet time
            self._quiet_since, self._seen_active = None, False
            return Holding(pid, used, None, None, False, *self._trend)
        if pid in activity:
            self._active_seconds += activity[pid]
            self._seen_active = True
        if pid in activity or self._quiet_since is None:
            self._quiet_since = now
        quiet = now - self._quiet_since
        return Holding(pid, used, self._active_seconds, quiet, self._seen_active, *self._trend)

    def _follow_floor(self, used: int, now: float) -> None:
        elapsed = now - self._floor_began
        if self._floor is not None and elapsed >= _FLOOR_SECONDS:
            unbroken = elapsed < 2 * _FLOOR_SECONDS  # else an outage would steepen the slope
            self._floors = [*self._floors[1 - _KEPT_FLOORS :], self._floor] if unbroken else []
            self._trend = find_trend(self._floors)
            self._floor, self._floor_began = None, now - elapsed % _FLOOR_SECONDS
        self._floor = used if self._floor is None else min(self._floor, used)
