"""Queries of Prometheus's history that all the reports use.

A server may hold each series twice, from a pair of replicas, under a label of any name. So a query
that adds series up must also take the maximum over the labels that it does not know.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple, TypeVar

from gpumem_exporter.prometheus.api import Prometheus, Series, TooLarge
from gpumem_exporter.prometheus.promql import narrowed, one_of, select

from .spans import Span, Window

Labels = dict[str, str]
Values = list[tuple[Labels, float]]  # one for each series
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The values of the `state` label that count as waste in the recorded series.
WASTE_STATES = ("unused", "idle", "stopped", "orphaned", "stalled")
# In a query, this stands for the length of the window that the query is evaluated over. It can't
# be a part of a label's value, because quoting escapes it.
WINDOW = "\0"

_SHORTEST_PART_MS = 60_000
_QUERIES_AT_ONCE = 4  # Prometheus runs 20, and its rules need some
_HOUR, _DAY = 3600, 86400
_RECENT_SECONDS = 600
_MAX_WINDOWS = 10_000  # Prometheus allows 11,000
_MAX_NAMED = 100  # in one matcher, which must fit in a URL


class SeriesSpan(NamedTuple):
    """A series, and a span in which it existed."""

    labels: Labels
    span: Span

    @property
    def node(self) -> str:
        return node_of(self.labels)


def over_time(function: str, selector: str) -> str:
    """Return PromQL that applies a function such as max or count to the samples in a WINDOW."""
    return f"{function}_over_time({selector}[{WINDOW}])"


class Archive:
    """A server's history, queried in parts that are small enough for the server to accept.

    `matchers` narrow every selector. `until` is the latest time that is reported on.
    """

    def __init__(
        self, server: Prometheus, matchers: Sequence[str], until: float, now: float
    ) -> None:
        self.server, self._matchers, self.until, self.now = server, matchers, until, now

    def select(self, metric: str, *matchers: str) -> str:
        return select(metric, *self._matchers, *matchers)

    def has(self, selector: str, span: Span) -> bool:
        """Ask the index whether a series exists. This is quick, but can be off by hours or days."""
        return bool(self.server.label_values("__name__", selector, *span))

    def instant(self, query: str, time: float) -> Values:
        return [(labels, value) for labels, [(_, value)] in self.server.query(query, time)]

    def windows(self, query: str, span: Span, count: int) -> list[tuple[Labels, list[Window]]]:
        """Evaluate `query` in about `count` windows that hold each sample of `span` once.

        Thanos, Mimir and VictoriaMetrics move a range query's times to multiples of its step. So
        the inner windows end on such multiples, and the first and last are instant queries.
        """
        start, end = round(span.start * 1000), round(span.end * 1000)
        step = max(1, int(span.seconds / count)) * 1000
        first, last = (math.ceil(start / step) + 1) * step, (end // step - 1) * step
        edges = [start, first, last, end] if first <= last else [start, end]
        found: dict[frozenset[tuple[str, str]], tuple[Labels, list[Window]]] = {}
        parts = (self._windows(query, *part, step) for part in pairwise(dict.fromkeys(edges)))
        for labels, windows in chain.from_iterable(parts):
            found.setdefault(frozenset(labels.items()), (labels, []))[1].extend(windows)
        return list(found.values())

    def _windows(
        self, query: str, start: int, end: int, step: int
    ) -> Iterator[tuple[Labels, list[Window]]]:
        """Evaluate one part, or its halves if it is too large. Times are in milliseconds."""
        is_range = start % step == end % step == 0 and end - start > step
        length = step if is_range else end - start
        # Before Prometheus 3 a range holds both of its ends, hence one millisecond less.
        text = query.replace(WINDOW, f"{max(1, length - 1)}ms")
        try:
            if is_range:
                times = (start + step) / 1000, end / 1000, step / 1000
                answer = self.server.query_range(text, *times)
            else:
                found = self.instant(text, end / 1000)
                answer = [Series(labels, [(end / 1000, value)]) for labels, value in found]
        except TooLarge:
            if not is_range and length <= _SHORTEST_PART_MS:
                raise
            middle = start + ((end - start) // step // 2 * step if is_range else length // 2)
            yield from self._windows(query, start, middle, step)
            yield from self._windows(query, middle, end, step)
            return
        for labels, samples in answer:
            yield labels, [Window(Span(t - length / 1000, t), v) for t, v in samples]

    def fold(self, query: str, span: Span, combine: Callable[[list[float]], float] = max) -> Values:
        """Return one value for each series. If the span was split, `combine` joins the parts."""
        found = self.windows(query, span, 1)
        return [(labels, combine([part.value for part in parts])) for labels, parts in found]

    def highest(self, selector: str, span: Span) -> Values:
        return self.fold(over_time("max", selector), span)

    def latest(self, selector: str, span: Span) -> Values:
        """Return each series' last value. If all lasted to the end, only the end is read."""
        query, last = over_time("last", selector), itemgetter(-1)
        with suppress(TooLarge):
            found = self.fold(query, recent := span.last(_RECENT_SECONDS), last)
            if recent == span or len(found) >= len(self.server.series(selector, *span)):
                return found
        return self.fold(query, span, last)

    def minutes(self, selector: str, span: Span, by: str) -> Values:
        """Add up a series that the rules record each minute for each owner, node and state."""
        one = "cluster, instance, node, user, namespace, pod, workload, job_id, job_name, account"
        query = f"sum {by} (max by ({one}, state) ({over_time('sum', selector)}))"
        return self.fold(query, span, sum)

    def samples(self, selector: str, span: Span) -> list[Series]:
        """Return the raw samples, in order of time. One series may come in several parts."""
        length = max(1, round(span.seconds * 1000))
        try:
            answer = self.server.query(f"{selector}[{length}ms]", span.end)
        except TooLarge:
            if length <= _SHORTEST_PART_MS:
                raise
            middle = round(span.start + span.seconds / 2, 3)
            halves = Span(span.start, middle), Span(middle, span.end)
            return [series for half in halves for series in self.samples(selector, half)]

        # VictoriaMetrics returns the marker that ends a series, as NaN.
        return [
            Series(labels, real)
            for labels, samples in answer
            if (real := [(time, value) for time, value in samples if math.isfinite(value)])
        ]

    def _hourly(self, query: str, span: Span) -> list[tuple[Labels, list[Window]]]:
        return self.windows(query, span, min(_MAX_WINDOWS, math.ceil(span.seconds / _HOUR) or 1))

    def rough_presences(self, selector: str, span: Span) -> list[SeriesSpan]:
        """Return when each series existed, to within an hour."""
        found = self._hourly(over_time("max", selector), span)
        return [SeriesSpan(labels, hours[0].span.hull(hours[-1].span)) for labels, hours in found]

    def presences(self, selector: str, span: Span) -> list[SeriesSpan]:
        """Return when each series existed, to the scrape, without reading all its samples."""
        found = self._hourly(over_time("count", selector), span)
        ends = [(labels, {hours[0].span, hours[-1].span}) for labels, hours in found]
        return [
            SeriesSpan(labels, Span(samples[0][0], samples[-1][0]))
            for labels, samples in self._samples_in(selector, ends)
        ]

    def stamps(self, selector: str, span: Span, unless: str = "") -> list[SeriesSpan]:
        """For series whose value is a time, return a span from each value to its last sample.

        With `unless`, an hour is left out if that selector then has a series of the same owner and
        node. Half as many samples are then read, so a value that soon changed may be missed.
        """
        query, ends = over_time("max", selector), []
        if unless:
            owner = "cluster, instance, job_id, namespace, pod"
            query += f" unless on ({owner}) {over_time('count', unless)}"
        for labels, hours in self._hourly(query, span):
            # The times only rise, so a value that was no hour's highest ended where a higher began.
            last = {hour.value: hour.span for hour in hours}
            first = {} if unless else {hour.value: hour.span for hour in reversed(hours)}
            ends.append((labels, {*last.values(), *first.values()}))
        return [
            SeriesSpan(labels, Span(min(stamp, last), last))  # the node's clock may be ahead
            for labels, samples in self._samples_in(selector, ends)
            for stamp, last in {value: time for time, value in samples}.items()
        ]

    def _samples_in(self, selector: str, wanted: list[tuple[Labels, set[Span]]]) -> list[Series]:
        """Read each series' samples in its own spans. Series that share a span share a query."""
        owners: dict[Span, list[Labels]] = defaultdict(list)
        for labels, spans in wanted:
            for span in spans:
                owners[span].append(labels)

        def read(span: Span) -> list[Series]:
            label = "pod" if "pod" in owners[span][0] else "job_id"
            names = {labels.get(label, "") for labels in owners[span]}
            matcher = one_of(label, names) if len(names) <= _MAX_NAMED else ""
            return self.samples(narrowed(selector, matcher), span)

        found = {frozenset(labels.items()): Series(labels, []) for labels, _ in wanted}
        for labels, samples in chain.from_iterable(in_parallel(read, sorted(owners))):
            if series := found.get(frozenset(labels.items())):
                series.samples.extend(samples)
        return [series for series in found.values() if series.samples]

    @cached_property
    def oldest(self) -> float | None:
        """When the exporter's series begin, within the last year. None if there are none."""
        up = self.select("gpumem_up")
        # A month at a time: for a span of over 40 days, VictoriaMetrics' index ignores the times.
        months = (
            Span(self.now - n * 30 * _DAY, self.now - (n - 1) * 30 * _DAY) for n in range(13, 0, -1)
        )
        if not (month := next((month for month in months if self.has(up, month)), None)):
            return None
        before, after = month
        while after - before > _HOUR:
            middle = (before + after) / 2
            has_earlier = self.has(up, Span(before, middle))
            before, after = (before, middle) if has_earlier else (middle, after)
        day = Span(before // 60 * 60, min(self.now, after + _DAY))
        query = f"count({over_time('count', up)})"
        found = self.windows(query, day, int(day.seconds // 60) or 1)
        return found[0][1][0].span.start if found else before


def in_groups(items: Iterable[_Item], size: int) -> list[list[_Item]]:
    listed = list(items)
    return [listed[index : index + size] for index in range(0, len(listed), size)]


def in_parallel(ask: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Run queries in parallel, because a server answers each query on one core."""
    pool = ThreadPoolExecutor(_QUERIES_AT_ONCE)
    try:
        return list(pool.map(ask, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def node_of(labels: Labels) -> str:
    return labels.get("node") or labels.get("instance", "")


def program_of(labels: Labels) -> str | None:
    """Return the name that `who` and the alerts give a process, or else its kernel's name."""
    return labels.get("_program") or labels.get("command")


def process_of(labels: Labels) -> tuple[str, ...]:
    """Return what identifies a process in the whole fleet."""
    return tuple(labels.get(name, "") for name in ("cluster", "instance", "pid"))


def process_matchers(series: Iterable[Labels]) -> Iterator[str]:
    """Yield matchers that together cover the processes of these series, and may cover others."""
    for group in in_groups(sorted(set(map(process_of, series))), _MAX_NAMED):
        _, instances, pids = zip(*group, strict=True)
        yield f"{one_of('instance', instances)}, {one_of('pid', pids)}"
