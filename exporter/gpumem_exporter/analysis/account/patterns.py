"""Decides what the growth of one retainer means, from what the program did around it."""

import re
from collections.abc import Sequence
from enum import Enum
from itertools import accumulate, pairwise

from gpumem_exporter.analysis.retention import (
    is_librarys_local,
    is_optimizer_state,
    is_set_up,
    keeps_gaining,
    seconds_between_gains,
)
from gpumem_exporter.model.retainers import Retainer

from .history import PoolHistory, ProcessHistory
from .trends import TEAR_DOWN_SECONDS

_SHORTEST_SECONDS = 5  # a container that fills faster than this is being set up
_OVERDUE_GAINS = 2.5  # a container has stopped once it has missed this many of its usual gains
_LATER_WORK_SHARE = 0.15  # of the work during its growth; less than this after it is a load's end
_SLOWING_SHARE = 0.4  # of its first pace
_GAINS_FOR_A_PACE = 12


class Pattern(Enum):
    """How a retainer grew: the verdict that follows, and the reason as a clause about {name}."""

    LEAK = "leak", "{name} only gained items"
    LOAD_STOPPED = "leak", "{name} only gained items, for as long as the program had work"
    MEMORY_RAN_OUT = "leak", "{name} only gained items, until memory ran out"
    EXPECTED = "growing", "the growth of {name} is marked as expected"
    FEW_GAINS = "growing", "{name} gained items too few times to tell a leak from a set-up"
    SLOWING = "growing", "{name} gained items ever more slowly, as a cache that saturates does"
    FILLING = "growing", "{name} has a fixed capacity, and was still filling"
    ENLARGING = "growing", "{name} gained no items, but its values got larger"
    STOPPED_UNSEEN = "growing", "{name} stopped gaining items, but so may the program's work have"
    RELEASED = "levelled_off", "{name} grew, and the program released it by itself"
    JOINED = "growing", "all of it was copied at the end, as when results are joined into one"
    FULL = "levelled_off", "{name} filled up to its fixed capacity"
    STOPPED = "levelled_off", "{name} stopped growing while the program worked on"
    LOADED = "levelled_off", "{name} was filled once, with next to no other work"

    def __init__(self, verdict: str, reason: str) -> None:
        self.verdict, self.reason = verdict, reason


def pattern_of(
    retainer: Retainer, process: ProcessHistory, expected: Sequence[str]
) -> Pattern | None:
    """Judge a retainer that grew. Return None if that was only a model being loaded or set up."""
    if is_set_up(last_grew_at(retainer), process.loaded_at) or is_optimizer_state(retainer):
        return None
    if retainer.trend == "released":
        return Pattern.RELEASED
    last_gain_at, record = retainer.last_gain_at, process.record
    if retainer.trend == "steady" or last_gain_at is None or record is None:
        return None
    if retainer.gains < 2 and not retainer.capacity:
        return None
    if _was_released(retainer, process):
        return Pattern.RELEASED
    if is_expected(retainer.path, expected):
        return Pattern.EXPECTED
    if retainer.capacity:
        return Pattern.FULL if retainer.count >= retainer.capacity else Pattern.FILLING
    overdue = max(TEAR_DOWN_SECONDS, _OVERDUE_GAINS * seconds_between_gains(retainer))
    has_stopped = record.time - last_gain_at > overdue
    if retainer.trend == "enlarging":
        return Pattern.STOPPED if has_stopped else Pattern.ENLARGING
    span = last_gain_at - max(retainer.first_gain_at or 0, process.loaded_at)
    if not keeps_gaining(retainer) or span < _SHORTEST_SECONDS:
        is_one_object = retainer.reason == "reference" and not retainer.container
        return None if has_stopped or is_one_object else Pattern.FEW_GAINS
    if has_stopped:
        return _after_stopping(retainer, process)
    return Pattern.SLOWING if _is_slowing(retainer, process) else Pattern.LEAK


def last_grew_at(retainer: Retainer) -> float:
    """Return the time of its last gain, also if the program has since released it."""
    largest = max(retainer.history, key=lambda entry: (entry[2], entry[0]), default=(0, 0, 0))
    return largest[0] if retainer.trend == "released" else retainer.last_gain_at or 0


def is_expected(name: str, expected: Sequence[str]) -> bool:
    """Return whether a name given to --expect-growth is this name, or a whole part of this path."""
    return any(
        re.search(rf"(?<!\w){re.escape(each.removesuffix('[*]'))}(?!\w)", name) for each in expected
    )


def _counts_work(process: ProcessHistory) -> bool:
    """Only PyTorch and JAX count every allocation."""
    frameworks = {framework for framework, _ in process.pools}
    return bool(frameworks) and frameworks <= {"torch", "jax"}


def _after_stopping(retainer: Retainer, process: ProcessHistory) -> Pattern:
    """Tell a buffer that became full from a leak whose load ended."""
    first, last = retainer.first_gain_at or 0, retainer.last_gain_at or 0
    if process.failure and process.failure.time >= last - seconds_between_gains(retainer):
        return Pattern.MEMORY_RAN_OUT
    during = process.work_until(last) - process.work_until(first)
    after = process.work_until(float("inf")) - process.work_until(last)
    if after > during * max(_LATER_WORK_SHARE, _OVERDUE_GAINS / retainer.gains):
        return Pattern.STOPPED
    if not _counts_work(process):
        return Pattern.STOPPED_UNSEEN
    return Pattern.LOADED if during <= 1.5 * retainer.growth_count else Pattern.LOAD_STOPPED


def _is_slowing(retainer: Retainer, process: ProcessHistory) -> bool:
    """Return whether its pace fell both by the clock and for the work done, as no load explains."""
    history = [entry for entry in retainer.history if entry[0] >= (retainer.first_gain_at or 0)]
    if min(len(history), retainer.gains) < _GAINS_FOR_A_PACE:
        return False
    sizes, times = [held for _, _, held in history], [at for at, _, _ in history]
    clocks: list[Sequence[float]] = [times]
    if _counts_work(process):
        clocks.append([process.work_until(at) for at in times])
    third = len(history) // 3
    edges = (0, third, -1 - third, -1)
    paces = (
        [(sizes[b] - sizes[a]) / max(1e-9, clock[b] - clock[a]) for a, b in pairwise(edges)]
        for clock in clocks
    )
    return all(
        last < middle < first and last < _SLOWING_SHARE * first for first, middle, last in paces
    )


def _was_released(retainer: Retainer, process: ProcessHistory) -> bool:
    """Return whether the program lets go of it, although the last walk still found it grown."""
    sizes = [held for _, _, held in retainer.history]
    peaks = accumulate(sizes, max)
    emptied = [peak for peak, held in zip(peaks, sizes, strict=True) if held < peak / 2]
    if emptied and retainer.bytes <= 1.25 * emptied[-1]:
        return True  # it is on its way round a cycle, as an epoch's results are
    if not retainer.ended or process.first_failure_at or not process.record:
        return False
    # Every local is released when its function returns. That proves nothing if the program ends
    # then, unless a library gathered a result in a local, or the pieces were first joined into one.
    if is_librarys_local(retainer):
        return True
    last, end = retainer.last_gain_at or 0, process.record.time
    half = retainer.growth_bytes / 2
    return any(
        pool.live.at(last) - pool.live.at(max(last, end - 2 * TEAR_DOWN_SECONDS)) > half
        or was_joined(pool, last, retainer.growth_bytes)
        for pool in (process.pools.values() if retainer.memory == "gpu" else ())
    )


def was_joined(pool: PoolHistory, grown_until: float, grown_bytes: float) -> bool:
    """Return whether a copy of all that had grown was made at its end, as torch.cat makes one."""
    jump = pool.peak.peak - pool.peak.at(grown_until - 1)
    return 0.75 * grown_bytes < jump < 1.25 * grown_bytes
