"""Finds the runs of what --job, --pod or --workload names, and when and where each one ran."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.text import MAX_LABEL_LENGTH
from gpumem_exporter.prometheus.promql import equals, literal, matches, narrowed, one_of

from ..archive import (
    Archive,
    Labels,
    SeriesSpan,
    in_groups,
    in_parallel,
    process_matchers,
    process_of,
)
from ..spans import Span, gaps_between, joined
from .records import OWNER_LABELS, Leftover, Run, RunNode
from .scope import MAX_NODES

MAX_TASKS = 2000
_NAMES_A_QUERY = 200
_ALLOCATION_START = "gpumem_allocation_start_time_seconds"
_PROCESS_START = "gpumem_process_start_time_seconds"
# No start time is known where the exporter can't read /proc, or for a watched process with no GPU.
_WITHOUT_START_TIMES = (
    "gpumem_device_allocation_info",
    "gpumem_process_memory_used_bytes",
    "gpumem_process_host_memory_bytes",
)
_ARRAY_LABELS = ("array_job_id", "array_task_id")
# A step, as sacct and squeue print it, stands for its job.
_STEP = re.compile(r"(\d+(?:_\d+)?)\.(?:\d+|batch|extern|interactive)")
_TASK = re.compile(r"(\d+)(?:_(\d+|\*)|\[(\d*)\](?:\..+)?)")
# Slurm holds a requeued job back for two minutes, so a shorter break is one between two steps.
_BREAK_SECONDS = 120
# A process that outlives its allocation for longer, and is no orphan, shows that the job went on.
_EXIT_SECONDS = 300
_DRIFT_SECONDS = 3
_OUTLIVED_ITS_OWNER = ("job_ended", "pod_deleted", "container_gone", "owner_dead", "zombie")


class Target(NamedTuple):
    name: str  # such as "job 4411_3"
    owner: str  # the matchers of its own series; empty if only an array's labels can tell
    array: str = ""  # the matchers of its tasks' series
    is_pod: bool = False

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]


class _Evidence(NamedTuple):
    """The series that show when and where a job or pod ran."""

    allocations: list[SeriesSpan]
    processes: list[SeriesSpan]
    orphans: list[SeriesSpan]


def job_target(text: str) -> Target:
    text = _checked("--job", text)
    text = step[1] if (step := _STEP.fullmatch(text)) else text
    if re.search(r",|\s|_\[", text):
        raise UsageError(f"--job: {text!r} is not one job, such as 4411, or one task, as 4411_3")
    # PBS adds its server's name to an ID, and brackets to an array's.
    own = matches("job_id", rf"{literal(text)}(\..+)?")
    task = _TASK.fullmatch(text)
    array = matches("array_job_id", rf"{literal(task[1] if task else text)}(\[\])?(\..+)?")
    if task and (number := task[2] or task[3]) not in ("", "*"):
        array += f", {equals('array_task_id', number)}"
    return Target(f"job {text}", "" if task and task[2] else own, array)


def pod_target(text: str) -> Target:
    """Parse NAMESPACE/NAME. A name alone is looked for in every namespace."""
    text = _checked("--pod", text)
    *namespace, name = parts = [part.strip() for part in text.split("/")]
    if len(parts) > 2 or not all(parts):
        raise UsageError(f"--pod: {text!r} is not NAMESPACE/NAME")
    matchers = [*(equals("namespace", part) for part in namespace), equals("pod", name)]
    return Target(f"pod {text}", ", ".join(matchers), is_pod=True)


def workload_target(text: str) -> Target:
    text = _checked("--workload", text)
    parts = [part.strip() for part in text.split("/")]
    if len(parts) != 2 or not all(parts):
        raise UsageError(f"--workload: {text!r} is not NAMESPACE/NAME")
    matchers = ", ".join(map(equals, ("namespace", "workload"), parts))
    return Target(f"workload {'/'.join(parts)}", f'{matchers}, pod!=""', is_pod=True)


def _checked(flag: str, text: str) -> str:
    if not (text := text.strip()):
        raise UsageError(f"{flag} is empty")
    if len(text) > 2 * MAX_LABEL_LENGTH:
        raise UsageError(f"{flag} is longer than any name that the exporter gives")
    return text


def find_runs(archive: Archive, target: Target, span: Span) -> list[Run]:
    """Return the target's runs, oldest first."""
    tasks = _tasks(archive, target, span) if target.array else {}
    if len(tasks) > MAX_TASKS:
        raise UsageError(
            f"{target.name} has more than the limit of {MAX_TASKS:,} tasks. "
            "Name one of them, or a shorter time with --since and --until"
        )
    found = _runs(archive, target, target.owner, span) if target.owner else []
    known = {run.owner.get("job_id") for run in found}
    for job_ids in in_groups(sorted(tasks.keys() - known), _NAMES_A_QUERY):
        found += _runs(archive, target, one_of("job_id", job_ids), span)
    runs = []
    for run in found:
        # A task's own ID may have been another job's too, earlier or in another cluster.
        own_tasks = [
            task for task in tasks.get(run.owner.get("job_id", ""), ()) if _is_of(task, run)
        ]
        if own_tasks:
            run.owner |= {name: own_tasks[0].labels.get(name, "") for name in _ARRAY_LABELS}
        if own_tasks or run.owner.get("job_id") in known:
            runs.append(run)
    return sorted(runs, key=lambda run: run.span)


def _is_of(task: SeriesSpan, run: Run) -> bool:
    same_cluster = task.labels.get("cluster") == run.owner.get("cluster")
    return same_cluster and task.node in run.nodes and bool(task.span.overlap(run.span))


def _runs(archive: Archive, target: Target, owner: str, span: Span) -> list[Run]:
    def selector(metric: str) -> str:
        return archive.select(metric, owner)

    def processes_in(part: tuple[str, Span]) -> list[SeriesSpan]:
        matcher, when = part
        there = narrowed(selector(_PROCESS_START), matcher)
        return archive.stamps(there, when, unless=selector(_ALLOCATION_START))

    allocations = archive.stamps(selector(_ALLOCATION_START), span)
    parts = _without_allocations(archive, owner, allocations, span)
    processes = list(chain.from_iterable(in_parallel(processes_in, parts)))
    for metric in _WITHOUT_START_TIMES:
        if not allocations and not processes:
            processes = archive.presences(selector(metric), span)
    if not allocations and not processes:  # it may have died between two scrapes
        exits = archive.stamps(selector("gpumem_out_of_memory_timestamp_seconds"), span)
        processes = [SeriesSpan(labels, Span(at, at)) for labels, (at, _) in exits]
    if target.is_pod:
        processes = list(_with_pod_uids(archive, processes, span))
    orphans = archive.presences(selector("gpumem_process_orphaned"), span)
    orphans = [orphan for orphan in orphans if orphan.labels.get("reason") in _OUTLIVED_ITS_OWNER]

    names = ("cluster", "namespace", "pod") if target.is_pod else ("cluster", "job_id")
    by_name: dict[tuple[str, ...], _Evidence] = defaultdict(lambda: _Evidence([], [], []))
    for index, sightings in enumerate(_Evidence(allocations, processes, orphans)):
        for sighting in sorted(sightings, key=lambda sighting: sighting.span):
            by_name[tuple(sighting.labels.get(name, "") for name in names)][index].append(sighting)
    runs = [run for evidence in by_name.values() for run in _separate(evidence, target.is_pod)]
    for run in runs:
        if run.span.start < span.start:
            run.began_earlier = run.span.start
            _clip(run, span.start)
    return runs


def _without_allocations(
    archive: Archive, owner: str, allocations: list[SeriesSpan], span: Span
) -> list[tuple[str, Span]]:
    """Return the nodes and times that no allocation covers. Only there are processes read."""
    if len({Job.from_labels(allocation.labels) for allocation in allocations}) > 1:
        return [("", span)]
    covered = joined([allocation.span for allocation in allocations])
    known = {allocation.labels.get("instance") for allocation in allocations}
    processes = archive.select(_PROCESS_START, owner)
    instances = archive.server.label_values("instance", processes, *span)
    others = in_groups(sorted(set(instances) - known), MAX_NODES)
    gaps = [gap for gap in gaps_between(covered, span) if covered and gap.seconds > 1]
    return [(one_of("instance", group), span) for group in others] + [("", gap) for gap in gaps]


def _tasks(archive: Archive, target: Target, span: Span) -> dict[str, list[SeriesSpan]]:
    """Return when an array's tasks ran, to within an hour, by each task's own job ID."""
    found = defaultdict(list)
    allocations = archive.rough_presences(archive.select(_ALLOCATION_START, target.array), span)
    for task in allocations:
        found[task.labels.get("job_id", "")].append(task)
    # Without allocations, only a process's `info` has the array, and only the rest has the job.
    allocated = {_node_key(task.labels) for task in allocations}
    infos = archive.rough_presences(archive.select("gpumem_process_info", target.array), span)
    infos = [info for info in infos if _node_key(info.labels) not in allocated]
    starts = _of_processes(archive, archive.select(_PROCESS_START, 'job_id!=""'), infos, span)
    for info in infos:
        for labels, when in starts[process_of(info.labels)]:
            if (both := info.span.overlap(when)) and both.seconds > 1:
                found[labels["job_id"]].append(SeriesSpan(info.labels, both))
    return found


def _with_pod_uids(
    archive: Archive, processes: list[SeriesSpan], span: Span
) -> Iterator[SeriesSpan]:
    selector = archive.select("gpumem_process_info", 'pod_uid!=""')
    infos = _of_processes(archive, selector, processes, span)
    for labels, seen in processes:
        own = infos[process_of(labels)]
        uids = {info["pod_uid"] for info, when in own if when.start <= seen.end <= when.end}
        yield SeriesSpan(labels | {"pod_uid": uids.pop()} if len(uids) == 1 else labels, seen)


def _of_processes(
    archive: Archive, selector: str, processes: list[SeriesSpan], span: Span
) -> dict[tuple[str, ...], list[SeriesSpan]]:
    """Return the selector's series for each of these processes, with their times to an hour."""
    found = defaultdict(list)
    for matchers in process_matchers(process.labels for process in processes):
        for series in archive.rough_presences(narrowed(selector, matchers), span):
            found[process_of(series.labels)].append(series)
    return found


def _node_key(labels: Labels) -> tuple[str, str]:
    return labels.get("cluster", ""), labels.get("instance", "")


def _separate(evidence: _Evidence, is_pod: bool) -> list[Run]:
    """Tell apart the runs that have the same name or ID."""
    runs: list[Run] = []
    for sighting in evidence.allocations:
        run = next((run for run in runs[::-1] if _shares_allocation(run, sighting, is_pod)), None)
        run = run or _begin(runs, sighting)
        run.has_allocations = True
        _extend(run, sighting).allocation_start = sighting.span.start
    for sighting in _until_orphaned(evidence.processes, evidence.orphans):
        fitting = [run for run in runs if _has_process(run, sighting, is_pod)]
        run = max(fitting, key=lambda run: _shared_seconds(run, sighting)) if fitting else None
        _add_process(run or _begin(runs, sighting), sighting)
    runs.sort(key=lambda run: run.span)
    last_seen = {(orphan.node, orphan.labels.get("pid")): orphan for orphan in evidence.orphans}
    for orphan in last_seen.values():
        earlier = [
            run for run in runs if orphan.node in run.nodes and run.span.start <= orphan.span.start
        ]
        if earlier and orphan.span.end > earlier[-1].span.end:
            pid, reason = orphan.labels.get("pid", ""), orphan.labels["reason"]
            earlier[-1].leftovers.append(Leftover(orphan.node, pid, reason, orphan.span.end))
    for before, after in pairwise(runs):
        if before.nodes.keys() & after.nodes.keys():  # a start time is less exact than a scrape's
            _clip(after, before.span.end)
        before.alone = Span(before.alone.start, after.span.start)
        after.alone = Span(max(before.alone.start, before.span.end), after.alone.end)
        lasting = {each.pid for each in before.leftovers if each.last_seen_at > after.span.start}
        after.foreign_pids = before.foreign_pids | lasting
    return runs


def _shares_allocation(run: Run, allocation: SeriesSpan, is_pod: bool) -> bool:
    if node := run.nodes.get(allocation.node):
        # A late name changes the labels, and a restart of the exporter can move the time a little.
        moved = abs(allocation.span.start - (node.allocation_start or 0))
        return moved <= _DRIFT_SECONDS and allocation.span.start <= node.span.end
    return (
        not is_pod and _same_user(run, allocation.labels) and _shared_seconds(run, allocation) >= 0
    )


def _has_process(run: Run, process: SeriesSpan, is_pod: bool) -> bool:
    same_node, shared = process.node in run.nodes, _shared_seconds(run, process)
    if is_pod:
        uids = run.owner.get("pod_uid"), process.labels.get("pod_uid")
        if all(uids) or not same_node:
            return same_node and uids[0] == uids[1]
    if same_node:
        return shared >= (0 if run.has_allocations else -_BREAK_SECONDS)
    return shared >= 0 and _same_user(run, process.labels)


def _same_user(run: Run, labels: Labels) -> bool:
    """Compare users, since two clusters that no label tells apart can have the same job ID."""
    return len({run.owner.get("user"), labels.get("user")} - {None, "root"}) <= 1


def _shared_seconds(run: Run, sighting: SeriesSpan) -> float:
    """Return the length of the overlap, or minus the time between the two."""
    return min(run.span.end, sighting.span.end) - max(run.span.start, sighting.span.start)


def _until_orphaned(processes: list[SeriesSpan], orphans: list[SeriesSpan]) -> Iterator[SeriesSpan]:
    since = {
        (orphan.node, orphan.labels.get("pid")): orphan.span.start for orphan in reversed(orphans)
    }
    for process in processes:
        orphaned = since.get((process.node, process.labels.get("pid")), process.span.end)
        is_cut = process.span.start <= orphaned < process.span.end
        yield process._replace(span=Span(process.span.start, orphaned)) if is_cut else process


def _begin(runs: list[Run], first: SeriesSpan) -> Run:
    runs.append(Run({}, first.span, "node" if "node" in first.labels else "instance"))
    return runs[-1]


def _extend(run: Run, sighting: SeriesSpan) -> RunNode:
    known = {name: sighting.labels[name] for name in OWNER_LABELS if name in sighting.labels}
    run.owner = known | run.owner
    node = run.nodes.setdefault(sighting.node, RunNode(sighting.node, sighting.span))
    run.span, node.span = run.span.hull(sighting.span), node.span.hull(sighting.span)
    return node


def _add_process(run: Run, process: SeriesSpan) -> None:
    node = run.nodes.get(process.node)
    if node and node.allocation_start is not None:
        if process.span.end > node.span.end + _EXIT_SECONDS:
            _extend(run, process._replace(span=Span(node.span.start, process.span.end)))
            node.allocation_start = None
        return
    spans, uuid = _extend(run, process).process_spans, process.labels.get("gpu_uuid", "")
    spans[uuid] = spans.get(uuid, process.span).hull(process.span)


def _clip(run: Run, since: float) -> None:
    parts: list[Run | RunNode] = [run, *run.nodes.values()]
    for part in parts:
        if part.span.start < since <= part.span.end:
            part.span = Span(since, part.span.end)
