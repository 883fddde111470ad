"""Runs the leak detector on a process: which curves it gets, up to when, and how finely."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from gpumem_exporter.analysis.growth import Detector, Finding
from gpumem_exporter.analysis.growth.extent import whole_growth
from gpumem_exporter.model.pools import Site

from .history import Curve, Point, PoolHistory, ProcessHistory

MIB = 2**20
# A whole curve is judged in this many steps, or in fewer of the usual length.
_STEPS, _STEP_SECONDS = 400, 0.25
# Step lengths for the end of a process that died, whose leak may be too fast for the usual steps.
FINER_STEPS = (4, 1, 0.25, 0.1, 0.04)
SHORTEST_SECONDS = 8
TEAR_DOWN_SECONDS, _TEAR_DOWN_SHARE = 3, 0.15
_STOPPED_SECONDS = 4
LEAST_BYTES = {
    "live": 32 * MIB,  # counted exactly
    "cache": 64 * MIB,
    "driver": 64 * MIB,
    "outside_pools": 128 * MIB,  # kernels and libraries' handles load here as they are first used
    "host": 256 * MIB,
}
_WARM_UP_SECONDS, _WARM_UP_SHARE = 3, 0.05  # the share is of all its allocations
_JAX_RETRY_SECONDS = 9  # its allocator waits ten seconds for memory before it fails


class Rise(NamedTuple):
    """What a curve gained after its warm-up and never gave back, whatever its shape."""

    bytes: int = 0
    goes_on: bool = False  # another step was not yet overdue at the end


class Trend(NamedTuple):
    """What one curve did."""

    finding: Finding
    kind: str  # a key of LEAST_BYTES
    pool: PoolHistory | None
    seconds: float  # how long the curve is
    until: float
    curve: Curve
    rise: Rise

    @property
    def whole(self) -> Finding:
        """The finding, from where its growth began."""
        points = [point for point in self.curve.points if point[0] <= self.until]
        return whole_growth(self.finding, points)

    @property
    def grows(self) -> bool:
        return self.finding.is_growing


def strongest_trend(process: ProcessHistory, died: bool, finer: float = 0) -> Trend | None:
    """Return the trend that most suggests a leak, or None if nothing was measured.

    Whole curves are judged, or with `finer` only their ends, in steps of that many seconds.
    """
    return _strongest(_trends(process, _gpu_curves(process), died, finer))


def host_trend(process: ProcessHistory) -> Trend | None:
    """Return the trend of the host RAM of a process and its workers."""
    pinned = [curve for (kind, _), curve in process.traced.items() if kind == "pinned"]
    curves = [("host", None, curve) for curve in (process.host, *pinned)]
    return _strongest(_trends(process, curves, died=False, finer=0))


def _strongest(trends: Iterator[Trend]) -> Trend | None:
    """Prefer growth, then any rise. Live bytes are favoured, as they name lines and variables."""
    return max(
        trends,
        key=lambda trend: (
            trend.grows,
            trend.finding.trend == "levelled_off" or bool(trend.rise.bytes),
            trend.kind == "live" and not trend.grows and bool(trend.rise.bytes),
            trend.kind == "live" and trend.finding.trend == "levelled_off",
            trend.finding.seen_bytes * (2 if trend.kind == "live" else 1),
            trend.seconds,
        ),
        default=None,
    )


def _gpu_curves(process: ProcessHistory) -> list[tuple[str, PoolHistory | None, Curve]]:
    # Where there is a pool, the driver's figure includes its cache, which grows without any leak.
    return [
        *(("live", pool, pool.live) for pool in process.pools.values()),
        *(("cache", None, pool.reserved) for pool in process.pools.values()),
        *(("outside_pools", None, curve) for curve in process.outside_pools.values()),
        *(("driver", None, c) for uuid, c in process.driver.items() if not process.pools_on(uuid)),
        # The driver's figure misses managed memory, and a leak inside a stream-ordered pool.
        *(
            ("outside_pools" if process.pools else "driver", None, curve)
            for (kind, _), curve in process.traced.items()
            if kind != "pinned"
        ),
    ]


def _trends(
    process: ProcessHistory,
    curves: Sequence[tuple[str, PoolHistory | None, Curve]],
    died: bool,
    finer: float,
) -> Iterator[Trend]:
    warm_at = _warmed_up_at(process)
    for kind, pool, curve in curves:
        for until in _ends(process, curve.points, died) if curve.points else ():
            since = max(process.loaded_at, until - _STEPS * finer if finer else curve.points[0][0])
            since = max(since, warm_at) if kind == "host" else since
            step = finer or max(_STEP_SECONDS, (until - since) / _STEPS)
            floors = _floors([point for point in curve.points if since <= point[0] <= until], step)
            if not floors:
                continue
            lasting = _lasting_rise(floors, warm_at, LEAST_BYTES[kind])
            hidden = _rise_under_swing(pool, floors, warm_at) if pool and not finer else 0
            for start in {0, _after_warm_up(floors)}:
                finding, rise = _find(floors[start:], step, LEAST_BYTES[kind]), lasting
                if hidden and not (finding.is_growing or rise.goes_on):
                    finding, rise = Finding("steady"), Rise(hidden, goes_on=True)
                if kind == "cache":  # no leak, but it is reported
                    finding, rise = Finding("steady", max(finding.seen_bytes, rise.bytes)), Rise()
                yield Trend(finding, kind, pool, floors[-1][0] - floors[0][0], until, curve, rise)


def _rise_under_swing(pool: PoolHistory, floors: Sequence[Point], warm_at: float) -> int:
    """Return the rise of the lowest live bytes, if the peak also climbed up to the end.

    Samples that seldom find the floor hide a leak from the detector, but the peak is exact.
    """
    since, until = max(floors[0][0] + _WARM_UP_SECONDS, warm_at), floors[-1][0]
    eighth, least = (until - since) / 8, LEAST_BYTES["live"]
    peaks = [pool.peak.at(until - eighths * eighth) for eighths in (3, 2, 1, 0)]
    if any(later - earlier < least / 8 for earlier, later in pairwise(peaks)):
        return 0
    early, late = (pool.live.floor(end, span=2 * eighth) for end in (since + 2 * eighth, until))
    gain = min(late - early, peaks[-1] - pool.peak.at(since))
    return gain if gain >= least and until - since >= SHORTEST_SECONDS else 0


def _warmed_up_at(process: ProcessHistory) -> float:
    """Return when its work was under way. Its first step can take long, as it loads libraries."""
    counts = max(
        (pool.allocations for pool in process.pools.values()),
        key=attrgetter("peak"),
        default=Curve(),
    )
    return next((at for at, count in counts.points if count >= _WARM_UP_SHARE * counts.peak), 0)


def _lasting_rise(floors: Sequence[Point], warm_at: float, least_bytes: int) -> Rise:
    """Measure a rise that is too uneven, or has too few steps, for the detector."""
    first, last = floors[0][0], floors[-1][0]
    after = [point for point in floors if point[0] >= max(first + _WARM_UP_SECONDS, warm_at)]
    if len(after) < 4:
        return Rise()
    values = [value for _, value in after]
    # The last floors may have caught a step's temporaries, which no later floor disproves.
    kept = list(accumulate(reversed(values), min))[:3:-1] or values[:1]
    pairs = zip(_lasting(values), kept, strict=False)
    given_back = [held for held, low in pairs if held > low + least_bytes]
    gain = kept[-1] - kept[0]
    if gain < least_bytes or kept[-1] < 1.1 * max(given_back, default=0):
        return Rise()  # flat, or on its way round a cycle
    times: list[float] = []
    level = kept[0]
    for (seconds, _), value in zip(after, kept, strict=False):
        if times and seconds - times[-1] <= 1:  # still the same step
            level = value
        elif value - level >= max(least_bytes, gain / 20):
            times.append(seconds)
            level = value
    longest_wait = max((later - earlier for earlier, later in pairwise(times)), default=0)
    return Rise(gain, len(times) > 1 and last - times[-1] <= 1.5 * longest_wait + 1)


def _after_warm_up(floors: Sequence[Point]) -> int:
    """Return the index of the low after an early peak, or 0 if there was no such peak.

    The detector would take a climb that stays below an earlier peak for part of a cycle.
    """
    early = [value for at, value in floors if at <= floors[0][0] * 0.6 + floors[-1][0] * 0.4] or [0]
    peak = early.index(max(early))
    return early.index(min(early[peak:]), peak) if min(early[peak:]) < 0.8 * early[peak] else 0


def _floors(points: Sequence[Point], step: float) -> list[Point]:
    """Return each step's lowest value. Live bytes swing, and only what stays can be a leak."""
    steps = groupby(points, key=lambda point: point[0] // step)
    return [(index * step, min(value for _, value in group)) for index, group in steps]


def _find(floors: Sequence[Point], step: float, least_bytes: int) -> Finding:
    """Run the detector. For growth that levelled off, `seen_bytes` is the most that it saw."""
    detector, grown = Detector(step, least_bytes), 0.0
    for seconds, used_bytes in floors:
        detector.add(seconds, used_bytes)
        grown = max(grown, detector.finding().seen_bytes)
    finding = detector.finding()
    if finding.is_growing and _came_back(floors, finding):
        return Finding("steady")
    if finding.trend == "steady" or (finding.is_growing and not _stopped(floors, finding)):
        return finding
    return Finding("levelled_off", min(grown, floors[-1][1]))


def _came_back(floors: Sequence[Point], growth: Finding) -> bool:
    """Return whether the curve had the same low near the end of its growth as at the start.

    With few samples, most floors include part of a step's activations, which rise with its input.
    """
    end, quarter = floors[-1][0], growth.seconds / 4
    early = [value for at, value in floors if end - 4 * quarter <= at <= end - 3 * quarter]
    late = [value for at, value in floors if at >= end - quarter]
    return bool(early) and abs(min(late) - min(early)) < growth.seen_bytes / 10


def _stopped(floors: Sequence[Point], growth: Finding) -> bool:
    """Return whether growth had stopped or was fading at the end.

    The detector keeps a finding for a while after growth stops, and a run may end before then.
    """
    period = max(min(_STOPPED_SECONDS, growth.seconds / 2), growth.seconds / 4)
    if _last_gains(floors, period)[0] < growth.bytes_per_second * period / 5:
        return True
    # Noise can hide a fading pace from short periods, so longer ones are tried where they fit.
    periods = (period, 2 * period) if 6 * period < floors[-1][0] - floors[0][0] else (period,)
    return growth.expected_bytes < growth.seen_bytes / 10 and any(
        newest < 0.7 * middle < 0.49 * oldest
        for newest, middle, oldest in (_last_gains(floors, seconds) for seconds in periods)
    )


def _last_gains(floors: Sequence[Point], seconds: float) -> list[int]:
    """Return the gain in each of the last three periods of `seconds`, newest first."""

    def level(periods_ago: int) -> int:
        """Return the highest value that lasted for four steps of a period."""
        last = floors[-1][0] - periods_ago * seconds
        values = [value for at, value in floors if last - seconds < at <= last]
        return max(_lasting(values), default=min(values, default=0))

    return [level(ago) - level(ago + 1) for ago in range(3)]


def _lasting(values: Sequence[int]) -> Iterator[int]:
    """Return the level that was held throughout each run of four steps."""
    return map(min, values, values[1:], values[2:], values[3:])


def _ends(process: ProcessHistory, points: Sequence[Point], died: bool) -> Iterator[float]:
    """Yield the times up to which a curve is judged."""
    if died and (failure := process.failure):
        waited = failure.framework == "jax" and failure.waited_seconds >= _JAX_RETRY_SECONDS
        end = failure.time - (failure.waited_seconds if waited else 0)
    else:
        end = _before_tear_down(points)
    yield end
    # A server that catches its errors stays at its limit. That is no levelling off.
    first = process.first_failure_at
    if first and first < end - 1:
        then = [value for seconds, value in points if first - 1 <= seconds <= first]
        since = [value for seconds, value in points if first < seconds <= end]
        if then and since and min(since) >= 0.9 * min(then):
            yield first


def _before_tear_down(points: Sequence[Point]) -> float:
    """Return the last time at which the curve was as high as shortly before its end."""
    first, last = points[0][0], points[-1][0]
    start = last - max(TEAR_DOWN_SECONDS, _TEAR_DOWN_SHARE * (last - first))
    level = min((value for seconds, value in points if start - 1 <= seconds <= start), default=0)
    level = level or max(value for _, value in points) // 2
    return max(seconds for seconds, value in points if value >= level)


def _with_latest_growth(site: Site, listings: Sequence[tuple[float, Sequence[Site]]]) -> Site:
    """Count a line that only ever rose. The probe distrusts its last listings, which a leak of a
    few steps can't spare."""
    place = site.file, site.line
    sizes = [
        each.bytes for _, sites in listings for each in sites if (each.file, each.line) == place
    ]
    if site.growing or len(set(sizes)) < 3 or sizes != sorted(sizes):
        return site
    return site._replace(growth_bytes=max(site.growth_bytes, sizes[-1] - sizes[0]), growing=True)


def grown_sites(pool: PoolHistory, until: float, leaked_bytes: float = 0) -> tuple[Site, ...]:
    """Return a pool's sites that grew, most growth first, as they were at `until`."""
    listings = [(at, sites) for at, sites in pool.sites if at <= until + 0.3]
    if not listings:
        return ()
    # The very last listing may have caught the start of a tear-down.
    recent = sum(at >= listings[-1][0] - 1 for at, _ in listings)
    latest = [sites for _, sites in reversed(listings[-max(2, recent) :])]
    listing = max(latest, key=lambda sites: sum(site.growth_bytes for site in sites))
    if leaked_bytes:
        listing = tuple(_with_latest_growth(site, listings) for site in listing)
    least = max(1, max(site.growth_bytes for site in listing) / 20)
    sites = [site for site in listing if site.growth_bytes >= least]
    sites = [site for site in sites if site.growing] or sites
    if leaked_bytes:
        largest = max(listing, key=lambda site: site.bytes)
        if not sites and largest.bytes >= leaked_bytes / 2:  # listed only once
            sites = [largest._replace(growth_bytes=min(largest.bytes, int(leaked_bytes)))]
    return tuple(sorted(sites, key=lambda site: -site.growth_bytes))
