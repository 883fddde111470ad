"""Reads logs, in any order, as Moments.

Rows pass through a temporary database, which sorts them on disk. So rotated, overlapping and
shuffled logs read like one clean log, and memory does not grow with the number of rows.
"""

import sqlite3
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import tzinfo
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from msgspec.structs import astuple

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable

from ..progress import Advance, progress_bar
from ..records import AmbiguousInput, Labels, Moment
from ..summary import Summary
from .columns import Layout
from .gpus import FileSpan, LoggedGpu, StoredRow, identify, moments_of
from .logfile import LogFile
from .polls import each_on_its_own_gpu
from .rows import LogRow
from .table import NoHeader
from .times import LogClock

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (listing, time, pid, owner, used, total, free);
    CREATE TABLE gpus (listing INTEGER PRIMARY KEY, gpu);
"""
# sqlite3 binds None several times slower than a number, so an unknown size is given as -1.
_INSERT = "INSERT INTO rows VALUES (?, ?, ?, ?, ?, nullif(?, -1), nullif(?, -1))"
_IN_ORDER = """
    SELECT gpu, time, pid, owner, used, total, free FROM rows CROSS JOIN gpus USING (listing)
    WHERE time BETWEEN ? AND ? ORDER BY gpu, time, pid
"""


class Logs:
    def __init__(
        self, options: Namespace, zone: tzinfo | None, start: float | None, summary: Summary
    ) -> None:
        self._options, self._zone, self._start, self._summary = options, zone, start, summary
        self._listings: list[LoggedGpu] = []
        self._owners: dict[Labels, tuple[int | None, int]] = {(): (None, 0)}  # PID and place
        self._spans: dict[str, FileSpan] = {}
        self._layouts: list[Layout] = []

    def moments(self, since: float, until: float) -> Iterator[Moment]:
        try:
            with closing(sqlite3.connect("")) as database:
                database.executescript(_TABLES)
                self._load_all(database)
                gpus = self._gpus(until)
                pairs = ((each, n) for n, gpu in enumerate(gpus) for each in gpu.listings)
                database.executemany("INSERT INTO gpus VALUES (?, ?)", pairs)
                owners = list(self._owners)
                cursor = database.execute(_IN_ORDER, (since, until))
                for number, rows in groupby(self._with_progress(cursor), itemgetter(0)):
                    yield from moments_of(gpus[number], rows, owners, self._summary)
        except sqlite3.OperationalError as error:
            cause = f"can't sort the rows in a temporary file: {error}"
            raise UsageError(f"{cause}. Set TMPDIR to a writable folder with room") from error

    def _with_progress(self, cursor: sqlite3.Cursor) -> Iterator[StoredRow]:
        with progress_bar("Replaying", self._summary.rows) as advance:
            while rows := cursor.fetchmany(1000):
                yield from rows
                advance(len(rows))

    def _load_all(self, database: sqlite3.Connection) -> None:
        paths: list[Path] = list({path.resolve(): path for path in self._options.files}.values())
        sizes = [path.stat().st_size if path.is_file() else None for path in paths]
        total = None if None in sizes else sum(filter(None, sizes))
        with progress_bar("Reading", total) as advance:
            without_header = []
            for path in paths:  # a pipe can't be read again, so it gets no second try
                if not self._load(database, path, advance, may_wait=path.is_file()):
                    without_header.append(path)
            for path in without_header:
                self._load(database, path, advance, may_wait=False)

    def _load(
        self, database: sqlite3.Connection, path: Path, advance: Advance, may_wait: bool
    ) -> bool:
        """Return false if the file must wait for another file's header."""
        clock = LogClock(self._zone, self._options.date_order, self._start)
        log = LogFile(path, clock, self._options, self._summary)
        [(before,)] = database.execute("SELECT coalesce(max(rowid), 0) FROM rows")
        rows = self._stored(log.name, log.rows(self._layouts, advance))
        try:
            database.executemany(_INSERT, rows)
        except AmbiguousInput as error:
            if may_wait and isinstance(error, NoHeader):
                return False
            raise UsageError(printable(f"{log.name}: {error}")) from None
        span = "SELECT min(time), max(time) FROM rows WHERE rowid > ?"
        [(first, last)] = database.execute(span, (before,))
        self._spans[log.name] = FileSpan(first, last, log.name)
        self._summary.sources.append(log.name)
        return True

    def _stored(self, file: str, rows: Iterable[LogRow]) -> Iterator[tuple[float | None, ...]]:
        """Yield the rows for the database, with numbers in place of labels."""
        places: dict[tuple[Labels, bool], int] = {}
        if self._options.gpu_per_process:
            rows = each_on_its_own_gpu(rows)
        for time, gpu, owner, used, total, free in map(astuple, rows):
            if (place := places.get((gpu, bool(owner)))) is None:
                place = places[gpu, bool(owner)] = len(self._listings)
                self._listings.append(LoggedGpu(file, dict(gpu), bool(owner), [place]))
            if total:
                self._listings[place].total = total
            if not (numbers := self._owners.get(owner)):
                numbers = self._owners[owner] = int(dict(owner)["pid"]), len(self._owners)
            yield place, time, *numbers, used, total or -1, -1 if free is None else free

    def _gpus(self, until: float) -> list[LoggedGpu]:
        gpus = identify(self._listings, self._spans, self._summary)
        for gpu in gpus:
            gpu.total = gpu.total or self._options.total
            gpu.ends_at = min(gpu.ends_at, until)
            if not gpu.total:
                gpu.refuse(
                    "it does not say how much memory the GPU has. Give it, as in --total 80GiB, "
                    "or add a log of --query-gpu=timestamp,uuid,memory.used,memory.total"
                )
        return gpus
