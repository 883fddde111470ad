"""One log file: finds its format, reads its rows, and reports what was skipped."""

import codecs
import gzip
import io
import sys
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ..progress import Advance
from ..records import AmbiguousInput
from ..summary import Summary
from . import polls
from .columns import DELIMITERS, Layout
from .formats import FORMATS
from .rows import LogFormat, LogRow, UnreadableLine
from .table import TableFormat
from .times import LogClock

_PREVIEW_LINES = 2000
_MAX_LINE = 2**14
_BLANK = f'{DELIMITERS} "\n\ufeff'


class LogFile:
    def __init__(self, path: Path, clock: LogClock, options: Namespace, summary: Summary) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        self._path, self._clock, self._options, self._summary = path, clock, options, summary
        self._skipped: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def rows(self, layouts: list[Layout], advance: Advance) -> Iterator[LogRow]:
        """Yield the rows, or raise AmbiguousInput.

        `layouts` are those of the tables read so far, and gains this file's. `advance` is called
        with the bytes read.
        """
        lines, options = self._lines(advance), self._options
        preview = list(islice(lines, _PREVIEW_LINES))
        if not any(line.strip() for line in preview):
            self._note("it is empty.")
            return
        self._clock.preview(preview)
        known = (kind for kind, mark in FORMATS.items() if any(map(mark.search, preview)))
        log = next(known, TableFormat)(self._clock, options, layouts)
        log.prepare(preview)
        rows = self._read(chain(preview, lines), log)
        if not log.has_time and not options.interval:
            sized = options.total or log.has_total or options.files[1:]
            also = "" if sized else ", and the GPU's size, as in --total 80GiB"
            advice = f"Say how often it was polled, as in --interval 5s{also}"
            raise AmbiguousInput(f"it has no time. {advice}")
        if not log.names_gpu:
            rows = polls.number_gpus(rows, options.gpus, log.has_time, self._skip, self._note)
        if not log.has_time:
            rows = polls.add_times(rows, self._clock.after_start(0), options.interval)
        count = 0
        for row in rows:
            if row.used is None:
                self._skip("with no figure for used memory, such as [N/A]")
            else:
                count += 1
                yield row
        self._finish(log, count)

    def _lines(self, advance: Advance) -> Iterator[str]:
        piped = str(self._path) == "-"
        try:
            with open(sys.stdin.fileno() if piped else self._path, "rb", closefd=not piped) as file:
                plain = gzip.GzipFile(fileobj=file) if self._path.suffix == ".gz" else file
                # Windows PowerShell redirects output as UTF-16.
                is_utf16 = plain.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                text = io.TextIOWrapper(plain, "utf-16" if is_utf16 else "utf-8-sig", "replace")
                count = done = 0
                while line := text.readline(_MAX_LINE):
                    while "\0" in line:  # a hole, as logrotate's copytruncate leaves
                        line = line.replace("\0", "")
                        if not line.endswith("\n"):
                            line += text.readline(_MAX_LINE - len(line))
                    yield line
                    if not (count := count + 1) % 1000 and file.seekable():
                        advance(file.tell() - done)
                        done = file.tell()
        except EOFError:
            self._summary.partial = True
            self._note("the compressed file is cut short. The rows before the cut were read.")
        except (OSError, zlib.error) as error:
            raise AmbiguousInput(getattr(error, "strerror", None) or error) from None

    def _read(self, lines: Iterator[str], log: LogFormat) -> Iterator[LogRow]:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip(_BLANK):
                    yield from log.read(line)
            except UnreadableLine as why:
                self._skip(str(why), f"; the first is line {number}: {line.strip():.100}")
            except AmbiguousInput as error:
                raise AmbiguousInput(f"line {number}: {error}") from None

    def _finish(self, log: LogFormat, count: int) -> None:
        skipped = [
            f"skipped {lines:,} {'line' if lines == 1 else 'lines'} {why}{self._examples[why]}"
            for why, lines in self._skipped.most_common()
        ]
        if skipped and not count:
            cause = f"read as {log.name}, no line can be used: {skipped[0]}"
            if type(log) is TableFormat:
                cause += ". If its columns or their units are misread, give --columns"
            raise AmbiguousInput(cause)
        self._summary.rows += count
        self._summary.skipped += self._skipped.total()
        self._summary.formats[self.name] = (log.name, dict(log.columns))
        for text in (*skipped, *self._clock.notes):
            self._note(text)

    def _skip(self, why: str, example: str = "") -> None:
        self._skipped[why] += 1
        self._examples.setdefault(why, example)

    def _note(self, text: str) -> None:
        self._summary.note(f"{self.name}: {text}")
