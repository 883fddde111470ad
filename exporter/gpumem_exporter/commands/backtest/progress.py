"""The progress bar. It goes to standard error, only if that is a terminal, and is erased after."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress

from gpumem_exporter.render.terminal import Terminal

Advance = Callable[[int], None]


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Advance]:
    """Yield a function that advances the bar."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(console=Terminal(sys.stderr), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(title, total=total)
        yield lambda amount: progress.advance(task, amount)
