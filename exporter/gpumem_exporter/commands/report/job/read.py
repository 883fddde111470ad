"""Reads all that Prometheus has on a job or pod: its runs, their figures and their events."""

from collections import Counter
from typing import Literal

from ..archive import Archive, in_parallel, program_of
from ..spans import Span
from .activity import add_activity
from .memory import add_curve, add_memory
from .records import OomExit, Run, RunGpu, RunGrowth, RunXid
from .scope import QueryScope, add_coverage, scopes
from .search import Target, find_runs

MAX_RUNS_OF_A_NAME = 50
_GROWING = 2  # of gpumem_growth_trend
_SAME_MOMENT_SECONDS = 0.5
_EXPORTED_WITHIN_SECONDS = 300  # an event's series appears after the event, and then stays


def read_runs(archive: Archive, target: Target, span: Span) -> tuple[list[Run], int]:
    """Return the runs, oldest first and without their curves, and how many were left out."""
    found = find_runs(archive, target, span)
    runs = _latest_of_each_name(found)
    in_parallel(_measure, scopes(archive, runs, target.is_pod))
    return runs, len(found) - len(runs)


def add_curves(archive: Archive, target: Target, drawn: list[tuple[Run, RunGpu]]) -> None:
    pairs = [(QueryScope(archive, [run], [gpu.node], target.is_pod), gpu) for run, gpu in drawn]
    in_parallel(lambda pair: add_curve(*pair), pairs)


def _measure(scope: QueryScope) -> None:
    add_coverage(scope)
    add_memory(scope)
    add_activity(scope)
    _add_events(scope)


def _latest_of_each_name(runs: list[Run]) -> list[Run]:
    counts: Counter[tuple[str | None, ...]] = Counter()
    kept = []
    for run in reversed(runs):
        counts[name := tuple(map(run.owner.get, ("cluster", "job_id", "namespace", "pod")))] += 1
        if counts[name] <= MAX_RUNS_OF_A_NAME:
            kept.append(run)
    return kept[::-1]


def _add_events(scope: QueryScope) -> None:
    """Fill in what happened: growth, Xids, processes that ran out of memory, and waste."""
    end = min(scope.archive.until, scope.span.end + _EXPORTED_WITHIN_SECONDS)
    later = Span(scope.span.start, end)
    _add_growth(scope)
    _add_xids(scope, later)
    _add_oom_exits(scope, later)
    waste = scope.of_runs("owner:gpumem_gpus:by_state")
    found = scope.archive.minutes(waste, scope.span, scope.by("state"))
    for run, _, labels, minutes in scope.each(found):
        run.wasted_minutes.append((labels.get("state", ""), minutes))
    demo = scope.archive.highest(
        scope.of_nodes("gpumem_simulated"), Span(scope.last_minutes.start, end)
    )
    if any(value for _, value in demo):
        for run, _ in scope.parts:
            run.simulated = True


def _add_growth(scope: QueryScope) -> None:
    """Fill in growth from the exporter's trends, and leaks from what the rules recorded."""

    def read(metric: str) -> dict[tuple[Run, str, str, str | None, str | None], float]:
        return {
            (run, labels.get("kind", "gpu"), node.name, labels.get("gpu"), labels.get("pid")): value
            for run, node, labels, value in scope.latest(metric)
        }

    leaks, trends = read("holder:gpumem_leak:held"), read("gpumem_growth_trend")
    if not leaks and not trends:
        return
    rates = read("holder:gpumem_growth_bytes_per_second:sustained")
    for holder, trend in (trends | leaks).items():
        run, kind, node, gpu, pid = holder
        if holder in leaks or trend == _GROWING:
            verdict: Literal["leak", "growing"] = "leak" if holder in leaks else "growing"
            run.growth.append(RunGrowth(verdict, kind, node, gpu, pid, rates.get(holder)))
        else:
            run.growth.append(RunGrowth("levelled_off", kind, node, gpu, pid, None))
    for run, _, labels, grown in scope.highest("gpumem_process_site_growth_bytes"):
        site = labels.get("site", "")
        run.sites[site] = max(grown, run.sites.get(site, 0))


def _add_xids(scope: QueryScope, later: Span) -> None:
    """Match Xids by the GPU's index, because a MIG instance's Xid is counted for its card."""
    selector = scope.of_nodes("gpumem_device_xid_last_timestamp_seconds")
    found = {
        (labels[scope.place], labels.get("gpu", ""), labels.get("xid", ""), span.start)
        for labels, span in scope.archive.stamps(selector, later)
        if span.start >= later.start
    }
    for run, node in scope.parts:
        xids: dict[RunXid, None] = {}
        for gpu in node.gpus.values():
            start, end = node.span if gpu.given else node.process_spans.get(gpu.gpu_uuid, node.span)
            # The Xid that kills a job comes after the last scrape that has it.
            end = min(end + scope.scrape_seconds, max(end, run.alone.end))
            for name, index, xid, at in found:
                if (name, index) == (node.name, gpu.gpu) and start <= at <= end:
                    xids[RunXid(xid, name, index, at, gpu.is_shared or gpu.is_mig)] = None
        run.xids += xids


def _add_oom_exits(scope: QueryScope, later: Span) -> None:
    selector = scope.of_runs("gpumem_out_of_memory_timestamp_seconds")
    for run, node, labels, at in scope.each(scope.archive.highest(selector, later)):
        found = OomExit(
            at,
            node.name,
            labels.get("gpu"),
            labels.get("pid"),
            program_of(labels),
            labels.get("certain") == "true",
            *(labels.get(name, "") for name in ("cause", "why", "advice")),
        )
        # An exit that is first seen together with the next run of the same name is the earlier's.
        began = node.span.start + (_SAME_MOMENT_SECONDS if run.alone.start else 0)
        ended = max(run.alone.end, run.span.end) + _SAME_MOMENT_SECONDS
        if began <= at < ended and found not in run.oom_exits:
            run.oom_exits.append(found)
