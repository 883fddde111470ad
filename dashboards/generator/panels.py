"""Figures, graphs and timelines."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, FieldColorModeId
from grafana_foundation_sdk.models.prometheus import QueryEditorMode

from . import style
from .page import DATASOURCE
from .promql import Scope, either, in_range

NONE, NONE_KNOWN, NONE_NOW, NO_PRICE = 0, -1, -2, -3
_NOTHING: style.Words = {
    NONE: ("None", style.FINE),
    NONE_KNOWN: ("None known", style.UNKNOWN),
    NONE_NOW: ("None now", style.PLAIN),
    NO_PRICE: ("No price set", style.UNKNOWN),
}
_REFERENCE_LINE = [
    DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    DynamicConfigValue("custom.stacking", {"mode": "none", "group": "A"}),
    DynamicConfigValue("custom.fillOpacity", 0),
]


def query(name: str, expr: str) -> prometheus.Dataquery:
    return (
        prometheus.Dataquery()
        .ref_id(name)
        .datasource(DATASOURCE)
        .editor_mode(QueryEditorMode.CODE)
        .expr(expr)
    )


def figure(
    title: str,
    description: str,
    expr: str,
    words: style.Words | None = None,
    colour: str = style.PLAIN,
    unit: str = units.NoUnit,
) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(query("A", expr).instant())
        .unit(unit)
        .color_scheme(style.fixed(colour))
        .mappings([style.value_map(words or {}), style.missing_as(style.NO_DATA)])
        .no_value(style.NO_DATA)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.VALUE)
        .orientation(options.VizOrientation.AUTO)
        .span(4)
        .height(3)
    )


def tally(title: str, description: str, colour: str, *exprs: str) -> stat.Panel:
    """Return a figure with the first result of the queries. The later ones say why it is none."""
    return figure(title, description, either(*exprs), _NOTHING, colour)


def provenance(nodes: Scope) -> stat.Panel:
    return figure(
        "Data",
        "Simulated if any chosen node ran the exporter's demo in this time range.",
        f"max({in_range(nodes('gpumem_simulated'))})",
        {0: ("Measured", style.PLAIN), 1: ("Simulated", style.SIMULATED)},
    )


class Lines(NamedTuple):
    expr: str
    legend: str
    colour: str = ""
    is_reference: bool = False  # dashed, and neither stacked nor filled


def by_state(scope: Scope, metric: str, states: Sequence[str]) -> list[Lines]:
    return [
        Lines("sum(" + scope(metric, f'state="{state}"') + ")", *style.STATES[state])
        for state in states
    ]


def graph(
    title: str,
    description: str,
    lines: Sequence[Lines],
    unit: str = units.BytesIEC,
    stacked: bool = False,
    width: int = 12,
    has_legend: bool = True,
) -> timeseries.Panel:
    hover = options.TooltipDisplayMode
    stacking = options.StackingMode.NORMAL if stacked else options.StackingMode.NONE
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .interval("1m")
        .max_data_points(500)
        .unit(unit)
        .min(0)
        .color_scheme(FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .stacking(common.StackingConfig().mode(stacking).group("A"))
        .line_width(1 if stacked else 2)
        .fill_opacity(60 if stacked else 0)
        .show_points(options.VisibilityMode.NEVER)
        .legend(_legend().show_legend(has_legend))
        .tooltip(_tooltip(hover.MULTI if has_legend else hover.SINGLE))
        .span(width)
        .height(8)
    )
    for name, line in zip(ascii_uppercase, lines, strict=False):
        panel.with_target(query(name, line.expr).range().legend_format(line.legend))
        if line.colour:
            colour = DynamicConfigValue("color", style.fixed(line.colour).build())
            panel.override_by_query(name, [colour, *(_REFERENCE_LINE if line.is_reference else ())])
    return panel


def timeline(
    title: str, description: str, expr: str, legend: str, words: style.Words
) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .interval("1m")
        .max_data_points(500)
        .with_target(query("A", expr).range().legend_format(legend))
        # Coloured by thresholds, a timeline would show their bounds in place of the words.
        .color_scheme(style.fixed(style.UNKNOWN))
        .mappings([style.value_map(words)])
        .merge_values(True)
        .show_value(options.VisibilityMode.AUTO)
        .fill_opacity(80)
        .legend(_legend())
        .tooltip(_tooltip(options.TooltipDisplayMode.SINGLE))
        .span(12)
        .height(8)
    )


def _legend() -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )


def _tooltip(mode: options.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(options.SortOrder.DESCENDING)
