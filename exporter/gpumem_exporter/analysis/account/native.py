"""What a process's native trace adds to its account: sites, and what they leave unexplained."""

from collections.abc import Iterator
from typing import NamedTuple

from gpumem_exporter.analysis.fixes import place
from gpumem_exporter.model.native import HANDLE_KINDS, NativeSite, Trace
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.units import size

from .history import ProcessHistory
from .trends import LEAST_BYTES, SHORTEST_SECONDS, TEAR_DOWN_SECONDS, Trend

_KINDS_THAT_GROW = {
    "driver": ("device", "managed"),
    "outside_pools": ("device", "managed"),
    "host": ("pinned",),
}
_LISTED_SHARE = 0.05  # of the largest growth, for a site to be listed
_EXPLAINED_SHARE = 0.5  # the driver rounds allocations up, by as much as this
_LEAST_NOTED_HANDLES = 16


class NativeGrowth(NamedTuple):
    """The traced calls behind the growth of a curve."""

    sites: tuple[Site, ...] = ()
    unexplained_bytes: int = 0


def native_growth(
    process: ProcessHistory, trend: Trend | None, kind: str, grown_bytes: float
) -> NativeGrowth:
    trace = _fullest_trace(process, trend)
    if not (trace and trend and kind in _KINDS_THAT_GROW):
        return NativeGrowth()
    kinds = _KINDS_THAT_GROW[kind]
    found = [f for f in trace.sites if f.site.native in kinds and not (f.pool and process.pools)]
    if trend.grows:
        found = [each for each in found if each.site.growing] or found
    found.sort(key=lambda each: -each.site.growth_bytes)
    found = [f for f in found if f.site.growth_bytes >= _LISTED_SHARE * found[0].site.growth_bytes]
    sites = [each.site for each in found]
    stackless = sum(each.stackless_bytes for each in trace.outstanding if each.kind in kinds)
    explained = stackless + sum(site.growth_bytes for site in sites)
    if explained >= _EXPLAINED_SHARE * grown_bytes:
        return NativeGrowth(tuple(sites))
    if kind == "host":
        return NativeGrowth()
    unexplained = int(grown_bytes - explained)
    sites = [site for site in sites if site.growth_bytes >= _LISTED_SHARE * grown_bytes]
    # The driver keeps memory for each handle, so the one that piles up is the likely cause.
    handles = [each.site._replace(growth_bytes=unexplained) for each in _growing_handles(trace)[:1]]
    return NativeGrowth((*handles, *sites), unexplained)


def piling_up(process: ProcessHistory, trend: Trend | None, kind: str) -> NativeSite | None:
    """Return a site that has added memory evenly until the end, and freed none of it.

    A curve needs more steps than that, and its temporaries can hide them.
    """
    trace = _fullest_trace(process, trend)
    for each in trace.sites if trace else ():
        is_large = each.site.growth_bytes >= LEAST_BYTES[kind]
        is_own = each.site.native in _KINDS_THAT_GROW[kind] and not each.pool
        if is_own and is_large and each.even_rises > 2 and each.even_seconds >= SHORTEST_SECONDS:
            return each
    return None


def outstanding(process: ProcessHistory, trend: Trend | None) -> dict[str, int] | None:
    """Return what was outstanding before the process began to exit, or None if it had no trace."""
    if not (trace := _fullest_trace(process, trend)):
        return None
    totals = dict.fromkeys(("device_bytes", "managed_bytes", "pinned_bytes", "pool_bytes"), 0)
    totals |= {f"{kind}s": 0 for kind in HANDLE_KINDS}
    for each in trace.outstanding:
        totals["pool_bytes"] += each.pool_bytes
        if each.kind in HANDLE_KINDS:
            totals[f"{each.kind}s"] += each.calls
        else:
            totals[f"{each.kind}_bytes"] += each.bytes
    return totals


def notes(
    process: ProcessHistory, trend: Trend | None, kind: str, grown_bytes: float
) -> Iterator[str]:
    """Yield notes on what the trace shows beyond its sites, and on what it missed.

    `grown_bytes` is 0 for growth that levelled off, which may be no more than a context.
    """
    if not (trace := _fullest_trace(process, trend)):
        return
    growth = native_growth(process, trend, kind, grown_bytes)
    handles = _growing_handles(trace)
    if growth.unexplained_bytes >= LEAST_BYTES["driver"]:
        likely = f"each {handles[0].site.native}" if handles else "loaded kernels and their stacks"
        yield (
            f"No traced call explains {size(growth.unexplained_bytes)} of the growth. "
            f"The driver keeps memory of its own, as it does for {likely}."
        )
    for each in handles[:2]:
        is_many = each.growth_calls >= _LEAST_NOTED_HANDLES and each.site.native != "module"
        if is_many or growth.unexplained_bytes:
            count = f"{each.growth_calls:,} more {each.site.native}s"
            yield f"It made {count} at {place(each.site)} than it destroyed."
    if growth.sites and any(each.pool and each.site == growth.sites[0] for each in trace.sites):
        yield "That memory is a framework's pool, whose growing cache would look the same."
    stackless = sum(each.stackless_bytes for each in trace.outstanding)
    if kind in _KINDS_THAT_GROW and grown_bytes and stackless >= grown_bytes / 2:
        yield f"{size(stackless)} was allocated too fast for each call to get its stack."
    if trace.dropped:
        yield f"{trace.dropped:,} native calls were not traced, because too many were outstanding."
    if not trace.has_symbols and (growth.sites or trace.failure):
        yield "Native frames have no names, because addr2line and nm (binutils) are not installed."


def _growing_handles(trace: Trace) -> list[NativeSite]:
    """Return the sites of handles. Contexts come first: each has its own streams and modules."""
    handles = [each for each in trace.sites if each.site.native in HANDLE_KINDS]
    return sorted(handles, key=lambda each: (each.site.native != "context", -each.growth_calls))


def _fullest_trace(process: ProcessHistory, trend: Trend | None) -> Trace | None:
    """Return the trace from the end of a trend, but from before anything was torn down."""
    if not (traces := process.traces):
        return None
    until = trend.until + 0.3 if trend else traces[-1].time
    since = until - max(TEAR_DOWN_SECONDS, trend.seconds / 10 if trend else 0)
    before = [trace for trace in traces if trace.time <= until] or traces[:1]
    near = [trace for trace in before if trace.time >= since] or before[-1:]
    return max(reversed(near), key=_amount)


def _amount(trace: Trace) -> tuple[int, ...]:
    return (
        sum(each.site.growth_bytes for each in trace.sites),
        sum(each.even_rises for each in trace.sites),
        sum(each.growth_calls for each in trace.sites),
        sum(each.calls for each in trace.outstanding),
    )
