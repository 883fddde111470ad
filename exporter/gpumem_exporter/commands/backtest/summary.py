"""What a backtest read, so that "no alerts" can be told from "nothing to judge"."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumem_exporter.model.text import printable

from .records import Fill, Labels, Moment

# With less than this, growth can't be told from a program that is starting.
MIN_SECONDS = 1800
MIN_SAMPLES = 7


class Peak(NamedTuple):
    used_bytes: int
    total_bytes: int | None
    at: float


@dataclass(slots=True)
class _Seen:
    first: float
    last: float
    samples: int = 0


@dataclass
class Summary:
    sources: list[str] = field(default_factory=list)
    rows: int = 0  # of logs, or samples of series
    skipped: int = 0
    first: float | None = None
    last: float | None = None
    simulated: bool = False
    partial: bool = False  # a part of the history is known to be missing
    # By source: the format's name, and the column or metric that was taken for each meaning.
    formats: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)
    peaks: dict[Labels, Peak] = field(default_factory=dict)  # by GPU
    fills: list[Fill] = field(default_factory=list)
    _repeated: int = 0
    _notes: dict[str, None] = field(default_factory=dict)
    _holders: dict[tuple[str, Labels], dict[Labels, _Seen]] = field(default_factory=dict)

    def watch(self, moments: Iterable[Moment]) -> Iterator[Moment]:
        """Yield the moments unchanged, and count them."""
        for moment in moments:
            time = moment.time
            if self.first is None or time < self.first:
                self.first = time
            if self.last is None or time > self.last:
                self.last = time
            holders = self._holders.setdefault((moment.kind, moment.memory), {})
            for labels in moment.held_bytes:
                seen = holders.get(labels) or holders.setdefault(labels, _Seen(time, time))
                seen.last = time
                seen.samples += 1
            if moment.kind == "gpu":
                used, peak = sum(moment.held_bytes.values()), self.peaks.get(moment.memory)
                if not peak or used > peak.used_bytes:
                    self.peaks[moment.memory] = Peak(used, moment.total_bytes, time)
            yield moment

    def note(self, text: str) -> None:
        self._notes[printable(text)] = None

    def skip_repeated_row(self) -> None:
        self._repeated += 1
        self.skipped += 1
        self.rows -= 1

    def notes(self) -> list[str]:
        repeated = f"Skipped rows that repeat the time of an earlier one: {self._repeated:,}."
        return [*self._notes, repeated] if self._repeated else list(self._notes)

    def memories(self, kind: str) -> int:
        return sum(its_kind == kind for its_kind, _ in self._holders)

    def holders(self) -> int:
        return sum(map(len, self._holders.values()))

    def holders_judged(self) -> int:
        return sum(
            seen.last - seen.first >= MIN_SECONDS and seen.samples >= MIN_SAMPLES
            for holders in self._holders.values()
            for seen in holders.values()
        )
