"""How much a leak took in all. The detector's window is often only its latest part."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from gpumem_exporter.model.growth import Finding

_STRIDES_IN_A_WINDOW = 4  # a staircase has at least one step in each
# An earlier stretch is part of the same leak if its rate is within these factors of the leak's.
_SLOWEST, _FASTEST = 0.25, 2
_REFINEMENTS = 3  # the beginning is sought again with shorter strides


def whole_growth(finding: Finding, points: Sequence[tuple[float, float]]) -> Finding:
    """Extend growth back to where it began, at the same rate. `points` are (time, bytes)."""
    if not (finding.is_growing and finding.bytes_per_second and points):
        return finding
    # What was held from each time on. Memory that was freed again did not leak.
    lowest = accumulate((size for _, size in reversed(points)), min)
    floor_at = dict(zip((time for time, _ in reversed(points)), lowest, strict=True))
    times, floors = list(floor_at)[::-1], list(floor_at.values())[::-1]
    rate, stride = finding.bytes_per_second, finding.seconds / _STRIDES_IN_A_WINDOW
    began = bisect_left(times, times[-1] - finding.seconds)
    in_window, first = floors[began], _after_the_last_jump(times, floors, began, rate)
    for _ in range(_REFINEMENTS):
        while began > first:
            start = max(first, min(began - 1, bisect_left(times, times[began] - stride)))
            gain, expected = floors[began] - floors[start], rate * (times[began] - times[start])
            if not _SLOWEST * expected <= gain <= _FASTEST * expected:
                break
            began = start
        stride /= 2
    grown = finding.seen_bytes + in_window - floors[began]
    grown = min(grown, max(size for _, size in points) - floors[began]) or finding.seen_bytes
    return finding._replace(seen_bytes=grown, seconds=grown / rate)


def _after_the_last_jump(times: list[float], floors: list[float], window: int, rate: float) -> int:
    """Return the index after the last rise unlike the leak's own, such as a model being loaded."""
    own_step = max((after - before for before, after in pairwise(floors[window:])), default=0)
    for index in range(window, 0, -1):
        usual = max(own_step, rate * (times[index] - times[index - 1]))
        if floors[index] - floors[index - 1] > _FASTEST * usual:
            return index
    return 0
