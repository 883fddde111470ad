"""Groups runs and nodes for querying, and finds when those nodes were scraped."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from gpumem_exporter.prometheus.promql import equals, none_of, one_of

from ..archive import Archive, Labels, in_groups, over_time
from ..spans import Span, gaps_between, joined
from .records import Run, RunGpu, RunNode

_Value = TypeVar("_Value")
_Found = Iterator[tuple[Run, RunNode, Labels, _Value]]  # series, with their run and node
MAX_NODES, _MAX_RUNS = 32, 100
_USUAL_SCRAPE_SECONDS = 60
_LAST_SECONDS = 600
_LOOKBACK_SECONDS = 300  # how long Prometheus takes a sample to be current
_PEAK_SECONDS = 120  # the peak gauges look back so far, and so bridge a shorter gap
_MAX_WINDOWS, _SCRAPES_A_WINDOW = 200, 40
_ALLOCATIONS_READ = ("gpumem_source_success", 'source="allocations"')


class QueryScope:
    """A batch of runs and nodes that is small enough for one query. It builds their selectors."""

    def __init__(self, archive: Archive, runs: list[Run], names: list[str], is_pod: bool) -> None:
        self.archive, self.names, self.place = archive, names, runs[0].place_label
        self.parts = [(run, run.nodes[name]) for run in runs for name in names if name in run.nodes]
        # A range leaves out its start. That may hold the only sample, or one of the run before.
        start = min(
            node.span.start - (0 if node.span.start == run.alone.start else 0.002)
            for run, node in self.parts
        )
        self.span = Span(start, max(node.span.end for _, node in self.parts))
        self.last_minutes = self.span.last(_LAST_SECONDS)  # enough for what hardly changes
        self.is_one_run = len({run for run, _ in self.parts}) == 1
        self._key = "pod" if is_pod else "job_id"
        self._by_name = {
            (node.name, run.owner.get(self._key)): (run, node) for run, node in self.parts
        }
        owner = runs[0].owner
        self._cluster = equals("cluster", owner.get("cluster", ""))
        self._owner = [one_of(self._key, (run.owner[self._key] for run, _ in self.parts))]
        if is_pod:
            self._owner.append(equals("namespace", owner.get("namespace", "")))
        if foreign := {pid for run, _ in self.parts for pid in run.foreign_pids}:
            self._owner.append(none_of("pid", foreign))

    def of_nodes(self, metric: str, *matchers: str, names: Iterable[str] = ()) -> str:
        """Select a metric on the scope's nodes, or on those of `names`."""
        places = one_of(self.place, list(names) or self.names)
        return self.archive.select(metric, self._cluster, places, *matchers)

    def of_runs(self, metric: str, *matchers: str, names: Iterable[str] = ()) -> str:
        return self.of_nodes(metric, *self._owner, *matchers, names=names)

    def by(self, *labels: str) -> str:
        """Return a PromQL grouping that keeps runs and nodes apart."""
        return f"by ({', '.join((self.place, self._key, *labels))})"

    def added_up(self, query: str, *by: str) -> str:
        """Return PromQL that adds up each run's processes, within one replica of Prometheus."""
        others = "job_id" if self._key == "pod" else "pod"
        process = f"pid, command, container, user, job_name, framework, _job, {others}"
        return f"max {self.by(*by)} (sum without ({process}) ({query}))"

    def each(self, answer: Iterable[tuple[Labels, _Value]]) -> _Found[_Value]:
        """Yield each series of an answer with the run and node that it belongs to."""
        for labels, value in answer:
            if part := self._by_name.get((labels.get(self.place, ""), labels.get(self._key))):
                yield *part, labels, value

    def gpus(self) -> Iterator[tuple[RunNode, RunGpu]]:
        return ((node, gpu) for _, node in self.parts for gpu in node.gpus.values())

    def fold(self, query: str, combine: Callable[[list[float]], float] = max) -> _Found[float]:
        return self.each(self.archive.fold(query, self.span, combine))

    def highest(self, metric: str) -> _Found[float]:
        return self.fold(over_time("max", self.of_runs(metric)))

    def latest(self, metric: str, *matchers: str) -> _Found[float]:
        return self.each(self.archive.latest(self.of_runs(metric, *matchers), self.span))

    def nodes_where(self, condition: str, span: Span) -> set[str]:
        """Return the names of the nodes for which a query has a result."""
        return {labels[self.place] for labels, _ in self.archive.fold(condition, span)}

    @cached_property
    def scrape_seconds_by_node(self) -> dict[str, float]:
        span = Span(self.span.end - _LAST_SECONDS, self.span.end)
        return {
            labels[self.place]: statistics.median(
                later - earlier for (earlier, _), (later, _) in pairwise(samples)
            )
            for labels, samples in self.archive.samples(self.of_nodes("gpumem_up"), span)
            if samples[1:]
        }

    @property
    def scrape_seconds(self) -> float:
        return max(self.scrape_seconds_by_node.values(), default=_USUAL_SCRAPE_SECONDS)


def scopes(archive: Archive, runs: list[Run], is_pod: bool) -> Iterator[QueryScope]:
    """Group runs into scopes. Tasks and pods can share one, but runs of the same name can't."""
    batches: dict[tuple[str | None, ...], list[list[Run]]] = defaultdict(list)
    for run in runs:
        group = batches[run.owner.get("cluster"), run.owner.get("namespace"), run.place_label]
        if group and _fit_together([*group[-1], run]):
            group[-1].append(run)
        else:
            group.append([run])
    for batch in (batch for group in batches.values() for batch in group):
        for names in in_groups(sorted({name for run in batch for name in run.nodes}), MAX_NODES):
            yield QueryScope(archive, batch, names, is_pod)


def _fit_together(runs: list[Run]) -> bool:
    start, end = min(run.span.start for run in runs), max(run.span.end for run in runs)
    return len(runs) <= _MAX_RUNS and all(
        run.alone.start < start and end < run.alone.end and not run.foreign_pids for run in runs
    )


def add_coverage(scope: QueryScope) -> None:
    """Fill in each node's gaps in the data, and whether the run was seen to end there."""
    scrape = scope.scrape_seconds
    after = min(scope.archive.until, scope.span.end + 3 * scrape)
    watched = _watched(scope, Span(scope.span.start, after))
    first_end = min(node.span.end for _, node in scope.parts)
    failed_once = f"{over_time('min', scope.of_nodes(*_ALLOCATIONS_READ))} == 0"
    unread = scope.nodes_where(failed_once, Span(first_end - scrape, after))
    # Asked last: a scrape that is stored meanwhile must not look like one without the run.
    running = _running(scope, scope.archive.until)
    for run, node in scope.parts:
        shortest = max(2.5 * scrape, 10, min(_PEAK_SECONDS, node.span.seconds / 20))
        gaps = gaps_between(watched[node.name], node.span)
        node.gaps = [gap for gap in gaps if gap.seconds > shortest]
        next_scrapes = Span(node.span.end + scrape / 4, node.span.end + 3 * scrape)
        if node.name in running.get(run, ()):
            node.ending = "running"
        elif node.allocation_start is not None and node.name in unread:
            _look_later(scope, node, scope.of_nodes(*_ALLOCATIONS_READ, names=[node.name]))
        elif any(span.overlap(next_scrapes) for span in watched[node.name]):
            node.ending = "ended"
        else:
            _look_later(scope, node, scope.of_nodes("gpumem_up", names=[node.name]))
        rest = Span(node.span.end, run.span.end)
        if node.ending in ("unknown", "ended_in_a_gap") and rest.seconds > shortest:
            node.gaps.append(rest)  # its other nodes show that it went on
    if running and scope.archive.until < scope.archive.now - scrape:
        _add_present_state(scope, running)


def _add_present_state(scope: QueryScope, ran_at_until: dict[Run, set[str]]) -> None:
    """For the runs that --until cuts short, find whether they still run."""
    now, was_up = scope.archive.now, f"{over_time('max', scope.of_nodes('gpumem_up'))} > 0"
    answering = scope.nodes_where(was_up, Span(now - _LOOKBACK_SECONDS, now))
    running = _running(scope, now)
    for run, node in scope.parts:
        if node.name in ran_at_until.get(run, ()):
            run.went_on = True
            if node.name not in running.get(run, ()):
                node.ending = "ended" if node.name in answering else "unknown"


def _watched(scope: QueryScope, span: Span) -> dict[str, list[Span]]:
    """Return when each node was scraped.

    Scrapes are counted by window, and read one by one only where some are missing.
    """
    scrape, up = scope.scrape_seconds, scope.of_nodes("gpumem_up")
    count = max(1, min(_MAX_WINDOWS, int(span.seconds / scrape / _SCRAPES_A_WINDOW)))
    watched, in_part = defaultdict(list), defaultdict(list)
    scrapes = f"max by ({scope.place}) ({over_time('sum', up)})"
    for labels, windows in scope.archive.windows(scrapes, span, count):
        usual = scope.scrape_seconds_by_node.get(labels[scope.place], scrape)
        full = [window for window, seen in windows if seen >= window.seconds / usual - 1]
        # A gap may begin in the last seconds of a window that seems full, or end in its first.
        inner = {
            window
            for before, window, after in zip(full, full[1:], full[2:], strict=False)
            if after.start - before.end < 1.25 * window.seconds
        }
        for window, _ in windows:
            if window in inner:
                watched[labels[scope.place]].append(window)
            else:
                in_part[window].append(labels[scope.place])
    for window, names in in_part.items():
        selector = scope.of_nodes("gpumem_up", names=names)
        for labels, samples in scope.archive.samples(selector, window):
            watched[labels[scope.place]] += [Span(time, time) for time, value in samples if value]
    return defaultdict(list, {name: joined(spans, 1.5 * scrape) for name, spans in watched.items()})


def _running(scope: QueryScope, at: float) -> dict[Run, set[str]]:
    """Return, for each run, the nodes whose last scrape before `at` has that run."""
    found: dict[Run, set[str]] = defaultdict(set)
    if scope.span.end < scope.archive.until - _LOOKBACK_SECONDS:
        return found
    latest = f"max by ({scope.place}) (timestamp({scope.of_nodes('gpumem_up')}))"
    allocation = f"timestamp({scope.of_runs('gpumem_device_allocation_info')})"
    start = scope.of_runs("gpumem_allocation_start_time_seconds")
    started = f"timestamp({start})"
    if at > scope.archive.until:  # a later run may have the same name
        started += f" and {start} <= {scope.archive.until}"
    process = f"timestamp({scope.of_runs('gpumem_process_memory_used_bytes')})"
    if all(list(node.process_spans) == [""] for _, node in scope.parts):  # they are on no GPU
        process = f"({process} or timestamp({scope.of_runs('gpumem_process_host_memory_bytes')}))"
    orphans = scope.of_runs("gpumem_process_orphaned", 'reason!="parent_died"')
    for by_allocation, seen in (
        (True, started),
        (False, f"{allocation} or ({process} unless ignoring (reason) {orphans})"),
    ):
        query = f"max {scope.by()} ({seen}) >= on ({scope.place}) group_left () {latest}"
        for run, node, _, _ in scope.each(scope.archive.instant(query, at)):
            is_last = run.alone.end > scope.archive.until or run.alone.end < run.span.end
            if is_last and by_allocation == (node.allocation_start is not None):
                found[run].add(node.name)
    return found


def _look_later(scope: QueryScope, node: RunNode, works: str) -> None:
    """End the run if a later scrape would have shown it. `works` is 1 in such scrapes."""
    scrape, now = scope.scrape_seconds, scope.archive.until
    start = node.span.end + scrape / 4
    for end in (start + 3 * scrape, start + 3600, now):
        later = Span(start, min(end, now))
        if later.seconds > 0 and any(value for _, value in scope.archive.highest(works, later)):
            node.ending = "ended" if later.seconds < 4 * scrape else "ended_in_a_gap"
            return
