"""Tests whether one window of samples is a sustained climb, and estimates how much more will come.

The window is fitted with the closest curve that never falls. That curve ignores both dips and
spikes, and keeps the shape of a staircase. Every test below is made on the fitted curve.
"""

import math
from collections.abc import Sequence
from heapq import heappush, heapreplace
from operator import sub
from typing import NamedTuple

# A leak rises at least this many times, counted as equal rises. A pool fills in fewer.
_FEWEST_RISES = 5.5
# Noise is the mean distance between the samples and the curve. These are multiples of it.
_LEAST_GAIN_IN_NOISE = 8
_CLEAN = 2  # a clean climb passes the tests of rises and of noise by this factor
_CHANCE_GAIN_IN_NOISE = 4  # the gain that noise alone can produce
# The sustained gain is capped at this multiple of the slowest third's, to discount a single burst.
_GAIN_OVER_SLOWEST_PART = 4
_TRUST_IN_SLOWING_GROWTH = 0.25  # the share of a slowing climb's extrapolation that is expected
_STOPPED_PACE = 1 / 3  # a climb has stopped once it is slower than this share of its fastest third


class Climb(NamedTuple):
    """A sustained rise in one window. Sizes are in bytes."""

    gain: float
    top: float  # the level at the window's end
    rises: float  # the effective number of rises: n equal rises count as n, unequal ones as fewer
    largest_rise: float
    sustained: float  # the part of the gain that neither noise nor a burst explains
    remaining: float  # the most growth that is still to come; infinite unless it is slowing down
    is_clean: bool  # far more even and less noisy than a climb has to be


def rough_gain(values: list[float], length: int) -> float:
    """Estimate the gain of the last `length` values cheaply.

    It is 0 unless most of their last third is above the first.
    """
    third = length // 3
    early, late = values[-length : third - length], values[-third:]
    early.sort()
    late.sort()
    if late[third // 3] <= early[-1 - third // 4]:
        return 0
    return 1.5 * (late[third // 2] - early[third // 2])


def find_climb(values: Sequence[float], least_gain: float) -> Climb | None:
    """Return the climb in `values`, which are evenly spaced in time, or None if there is none."""
    last = len(values) - 1
    third, sixth = last // 3, last // 6
    curve = rising_curve(values)
    gain = curve[-1] - curve[0]
    rises = list(map(sub, curve[1:], curve))

    def per_third(start: int, end: int) -> float:
        return (curve[end] - curve[start]) / (end - start) * last / 3

    part_gains = (
        per_third(0, third),
        per_third(third, last - third),
        per_third(last - third, last),
    )
    if 3 * min(part_gains) < least_gain:
        return None
    even_rises = (gain / math.hypot(*rises)) ** 2
    noise = sum(map(abs, map(sub, values, curve))) / last
    if even_rises < _FEWEST_RISES or gain < _LEAST_GAIN_IN_NOISE * noise:
        return None

    # A warm-up slows down. Extrapolate the thirds' gains as a geometric series.
    latest = (part_gains[-1] + min(part_gains[-1], per_third(last - sixth, last))) / 2
    if latest < _STOPPED_PACE * max(part_gains):
        return None
    slowed = max(part_gains) - latest
    remaining = _TRUST_IN_SLOWING_GROWTH * latest**2 / slowed if slowed > 0 else math.inf
    sustained = min(gain, _GAIN_OVER_SLOWEST_PART * min(part_gains)) - _CHANCE_GAIN_IN_NOISE * noise
    # The largest rise may be a jump or a spike, so it counts only as much as the second largest.
    second, largest = sorted(rises)[-2:]
    top = curve[-1] - max(0, rises[-1] - second)
    is_clean = (
        even_rises >= _CLEAN * _FEWEST_RISES and gain >= _CLEAN * _LEAST_GAIN_IN_NOISE * noise
    )
    return Climb(gain - largest + second, top, even_rises, largest, sustained, remaining, is_clean)


def rising_curve(values: Sequence[float]) -> list[float]:
    """Fit an isotonic regression. It minimizes absolute error, so outliers have little effect."""
    if (curve := list(values)) == sorted(curve):
        return curve
    later = [curve[-1]]
    for index in range(len(curve) - 2, -1, -1):
        if later[0] < (value := curve[index]):
            heapreplace(later, value)
        heappush(later, value)
        curve[index] = later[0]
    highest = curve[0]
    return [(highest := value) if value > highest else highest for value in curve]
