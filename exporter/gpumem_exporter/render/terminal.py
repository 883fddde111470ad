"""Printing with rich, such that users' text stays text. Only commands import this, to save memory.

A `str` that is printed, or put in a table, is one line of plain text: it is not read as markup, and
its control characters, newlines included, are replaced.
"""

import errno
import io
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gpumem_exporter.model.text import printable

UNLIMITED_WIDTH = 1_000_000


class Terminal(Console):
    """A console on `stream`, by default standard output. A pipe's lines are not wrapped or cut."""

    def __init__(self, stream: TextIO | None = None, width: int | None = None) -> None:
        stream = stream or sys.stdout
        is_terminal = stream.isatty()
        super().__init__(
            file=stream,
            force_terminal=is_terminal,
            width=width or (None if is_terminal else UNLIMITED_WIDTH),
            markup=False,
            highlight=False,
            emoji=False,
        )

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """Raise as print() does. rich would exit with status 1, in place of the command's own."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def styled(text: str, style: str = "") -> Text:
    """Return one line of plain text in a style such as "bold red"."""
    return Text(printable(text), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[int] = ()
) -> Table:
    """Return a table without borders. `right_aligned` holds column numbers, counted from 0."""
    result = Table(box=None, pad_edge=False, padding=(0, 1))
    for number, heading in enumerate(headings):
        justify_right = number in right_aligned
        result.add_column(heading, justify="right" if justify_right else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def fact_lines(
    facts: Iterable[tuple[str, str]], label_width: int, width: int | None = None
) -> list[str]:
    """Lay out labelled facts as an indented list. A long fact wraps under its own first line."""
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, fact in facts:
        grid.add_row(f"  {label:<{label_width}} ", fact)
    return plain_lines(grid, width)


def plain_lines(renderable: RenderableType, width: int | None = None) -> list[str]:
    """Lay something out as lines with no colour or trailing spaces, wrapped only to `width`."""
    lines = Terminal(io.StringIO(), width).render_lines(renderable, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
