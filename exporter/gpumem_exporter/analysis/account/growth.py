"""Weighs a process's retainers and curves, and gives the verdict on its growth.

A retainer is direct evidence, so it decides where it accounts for the growth. The shape of a curve
decides the rest, such as a native library's memory.
"""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gpumem_exporter.analysis.oom.causes import hold_enough_of
from gpumem_exporter.analysis.retention import (
    LEAST_GAINS,
    gained_bytes,
    gaining_seconds,
    is_kept_graph,
    keeps_gaining,
)
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.retainers import Retainer

from . import trends
from .history import ProcessHistory
from .native import native_growth, piling_up
from .patterns import Pattern, is_expected, last_grew_at, pattern_of, was_joined
from .trends import LEAST_BYTES, Trend

_EXPLAINED_SHARE = 0.7  # of a curve's growth, for retainers to account for it
_LISTED_SHARE = 0.05  # of the largest growth, for a retainer to be listed
_IN_STEP_CORRELATION = 0.9
# Host RAM also grows for a long while as libraries load, and as they compile a plan for each new
# shape. With no retainer, its growth is a leak only if it is this large and lasts this long.
_HOST_LEAK_BYTES, _HOST_LEAK_SECONDS = 2**30, 12


class Growth(NamedTuple):
    """The verdict on one kind of a process's memory, with its evidence."""

    verdict: str
    trend: Trend | None = None
    kind: str = ""  # what grew: a key of LEAST_BYTES
    bytes: float = 0
    seconds: float = 0  # how long that growth took; 0 if unknown
    pattern: Pattern | None = None  # of the first retainer, if the retainers decided
    retainers: tuple[Retainer, ...] = ()
    sites: tuple[Site, ...] = ()

    @property
    def goes_on(self) -> bool:
        return self.verdict in ("leak", "growing")

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0

    def excused(self, pattern: Pattern) -> "Growth":
        """Return the same growth as no leak, because this pattern explains it."""
        return self._replace(verdict=pattern.verdict, pattern=pattern)

    def resized(self, amount: float) -> "Growth":
        """Return the same growth with a better figure for its amount, at the same rate."""
        rate = self.bytes_per_second
        return self._replace(bytes=amount, seconds=amount / rate if rate else 0)


def gpu_growth(process: ProcessHistory, trend: Trend | None, expected: Sequence[str]) -> Growth:
    """Judge a process's GPU memory. `expected` has the names given to --expect-growth."""
    growth = _weigh(process, judge_curve(trend), "live", expected)
    growth = _with_native(process, growth, "outside_pools" if process.pools else "driver")
    if growth.goes_on and not growth.retainers:
        growth = _with_opaque(growth, process.retainers, expected)
    if _was_joined(process, growth):
        growth = growth.excused(Pattern.JOINED)
    growth = growth._replace(sites=sites_of(process, growth))
    places = [f"{site.file}:{site.position}" for site in growth.sites]
    all_expected = places and all(is_expected(place, expected) for place in places)
    if growth.verdict == "leak" and (all_expected or growth.kind in expected):
        return growth.excused(Pattern.EXPECTED)
    return growth


def host_growth(process: ProcessHistory, expected: Sequence[str]) -> Growth:
    """Judge the host RAM of a process and its workers."""
    trend = trends.host_trend(process)
    if not (trend and (trend.grows or trend.rise.bytes)):
        return Growth("steady")
    by_curve = judge_curve(trend)
    if not trend.grows:
        by_curve = Growth("steady", trend)  # a few steps in host RAM are every program's start-up
    elif not _is_host_leak(process, trend):
        by_curve = by_curve._replace(verdict="growing")
    growth = _with_native(process, _weigh(process, by_curve, "host", expected), "host")
    if growth.goes_on and not growth.retainers:
        # Only the curve can judge these: a worker's memory is freed whenever it is restarted.
        of_workers = sorted(process.workers_retainers.values(), key=lambda each: -each.growth_bytes)
        kept = [each for each in of_workers if each.growth_bytes >= growth.bytes / 100]
        growth = growth._replace(retainers=tuple(kept[:1]))
        if kept and (kept[0].capacity or is_expected(kept[0].path, expected)):
            growth = growth.excused(Pattern.FILLING if kept[0].capacity else Pattern.EXPECTED)
    growth = growth._replace(sites=sites_of(process, growth))
    if growth.verdict == "leak" and "host" in expected:
        return growth.excused(Pattern.EXPECTED)
    return growth


def sites_of(process: ProcessHistory, growth: Growth) -> tuple[Site, ...]:
    """Return the lines that allocated what grew, most growth first."""
    if growth.kind not in ("live", "cache"):
        return native_growth(process, growth.trend, growth.kind, growth.bytes).sites
    trend, leaked = growth.trend, growth.bytes if growth.verdict == "leak" else 0
    pools = [trend.pool] if trend and trend.pool else process.pools.values()
    until = trend.until if trend else float("inf")
    found = [trends.grown_sites(pool, until, leaked) for pool in pools]
    sites = max(found, key=lambda sites: sites[0].growth_bytes if sites else 0, default=())
    if leaked:
        return sites if not growth.retainers or hold_enough_of(sites, leaked) else ()
    return sites if sum(site.growth_bytes for site in sites) >= growth.bytes / 2 else ()


def _with_native(process: ProcessHistory, growth: Growth, kind: str) -> Growth:
    """Let a native site that piles up memory decide, like a retainer, whatever the curve showed."""
    is_decided = growth.verdict == "leak" or (growth.pattern and growth.kind == kind)
    if is_decided or not (found := piling_up(process, growth.trend, kind)):
        return growth
    if found.even_rises < LEAST_GAINS and growth.verdict == "growing":
        return growth
    verdict = "leak" if found.even_rises >= LEAST_GAINS else "growing"
    return Growth(verdict, growth.trend, kind, found.site.growth_bytes, found.even_seconds)


def _was_joined(process: ProcessHistory, growth: Growth) -> bool:
    """Return whether a leak with no retainer was only pieces that were concatenated at the end."""
    trend, is_unnamed = growth.trend, growth.kind == "live" and not growth.retainers
    if not (growth.verdict == "leak" and is_unnamed and trend and trend.pool):
        return False
    return not process.first_failure_at and was_joined(trend.pool, trend.until, growth.bytes)


def judge_curve(trend: Trend | None) -> Growth:
    """Return the verdict from the shape of a curve alone."""
    if not trend or (trend.seconds < trends.SHORTEST_SECONDS and not trend.grows):
        return Growth("too_short", trend)
    finding, rise = trend.finding, trend.rise
    if trend.grows:
        return Growth("leak", trend, trend.kind, trend.whole.seen_bytes, trend.whole.seconds)
    if finding.trend == "levelled_off":
        return Growth("levelled_off", trend, trend.kind, finding.seen_bytes or rise.bytes)
    if rise.bytes:
        return Growth("growing" if rise.goes_on else "levelled_off", trend, trend.kind, rise.bytes)
    return Growth("steady", trend)


def _weigh(process: ProcessHistory, by_curve: Growth, kind: str, expected: Sequence[str]) -> Growth:
    """Return the retainers' verdict, unless the curve shows growth that they don't account for."""
    memory = "host" if kind == "host" else "gpu"
    retainers = (each for each in process.retainers if each.memory == memory)
    grown = [each._replace(growth_bytes=gained_bytes(each)) for each in retainers]
    grown.sort(key=lambda each: -each.growth_bytes)
    patterns = [(each, pattern_of(each, process, expected)) for each in grown]
    judged = [(each, found) for each, found in patterns if found]
    is_named = any(found.verdict == "leak" for _, found in judged)
    if by_curve.verdict == "leak" and by_curve.kind == kind and not is_named:
        unseen = [each for each, found in patterns if _leaks_unseen(each, found, by_curve)]
        if unseen:
            grew = unseen[0]._replace(growth_bytes=int(by_curve.bytes))
            pattern = Pattern.EXPECTED if is_expected(grew.path, expected) else Pattern.LEAK
            return by_curve._replace(verdict=pattern.verdict, pattern=pattern, retainers=(grew,))
    for verdict in ("leak", "growing", "levelled_off"):
        group = [pair for pair in judged if pair[1].verdict == verdict]
        amount = sum(each.growth_bytes for each, _ in group)
        if amount < LEAST_BYTES[kind]:
            continue
        (first, pattern), trend = group[0], by_curve.trend
        least = _LISTED_SHARE * first.growth_bytes
        listed = tuple(each for each, _ in group if each.growth_bytes >= least)
        if verdict != "leak" and trend and not _accounts_for(judged, by_curve, kind):
            few = tuple(each for each, found in group if found is Pattern.FEW_GAINS)
            return by_curve._replace(retainers=few if by_curve.kind == kind else ())
        seconds = gaining_seconds(first)
        if verdict != "leak" and by_curve.verdict == "leak":
            amount, seconds = int(by_curve.bytes), by_curve.seconds
        kind = "cache" if first.reason == "cuda_graph" else kind
        return Growth(verdict, trend, kind, amount, seconds, pattern, listed)
    return by_curve


def _leaks_unseen(retainer: Retainer, pattern: Pattern | None, leak: Growth) -> bool:
    """Return whether it only seems to stop or slow, having outgrown the walks during a leak."""
    if not (retainer.partly_seen and leak.trend):
        return False
    if is_kept_graph(retainer):  # which can outgrow the very first walk
        return True
    seems_to_fade = pattern in (Pattern.STOPPED, Pattern.STOPPED_UNSEEN, Pattern.SLOWING)
    gained_in_it = last_grew_at(retainer) >= leak.trend.until - leak.seconds
    return seems_to_fade and gained_in_it and keeps_gaining(retainer)


def _accounts_for(judged: Sequence[tuple[Retainer, Pattern]], by_curve: Growth, kind: str) -> bool:
    """Return whether retainers that are no leak grew as much as the curve, at the same time."""
    trend = by_curve.trend
    if not trend or not by_curve.goes_on:
        return by_curve.verdict != "too_short"
    since = trend.until - (by_curve.seconds or trend.seconds)
    beside = [
        retainer
        for retainer, pattern in judged
        if last_grew_at(retainer) >= since
        and (pattern is not Pattern.FEW_GAINS or by_curve.verdict != "leak")
    ]
    concurrent = sum(retainer.growth_bytes for retainer in beside)
    if by_curve.kind != kind:
        return False
    is_enlarging = any(found is Pattern.ENLARGING for _, found in judged)
    if trend.pool and concurrent and is_enlarging:
        # A leak lifts a step's peak by no more than its floor. Larger inputs lift it by far more.
        middle = (since + trend.until) / 2
        if trend.pool.peak.at(trend.until) - trend.pool.peak.at(middle) > by_curve.bytes:
            return True
    # The curve's growth may begin with the start-up, before any of them gained.
    first = min((each.first_gain_at or since for each in beside), default=since)
    grown = by_curve.bytes
    if trend.until - first >= trends.SHORTEST_SECONDS / 2:
        level = trend.curve.floor(trend.until)
        if is_enlarging and grown <= 2 * concurrent / _EXPLAINED_SHARE:
            # A value exists twice while a larger copy is made, and one second's samples may all
            # have caught that.
            level = trend.curve.floor(trend.until, span=max(1, (trend.until - first) / 5))
        grown = min(grown, level - trend.curve.floor(first + 1))
    return bool(concurrent) and concurrent >= _EXPLAINED_SHARE * grown


def _with_opaque(growth: Growth, retainers: Sequence[Retainer], expected: Sequence[str]) -> Growth:
    """Name a container of objects of unknown size that gained items in step with the memory."""
    if not (trend := growth.trend):
        return growth
    in_step = []
    for retainer in retainers:
        history = [entry for entry in retainer.history if entry[0] <= trend.until]
        if retainer.memory == "unknown" and retainer.gains >= 3:
            counts, sizes = [n for _, n, _ in history], [trend.curve.at(at) for at, _, _ in history]
            with suppress(statistics.StatisticsError):  # one of them never changed
                if (fit := statistics.correlation(counts, sizes)) >= _IN_STEP_CORRELATION:
                    in_step.append((not retainer.in_library, fit, retainer))
    if not in_step:
        return growth
    retainer = max(in_step, key=lambda entry: entry[:2])[2]
    growth = growth._replace(retainers=(retainer._replace(growth_bytes=int(growth.bytes)),))
    if is_expected(retainer.path, expected):
        return growth.excused(Pattern.EXPECTED)
    if keeps_gaining(retainer):
        seconds = growth.seconds or gaining_seconds(retainer)
        return growth._replace(verdict="leak", seconds=seconds)
    return growth


def _is_host_leak(process: ProcessHistory, trend: Trend) -> bool:
    finding = trend.whole
    if process.lost and process.lost.killed_by_kernel:
        return True
    in_workers = process.workers_host.peak >= finding.seen_bytes / 2
    if in_workers and any(map(keeps_gaining, process.workers_retainers.values())):
        return True
    on_gpu = (each for each in process.retainers if each.memory == "gpu")
    shapes_change = any(each.trend == "enlarging" for each in on_gpu)
    if finding.seen_bytes < _HOST_LEAK_BYTES or shapes_change:
        return False
    thirds = [trend.until - finding.seconds * part / 3 for part in (3, 2, 1, 0)]
    work = [process.work_until(at) for at in thirds]
    worked_throughout = not process.pools or len(set(work)) == len(work)
    return worked_throughout and finding.seconds >= _HOST_LEAK_SECONDS
