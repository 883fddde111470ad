"""Searches windows of many lengths for a sustained climb, and reports the most urgent one.

docs/how-it-works.md explains the idea. Durations are in the history's steps: minutes on a node.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from gpumem_exporter.model.growth import LEVELLED_OFF, STEADY, Finding

from .climb import Climb, find_climb, rough_gain
from .curves import PHASE_BUCKETS, WIDE_LEVEL, curves
from .history import History, median
from .plateau import LOADING_STEPS, Plateau

# Window lengths in buckets. Bucket widths double from level to level, so each window is about a
# fifth longer than the one before.
_WINDOWS = (24, 28, 34, 40)
SHORTEST_STEPS = 28
# A window is compared with earlier history this many levels up, where brief peaks don't show.
_PAST_LEVELS_UP = 2
# The largest share of a climb that may lie below an earlier level. Noise and cycles only return to
# a level that was held before.
_MOST_REGAINED = 1 / 3
_LEVELS_OF_A_CYCLE = 3
# A young holder's climb may be a warm-up, or the first cycle of a garbage collector, so it is
# discounted. The discount fades between these two ages, and ends once the holder has tripled.
_UNTRUSTED_STEPS, _TRUSTED_STEPS = 60, 240
_EXPLAINED_FACTOR = 3
_DISCOUNTED_STEPS = 10  # this many steps of any climb may be a model being loaded
_LEAST_EXPECTED_STEPS = 12
_RECENT_BUCKETS = 8
_START_UP_STEPS = 60  # spikes this early are not expected to repeat
_SPIKE_BUCKETS = 5


class _Growth(NamedTuple):
    """A climb that passed every test. Sizes are in bytes, and times in steps."""

    gain: float
    steps: float
    expected: float
    top: float
    spike: float
    seen_at: float
    stands_until: float  # a staircase is still growing between two of its steps

    @property
    def urgency(self) -> float:
        return _urgency(self.expected, self.gain, self.steps)


def _urgency(expected: float, gain: float, steps: float) -> float:
    """Rank windows by expected growth and by rate. Ties go to the longer window."""
    return (expected + gain / 20) * (gain / steps) ** 2


class Detector:
    """Detects sustained growth in the memory of one holder.

    `least_bytes` is the smallest gain that counts. The longest window is 40 * 2**(levels - 1)
    steps. If `warms_up` is false, early growth is not discounted as a warm-up.
    """

    def __init__(
        self,
        step_seconds: float = 60,
        least_bytes: float = 64 * 2**20,
        levels: int = 7,
        warms_up: bool = True,
    ) -> None:
        self.history = History(step_seconds, levels + _PAST_LEVELS_UP)
        self._least_bytes, self._levels, self._warms_up = least_bytes, levels, warms_up
        self._plateau = Plateau()
        # (level, growth), from the highest level down. Each is more urgent than the one before.
        self._found: list[tuple[int, _Growth]] = []
        self._changed_levels = levels  # how many have had a new bucket since they were searched
        self._growth: _Growth | None = None
        self._finding, self._is_judged = STEADY, True

    def add(self, seconds: float, used_bytes: float) -> None:
        """Add a sample. Samples come in order, at any interval, timed by a monotonic clock."""
        history, before = self.history, self.history.steps
        known_rate = 0 if self._finding is STEADY else self._finding.bytes_per_second
        history.add(seconds, used_bytes, known_rate)
        if history.steps == before:
            return
        if history.steps < before:  # a long gap began a new history
            self._growth, self._found = None, []
        changed_levels = (history.steps ^ before).bit_length()
        # Once hours of growth have been found, short windows are searched less often, to save time.
        established = self._growth and self._growth.steps > _WINDOWS[0] << WIDE_LEVEL
        is_due = changed_levels > WIDE_LEVEL or not established
        if is_due and changed_levels > self._changed_levels:
            self._changed_levels = changed_levels
        if changed_levels > WIDE_LEVEL and history.steps:
            self._plateau.add(history.steps, median(history.levels[0].typical[-9:].tolist()))
        self._is_judged = False

    def finding(self) -> Finding:
        if not self._is_judged:
            self._finding, self._is_judged = self._judge(), True
        return self._finding

    def _judge(self) -> Finding:
        history = self.history
        growth = self._most_urgent()
        if not growth and self._growth and history.steps <= self._growth.stands_until:
            growth = self._growth._replace(expected=0)
        self._growth = growth
        # Once half of the gain has been freed, the fitted curve is out of date.
        if growth and max(history.levels[0].high[-_RECENT_BUCKETS:]) > growth.top - growth.gain / 2:
            since = growth.gain / growth.steps * (history.steps - growth.seen_at)
            seconds = growth.steps * history.step_seconds
            peak = growth.top + growth.spike + (since if growth.expected else 0)
            return Finding("growing", growth.gain, seconds, growth.expected, peak, growth.spike)
        levelled = self._plateau.is_reached(history.steps, self._least_bytes)
        return LEVELLED_OFF if levelled else STEADY

    def _most_urgent(self) -> _Growth | None:
        """Search the levels that have changed. Those are always the lowest ones."""
        found, history = self._found, self.history
        while found and found[-1][0] < self._changed_levels:
            found.pop()
        while self._changed_levels:
            self._changed_levels = number = self._changed_levels - 1
            if number >= self._levels or history.steps >> number <= _WINDOWS[0]:
                continue
            if growth := self._search(number, found[-1][1].urgency if found else 0):
                found.append((number, growth))
        return found[-1][1] if found else None

    def _search(self, number: int, to_beat: float) -> _Growth | None:
        """Return the most urgent growth at level `number`, if its urgency exceeds `to_beat`."""
        level, best = self.history.levels[number], None
        for curve in curves(level, number, self._least_bytes):
            for buckets in reversed(_WINDOWS):
                steps = buckets << number
                if steps < SHORTEST_STEPS or buckets >= len(curve.values):
                    continue
                rough = rough_gain(curve.values, buckets + 1)
                if rough < self._least_bytes / 2 or _urgency(rough, rough, steps) <= to_beat:
                    continue
                if not (climb := find_climb(curve.values[-1 - buckets :], self._least_bytes)):
                    continue
                climb = upper = climb._replace(top=climb.top - curve.above_medians)
                if curve.ceiling:
                    ceiling = find_climb(curve.ceiling[-1 - buckets :], climb.gain / 4)
                    if not ceiling:
                        continue
                    upper = ceiling
                expected = self._expected(climb, upper, number, buckets + curve.lag_buckets)
                urgency = _urgency(expected, climb.gain, steps)
                if expected > 0 and urgency > to_beat:
                    best, to_beat = (climb, buckets, expected, curve), urgency
        if not best:
            return None
        climb, buckets, expected, curve = best
        steps, now = buckets << number, self.history.steps
        rise = climb.gain / buckets
        top = min(climb.top, median(level.typical[-3:]) + 2 * rise)
        spike = self._spike(number, rise)
        if curve.ceiling:
            spike = max(spike, max(curve.ceiling[-1], *level.high[-PHASE_BUCKETS:]) - top)
        ended, stands_until = now >> number << number, now + (1 << number) + 2 * steps / climb.rises
        return _Growth(climb.gain, steps, expected, top, spike, ended, stands_until)

    def _expected(self, climb: Climb, upper: Climb, number: int, buckets: int) -> float:
        """Return the bytes still expected: the gain so far, less what else could explain it.

        `upper` is the same climb in the workload's highest phase, and is compared with the past.
        """
        steps, age = buckets << number, self.history.steps
        past, loading = self._past(number, buckets)
        base = upper.top - upper.gain
        regained = max(0, max(past[loading:], default=0) - base)
        if regained > _MOST_REGAINED * upper.gain:
            if _passed_through(past, base, min(upper.top, base + regained)) or not climb.is_clean:
                return 0
            regained, age = 0, steps  # the earlier level was another phase, and this one is young
        rate, trusted = climb.gain / steps, min(climb.sustained, climb.gain - regained)
        if self._warms_up and climb.top <= _EXPLAINED_FACTOR * (climb.top - climb.gain):
            trust = (age - _UNTRUSTED_STEPS) / (_TRUSTED_STEPS - _UNTRUSTED_STEPS)
            trusted = max(
                min(trusted, _LEAST_EXPECTED_STEPS * rate),
                min(1, max(0, trust)) * (trusted - _DISCOUNTED_STEPS * rate),
            )
        return min(trusted - climb.largest_rise, climb.remaining)

    def _past(self, number: int, buckets: int) -> tuple[Sequence[float], int]:
        """Return the levels held before a window, and how many of them belong to start-up."""
        history, wider = self.history, number + _PAST_LEVELS_UP
        began = ((history.steps >> number) - buckets - 1) >> _PAST_LEVELS_UP
        kept = history.levels[wider].typical
        first = (history.steps >> wider) - len(kept)
        return kept[: max(0, began - first)], max(0, (LOADING_STEPS >> wider) - first)

    def _spike(self, number: int, rise: float) -> float:
        """Return the height of the largest spike above the buckets before and after it.

        `rise` is the growth from one bucket to the next.
        """
        level = self.history.levels[number]
        first = (self.history.steps >> number) - len(level.high)
        start = max(_SPIKE_BUCKETS, (_START_UP_STEPS >> number) - first)
        spike, typical = 0.0, level.typical.tolist()
        for index, high in enumerate(level.high[start:], start):
            before = median(typical[index - _SPIKE_BUCKETS : index]) + 3 * rise
            if high - before > spike:
                after = typical[index : index + _SPIKE_BUCKETS]
                spike = max(spike, high - max(before, median(after) - len(after) // 2 * rise))
        return spike

    def dump(self) -> list[float]:
        """Return the detector's state, in the order that state files of version 1 store it."""
        growth = self._growth or ()
        return [*self.history.dump(), *msgspec.structs.astuple(self._plateau), *growth]

    def load(self, dumped: Iterable[float]) -> None:
        """Restore the state. Raises ValueError if the numbers are not from `dump`."""
        numbers = iter(dumped)
        self.history.load(numbers)
        gain, high, kept, largest_rise, rose_at, rose_to = islice(numbers, 6)
        self._plateau = Plateau(gain, high, kept, largest_rise, rose_at, rose_to)
        if growth := list(islice(numbers, len(_Growth._fields))):
            if len(growth) < len(_Growth._fields) or not self.history.steps:
                raise ValueError("the detector's state is truncated")
            self._growth = _Growth(*growth)
            if self._growth.steps <= 0:
                raise ValueError("the stored growth has no duration")
        self._finding = self._judge()


def _passed_through(past: Sequence[float], base: float, top: float) -> bool:
    """Return whether several levels in this range were held before, as they are in a cycle.

    A holder that jumped to a higher level, and later dropped from it, never held this range.
    """
    eighths = {int(8 * (value - base) / (top - base)) for value in past if base < value <= top}
    return len(eighths) >= _LEVELS_OF_A_CYCLE
