"""Follows what one stack has outstanding, and says how much of that has piled up."""

from itertools import pairwise
from typing import NamedTuple

_MAX_STEPS = 16
_LEAST_STEPS = 3
_LONGEST_GAP_SHARE = 0.6  # a longer pause lies between two phases, each with its own set-up
_LATER_SHARE = 0.45  # of even growth, that comes in the last 55% of its time


class HeldLevel(NamedTuple):
    """A level that the stack has not fallen below since `time`."""

    time: float
    calls: int
    bytes: int


class StackGrowth(NamedTuple):
    """How much more a stack has outstanding than at its first level."""

    calls: int = 0
    bytes: int = 0
    growing: bool = False  # the growth went on; a stack that fills a pool stops
    even_seconds: float = 0  # how long it has grown at an even pace until now; 0 if it has not
    even_rises: int = 0  # in that time; calls that come close together count once


class Staircase:
    """The levels that a stack has reached and never given back, oldest and lowest first."""

    def __init__(self, now: float) -> None:
        self._steps: list[HeldLevel] = []
        self._began = now
        self._longest_life = 0.0  # of a level that was given back

    def add(self, now: float, calls: int, size: int) -> None:
        steps, since = self._steps, now
        while steps and (steps[-1].bytes or steps[-1].calls) > (size or calls):
            since = steps.pop().time
            self._longest_life = max(self._longest_life, now - since)
        if (size or calls) > ((steps[-1].bytes or steps[-1].calls) if steps else 0):
            steps.append(HeldLevel(since, calls, size))
        if len(steps) > _MAX_STEPS:
            gaps = {at: steps[at + 1].time - steps[at - 1].time for at in range(1, len(steps) - 1)}
            del steps[min(gaps, key=gaps.__getitem__)]

    def growth(self, now: float) -> StackGrowth:
        """Count only levels that have outlived what the stack frees: the rest may be temporary."""
        life = min(self._longest_life, (now - self._began) / 2)
        steps = [step for step in self._steps if now - step.time >= life]
        if len(steps) < 2:
            return StackGrowth()
        first, last = steps[0], steps[-1]
        goes_on = now - life - last.time <= (last.time - first.time) / 2
        # A program often exits right after its last rise, so a young one counts if it is on time.
        with_young = self._steps[: len(steps) + 1]
        rises = max(_even_rises(steps, now - life), _even_rises(with_young, now))
        return StackGrowth(
            max(0, last.calls - first.calls),
            last.bytes - first.bytes,
            goes_on and len(steps) >= _LEAST_STEPS,
            last.time - first.time if rises else 0,
            rises,
        )


def _even_rises(steps: list[HeldLevel], now: float) -> int:
    """Count the rises, or return 0 if they slowed or stopped, as those of a pool do."""
    first, last = steps[0], steps[-1]
    span = last.time - first.time
    gaps = [later.time - earlier.time for earlier, later in pairwise(steps)]
    if now - last.time > 1.5 * max(gaps) or max(gaps) > _LONGEST_GAP_SHARE * span:
        return 0
    halfway = max(step for step in steps if step.time <= first.time + 0.45 * span)
    if last.bytes - halfway.bytes < _LATER_SHARE * (last.bytes - first.bytes):
        return 0
    return 1 + sum(gap >= span / (2 * _MAX_STEPS) for gap in gaps)
