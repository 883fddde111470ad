"""What a dashboard's filters choose, and what its panels say when that has no figures.

One hidden variable, `status`, tells good news from no news for the whole dashboard.
"""

from dataclasses import dataclass

from grafana_foundation_sdk.builders import dashboard as builder
from grafana_foundation_sdk.builders import stat
from grafana_foundation_sdk.models import units

from . import style, tables
from .page import hidden_list
from .panels import figure
from .promql import WATCHED, Scope, constant, either, literal

# The values of `status`. In the first two, the subject runs on a node that is watched.
_FINE, RAN_OUT, _ENDED, _UNKNOWN, _NOT_FOUND = range(1, 6)


@dataclass(frozen=True)
class Subject:
    chosen: Scope
    # Short to write, and no narrower than `chosen`: for series that are only looked up.
    around: Scope
    # Alerts that concern it too, though they lack a label that `chosen` filters on.
    other_alerts: str


def status(present: str, seen: str, ran_out: str, unwatched: str = "") -> builder.QueryVariable:
    """Return the variable, from the series that the subject has now and had in the time range."""
    if_watched = f"({constant(RAN_OUT, ran_out)} or vector({_FINE}))"
    code = either(
        f"group(({present}) and on (instance) {WATCHED}) * {if_watched}",
        constant(_UNKNOWN, f"{seen} unless on (instance) {WATCHED}{unwatched}"),
        constant(_ENDED, seen),
        f"vector({_NOT_FOUND})",
    )
    return hidden_list("status", "status", f'count_values("status", {code})')


def status_notes(fine: style.Word, after_out_of_memory: style.Word | None = None) -> tables.Notes:
    words: style.Words = {
        _FINE: fine,
        RAN_OUT: after_out_of_memory or fine,
        _ENDED: ("Ended: it no longer runs", style.UNKNOWN),
        _UNKNOWN: tables.UNWATCHED,
        _NOT_FOUND: tables.NOT_FOUND,
    }
    return tables.Notes(literal(note="$status"), words)


def status_figure(
    title: str,
    description: str,
    expr: str,
    unit: str = units.NoUnit,
    none: str = "0",
    known: str = "",
    words: style.Words | None = None,
) -> stat.Panel:
    """Return a figure that, without a value, says `none` if it is watched and `known` exists."""
    fallback = ["vector(-$status)"]
    if known:
        is_watched = f"vector($status) <= {RAN_OUT}"
        fallback.insert(0, f"{-_UNKNOWN} * absent({known}) and on () {is_watched}")
    silent: style.Words = {
        -_FINE: (none, style.PLAIN),
        -RAN_OUT: (none, style.PLAIN),
        -_ENDED: style.ENDED,
        -_UNKNOWN: style.NOT_KNOWN,
        -_NOT_FOUND: style.NOT_FOUND,
    }
    at_its_limit: style.Words = {0: style.OUT_OF_MEMORY} if unit == units.Seconds else {}
    expr = "\nor on () ".join((expr, *fallback))
    return figure(title, description, expr, {**silent, **at_its_limit, **(words or {})}, unit=unit)
