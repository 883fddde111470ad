"""The curves of one level of a history that are worth searching for a climb.

Medians ignore noise, lows ignore spikes, and highs ignore dips. A phase of the workload that lasts
for several buckets shows in all three. Short phases are left out by a floor and a ceiling drawn
around them, and long ones by undoing the jumps between them.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import sub

import msgspec

from .history import Level, median

WIDE_LEVEL = 2  # from this level up, the buckets' lows and highs are searched as well as medians
PHASE_BUCKETS = 6  # a floor or a ceiling spans this many buckets
_SHORTEST_BUCKETS, _RECENT_BUCKETS = 24, 8
_JUMP_SHARE = 1 / 4  # of the largest fall: a larger change from one bucket to the next is a jump
_FEWEST_JUMPS, _SHORTEST_PHASE_BUCKETS = 3, 3
_LEAST_SWING_SHARE = 1 / 6  # of the gain; under smaller swings the medians show it, and sooner


class Candidate(msgspec.Struct):
    """A curve that may climb: evenly spaced sizes, oldest first."""

    values: list[float]
    above_medians: float = 0  # how far it lies above the medians, in which the past is kept
    ceiling: Sequence[float] = ()  # the highest phase, if `values` is the lowest
    lag_buckets: int = 0  # how much further back than its length the curve reaches


def curves(level: Level, number: int, least_bytes: float) -> list[Candidate]:
    """Return the curves that have risen lately. Usually none has, and that case must be cheap."""
    typical = level.typical
    found = [Candidate(typical.tolist())] if _has_risen(typical, least_bytes) else []
    if number >= WIDE_LEVEL:
        for values in (level.low, level.high):
            if values != typical and _has_risen(values, least_bytes):
                above = median(values[-9:]) - median(typical[-9:])
                found.append(Candidate(values.tolist(), above))
        found += _without_phases(typical.tolist(), least_bytes)
    return found


def _has_risen(values: "array[float]", least_bytes: float) -> bool:
    before = values[-_SHORTEST_BUCKETS:-_RECENT_BUCKETS].tolist()
    recent = values[-_RECENT_BUCKETS:].tolist()
    before.sort()
    recent.sort()
    return recent[_RECENT_BUCKETS // 2] - before[2 * len(before) // 3] >= least_bytes / 16


def _without_phases(typical: list[float], least_bytes: float) -> Iterator[Candidate]:
    changes = list(map(sub, typical[1:], typical))
    if (fall := -min(changes)) < least_bytes:
        return
    jump = _JUMP_SHARE * fall
    # In noise, most changes are as large as jumps.
    is_calm = len([each for each in changes if -jump <= each <= jump]) > len(changes) / 2
    if is_calm and (curve := _without_jumps(typical, changes, jump)):
        yield curve
    earlier, latest = typical[-_SHORTEST_BUCKETS:][:PHASE_BUCKETS], typical[-PHASE_BUCKETS:]
    rise = min(latest) - min(earlier)
    if least_bytes / 4 <= rise / 2 <= max(latest) - max(earlier):
        floor, ceiling = _running(min, typical), _running(max, typical)
        swing = max(map(sub, ceiling, typical[PHASE_BUCKETS - 1 :]))
        if swing > _LEAST_SWING_SHARE * (floor[-1] - min(floor)):
            yield Candidate(floor, 0, ceiling, PHASE_BUCKETS - 1)


def _without_jumps(values: Sequence[float], changes: list[float], least: float) -> Candidate | None:
    """Return the curve as if it had stayed in one phase, or None unless two phases take turns.

    The first phase's values are kept as they are, so no sum of errors can pass for growth.
    """
    flat, offset, jumps = [values[0]], 0.0, list[float]()
    for direction, run in groupby(changes, lambda change: (change > least) - (change < -least)):
        start, end = len(flat), len(flat) + len(list(run))
        if direction:
            jumps.append(values[end - 1] - values[start - 1])
            offset = jumps[-1] if len(jumps) % 2 else 0
            flat += [flat[-1]] * (end - start - 1) + [values[end - 1] - offset]
        else:
            flat += [value - offset for value in values[start:end]]
    sizes = [abs(jump) for jump in jumps]
    if not _FEWEST_JUMPS <= len(jumps) <= len(values) // _SHORTEST_PHASE_BUCKETS:
        return None
    if min(sizes) < max(sizes) / 2 or any(one * other > 0 for one, other in pairwise(jumps)):
        return None
    swing = median(sizes)
    floor = flat if jumps[0] > 0 else [value - swing for value in flat]
    return Candidate(floor, ceiling=[value + swing for value in floor])


def _running(extreme: Callable[..., float], values: Sequence[float]) -> list[float]:
    return list(map(extreme, *(values[start:] for start in range(PHASE_BUCKETS))))
