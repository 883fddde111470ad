"""The node page: what templates/node.html shows, and how much of it.

The page is complete without its script, which only refreshes it and copies commands.
"""

import time
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from gpumem_exporter.analysis.growth.history import Past
from gpumem_exporter.analysis.growth.outlook import Kind
from gpumem_exporter.analysis.verdicts.allocations import describe_allocations
from gpumem_exporter.analysis.verdicts.attention import (
    SEVERE,
    Holder,
    Space,
    find_issues,
    find_spaces,
)
from gpumem_exporter.analysis.verdicts.wording import (
    describe_death,
    describe_fault,
    describe_tenants,
    notices,
    recent_deaths,
    stale_notice,
)
from gpumem_exporter.model.snapshot import Owner, Snapshot

from . import html
from .chart import ChartSeries

CONTENT_TYPE = "text/html; charset=utf-8"

PastOf = Callable[[Kind, str, Owner, float], Past]  # takes a kind, a GPU's UUID, an owner, seconds

_MAX_HOLDERS = 100
_GROUPS = ("workers", "cgroup")
_MIN_PART = 0.03  # of a bar
_USUAL_GRAPH_SECONDS, _SHORTEST_GRAPH_SECONDS = 4 * 3600, 600
_LEAD_IN = 1.25  # a longer growth is drawn whole, after a quarter as much of what came before it
_MIN_VISIBLE_GROWTH = 0.2  # as a share of the size; below it, the graph does not start at zero


class BarPart(NamedTuple):
    """A part of a bar. `left` and `share` are fractions of the bar's width."""

    left: float
    share: float
    tone: str  # a class in node.css
    key: str
    name: str


class Graph(NamedTuple):
    series: list[ChartSeries]  # the last is the main line, and is also drawn as the sparkline
    seconds: float
    from_zero: bool


class Panel(NamedTuple):
    """The part of the page that shows one memory."""

    space: Space
    holders: list[tuple[Holder, Graph]]  # the most urgent of them
    keys: dict[str, str]  # by holder ID: the number that marks its part of the bar
    bar: list[BarPart] | None


def render(snapshot: Snapshot, host_name: str, past_of: PastOf = lambda *_: Past([], [])) -> str:
    read_at = time.time() - (snapshot.reading_age_seconds or 0)
    spaces = find_spaces(snapshot, read_at)
    limit = _holders_per_panel(spaces)
    panels = [_panel(space, limit, past_of) for space in spaces]
    # The driver's failure has a notice of its own.
    sources = [each for each in snapshot.sources if each.name != "driver" or not snapshot.failure]
    return html.render(
        "node.html",
        title=f"GPU memory on {host_name}",
        host_name=host_name,
        snapshot=snapshot,
        read_at=read_at,
        notices=notices(snapshot._replace(sources=tuple(sources))),
        stale_notice=stale_notice(snapshot),
        issues=find_issues(snapshot, spaces, read_at),
        panels=panels,
        shown_ids={holder.id for panel in panels for holder, _ in panel.holders},
        deaths=recent_deaths(snapshot),
        describe_death=describe_death,
        describe_fault=describe_fault,
        describe_tenants=describe_tenants,
        describe_allocations=describe_allocations,
        tone=_tone,
    )


def _tone(concern: str) -> str:
    return "bad" if concern in SEVERE else "warn" if concern else "plain"


def _holders_per_panel(spaces: list[Space]) -> int:
    """Every panel gets the same limit, so that one crowded GPU hides no other."""
    limit = _MAX_HOLDERS
    while limit > 1 and sum(min(limit, len(space.holders)) for space in spaces) > _MAX_HOLDERS:
        limit -= 1
    return limit


def _panel(space: Space, limit: int, past_of: PastOf) -> Panel:
    shown = space.holders[:limit]
    # A group has no part of the bar, since its processes have their own.
    in_bar = [holder for holder in shown if holder.kind not in _GROUPS]
    left_out = [holder for holder in space.holders[limit:] if holder.kind not in _GROUPS]
    keys = {holder.id: str(number) for number, holder in enumerate(in_bar, 1)}
    graphs = [(holder, _graph(holder, space, past_of)) for holder in shown]
    return Panel(space, graphs, keys, _bar(space, in_bar, left_out, keys))


def _bar(
    space: Space, shown: list[Holder], left_out: list[Holder], keys: dict[str, str]
) -> list[BarPart] | None:
    memory = space.memory
    if not (memory and memory.total):
        return None
    parts: list[BarPart] = []

    def add(size: int, tone: str, name: str, key: str = "") -> None:
        left = parts[-1].left + parts[-1].share if parts else 0
        if (share := min(size / memory.total, 1 - left)) > 0:
            parts.append(BarPart(left, share, tone, key, name))

    def held(*holders: Holder) -> int:
        return sum(holder.row.holding.used_bytes or 0 for holder in holders)

    def part_of(holder: Holder) -> tuple[str, str]:
        """Small neighbours of one tone share a part, or the gaps between them would hide them."""
        is_small = held(holder) < _MIN_PART * memory.total
        return _tone(holder.concern), "" if is_small else keys[holder.id]

    for (tone, _), neighbours in groupby(shown, part_of):
        first, *others = neighbours
        if others:
            add(held(first, *others), tone, f"{len(others) + 1} processes")
        else:
            add(held(first), tone, first.name, keys[first.id])
    add(held(*left_out), "rest", f"{len(left_out)} more")
    rest_name = "unattributed" if space.device and space.device.unattributed_bytes else "other use"
    add(memory.used - held(*shown, *left_out), "rest", rest_name)
    if space.is_unused and not space.holders:
        add(memory.free, "unused", "given out, unused")
    return parts


def _graph(holder: Holder, space: Space, past_of: PastOf) -> Graph:
    holding, outlook = holder.row.holding, holder.row.holding.outlook
    wanted = max(_USUAL_GRAPH_SECONDS, outlook.finding.seconds * _LEAD_IN if outlook else 0)

    def history(kind: Kind, name: str, colour: str, dashed: bool = False) -> ChartSeries:
        uuid = space.device.card.uuid if space.device else ""
        points, gaps = past_of(kind, uuid, holder.row.process.owner, wanted)
        return ChartSeries(name, f"var(--{colour})", points, dashed, gaps)

    if holder.kind == "gpu" and holding.pools:
        series = [history("gpu", "driver", "faint", dashed=True), history("pool", "live", "blue")]
        if holding.grows_outside_pools:
            series.reverse()
    else:
        series = [history(holder.kind, "driver" if space.device else "host RAM", "blue")]
    starts = [start for each in series for start, _ in (*each.points[:1], *each.gaps[:1])]
    seconds = min(wanted, max(_SHORTEST_GRAPH_SECONDS, -min(starts, default=0)))
    grown = outlook.finding.seen_bytes / max(1, outlook.held_bytes) if outlook else 0
    return Graph(series, seconds, from_zero=not 0 < grown < _MIN_VISIBLE_GROWTH)
