"""`report --since`: who wasted most, from the series that the rules record each minute."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpumem_exporter.prometheus.promql import one_of

from .archive import WASTE_STATES, Archive, Labels, Span, Window, gaps_between, in_parallel, joined
from .document import Clock, Document, Section, Table, amount, count, name_in_ranking

_GPUS, _BYTES = "owner:gpumem_gpus:by_state", "owner:gpumem_wasted_bytes:by_state"
_GIB = 2**30
_BY_OWNER = "by (user, namespace, account, workload, job_name, state)"
_SHORTEST_WINDOW_SECONDS, _MAX_WINDOWS = 120, 2000

_Entry = dict[str, Any]  # one row of a ranking, as in JSON and CSV
Sums = list[tuple[Labels, float]]
_NEARLY_ALL = 0.99
_UNITS = {"gpu_hours": "GPU-hours", "gib_hours": "GiB-hours"}


class WasteReport(NamedTuple):
    span: Span
    recorded: bool  # the rules ran at some time, so that no series means no waste
    gpu_hours: Sums
    gib_hours: Sums
    price: float | None
    gaps: list[Span]  # in which the rules recorded nothing of any node
    nodes: int  # the most at one time
    node_coverage: float  # the share of those that had data, outside the gaps
    rule_coverage: float  # the share of that data for which GPU-hours were recorded
    allocation_coverage: float  # the share of that data in which allocations were known
    simulated: bool
    oldest: float | None


def read_waste(archive: Archive, span: Span, price: float | None) -> WasteReport:
    span = Span(math.floor(span.start), math.floor(span.end))
    recorded = archive.select("instance:gpumem_memory_bytes:by_state", 'state="free"')
    allocations = archive.select("gpumem_source_success", 'source="allocations"')
    demo = archive.select("gpumem_simulated")
    counting = archive.select("instance:gpumem_waste:counted")
    questions: list[Callable[[], Any]] = [
        lambda: _hours(archive, _GPUS, span, 1),
        lambda: _hours(archive, _BYTES, span, _GIB),
        lambda: _counts(archive, lambda window: f"count_over_time({counting}[{window}])", span),
        lambda: _counts(archive, lambda window: f"count_over_time({recorded}[{window}])", span),
        lambda: _counts(
            archive, lambda window: f"max_over_time({allocations}[{window}]) > 0", span
        ),
        lambda: archive.fold(lambda window: f"max(max_over_time({demo}[{window}])) > 0", span),
    ]
    gpu_hours, gib_hours, counted, nodes, allocated, demos = in_parallel(
        lambda ask: ask(), questions
    )
    node_seconds = _node_seconds(nodes)
    most = max((window.value for window in nodes), default=0)
    with_data = joined([window.span for window in nodes], 1)
    gaps = [gap for gap in gaps_between(with_data, span) if gap.seconds > 0]
    return WasteReport(
        span=span,
        recorded=bool(counted or gpu_hours or gib_hours),
        gpu_hours=gpu_hours,
        gib_hours=gib_hours,
        price=(_price_setting(archive, span) if price is None else price) or None,
        gaps=gaps,
        nodes=int(most),
        node_coverage=node_seconds / most / sum(part.seconds for part in with_data) if most else 0,
        rule_coverage=_node_seconds(counted) / node_seconds if counted and nodes else 1,
        allocation_coverage=min(1, _node_seconds(allocated) / (node_seconds or span.seconds)),
        simulated=bool(demos),
        oldest=archive.oldest() if gaps and gaps[0].start == span.start else None,
    )


def _hours(archive: Archive, metric: str, span: Span, unit: float) -> Sums:
    """Add up a recorded series by owner. Each sample is one minute, so a gap adds nothing."""
    selector = archive.select(metric, one_of("state", WASTE_STATES))
    found = archive.minutes(selector, span, _BY_OWNER)
    return [(labels, total / 60 / unit) for labels, total in found if total]


def _counts(archive: Archive, of_nodes: Callable[[str], str], span: Span) -> list[Window]:
    """Count the nodes for which the query has a result, in each window that has any."""
    count = max(1, min(_MAX_WINDOWS, int(span.seconds / _SHORTEST_WINDOW_SECONDS)))
    found = archive.windows(
        lambda window: f"count(group by (cluster, instance) ({of_nodes(window)}))", span, count
    )
    return found[0][1] if found else []


def _node_seconds(counts: list[Window]) -> float:
    return sum(window.value * window.span.seconds for window in counts)


def _price_setting(archive: Archive, span: Span) -> float | None:
    """Read the rules' price. Its series may lack the labels that a --selector names."""
    metric, name = "fleet:gpumem_setting:value", 'name="gpu_hour_price"'
    for selector in (archive.select(metric, name), f"{metric}{{{name}}}"):
        if prices := {value for _, value in archive.latest(selector, span)}:
            return prices.pop() if len(prices) == 1 else None  # clusters with different prices
    return None


def waste_document(waste: WasteReport, rankings: Sequence[str], top: int, clock: Clock) -> Document:
    [everyone] = _ranking(waste, "") or [_entry(waste, None, {})]
    ranked = {by: _ranking(waste, by) for by in rankings}
    title = f"Waste from {clock.span(waste.span)}"
    sections = [Section(title, _totals(waste, everyone))] if waste.recorded else []
    for by, entries in ranked.items():
        if any(entry["name"] for entry in entries) or (entries and len(ranked) == 1):
            sections.append(Section(f"By {by}", table=_table(waste, by, entries, top)))
    return Document(
        title="Who wasted most",
        notes=_notes(waste, clock),
        sections=sections,
        data={
            "report": "waste",
            "since": waste.span.start,
            "until": waste.span.end,
            "gpu_hour_price": waste.price,
            "total": everyone,
            "by": ranked,
            "gaps": [gap._asdict() for gap in waste.gaps],
        },
        columns=("by", *everyone),
        records=[{"by": by} | entry for by, entries in ranked.items() for entry in entries],
        simulated=waste.simulated,
        found=waste.recorded,
    )


def _ranking(waste: WasteReport, by: str) -> list[_Entry]:
    sums: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for unit, found in (("gpu_hours", waste.gpu_hours), ("gib_hours", waste.gib_hours)):
        for labels, hours in found:
            for key in (unit, f"{labels['state']}_{unit}"):
                sums[name_in_ranking(labels, by)][key] += hours
    names = sorted(
        sums, key=lambda name: ([-sums[name].get(unit, 0) for unit in _UNITS], name or "")
    )
    return [_entry(waste, name, sums[name]) for name in names]


def _entry(waste: WasteReport, name: str | None, sums: dict[str, float]) -> _Entry:
    keys = (*_UNITS, "cost", *(f"{state}_{unit}" for unit in _UNITS for state in WASTE_STATES))
    return (
        {"name": name}
        | dict.fromkeys(keys, 0 if waste.recorded else None)
        | {
            "cost": waste.price * sums.get("gpu_hours", 0)
            if waste.price and waste.recorded
            else None,
            "unused_gpu_hours": 0 if waste.allocation_coverage and waste.recorded else None,
            **sums,
        }
    )


def _totals(waste: WasteReport, everyone: _Entry) -> list[tuple[str, str]]:
    facts = []
    for unit, label in _UNITS.items():
        hours = {state: everyone[f"{state}_{unit}"] for state in WASTE_STATES}
        parts = ", ".join(f"{amount(part)} {state}" for state, part in hours.items() if part)
        facts.append((label, f"{amount(everyone[unit])}{parts and ': '}{parts}."))
    if waste.price:
        facts.append(("Cost", f"{everyone['cost']:,.2f}, at {waste.price:g} a GPU-hour."))
    return facts


def _table(waste: WasteReport, by: str, entries: list[_Entry], top: int) -> Table:
    """Return one ranking. The columns of states split its GPU-hours."""
    header = [by, "GPU-hours", *WASTE_STATES, "GiB-hours"]
    keys = ["gpu_hours", *(f"{state}_gpu_hours" for state in WASTE_STATES), "gib_hours"]
    rows = [
        [entry["name"] or f"(no {by})", *(amount(entry[key]) for key in keys)] for entry in entries
    ]
    if waste.price:
        header.append("cost")
        rows = [[*row, f"{entry['cost']:,.2f}"] for row, entry in zip(rows, entries, strict=True)]
    return Table(header, rows, 1, top)


def _notes(waste: WasteReport, clock: Clock) -> list[str]:
    gaps, oldest = waste.gaps, waste.oldest
    if not waste.recorded:
        nothing = f"Prometheus has no record of waste from {clock.span(waste.span)}."
        if oldest is None or oldest >= waste.span.end:
            return [nothing, clock.retention(oldest)]
        return [nothing, "Either that is a gap in its data, or it has not loaded the rules."]
    notes = []
    if oldest is not None and oldest > waste.span.start:
        notes.append(f"Prometheus lacks the start of that time. {clock.retention(oldest)}")
        if gaps[0].end - oldest < max(600, waste.span.seconds / 100):
            gaps = gaps[1:]
    if gaps and waste.nodes:
        notes.append(f"NO DATA for {clock.gaps(gaps)}. Waste in that time is not counted.")
    if waste.nodes and waste.node_coverage < _NEARLY_ALL:
        notes.append(
            f"Some of the {count(waste.nodes, 'node')} were down, new or removed: data covers "
            f"{waste.node_coverage:.0%} of their time, and waste in the rest is not counted."
        )
    if waste.rule_coverage < _NEARLY_ALL:
        notes.append(
            f"waste.rules.yaml ran for {waste.rule_coverage:.0%} of the nodes' time. "
            "Waste in the rest is not counted."
        )
    if not waste.allocation_coverage:
        notes.append("Unused GPUs are unknown: allocations are off, or can't be read.")
    elif waste.allocation_coverage < _NEARLY_ALL:
        notes.append(
            f"Allocations were known for {waste.allocation_coverage:.0%} of the nodes' time. "
            "Unused GPUs in the rest are not counted."
        )
    return notes
