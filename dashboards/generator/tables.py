"""Tables, each made of several short queries that Grafana joins on a `row` label.

The query `rows` says which rows there are. The others add their labels, their order and each
column of numbers. Grafana also matches any other label that two queries share.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grafana_foundation_sdk.builders import table as builder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from . import style
from .page import DATASOURCE
from .panels import query
from .promql import ALL, either, joined, literal

LIMIT = 50
NOT_FOUND: style.Word = (
    "Not found for these filters in this time range. If it has gone, choose an earlier time.",
    style.UNKNOWN,
)
UNWATCHED: style.Word = (
    "Unknown: the exporter is down, blind or too old, or the rules are not loaded",
    style.UNKNOWN,
)


class Label(NamedTuple):
    """A column of text. Without a width, it takes what is left."""

    name: str
    title: str
    width: int = 0
    link: model.DashboardLink | None = None
    # The labels that are joined to make it, and how Grafana rewrites the joined text.
    sources: str = ""
    patterns: Mapping[str, str] | None = None
    separator: str = "|"
    wraps: bool = True
    # The series that have those labels, if they are not the table's own.
    expr: str = ""


class Number(NamedTuple):
    """A column of numbers, or of the words that they stand for."""

    title: str
    expr: str
    unit: str = units.BytesIEC
    width: int = 85
    words: style.Words | None = None
    decimals: int = 1
    # Labels that must match too, beside the table's key.
    by: str = ""
    missing: str = "-"
    bands: Sequence[model.RangeMap] = ()
    # The rows are sorted by this column, lowest first. Without a title it is hidden.
    is_order: bool = False


class Notes(NamedTuple):
    """What a table without rows says: `expr` gives a `note` label, which `words` translates."""

    expr: str
    words: style.Words


def order(expr: str) -> Number:
    return Number("", expr, is_order=True)


def notes(*cases: tuple[str, style.Word]) -> Notes:
    """Return the note of the first case whose query has a result, or else "Not found"."""
    tests = [f"{code} * group({when})" for code, (when, _) in enumerate(cases)]
    code = either(*tests, f"vector({len(cases)})")
    words = [*(word for _, word in cases), NOT_FOUND]
    return Notes(f'count_values("note", {code})', dict(enumerate(words)))


def table(
    title: str,
    description: str,
    key: str,
    rows: str,
    columns: Sequence[Label | Number],
    if_empty: Notes,
    *,
    labels: str = "",
    by: str = "",
    distinct: bool = False,
    height: int = 8,
    width: int = 24,
) -> builder.Panel:
    """Return a table with a row for each value of the `key` labels in `rows`.

    Without an order column, the rows are sorted by their own value. `labels` has the series that
    give the text columns, if `rows` would be too long with them. `distinct` drops repeated rows.
    """
    texts = [column for column in columns if isinstance(column, Label)]
    linked = _linked_labels(texts)
    own = [column for column in texts if not column.expr]

    def keyed(expr: str, *kept: str) -> str:
        # The last name is no label. It adds a separator, so that `row` is never empty.
        by_labels = ", ".join(dict.fromkeys(re.findall(r"\w+", " ".join(("row", *kept)))))
        return f"min by ({by_labels}) ({joined(expr, 'row', f'{key}, row')})"

    def with_texts(expr: str, wanted: Sequence[Label], *kept: str) -> str:
        for column in wanted:
            if column.sources:
                expr = joined(expr, column.name, column.sources, column.separator)
        return keyed(expr, *kept, *(column.name for column in wanted))

    # Grafana joins a row to all earlier rows that match, so `labels` has to come first.
    queries = {"labels": with_texts(labels, own, by, *linked)} if labels else {}
    listed = keyed(rows, by) if labels else with_texts(rows, own, by, *linked)
    queries["rows"] = f"{listed}\nor on () {joined(if_empty.expr, 'row', 'note')}"
    fields: dict[str, Label | Number] = {}
    sort_by = "Value #rows"
    for column in columns:
        if isinstance(column, Label):
            fields[column.name] = column
            if column.expr:
                queries[column.name] = with_texts(column.expr, [column])
        else:
            name = "order" if column.is_order else column.title
            queries[name] = keyed(column.expr, column.by)
            sort_by = f"Value #{name}" if column.is_order else sort_by
            if column.title:
                fields[f"Value #{name}"] = column
    # An empty result would have no `row`, and Grafana would then compare all rows in pairs.
    for name in queries.keys() - {"rows"}:
        queries[name] += f"\nor {literal(row='-')}"
    if linked:
        # This supplies the columns that links read, even where no series has those labels.
        queries["links"] = literal(row="-", **dict.fromkeys(linked, ALL))

    panel = (
        builder.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .color_scheme(style.fixed(style.PLAIN))
        .show_header(True)
        .min_width(50)
        .transformations(_transformations(["note", *fields], linked, sort_by, distinct))
        .span(width)
        .height(height)
    )
    for name, expr in queries.items():
        panel.with_target(query(name, expr).instant().format(PromQueryFormat.TABLE))
    note: dict[str, object] = {
        "mappings": [style.value_map(if_empty.words)],
        "displayName": "Status",
        # The empty columns beside a note must not squeeze it.
        "custom.minWidth": 24 * width,
        "custom.wrapText": True,
    }
    panel.override_by_name("note", style.properties(_cell(True, wraps=True) | note))
    for name, column in fields.items():
        panel.override_by_name(name, style.properties(_settings(column)))
    if linked:
        panel.override_by_regexp(f"^({'|'.join(linked)})$", style.properties(_FOR_LINKS))
    return panel


def _linked_labels(columns: Sequence[Label]) -> list[str]:
    urls = " ".join(column.link.url or "" for column in columns if column.link)
    return sorted(set(re.findall(r"__data\.fields\.(\w+)", urls)))


def _transformations(
    shown: Sequence[str], hidden: Sequence[str], sort_by: str, distinct: bool
) -> list[model.DataTransformerConfig]:
    is_a_row = {"fieldName": "Value #rows", "config": {"id": "isNotNull", "options": {}}}
    steps: list[tuple[str, object]] = [
        ("merge", {}),
        ("filterByValue", {"type": "include", "match": "all", "filters": [is_a_row]}),
        # The first sort keeps rows of equal order from changing places at each refresh.
        *(("sortBy", {"sort": [{"field": field}]}) for field in ("row", sort_by)),
        ("filterFieldsByName", {"include": {"names": [*shown, *hidden]}}),
    ]
    if distinct:
        grouped = {name: {"operation": "groupby", "aggregations": []} for name in shown}
        steps.append(("groupBy", {"fields": grouped}))
    places = {name: place for place, name in enumerate((*shown, *hidden))}
    steps += [
        ("limit", {"limitField": LIMIT}),
        ("organize", {"indexByName": places, "excludeByName": {}, "renameByName": {}}),
    ]
    return [model.DataTransformerConfig(name, options=options) for name, options in steps]


# Grafana 12 renamed the settings that hide and wrap a column, so both names are written.
# A link gets a cell's mapped text, so a row that lacks a label leaves that filter open.
_FOR_LINKS = {
    "custom.hidden": True,
    "custom.hideFrom.viz": True,
    "mappings": [style.missing_as(ALL), style.rewritten("", ALL)],
}


def _cell(is_coloured: bool, wraps: bool) -> dict[str, object]:
    options: dict[str, object] = {"type": "color-text" if is_coloured else "auto"}
    return {"custom.cellOptions": options | ({"wrapText": True} if wraps else {})}


def _settings(column: Label | Number) -> dict[str, object]:
    settings: dict[str, object] = {"displayName": column.title, "custom.width": column.width}
    if isinstance(column, Label):
        patterns = [style.rewritten(*each) for each in (column.patterns or {}).items()]
        return settings | {
            # Grafana 11 can wrap only one column.
            **_cell(False, wraps=not column.width),
            "custom.wrapText": column.wraps,
            "mappings": [style.missing_as("-"), *patterns, style.rewritten("", "-")],
            "links": column.link and [column.link],
        }
    words = [style.value_map(column.words)] if column.words else []
    return settings | {
        **_cell(bool(words or column.bands), wraps=False),
        "custom.align": "left" if not column.unit else None,
        "mappings": [*words, style.missing_as(column.missing), *column.bands],
        "unit": column.unit,
        "decimals": column.decimals,
    }
