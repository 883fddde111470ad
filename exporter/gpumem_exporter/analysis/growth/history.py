"""A holder's samples in bounded memory. Older samples are kept at a coarser resolution.

Time is cut into *steps*. A *bucket* has the lowest, the typical (median) and the highest sample of
its time. A bucket of *level* 0 is one step wide, and each level's are twice as wide as the last's.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

KEPT_BUCKETS = 41
_MOST_SAMPLES = 64  # in one step; more are thinned out
_LONGEST_GAP_STEPS = 1440
_MEDIAN_OF_LEVELS_BELOW = 3  # a bucket's median is that of the 2**3 smaller ones in it
_SHORTEST_GAP_SECONDS = 30  # shorter runs of empty steps are just the time between two scrapes
_MOST_GAPS = 16


class Past(NamedTuple):
    """A history's samples, for a graph. Times are seconds relative to now, so none is positive."""

    points: list[tuple[float, float]]  # (time, bytes): each bucket's lowest, then its highest
    gaps: list[tuple[float, float]]  # from and to


def median(values: Sequence[float]) -> float:
    """Return the upper median. This is statistics.median_high without that module's imports."""
    return sorted(values)[len(values) // 2]


class Level:
    """The latest buckets of one width, oldest first."""

    __slots__ = ("high", "low", "typical")

    def __init__(self) -> None:
        self.low, self.typical, self.high = array("f"), array("f"), array("f")

    def append(self, low: float, typical: float, high: float) -> None:
        if len(self.low) == KEPT_BUCKETS:
            del self.low[0], self.typical[0], self.high[0]
        self.low.append(low)
        self.typical.append(typical)
        self.high.append(high)


class History:
    """The samples of one series, as levels of buckets."""

    __slots__ = (
        "_began", "_open", "gaps", "latest", "levels", "most_levels", "step_seconds", "steps",
    )  # fmt: skip

    def __init__(self, step_seconds: float, most_levels: int) -> None:
        self.step_seconds, self.most_levels = step_seconds, most_levels
        self._start(0)

    def _start(self, seconds: float) -> None:
        # Half a step early, so that samples which come once a step don't straddle the borders.
        self._began = seconds - self.step_seconds / 2
        self._open: list[float] = []  # the samples of the step under way
        self.levels: list[Level] = []
        self.steps = 0  # how many have ended
        self.latest = 0.0
        # Runs of steps with no sample, whose buckets hold assumed values, as half-open ranges.
        self.gaps: tuple[tuple[int, int], ...] = ()

    def add(self, seconds: float, value: float, known_rate: float = 0) -> None:
        """Add a sample, which is valid until the next.

        A gap is filled with the last value, growing only at `known_rate`. Interpolating across the
        gap would turn one jump into a leak.
        """
        ended = int((seconds - self._began) // self.step_seconds) - self.steps
        if not self._open or ended > _LONGEST_GAP_STEPS:
            self._start(seconds)
        elif ended > 0:
            samples, self._open = self._open, []
            samples.sort()
            self._end_step(samples[0], samples[len(samples) // 2], samples[-1])
            if ended > 1:
                self._fill_gap(ended - 1, value, known_rate)
        elif len(self._open) >= _MOST_SAMPLES:
            self._open.sort()
            del self._open[1:-1:2]
        self._open.append(value)
        self.latest = value

    def _fill_gap(self, steps: int, next_value: float, known_rate: float) -> None:
        if steps * self.step_seconds >= _SHORTEST_GAP_SECONDS:
            self._note_gap(self.steps, self.steps + steps)
        for step in range(1, steps + 1):
            grown = self.latest + known_rate * step * self.step_seconds
            assumed = max(self.latest, min(grown, next_value))
            self._end_step(assumed, assumed, assumed)

    def _note_gap(self, first: int, after: int) -> None:
        gaps = (*self.gaps, (first, after))
        if len(gaps) > _MOST_GAPS:  # the two oldest become one
            gaps = ((gaps[0][0], gaps[1][1]), *gaps[2:])
        self.gaps = gaps

    def _end_step(self, low: float, typical: float, high: float) -> None:
        self.steps += 1
        levels, number = self.levels, 0
        while True:
            if number == len(levels):
                levels.append(Level())
            level = levels[number]
            level.append(low, typical, high)
            number += 1
            if self.steps % (1 << number) or number == self.most_levels:
                return
            if level.low[-2] < low:
                low = level.low[-2]
            if level.high[-2] > high:
                high = level.high[-2]
            down = number if number < _MEDIAN_OF_LEVELS_BELOW else _MEDIAN_OF_LEVELS_BELOW
            typical = median(levels[number - down].typical[-(1 << down) :].tolist())

    def change_over(self, seconds: float) -> float | None:
        """Return the change per second over at most the last `seconds`, or None if too new."""
        for number, level in enumerate(self.levels):
            width = self.step_seconds * (1 << number)
            wanted, kept = max(1, round(seconds / width)), len(level.typical) - 1
            if kept and (wanted <= kept or kept < KEPT_BUCKETS - 1):
                back = min(wanted, kept)
                return (level.typical[-1] - level.typical[-1 - back]) / (back * width)
        return None

    def highest_before(self, seconds: float) -> float:
        """Return the highest sample in about 160 steps, leaving out the last `seconds`."""
        recent = int(seconds / self.step_seconds / 4) + 1
        return max(self.levels[2].high[:-recent], default=0) if self.steps >= 4 else 0

    def past(self, now: float, seconds: float) -> Past:
        """Return the last `seconds` at the finest resolution kept, without assumed values."""

        def time(step: float) -> float:
            return min(0, self._began + step * self.step_seconds - now)

        points = [(time(self.steps + 1), self.latest)]  # newest first
        gaps = [(time(first), time(after)) for first, after in self.gaps]
        reached = self.steps
        for number, level in enumerate(self.levels):
            width, newest = 1 << number, self.steps >> number
            for back in range(1, len(level.low) + 1):
                first = (newest - back) * width
                # A bucket that overlaps finer ones is drawn in the part that they don't cover.
                at = time((first + min(first + width, reached)) / 2)
                if first >= reached or at < -seconds:
                    continue
                if not any(start < first + width and first < end for start, end in self.gaps):
                    points += [(at, level.high[-back]), (at, level.low[-back])]
                reached = first
        return Past(points[::-1], [gap for gap in gaps if gap[1] > -seconds])

    def dump(self) -> Iterator[float]:
        yield from (self.step_seconds, self._began, self.steps, self.latest, len(self._open))
        yield from self._open
        for level in self.levels:
            yield from (*level.low, *level.typical, *level.high)

    def load(self, numbers: Iterator[float]) -> None:
        """Restore what `dump` gave. Raises ValueError for other numbers or another step length."""
        step_seconds, self._began, steps, self.latest, samples = islice(numbers, 5)
        if step_seconds != self.step_seconds or steps < 0:
            raise ValueError("the stored history has another step length")
        self.steps, self._open = int(steps), list(islice(numbers, int(samples)))
        self.levels = [Level() for _ in range(min(self.steps.bit_length(), self.most_levels))]
        for number, level in enumerate(self.levels):
            buckets = min(self.steps >> number, KEPT_BUCKETS)
            for values in (level.low, level.typical, level.high):
                values.extend(islice(numbers, buckets))
            if len(level.high) < buckets:
                raise ValueError("the stored history is truncated")
