"""`report --since`: who wasted most, from the series that the rules record each minute."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpumem_exporter.model.units import count
from gpumem_exporter.prometheus.promql import one_of, select

from .archive import WASTE_STATES, Archive, Values, in_parallel, over_time
from .document import (
    Clock,
    Document,
    Section,
    Table,
    amount,
    name_in_ranking,
    ranking_sections,
)
from .spans import Span, Window, gaps_between, joined

_BY_OWNER = "by (user, namespace, account, workload, job_name, state)"
_SHORTEST_WINDOW_SECONDS, _MAX_WINDOWS = 120, 2000
_NEARLY_ALL = 0.99
_UNITS = {"gpu_hours": "GPU-hours", "gib_hours": "GiB-hours"}
_Entry = dict[str, Any]  # one row of a ranking, as in JSON and CSV


class _Recorded(NamedTuple):
    """What the rules recorded in the time that is reported on."""

    gpu_hours: Values
    gib_hours: Values
    # These count nodes, in each window that has any.
    nodes: list[Window]  # with data
    counted: list[Window]  # whose waste was counted
    allocated: list[Window]  # whose allocations were known
    demos: Values

    @property
    def rules_ran(self) -> bool:
        """If so, no series means no waste."""
        return bool(self.counted or self.gpu_hours or self.gib_hours)


def waste_report(
    archive: Archive,
    span: Span,
    price: float | None,
    rankings: Sequence[str],
    top: int,
    clock: Clock,
) -> Document:
    span = Span(math.floor(span.start), math.floor(span.end))
    waste = _read(archive, span)
    price = (_price_setting(archive, span) if price is None else price) or None
    with_data = joined([window.span for window in waste.nodes], 1)
    gaps = [gap for gap in gaps_between(with_data, span) if gap.seconds > 0]
    [total] = _ranking(waste, "", price) or [_entry(waste, None, {}, price)]
    ranked = {by: _ranking(waste, by, price) for by in rankings}
    title = f"Waste from {clock.span(span)}"
    sections = [Section(title, _totals(total, price))] if waste.rules_ran else []
    sections += ranking_sections({by: _table(by, ranked[by], price, top) for by in ranked})
    return Document(
        title="Who wasted most",
        notes=_notes(archive, waste, span, gaps, clock),
        sections=sections,
        data={
            "report": "waste",
            "since": span.start,
            "until": span.end,
            "gpu_hour_price": price,
            "total": total,
            "by": ranked,
            "gaps": [gap._asdict() for gap in gaps],
        },
        columns=("by", *total),
        rows=[{"by": by} | entry for by in ranked for entry in ranked[by]],
        simulated=bool(waste.demos),
        found=waste.rules_ran,
    )


def _read(archive: Archive, span: Span) -> _Recorded:
    def hours(metric: str, unit: float) -> Values:
        """Add up a recorded series by owner. Each sample is one minute, so a gap adds nothing."""
        selector = archive.select(metric, one_of("state", WASTE_STATES))
        found = archive.minutes(selector, span, _BY_OWNER)
        return [(labels, total / 60 / unit) for labels, total in found if total]

    def nodes(query: str) -> list[Window]:
        windows = max(1, min(_MAX_WINDOWS, int(span.seconds / _SHORTEST_WINDOW_SECONDS)))
        found = archive.windows(f"count(group by (cluster, instance) ({query}))", span, windows)
        return found[0][1] if found else []

    recorded = archive.select("instance:gpumem_memory_bytes:by_state", 'state="free"')
    allocations = archive.select("gpumem_source_success", 'source="allocations"')
    demo = archive.select("gpumem_simulated")
    questions: list[Callable[[], Any]] = [
        lambda: hours("owner:gpumem_gpus:by_state", 1),
        lambda: hours("owner:gpumem_wasted_bytes:by_state", 2**30),
        lambda: nodes(over_time("count", recorded)),
        lambda: nodes(over_time("count", archive.select("instance:gpumem_waste:counted"))),
        lambda: nodes(f"{over_time('max', allocations)} > 0"),
        lambda: archive.fold(f"max({over_time('max', demo)}) > 0", span),
    ]
    return _Recorded(*in_parallel(lambda ask: ask(), questions))


def _price_setting(archive: Archive, span: Span) -> float | None:
    """Read the rules' price. Its series may lack the labels that a --selector names."""
    setting = "fleet:gpumem_setting:value", 'name="gpu_hour_price"'
    for selector in (archive.select(*setting), select(*setting)):
        if prices := {value for _, value in archive.latest(selector, span)}:
            return prices.pop() if len(prices) == 1 else None  # clusters with different prices
    return None


def _ranking(waste: _Recorded, by: str, price: float | None) -> list[_Entry]:
    sums: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for unit, found in (("gpu_hours", waste.gpu_hours), ("gib_hours", waste.gib_hours)):
        for labels, hours in found:
            for key in (unit, f"{labels['state']}_{unit}"):
                sums[name_in_ranking(labels, by)][key] += hours
    entries = [_entry(waste, name, sums[name], price) for name in sums]
    return sorted(
        entries, key=lambda row: (-row["gpu_hours"], -row["gib_hours"], row["name"] or "")
    )


def _entry(
    waste: _Recorded, name: str | None, sums: dict[str, float], price: float | None
) -> _Entry:
    keys = (*_UNITS, "cost", *(f"{state}_{unit}" for unit in _UNITS for state in WASTE_STATES))
    entry: _Entry = {"name": name, **dict.fromkeys(keys, 0 if waste.rules_ran else None)}
    entry["cost"] = price * sums.get("gpu_hours", 0) if price and waste.rules_ran else None
    if not waste.allocated:
        entry["unused_gpu_hours"] = None
    return entry | sums


def _totals(total: _Entry, price: float | None) -> list[tuple[str, str]]:
    facts = []
    for unit, label in _UNITS.items():
        hours = {state: total[f"{state}_{unit}"] for state in WASTE_STATES}
        parts = ", ".join(f"{amount(part)} {state}" for state, part in hours.items() if part)
        facts.append((label, f"{amount(total[unit])}{parts and ': '}{parts}."))
    if price:
        facts.append(("Cost", f"{total['cost']:,.2f}, at {price:g} a GPU-hour."))
    return facts


def _table(by: str, entries: list[_Entry], price: float | None, top: int) -> Table:
    """Return one ranking. The columns of states split its GPU-hours."""
    header = [by, "GPU-hours", *WASTE_STATES, "GiB-hours"]
    keys = ["gpu_hours", *(f"{state}_gpu_hours" for state in WASTE_STATES), "gib_hours"]
    rows = [
        [entry["name"] or f"(no {by})", *(amount(entry[key]) for key in keys)] for entry in entries
    ]
    if price:
        header.append("cost")
        rows = [[*row, f"{entry['cost']:,.2f}"] for row, entry in zip(rows, entries, strict=True)]
    return Table(header, rows, 1, top)


def _notes(
    archive: Archive, waste: _Recorded, span: Span, gaps: list[Span], clock: Clock
) -> list[str]:
    if not waste.rules_ran:
        nothing = f"Prometheus has no record of waste from {clock.span(span)}."
        if archive.oldest is None or archive.oldest >= span.end:
            return [nothing, clock.retention(archive.oldest)]
        return [nothing, "Either that is a gap in its data, or it has not loaded the rules."]
    notes, seen_seconds = [], span.seconds - sum(gap.seconds for gap in gaps)
    if gaps and gaps[0].start == span.start and (oldest := archive.oldest or 0) > span.start:
        notes.append(f"Prometheus lacks the start of that time. {clock.retention(oldest)}")
        if gaps[0].end - oldest < max(600, span.seconds / 100):
            gaps = gaps[1:]
    if node_seconds := _node_seconds(waste.nodes):
        if gaps:
            notes.append(f"NO DATA for {clock.gaps(gaps)}. Waste in that time is not counted.")
        most = int(max(window.value for window in waste.nodes))
        if (share := node_seconds / most / seen_seconds) < _NEARLY_ALL:
            notes.append(
                f"Some of the {count(most, 'node')} were down, new or removed: data covers "
                f"{share:.0%} of their time, and waste in the rest is not counted."
            )
        if waste.counted and (share := _node_seconds(waste.counted) / node_seconds) < _NEARLY_ALL:
            notes.append(
                f"waste.rules.yaml ran for {share:.0%} of the nodes' time. "
                "Waste in the rest is not counted."
            )
    if not waste.allocated:
        notes.append("Unused GPUs are unknown: allocations are off, or can't be read.")
    elif (share := _node_seconds(waste.allocated) / (node_seconds or span.seconds)) < _NEARLY_ALL:
        notes.append(
            f"Allocations were known for {share:.0%} of the nodes' time. "
            "Unused GPUs in the rest are not counted."
        )
    return notes


def _node_seconds(counts: list[Window]) -> float:
    return sum(window.value * window.span.seconds for window in counts)
