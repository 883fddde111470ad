"""The text of `who`, and the screens of `who --watch`.

This is not a rich table, whose rows can't have lines that span its columns: on a narrow terminal a
command goes below its holder, where it can be copied whole. rich also takes over a second to lay
out 2,000 holders.
"""

import textwrap
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from gpumem_exporter.analysis.verdicts.allocations import describe_allocations
from gpumem_exporter.analysis.verdicts.holders import Row, judge, judge_cgroups, judge_host_ram
from gpumem_exporter.analysis.verdicts.wording import (
    describe_death,
    describe_fault,
    describe_tenants,
    notices,
    recent_deaths,
)
from gpumem_exporter.model.hardware import Memory
from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import clock, duration, size

from .terminal import UNLIMITED_WIDTH

UNICODE_LEVELS, ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-=+*#"

_RIGHT_ALIGNED = ("PID", "MEMORY", "AGE")
_PICTURE_WIDTH = 10
_MIN_NAME_WIDTH = 8
_BELOW_INDENT = " " * 6
_MIN_TREND_RANGE = 0.02  # as a share of the size, so that noise is not drawn at full height

_Cells = dict[str, str]  # by heading, from left to right


class _Section(NamedTuple):
    """A GPU, or the node's RAM."""

    title: str
    memory: Memory | None
    rows: list[Row]
    notes: Sequence[str] = ()


_Picture = Callable[[_Section, Row], str]  # draws a holder's bar, or its trend


def render(snapshot: Snapshot, width: int | None = None) -> str:
    groups = _line_groups(snapshot, width or UNLIMITED_WIDTH)
    return "".join(f"{line}\n" for group in groups for line in group)


class Screens:
    """Draws one snapshot after another, with each holder's recent sizes in place of its bar."""

    def __init__(self, levels: str) -> None:
        self._levels = levels
        self._sizes: dict[Hashable, deque[int | None]] = {}

    def next(self, snapshot: Snapshot, width: int, height: int) -> list[str]:
        """Return the lines that fit. No holder is cut, since half a command is another command."""
        earlier, self._sizes = self._sizes, {}

        def trend(section: _Section, row: Row) -> str:
            key = section.title, row.pid, row.process.owner.command, row.process.info.uid
            sizes = self._sizes[key] = earlier.get(key) or deque(maxlen=_PICTURE_WIDTH)
            sizes.append(row.holding.used_bytes)
            return self._sparkline(sizes)

        groups = _line_groups(snapshot, width, trend)
        lines = [line for group in groups for line in group]
        if len(lines) <= height:
            return lines
        shown: list[str] = []
        for group in groups:
            if len(shown) + len(group) >= height:
                break
            shown += group
        more = f"{len(lines) - len(shown)} more lines: `who` alone shows them all."
        return [*shown, more[:width]]

    def _sparkline(self, sizes: deque[int | None]) -> str:
        known = [held for held in sizes if held is not None] or [0]
        low, top = min(known), len(self._levels) - 1
        span = max(max(known) - low, max(known) * _MIN_TREND_RANGE, 1)
        return "".join(
            "?" if held is None else self._levels[round((held - low) / span * top)]
            for held in sizes
        ).rjust(_PICTURE_WIDTH)


def wrapped(texts: Iterable[str], width: int, indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(width, indent, indent, break_on_hyphens=False)
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def _line_groups(snapshot: Snapshot, width: int, trend: _Picture | None = None) -> list[list[str]]:
    """Return the lines, in groups that must be shown whole or not at all."""
    sections = _sections(snapshot)
    cells = [[_cells(each, row, trend or _bar) for row in each.rows] for each in sections]
    node = snapshot.location.node
    top = wrapped([*notices(snapshot), node and f"GPU memory on {node}"], width)
    widths: dict[str, int] = {}
    if all_cells := list(chain.from_iterable(cells)):
        headings = {column: column for column in all_cells[0]}
        if not trend:
            headings["TREND"] = ""  # the column has bars
        widths = _column_widths([headings, *all_cells], width)
        top.append(_aligned(headings, widths))
    groups = [top]
    for section, its_cells in zip(sections, cells, strict=True):
        title = section.title
        if memory := section.memory:
            title += f": {size(memory.used)} of {size(memory.total)} used, {size(memory.free)} free"
        gap = [""] if any(groups) and not trend else []  # a screen has no lines to spare
        groups.append(gap + wrapped([title], width))
        for row, row_cells in zip(section.rows, its_cells, strict=True):
            groups.append(_holder_lines(row, row_cells, widths, width))
        groups.append(wrapped(section.notes, width, "  "))
    if deaths := recent_deaths(snapshot):
        texts = [f"{clock(death.time)}: {describe_death(death)}" for death in deaths]
        groups.append(["", "Out of memory in the last day", *wrapped(texts, width, "  ")])
    return groups


def _sections(snapshot: Snapshot) -> list[_Section]:
    sections = []
    for device, rows, note, faults in judge(snapshot):
        title = f"GPU {device.card.gpu} {device.card.model}".strip()
        notes = [f"{note} {describe_allocations(device, snapshot)}".strip()]
        for fault in faults:
            when, who = clock(fault.xid.last_timestamp), describe_tenants(fault.tenants)
            notes.append(f"{when}: {describe_fault(fault)}. {who}")
        sections.append(_Section(title, device.memory, rows, notes))
    if rows := judge_cgroups(snapshot) + judge_host_ram(snapshot):
        ram = snapshot.host_memory
        memory = ram and Memory(ram.total, ram.total - ram.available, ram.available)
        sections.append(_Section("Host RAM", memory, rows))
    return sections


def _bar(section: _Section, row: Row) -> str:
    used = row.holding.used_bytes
    if used is None or not (section.memory and section.memory.total):
        return ""
    filled = max(1, round(min(1, used / section.memory.total) * _PICTURE_WIDTH)) if used else 0
    return f"[{'#' * filled:.<{_PICTURE_WIDTH}}]"


def _cells(section: _Section, row: Row, picture: _Picture) -> _Cells:
    cells = {
        "PID": row.pid,
        "USER": row.process.owner.user or "?",
        "PROGRAM": row.program or "?",
        "MEMORY": size(row.holding.used_bytes),
        "TREND": picture(section, row),
        "AGE": duration(row.process.age_seconds),
        "VERDICT": row.detail,
        "BELONGS TO": row.whereabouts,
        "TO FREE IT": f"{row.advice.hint} {row.advice.command}".strip(),
    }
    return {column: printable(text) for column, text in cells.items()}


def _column_widths(rows: list[_Cells], width: int) -> dict[str, int]:
    """Return the columns that fit. Names are cut only once three columns have been left out."""
    widths = {column: max(cell_len(row[column]) for row in rows) for column in rows[0]}

    def excess() -> int:
        return sum(widths.values()) + 2 * len(widths) - width

    if excess() > 0:
        del widths["BELONGS TO"], widths["TO FREE IT"]
    if excess() > 0:
        del widths["VERDICT"]
    for column in ("USER", "PROGRAM"):
        widths[column] -= max(0, min(excess(), widths[column] - _MIN_NAME_WIDTH))
    return widths


def _aligned(cells: _Cells, widths: dict[str, int]) -> str:
    line = ""
    for column, width in widths.items():
        cell = cells[column]
        if cell_len(cell) > width:
            cell = set_cell_size(cell, width - 1) + "~"
        padded = cell.rjust(width) if column in _RIGHT_ALIGNED else set_cell_size(cell, width)
        line += f"  {padded}"
    return line.rstrip()


def _holder_lines(row: Row, cells: _Cells, widths: dict[str, int], width: int) -> list[str]:
    """Return a holder's line, and below it the columns that did not fit."""
    lines = [_aligned(cells, widths)]
    if "TO FREE IT" not in widths:
        facts = [cells[column] for column in ("VERDICT", "BELONGS TO") if column not in widths]
        lines += wrapped(["; ".join(filter(None, facts)), row.advice.hint], width, _BELOW_INDENT)
        if command := printable(row.advice.command):
            lines += _shell_lines(f"{'try' if row.advice.hint else 'to free it'}: {command}", width)
    return lines


def _shell_lines(command: str, width: int) -> list[str]:
    """Wrap a command between words, with backslashes, so that a shell reads it as one line."""
    if len(_BELOW_INDENT + command) <= width:
        return [_BELOW_INDENT + command]
    *lines, last = textwrap.wrap(
        command,
        max(1, width - 2),
        initial_indent=_BELOW_INDENT,
        subsequent_indent=_BELOW_INDENT + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [*(f"{line} \\" for line in lines), last]
