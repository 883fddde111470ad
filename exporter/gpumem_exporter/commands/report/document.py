"""A report, its four forms (text, HTML, JSON and CSV), and the wording that reports share."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import duration
from gpumem_exporter.render import html, terminal
from gpumem_exporter.render.chart import ChartSeries

from .archive import Labels
from .spans import Span

Record = dict[str, object]

SIMULATED_NOTICE = "SIMULATED: these figures come from `gpumem-exporter demo`."
# Where a spreadsheet would start a formula. In many countries a semicolon also begins a cell.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20])""")


class Clock(NamedTuple):
    """Puts times into words, in the reader's time zone."""

    zone: tzinfo | None  # None is the local one

    def _local(self, time: float) -> datetime:
        return datetime.fromtimestamp(time).astimezone(self.zone)

    def at(self, time: float, seconds: bool = False) -> str:
        form = "%Y-%m-%d %H:%M:%S %Z" if seconds else "%Y-%m-%d %H:%M %Z"
        return self._local(time).strftime(form)

    def iso(self, time: float) -> str:
        return self._local(time).isoformat(timespec="seconds")

    def span(self, span: Span) -> str:
        """Return "START to END", without repeating the day or zone."""
        day, time, zone = self.at(span.start, span.seconds < 600).split(" ", 2)
        end = self.at(span.end, span.seconds < 600)
        start = f"{day} {time}" if end.endswith(zone) else f"{day} {time} {zone}"
        return f"{start} to {end.removeprefix(f'{day} ')}"

    def gaps(self, gaps: Sequence[Span]) -> str:
        total, longest = sum(gap.seconds for gap in gaps), max(gaps, key=lambda gap: gap.seconds)
        which = f" in {len(gaps):,} gaps, the longest" if gaps[1:] else ""
        return f"{duration(total)}{which} from {self.span(longest)}"

    def retention(self, oldest: float | None) -> str:
        if oldest is None:
            return (
                "It has no series of gpumem-exporter at all: "
                "check --prometheus, --cluster, --selector and --tenant."
            )
        return (
            f"It has nothing from before {self.at(oldest)}: "
            "that is beyond its retention, or before the exporter was scraped."
        )


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    first_number: int  # this column and those after it are right-aligned
    rows_in_text: int | None = None  # how many the text shows; the page has them all


class Section(NamedTuple):
    heading: str
    facts: Sequence[tuple[str, str]] = ()
    table: Table | None = None
    charts: Sequence[tuple[str, Sequence[ChartSeries]]] = ()  # each with its caption
    advice: str = ""


class Document(NamedTuple):
    title: str
    notes: Sequence[str]
    sections: Sequence[Section]
    data: Record  # for JSON
    columns: Sequence[str]  # for CSV
    rows: Sequence[Record]
    simulated: bool
    found: bool

    @property
    def notices(self) -> list[str]:
        return [SIMULATED_NOTICE, *self.notes] if self.simulated else list(self.notes)


def as_text(document: Document) -> str:
    blocks = [document.notices, *(list(_lines(section)) for section in document.sections)]
    return "\n".join("".join(f"{printable(line)}\n" for line in block) for block in blocks if block)


def _lines(section: Section) -> Iterator[str]:
    yield section.heading
    facts = [*section.facts, ("Advice", section.advice)] if section.advice else section.facts
    if facts:
        yield from terminal.fact_lines(facts, label_width=9)
    if not (table := section.table) or not (rows := table.rows[: table.rows_in_text]):
        return
    numbers = range(table.first_number, len(table.header))
    for line in terminal.plain_lines(terminal.table(table.header, rows, numbers)):
        yield f"  {line}"
    if left_out := len(table.rows) - len(rows):
        yield f"  and {left_out:,} more, which --json, --csv and --html have"


def as_html(document: Document) -> str:
    return html.render("report.html", title=document.title, document=document)


def as_json(document: Document) -> str:
    data = document.data | {"simulated": document.simulated, "notes": document.notices}
    return json.dumps(data, indent=2) + "\n"


def as_csv(document: Document, clock: Clock) -> str:
    """Return the rows as CSV, with an empty cell for what is unknown."""
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns := [*document.columns, "simulated"])
    for row in document.rows:
        values = row | {"simulated": document.simulated}
        writer.writerow(_cell(column, values.get(column), clock) for column in columns)
    return output.getvalue()


def _cell(column: str, value: object, clock: Clock) -> object:
    if column.endswith("_at") and isinstance(value, int | float):
        return clock.iso(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return int(value) if value.is_integer() else round(value, 6)
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value


def first_few(items: Sequence[str], most: int, between: str = ", ") -> str:
    rest = f" and {len(items) - most:,} more" if items[most:] else ""
    return between.join(items[:most]) + rest


def ran_out(certain: bool, gpu: str | None) -> str:
    """`gpu` says which GPU. An out-of-memory exit with none is for host RAM."""
    what = f"ran out of memory on {gpu}" if gpu else "ran out of host RAM"
    return what if certain else f"probably {what}"


def name_in_ranking(labels: Labels, by: str) -> str | None:
    if by != "workload":
        return labels.get(by)
    # A batch job has no workload, so its name is used. Names are unique only for one owner.
    name = labels.get("workload") or labels.get("job_name")
    owner = labels.get("namespace") or labels.get("user")
    return f"{owner}/{name}" if name and owner else name


def ranking_sections(tables: Mapping[str, Table]) -> list[Section]:
    """Return a section for each ranking. One that names nobody is left out, unless it is alone."""
    return [
        Section(f"By {by}", table=table)
        for by, table in tables.items()
        if any(len(tables) == 1 or row[0] != f"(no {by})" for row in table.rows)
    ]


def size_line(size_bytes: float, seconds: float) -> ChartSeries:
    """Return the dashed line that shows a GPU's size in a chart."""
    return ChartSeries("size", "var(--warn)", [(0, size_bytes), (seconds, size_bytes)], dashed=True)


def amount(number: float | None) -> str:
    """Format hours or money. A small amount is never rounded to zero."""
    if number is None:
        return "unknown"
    if 0 < number < 0.01:
        return "<0.01"
    return f"{number:,.{2 if 0 < number < 1 else 1}f}" if number else "0"
