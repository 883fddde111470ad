"""The geometry of graphs of bytes over time. templates/chart.html draws them as SVG."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from gpumem_exporter.model.units import exact_size

# The vertical range is at least this share of the size, so that noise does not look like growth.
MIN_RANGE_SHARE = 0.02

_WIDTH, _HEIGHT = 1000, 300
_MAX_COLUMNS, _SPARKLINE_COLUMNS = 200, 40
_TIME_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200, 86400)

Point = tuple[float, float]  # seconds and bytes


class ChartSeries(NamedTuple):
    name: str
    colour: str  # in CSS
    points: Sequence[Point]  # in order of time
    dashed: bool = False
    gaps: Sequence[tuple[float, float]] = ()  # start and end, in seconds, of periods without data
    to_last_point: bool = False  # the line ends at the last point, even if that is no low


class Segment(NamedTuple):
    """The part of a curve between two gaps, as the `points` attributes of SVG shapes.

    Where the series changes faster than can be drawn, the line follows its lows, and the band
    reaches up to its highs. Otherwise the band is empty.
    """

    line: str
    band: str


class PlottedLine(NamedTuple):
    series: ChartSeries
    segments: list[Segment]


class Plot(NamedTuple):
    """A graph that is ready to draw. The positions of gaps and ticks are percentages."""

    curves: list[PlottedLine]
    gaps: list[tuple[str, str]]  # left edge and width
    size_ticks: Sequence[tuple[str, str]] = ()  # position and label
    time_ticks: Sequence[tuple[str, str]] = ()
    view_box: str = f"0 0 {_WIDTH} {_HEIGHT}"


class _Axes(NamedTuple):
    start: float
    end: float
    bottom: float
    top: float

    def x(self, seconds: float) -> float:
        """From 0 at the left edge to 1 at the right."""
        return min(1, max(0, (seconds - self.start) / (self.end - self.start)))

    def y(self, size: float) -> float:
        """From 0 at the top to 1 at the bottom."""
        return (self.top - size) / (self.top - self.bottom)

    def svg_points(self, points: Sequence[Point]) -> str:
        return " ".join(
            f"{_WIDTH * self.x(seconds):.0f},{_HEIGHT * self.y(size):.0f}"
            for seconds, size in points
        )


def lay_out_chart(
    all_series: Sequence[ChartSeries], last_seconds: float = 0, from_zero: bool = True
) -> Plot | None:
    """Lay out a graph with axes. None if there is no point to draw.

    Times count up from zero. With `last_seconds`, they are negative and count back from now.
    """
    drawn = [series for series in all_series if series.points]
    if not drawn:
        return None
    sizes = [size for series in drawn for _, size in series.points]
    levels = _round_sizes(0 if from_zero else min(sizes), max(sizes))
    if last_seconds:
        axes = _Axes(-last_seconds, 0, levels[0], levels[-1])
    else:
        last_times = [series.points[-1][0] for series in drawn]
        gap_ends = [end for series in drawn for _, end in series.gaps]
        axes = _Axes(0, max(1, *last_times, *gap_ends), levels[0], levels[-1])
    curves = []
    for series in drawn:
        columns = min(_MAX_COLUMNS, max(len(series.points) // 4, _MAX_COLUMNS // 2))
        curves.append(_curve(series, axes, columns))
    size_ticks = [(f"{axes.y(level):.1%}", exact_size(level)) for level in levels]
    return Plot(curves, _gaps(drawn, axes), size_ticks, _time_ticks(axes))


def lay_out_sparkline(series: ChartSeries, last_seconds: float) -> Plot | None:
    """Lay out only the shape of a series whose times count back from now."""
    if not series.points:
        return None
    sizes = [size for _, size in series.points]
    middle = (min(sizes) + max(sizes)) / 2
    half_range = max(max(sizes) - middle, middle * MIN_RANGE_SHARE / 2, 1)
    axes = _Axes(-last_seconds, 0, middle - half_range, middle + half_range)
    return Plot([_curve(series, axes, _SPARKLINE_COLUMNS)], _gaps([series], axes))


def _round_sizes(lowest: float, highest: float) -> list[int]:
    """Return evenly spaced round sizes, from at or below `lowest` to above `highest`."""
    span = max(highest - lowest, highest * MIN_RANGE_SHARE)
    step = next(1 << power for power in range(20, 64) if (1 << power) * 5 >= span)
    return [index * step for index in range(int(lowest // step), int(highest // step) + 2)]


def _time_ticks(axes: _Axes) -> list[tuple[str, str]]:
    span, counts_back = axes.end - axes.start, axes.start < 0
    max_steps = 4 if counts_back else 6
    step = next((step for step in _TIME_STEPS if step * max_steps >= span), span // 86400 * 43200)
    unit, unit_name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    ticks = []
    for index in range(math.ceil(axes.start / step), math.floor(axes.end / step) + 1):
        label = f"{index * step / unit:g} {unit_name}".replace("-", "\N{MINUS SIGN}")
        ticks.append((f"{axes.x(index * step):.1%}", "now" if counts_back and not index else label))
    return ticks


def _gaps(drawn: Sequence[ChartSeries], axes: _Axes) -> list[tuple[str, str]]:
    edges = {(axes.x(start), axes.x(end)) for series in drawn for start, end in series.gaps}
    return [(f"{left:.1%}", f"{right - left:.1%}") for left, right in sorted(edges) if right > left]


def _curve(series: ChartSeries, axes: _Axes, column_count: int) -> PlottedLine:
    gap_middles = sorted((start + end) / 2 for start, end in series.gaps)
    between_gaps: dict[int, list[Point]] = {}
    for point in series.points:
        between_gaps.setdefault(bisect_right(gap_middles, point[0]), []).append(point)
    segments = [
        _segment(points, axes, column_count, series.to_last_point)
        for points in between_gaps.values()
    ]
    return PlottedLine(series, segments)


def _segment(points: list[Point], axes: _Axes, column_count: int, to_last: bool) -> Segment:
    columns: dict[int, list[Point]] = {}
    for point in points:
        # The point at the right edge joins the last column. Alone, it would count as a low.
        index = min(int(axes.x(point[0]) * column_count), column_count - 1)
        columns.setdefault(index, []).append(point)
    lows = [min(column, key=itemgetter(1)) for column in columns.values()]
    highs = [max(column, key=itemgetter(1)) for column in columns.values()]
    line = points if len(points) <= 2 else lows
    if to_last and line[-1] != points[-1]:
        line = [*line, points[-1]]
    if len(line) == 1:  # SVG draws a dot only for a line of two points
        line = line * 2
    band = axes.svg_points([*lows, *reversed(highs)]) if lows != highs else ""
    return Segment(axes.svg_points(line), band)
