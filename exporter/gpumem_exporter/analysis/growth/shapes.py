"""Shapes that are too short for the detector, and count only together with other evidence.

A few equal steps count on a memory that has no room for another. A few minutes of even growth count
in a workload that ran out of memory before. One jump counts if the process then stops working.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from operator import sub

from gpumem_exporter.model.growth import Finding

from .detector import SHORTEST_STEPS
from .history import History, median

_FEWEST_STAIRS, _FEWEST_STAIRS_OF_A_LEAK = 3, 4
_LEAST_STAIR_BYTES = 256 * 2**20
_SHORTEST_STAIR_STEPS = 5  # quicker stairs are a model's shards being loaded
_STAIR_LEVELS = 7
_ALIKE_SIZES, _ALIKE_INTERVALS = 0.75, 1 / 3  # the least, as a share of the largest
_AWAITED_INTERVALS = 3  # a ratchet is over once its next stair is this late

_SHORTEST_LIFE_STEPS = 10  # a shorter life ended during its start-up
_SHORTEST_REPEAT_STEPS = 6
_LEAST_REPEAT_BYTES = 64 * 2**20

_JUMP_STEPS, _CALM_STEPS = 3, 10
_LEAST_JUMP_SHARE = 0.1  # of what it holds afterwards


class Stairs:
    """The latest equal stairs at each level of one history. A level is searched when it changes."""

    __slots__ = ("_by_level", "_steps")

    def __init__(self) -> None:
        self._by_level: dict[int, list[tuple[int, float]]] = {}
        self._steps = 0

    def update(self, history: History) -> dict[int, list[tuple[int, float]]]:
        """Return the stairs of the levels that have enough of them."""
        if history.steps < self._steps:  # a long gap began a new history
            self._by_level, self._steps = {}, 0
        changed_levels, self._steps = (history.steps ^ self._steps).bit_length(), history.steps
        for number, level in enumerate(history.levels[: min(changed_levels, _STAIR_LEVELS)]):
            self._by_level.pop(number, None)
            if len(stairs := _equal_stairs(level.typical)) >= _FEWEST_STAIRS:
                self._by_level[number] = stairs
        return self._by_level


def find_ratchet(history: History, known: Stairs, is_full: bool) -> Finding | None:
    """Return the growth of a holder that has just kept three or more equal stairs.

    A pool can do the same, so more is expected only once a fourth stair has filled the memory.
    """
    found, most = None, 0
    for number, stairs in sorted(known.update(history).items()):
        if len(stairs) <= most:
            continue
        level = history.levels[number]
        intervals = [later - earlier for (earlier, _), (later, _) in pairwise(stairs)]
        interval, waited = sum(intervals) / len(intervals), len(level.typical) - stairs[-1][0]
        if (
            min(intervals) >= _ALIKE_INTERVALS * max(intervals)
            and min(intervals) << number >= _SHORTEST_STAIR_STEPS
            and waited <= _AWAITED_INTERVALS * interval
            and abs(history.latest - level.typical[-1]) < stairs[-1][1] / 2
        ):
            most, gain = len(stairs), sum(size for _, size in stairs)
            seconds = most * interval * (1 << number) * history.step_seconds
            expected = gain / most if is_full and most >= _FEWEST_STAIRS_OF_A_LEAK else 0
            found = Finding("growing", gain, seconds, expected, history.latest, stairs=most)
    return found


def _equal_stairs(values: Sequence[float]) -> list[tuple[int, float]]:
    """Return the index and size of the latest stairs that are alike, and that were all kept."""
    if values[-1] - min(values) < _FEWEST_STAIRS * _LEAST_STAIR_BYTES:
        return []
    kept = list(accumulate(reversed(values), min))[::-1]
    rises = list(enumerate(map(sub, kept[1:], kept), 1))
    runs = groupby(rises, lambda rise: rise[1] >= _LEAST_STAIR_BYTES / 2)
    stairs: list[tuple[int, float]] = []
    for run in reversed([list(run) for is_rising, run in runs if is_rising]):
        longer = [(run[0][0], sum(size for _, size in run)), *stairs]
        sizes = [size for _, size in longer]
        if min(sizes) < max(_ALIKE_SIZES * max(sizes), _LEAST_STAIR_BYTES):
            break
        stairs = longer
    if not stairs:
        return []
    # The lows of a curve that swings widely form stairs by chance.
    first, size = stairs[0]
    return stairs if median(list(map(sub, values[first:], kept[first:]))) < size / 4 else []


def find_early_climb(history: History, earlier_life_seconds: float) -> Finding | None:
    """Return even growth over the last quarter of an earlier life, if the detector needs longer."""
    life = earlier_life_seconds / history.step_seconds
    third = max(_SHORTEST_REPEAT_STEPS, round(life / 4)) // 3
    if life < _SHORTEST_LIFE_STEPS or not 3 * third < min(history.steps, SHORTEST_STEPS):
        return None
    values = history.levels[0].typical[-1 - 3 * third :]
    gains = list(map(sub, values[third::third], values[::third]))
    gain, moved = sum(gains), sum(map(abs, map(sub, values[1:], values)))
    if gain < _LEAST_REPEAT_BYTES or min(gains) < max(gains) / 2 or gain < moved * 3 / 4:
        return None
    return Finding("growing", gain, 3 * third * history.step_seconds, gain, history.latest)


def find_jump(history: History) -> tuple[float, float] | None:
    """Return how many seconds ago a level holder jumped to what it now holds, and by how much."""
    values = history.levels[0].typical if history.levels else []
    least = _LEAST_JUMP_SHARE * history.latest
    below = [index for index, value in enumerate(values) if value < history.latest - least / 2]
    end = below[-1] + 2 - _JUMP_STEPS if below else 0
    if end < _CALM_STEPS:
        return None
    calm = values[end - _CALM_STEPS : end]
    jump = history.latest - max(calm)
    if jump < least or max(calm) - min(calm) > min(jump, max(calm)) / 4:
        return None
    return (len(values) - 1 - below[-1]) * history.step_seconds, jump
