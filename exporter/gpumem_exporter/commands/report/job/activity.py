"""How a run used each of its GPUs: the node's findings and counters, summed over the run."""

import math
from collections import defaultdict
from collections.abc import Iterable

from gpumem_exporter.analysis.activity import IDLE_SECONDS
from gpumem_exporter.prometheus.promql import none_of, one_of

from ..archive import over_time
from ..spans import Span, Window, gaps_between, joined
from .records import Run, RunGpu, RunNode
from .scope import QueryScope

_ACTIVE = "gpumem_process_active_seconds_total"
_MAX_WINDOWS, _SCRAPES_A_WINDOW = 60, 4
_NEARLY_ALL, _HARDLY_BUSY = 0.9, 0.02  # shares of the run's time
_MIN_SCRAPES = 3


def add_activity(scope: QueryScope) -> None:
    """Fill in each GPU's busy ratio and state. Call add_coverage and add_memory first."""
    _add_busy_ratios(scope)

    def scrapes(metric: str) -> dict[str, float]:
        query = f"max by ({scope.place}) ({over_time('count', scope.of_nodes(metric))})"
        found = scope.archive.fold(query, scope.span, sum)
        return {labels[scope.place]: count for labels, count in found}

    waste = over_time("count", scope.of_runs("gpumem_waste_gpus", 'state!="suspect"'))
    for _, node, labels, count in scope.fold(
        scope.added_up(waste, "gpu", "gpu_uuid", "state"), sum
    ):
        scrape = scope.scrape_seconds_by_node.get(node.name, scope.scrape_seconds)
        node.gpu(labels).wasted_seconds[labels["state"]] = count * scrape
    with_findings, every = scrapes("gpumem_findings_version"), scrapes("gpumem_up")
    unused_since = {
        node.gpu(labels): since
        for _, node, labels, since in scope.latest("gpumem_allocation_unused_since_seconds")
    }
    for node, gpu in scope.gpus():
        judged = node.seen_seconds * with_findings.get(node.name, 0) / every.get(node.name, 1)
        whole = node.seen_seconds + sum(gap.seconds for gap in node.gaps)
        enough = min(_NEARLY_ALL * whole, IDLE_SECONDS)
        needed = max(enough, (_MIN_SCRAPES - 1) * scope.scrape_seconds)
        if not judged or not _was_mostly_wasted(gpu, judged):
            has_worked = judged or (gpu.busy_ratio or 0) >= _HARDLY_BUSY
            gpu.state = "used" if gpu.pids and has_worked else "unknown"
        # The node's own finding counts too: it may have begun before Prometheus has data.
        elif judged >= needed or node.span.end - unused_since.get(gpu, math.inf) >= IDLE_SECONDS:
            is_unused = gpu.wasted_seconds.get("unused") == max(gpu.wasted_seconds.values())
            gpu.state = "unused" if is_unused else "idle"


def _was_mostly_wasted(gpu: RunGpu, seconds: float) -> bool:
    """Return whether the node found waste nearly always, or half the time with hardly any work."""
    wasted = sum(gpu.wasted_seconds.values())
    if gpu.busy_ratio is None or gpu.busy_ratio >= _HARDLY_BUSY:
        return wasted >= _NEARLY_ALL * seconds
    if "idle" in gpu.wasted_seconds:  # that finding comes only after so long without work
        wasted += IDLE_SECONDS
    return wasted >= seconds / 2


def _add_busy_ratios(scope: QueryScope) -> None:
    """A counter's last value is enough, unless the exporter restarted or some time was not seen."""
    started = scope.of_nodes("process_start_time_seconds")  # the exporter's own
    broken = scope.nodes_where(f"{over_time('max', started)} > {scope.span.start}", scope.span)
    broken |= {node.name for run, node in scope.parts if _unseen(run, node)}
    counters: dict[RunGpu, dict[str, list[Window]]] = defaultdict(dict)  # by PID
    for _, node, labels, seconds in scope.latest(_ACTIVE, none_of(scope.place, broken)):
        by_pid, pid = counters[node.gpu(labels)], labels.get("pid", "")
        by_pid[pid] = max(by_pid.get(pid, []), [Window(node.span, seconds)])
    if broken:
        counter = scope.of_runs(_ACTIVE, one_of(scope.place, broken))
        by, scrapes = scope.by("gpu", "gpu_uuid", "pid"), scope.span.seconds / scope.scrape_seconds
        count = min(_MAX_WINDOWS, int(scrapes / _SCRAPES_A_WINDOW))
        query = f"max {by} ({over_time('last', counter)})"
        answer = scope.archive.windows(query, scope.span, count or 1)
        for _, node, labels, windows in scope.each(answer):
            counters[node.gpu(labels)][labels.get("pid", "")] = windows
    for run, node in scope.parts:
        for gpu in node.gpus.values():
            if gpu.pids and counters[gpu].keys() >= gpu.pids:  # not so under MPS or MIG
                gpu.busy_ratio = _busy_ratio(counters[gpu].values(), node.span, _unseen(run, node))


def _unseen(run: Run, node: RunNode) -> list[Span]:
    earlier = [] if run.began_earlier is None else [Span(run.began_earlier, run.span.start)]
    return node.gaps + earlier


def _busy_ratio(counters: Iterable[list[Window]], span: Span, unseen: list[Span]) -> float | None:
    """Windows that touch an unseen time are left out: the counter may or may not have run then."""
    worked, left_out = 0.0, list(unseen)
    for windows in counters:
        before = 0.0
        for window, seconds in windows:
            if any(window.overlap(gap) for gap in unseen):
                left_out.append(window)
            else:
                worked += seconds - before if seconds >= before else seconds  # after a restart
            before = seconds
    seen = sum(part.seconds for part in gaps_between(joined(left_out), span))
    return min(1, worked / seen) if seen > 0 else None
