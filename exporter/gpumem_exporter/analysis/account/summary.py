"""Puts a verdict on growth into words."""

from gpumem_exporter.analysis.fixes import name_of
from gpumem_exporter.analysis.retention import LEAST_GAINS
from gpumem_exporter.model.units import size

from .growth import Growth
from .history import ProcessHistory
from .patterns import Pattern
from .trends import SHORTEST_SECONDS

_WHAT_GREW = {
    "live": "Live bytes",
    "outside_pools": "Memory outside every pool, which is a native library's,",
    "cache": "Reserved bytes",
    "driver": "Its memory",
    "host": "Its host RAM",
}


def of_growth(growth: Growth, process: ProcessHistory, died: bool = False) -> str:
    if growth.verdict == "too_short":
        return (
            f"It worked on the GPU for under {SHORTEST_SECONDS} s: too short to judge its growth."
        )
    if growth.verdict == "unknown":
        return "No leak was seen, but one inside a memory pool would not have shown."
    if growth.verdict == "steady":
        return "Nothing had built up before it ran out of memory." if died else _of_steady(growth)
    what = _WHAT_GREW[growth.kind]
    if growth.kind == "host" and process.workers_host.peak >= growth.bytes / 2:
        what = "The host RAM of its workers"
    grew = f"{what} grew by {size(growth.bytes)}" if growth.bytes else f"{what} grew"
    if growth.verdict != "levelled_off" and growth.bytes_per_second:
        grew += f", at {_pace(growth.bytes_per_second)}"
    if growth.pattern:
        name = name_of(growth.retainers[0]) if growth.retainers else "this memory"
        return f"{grew}: {growth.pattern.reason.format(name=name)}."
    if growth.verdict == "leak":
        return f"{grew}, and did not level off."
    if growth.verdict == "growing" and died:
        return f"{grew} before it ran out of memory, but nothing was seen to leak."
    if growth.verdict == "growing" and growth.kind == "host":
        return f"{grew}, in no variable. Libraries also grow as they meet new shapes of input."
    if growth.verdict == "growing":
        return f"{grew}, but not for long or evenly enough to tell a leak from a greater need."
    return f"{grew}, then levelled off."


def what_would_settle(growth: Growth) -> tuple[str, ...]:
    """Say what would turn `growing` into a leak or into no leak."""
    first = next(iter(growth.retainers), None)
    if growth.pattern is Pattern.EXPECTED:
        return ()
    if growth.pattern is Pattern.JOINED:
        return ("If it gathers results on purpose, check that twice as much fits for a full run.",)
    if first and first.capacity:
        # The figures of a worker's retainer are that worker's alone.
        full = first.bytes * first.capacity / max(1, first.count)
        return (f"Check that {size(full)} fits: {name_of(first)} will hold about that when full.",)
    if first and growth.pattern is Pattern.ENLARGING:
        return (
            f"If {name_of(first)} follows the size of the input, run once with the largest input. "
            "If it is joined to in every step, it will fill the GPU: keep it on the CPU.",
        )
    if first and growth.pattern is Pattern.FEW_GAINS:
        return (f"Run it until {name_of(first)} could have gained items {LEAST_GAINS + 1} times.",)
    return (
        "Run it for twice as long, with work until the end. A leak will have grown as much again.",
    )


def _of_steady(growth: Growth) -> str:
    trend = growth.trend
    if trend and trend.kind == "cache" and trend.finding.seen_bytes:
        grown = size(trend.finding.seen_bytes)
        return f"Its pool's cache grew by {grown}, but its live bytes did not, so that is no leak."
    what = "the driver's figure" if trend and trend.kind == "driver" else "its GPU memory"
    return f"After start-up, {what} came back to the same level."


def _pace(rate: float) -> str:
    if rate < 2**17:
        return f"{size(rate * 3600)} an hour"
    return f"{size(rate)} a second" if rate >= 2**23 else f"{size(rate * 60)} a minute"
