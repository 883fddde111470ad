"""Tables. The first query gives the rows and their labels, and each further one a number.

All carry one `row` label, which is all that Grafana has to join on.
"""

from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common
from grafana_foundation_sdk.builders import table as builder
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import DashboardLink, DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from . import style
from .page import DATASOURCE
from .panels import query
from .promql import HOLDER, constant, first_of, joined, relabel

LIMIT = 50
_NO_DATA = "No data: nothing reports for these filters and this time"
_UNKNOWN = "Unknown: the rules are not loaded, or the exporter can't see the GPUs' processes"


class Label(NamedTuple):
    """Without a title it is hidden, and only feeds links."""

    name: str
    title: str = ""
    link: DashboardLink | None = None
    words: style.Words | None = None
    width: int = 0


class Number(NamedTuple):
    title: str
    expr: str
    unit: str = units.BytesIEC
    words: style.Words | None = None
    decimals: int = 1


class Empty(NamedTuple):
    """What a table without rows says."""

    all_clear: str = ""
    # All is clear only if this has series. Failing that, `reporting` tells unknown from no data.
    watched: str = ""
    reporting: str = ""
    # A condition under which the lack of rows is no good news, and what to say then.
    unseen: tuple[str, str] = ("", "")

    def notes(self) -> list[tuple[str, str, str]]:
        """The condition, text and colour of each, in order."""
        notes = (
            (*self.unseen, style.UNKNOWN),
            (self.watched, self.all_clear, style.FINE),
            (self.reporting, _UNKNOWN, style.UNKNOWN),
            ("vector(1)", _NO_DATA, style.UNKNOWN),
        )
        return [note for note in notes if note[0]]


def table(
    title: str,
    description: str,
    rows: str,
    columns: Sequence[Label | Number],
    empty: Empty,
    sort: str,
    ascending: bool = False,
    key: Sequence[str] = HOLDER,
    add_labels: Callable[[str], str] = str,
    width: int = 24,
    height: int = 8,
) -> builder.Panel:
    def keyed(expr: str) -> str:
        # A name that no series has keeps `row` from being empty, and so absent.
        return joined(expr, "row", "|", (*key, "row"))

    labels = ", ".join(column.name for column in columns if isinstance(column, Label))
    numbers = [c.expr for c in columns if isinstance(c, Number) and c.expr != rows]
    exprs = [
        first_of(
            f"max by (row, {labels}) ({add_labels(keyed(rows))})",
            *(relabel(constant("NaN", when), "note", text) for when, text, _ in empty.notes()),
        ),
        *(
            "max by (row) (" + keyed(f"({number})\nand on ({', '.join(key)})\n({rows})") + ")"
            for number in numbers
        ),
    ]

    def value_field(expr: str) -> str:
        return f"Value #{ascii_uppercase[[rows, *numbers].index(expr)]}" if numbers else "Value"

    note = Label("note", "Status", words={text: (text, hue) for _, text, hue in empty.notes()})
    fields: dict[str, Label | Number] = {
        column.name if isinstance(column, Label) else value_field(column.expr): column
        for column in (note._replace(width=560), *columns)
    }
    dropped = [name for name in ("Time", "row", value_field(rows)) if name not in fields]
    panel = (
        builder.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .color_scheme(style.fixed(style.PLAIN))
        .min_width(70)
        .sort_by([common.TableSortByFieldState().display_name(sort).desc(not ascending)])
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(
            DataTransformerConfig(
                "organize",
                options={
                    "excludeByName": dict.fromkeys(dropped, True),
                    "indexByName": {name: index for index, name in enumerate(fields)},
                    "renameByName": {},
                },
            )
        )
        .span(width)
        .height(height)
    )
    for position, expr in enumerate(exprs):
        panel.with_target(query(position, expr).instant().format(PromQueryFormat.TABLE))
    for name, column in fields.items():
        panel.override_by_name(name, style.properties(_settings(column)))
    return panel


def _settings(column: Label | Number) -> dict[str, object]:
    mappings: list[object] = [style.value_map(column.words)] if column.words else []
    shared = {
        "displayName": column.title,
        "custom.cellOptions": {"type": "color-text"} if column.words else None,
    }
    if isinstance(column, Number):
        mappings.append(style.missing_as("-"))
        return {**shared, "mappings": mappings, "unit": column.unit, "decimals": column.decimals}
    return {
        **shared,
        "mappings": mappings,
        "links": column.link and [column.link],
        "custom.width": column.width,
        "custom.hidden": not column.title,
    }
