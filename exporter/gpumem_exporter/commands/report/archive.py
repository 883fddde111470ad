"""Queries of Prometheus's history that all the reports use.

A server may hold each series twice, from a pair of replicas, under a label of any name. So a query
that adds series up must also take the maximum over the labels that it does not know.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple, TypeVar

from gpumem_exporter.prometheus.api import Prometheus, Series, TooLarge
from gpumem_exporter.prometheus.promql import one_of

Labels = dict[str, str]
Query = Callable[[str], str]  # from the length of a window, such as "60000ms"
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The values of the `state` label that count as waste in the recorded series.
WASTE_STATES = ("unused", "idle", "stopped", "orphaned", "stalled")

_SHORTEST_PART_MS = 60_000
_QUERIES_AT_ONCE = 4  # Prometheus runs 20, and its rules need some
_HOUR, _DAY = 3600, 86400
_RECENT_SECONDS = 600
_MAX_WINDOWS = 10_000  # Prometheus allows 11,000
_MAX_NAMED = 100  # in one matcher, which must fit in a URL

Selector = Callable[[str], str]  # from one more matcher, which may be empty


class Span(NamedTuple):
    """A period of time, in Unix seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def overlap(self, other: "Span") -> "Span | None":
        both = Span(max(self.start, other.start), min(self.end, other.end))
        return both if both.seconds >= 0 else None

    def last(self, seconds: float) -> "Span":
        return Span(max(self.start, self.end - seconds), self.end)


def joined(spans: list[Span], within: float = 0) -> list[Span]:
    """Sort spans, and merge those that overlap or are at most `within` seconds apart."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.start <= result[-1].end + within:
            result[-1] = Span(result[-1].start, max(result[-1].end, span.end))
        else:
            result.append(span)
    return result


def gaps_between(spans: list[Span], whole: Span) -> list[Span]:
    """Return the parts of `whole` outside `spans`, which must be sorted and must not overlap."""
    inside = [both for span in spans if (both := span.overlap(whole))]
    edges = [Span(whole.start, whole.start), *inside, Span(whole.end, whole.end)]
    return [Span(before.end, after.start) for before, after in pairwise(edges)]


class Window(NamedTuple):
    """What a query gave for one series, in one part of a span."""

    span: Span
    value: float


class Archive:
    """A server's history, queried in parts that are small enough for the server to accept.

    `matchers` narrow every selector. `until` is the latest time that is reported on.
    """

    def __init__(
        self, server: Prometheus, matchers: Sequence[str], until: float, now: float
    ) -> None:
        self.server, self._matchers, self.until, self.now = server, matchers, until, now

    def select(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{', '.join(filter(None, (*self._matchers, *matchers)))}}}"

    def has(self, selector: str, span: Span) -> bool:
        """Ask the index whether a series exists. This is quick, but can be off by hours or days."""
        return bool(self.server.label_values("__name__", selector, *span))

    def instant(self, query: str, time: float) -> list[tuple[Labels, float]]:
        return [
            (_nameless(labels), value) for labels, [(_, value)] in self.server.query(query, time)
        ]

    def windows(self, query: Query, span: Span, count: int) -> list[tuple[Labels, list[Window]]]:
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
        self, query: Query, start: int, end: int, step: int
    ) -> Iterator[tuple[Labels, list[Window]]]:
        """Times are milliseconds. A server that refuses is asked for halves."""
        is_range = start % step == end % step == 0 and end - start > step
        length = step if is_range else end - start
        # Before Prometheus 3 a range holds both of its ends, hence one millisecond less.
        text = query(f"{max(1, length - 1)}ms")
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
            yield _nameless(labels), [Window(Span(t - length / 1000, t), v) for t, v in samples]

    def fold(
        self, query: Query, span: Span, combine: Callable[[list[float]], float] = max
    ) -> list[tuple[Labels, float]]:
        """Return one value for each series. If the span was split, `combine` joins the parts."""
        found = self.windows(query, span, 1)
        return [(labels, combine([part.value for part in parts])) for labels, parts in found]

    def highest(self, selector: str, span: Span) -> list[tuple[Labels, float]]:
        return self.fold(lambda window: f"max_over_time({selector}[{window}])", span)

    def latest(self, selector: str, span: Span) -> list[tuple[Labels, float]]:
        """Return each series' last value. If all lasted to the end, only the end is read."""

        def read(part: Span) -> list[tuple[Labels, float]]:
            return self.fold(lambda w: f"last_over_time({selector}[{w}])", part, itemgetter(-1))

        with suppress(TooLarge):
            found = read(recent := span.last(_RECENT_SECONDS))
            if recent == span or len(found) >= len(self.server.series(selector, *span)):
                return found
        return read(span)

    def minutes(self, selector: str, span: Span, by: str) -> list[tuple[Labels, float]]:
        """Add up a series that the rules record each minute for each owner, node and state."""
        one = "cluster, instance, node, user, namespace, pod, workload, job_id, job_name, account"

        def query(window: str) -> str:
            return f"sum {by} (max by ({one}, state) (sum_over_time({selector}[{window}])))"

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
            Series(_nameless(labels), real)
            for labels, samples in answer
            if (real := [(time, value) for time, value in samples if math.isfinite(value)])
        ]

    def oldest(self) -> float | None:
        """Return when the exporter's series begin, within the last year. None if there are none."""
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
        found = self.windows(
            lambda w: f"count(count_over_time({up}[{w}]))", day, int(day.seconds // 60) or 1
        )
        return found[0][1][0].span.start if found else before


def _nameless(labels: Labels) -> Labels:
    """Drop the metric's name, which VictoriaMetrics keeps in the result of a function."""
    return {name: value for name, value in labels.items() if name != "__name__"}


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


class SeriesSpan(NamedTuple):
    """A series, and a span in which it existed."""

    labels: Labels
    span: Span

    @property
    def node(self) -> str:
        return node_of(self.labels)


def node_of(labels: Labels) -> str:
    return labels.get("node") or labels.get("instance", "")


def program_of(labels: Labels) -> str | None:
    """Return the name that `who` and the alerts give a process, or else its kernel's name."""
    return labels.get("_program") or labels.get("command")


def hourly(
    archive: Archive, selector: str, span: Span, function: str = "max", unless: str = ""
) -> list[tuple[Labels, list[Window]]]:
    """Evaluate `function`_over_time for each hour of `span`.

    An hour is left out if the selector `unless` then has a series of the same owner and node.
    """

    def query(window: str) -> str:
        owner = "cluster, instance, job_id, namespace, pod"
        rest = unless and f" unless on ({owner}) count_over_time({unless}[{window}])"
        return f"{function}_over_time({selector}[{window}]){rest}"

    count = min(_MAX_WINDOWS, math.ceil(span.seconds / _HOUR) or 1)
    return archive.windows(query, span, count)


def presences(archive: Archive, selector: Selector, span: Span) -> list[SeriesSpan]:
    """Return when each series existed, to the scrape, without reading all its samples."""
    found = hourly(archive, selector(""), span, "count")
    ends = [(labels, {windows[0].span, windows[-1].span}) for labels, windows in found]
    return [
        SeriesSpan(labels, Span(samples[0][0], samples[-1][0]))
        for labels, samples in _samples_in(archive, selector, ends)
    ]


def stamps(
    archive: Archive, selector: Selector, span: Span, changes: bool = True, unless: str = ""
) -> list[SeriesSpan]:
    """For series whose value is a time, return spans from each value to its last sample.

    If `changes` is false, half as many samples are read, and a value that came and went within
    one hour is missed.
    """
    ends = []
    for labels, windows in hourly(archive, selector(""), span, "max", unless):
        # The times only rise, so a value that was no window's highest ended where a higher began.
        last = {window.value: window.span for window in windows}
        first = {window.value: window.span for window in reversed(windows) if changes}
        ends.append((labels, {*last.values(), *first.values()}))
    return [
        SeriesSpan(labels, Span(min(stamp, last), last))  # the node's clock may be ahead
        for labels, samples in _samples_in(archive, selector, ends)
        for stamp, last in {value: time for time, value in samples}.items()
    ]


def _samples_in(
    archive: Archive, selector: Selector, wanted: list[tuple[Labels, set[Span]]]
) -> list[tuple[Labels, list[tuple[float, float]]]]:
    """Read each series' samples in its own windows. Series that share a window share a query."""
    owners: dict[Span, list[Labels]] = defaultdict(list)
    for labels, spans in wanted:
        for span in spans:
            owners[span].append(labels)

    def read(span: Span) -> list[Series]:
        label = "pod" if "pod" in owners[span][0] else "job_id"
        names = {labels.get(label, "") for labels in owners[span]}
        return archive.samples(
            selector(one_of(label, names) if len(names) <= _MAX_NAMED else ""), span
        )

    found: dict[frozenset[tuple[str, str]], list[tuple[float, float]]] = defaultdict(list)
    for labels, samples in chain.from_iterable(in_parallel(read, sorted(owners))):
        found[frozenset(labels.items())] += samples
    return [
        (labels, samples) for labels, _ in wanted if (samples := found[frozenset(labels.items())])
    ]
