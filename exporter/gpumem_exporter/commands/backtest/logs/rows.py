"""The row that every log format produces, and what the formats have in common."""

import re
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping, Sequence

import msgspec

from ..records import Labels
from .columns import Layout
from .times import LogClock

GPU_ID_LABELS = frozenset(("gpu", "gpu_uuid", "pci_address", "serial"))
_DATE_LINE = re.compile(r"(?=.*\d:\d\d)(?:[\w .:/+-]|(?<=\D),)+|1\d{9}(?:\.\d+)?")


class LogRow(msgspec.Struct):
    """One GPU, or one process on a GPU, at one time. Sizes are in bytes."""

    time: float
    gpu: Labels
    owner: Labels  # empty for a whole GPU
    used: int | None
    total: int | None = None
    free: int | None = None


class UnreadableLine(Exception):
    """A line to skip. The message completes "skipped 2 lines ...", which groups the lines."""


def date_in(line: str) -> str | None:
    """Return the date of a line that holds nothing else, as `date` prints it."""
    text = line.strip(' \t\n#=*-[]",;|')
    return text if _DATE_LINE.fullmatch(text) else None


class LogFormat(ABC):
    """Reads the lines of one file."""

    name: str
    columns: Mapping[str, str] = {}  # for the user: the column that is taken for each meaning
    has_time = names_gpu = has_total = True

    def __init__(self, clock: LogClock, options: Namespace, layouts: list[Layout]) -> None:
        self._clock, self._options = clock, options
        self._layouts = layouts  # of the tables read so far, for one with no header of its own
        self._poll_date = ""  # from the latest date line

    @abstractmethod
    def prepare(self, preview: list[str]) -> None:
        """Look at the file's first lines, before `read` is given every line."""

    @abstractmethod
    def read(self, line: str) -> Sequence[LogRow]:
        """Return the line's rows. Raises UnreadableLine, or AmbiguousInput to refuse the file."""

    def _time(self, text: str) -> float:
        try:
            return self._clock.read(text)
        except ValueError:
            raise UnreadableLine("with no readable time") from None

    def _read_date_line(self, line: str) -> Sequence[LogRow]:
        if not (date := date_in(line)):
            raise UnreadableLine("without the log's columns")
        self._poll_date = date
        return ()
