"""Estimates the throughput that a program loses to something that wakes now and then.

A machine's speed drifts by far more than 1% within seconds, which swamps a comparison of two runs.
So the steps around each wake are compared with those just before and after it.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Span = tuple[float, float]


class Loss(NamedTuple):
    share: float  # of the throughput
    error: float  # its standard error
    wakes_per_second: float


def loss_to(wakes: Iterable[Span], ends: Sequence[float], tail: float) -> Loss:
    """`ends` are the times at which steps ended. A wake may slow them for `tail` seconds more."""
    seconds, steps = ends[-1] - ends[0], len(ends) - 1
    step = seconds / steps
    inside = [
        wake for wake in wakes if ends[0] + step < wake[0] and wake[1] + tail + step < ends[-1]
    ]
    windows = _merged((began - step, ended + tail + step) for began, ended in inside)
    edges = [(ends[0], ends[0]), *windows, (ends[-1], ends[-1])]
    lost = []
    for (_, quiet_from), (start, end), (quiet_until, _) in zip(
        edges, windows, edges[2:], strict=False
    ):
        length = end - start
        before, after = max(quiet_from, start - length), min(quiet_until, end + length)
        quiet = _steps_in(ends, before, start) + _steps_in(ends, end, after)
        expected = quiet * length / (after - before - length)
        lost.append((expected - _steps_in(ends, start, end)) / steps)
    if sum(end - start for start, end in windows) > seconds / 2:
        raise ValueError("the wakes leave too little quiet time to compare them with")
    return Loss(sum(lost), statistics.stdev(lost) * len(lost) ** 0.5, len(inside) / seconds)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _steps_in(ends: Sequence[float], start: float, end: float) -> float:
    """A step at an edge counts in part."""

    def done_by(time: float) -> float:
        index = min(bisect_right(ends, time), len(ends) - 1)
        return index + (time - ends[index]) / (ends[index] - ends[index - 1])

    return done_by(end) - done_by(start)
