"""A run's GPUs and memory: what it was given, its limits, and the most that it held.

Each process's own peak is cheap to ask for, but processes add up only while they exist together.
Adding them up scrape by scrape costs far more, so a large job gets that only where its peaks could
be highest.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean
from typing import TypeVar

from gpumem_exporter.prometheus.promql import equals, one_of

from ..archive import WINDOW, Labels, over_time
from ..spans import Span
from .records import RunGpu, RunNode
from .scope import QueryScope

_Holder = TypeVar("_Holder", RunGpu, RunNode)
_PEAK, _USED = "gpumem_process_memory_peak_bytes", "gpumem_process_memory_used_bytes"
_HOST = "gpumem_process_host_memory_bytes"
_GPU_STEP_SECONDS = 60  # this sees every peak, as each stays in its gauge for two minutes
_HOST_STEP_SECONDS = 300
_STEPS = 2000  # a short run gets shorter steps, to have about this many
_POINTS_A_RUN = 70_000  # Prometheus adds up so many in about a third of a second
_HOST_SAMPLES_A_RUN = 1_500_000  # and reads so many in that time
_GLIMPSES = 6
_CURVE_POINTS = 300
_MAX_GPUS_WITH_LIVE_BYTES = 8


def add_memory(scope: QueryScope) -> None:
    """Fill in the runs' GPUs, processes, peaks and limits. Later steps use the earlier ones."""
    _add_gpu_peaks(scope)
    _add_host_peaks(scope)
    _add_allocations(scope)
    _add_devices(scope)
    _add_host_limits(scope)
    _add_pools(scope)


def _add_gpu_peaks(scope: QueryScope) -> None:
    own = _own_peaks(scope, scope.of_runs(_PEAK), RunNode.gpu)
    for gpu, peaks in own.items():
        gpu.pids.update(peaks)
        gpu.peak_bytes = max(peaks.values())
    if lacking := [node.name for _, node in scope.parts if not node.gpus]:  # they may lack peaks
        for _, node, labels, _ in scope.latest(_USED, one_of(scope.place, lacking)):
            node.gpu(labels).pids.add(labels.get("pid", ""))
    if not (at_most := {gpu: sum(peaks.values()) for gpu, peaks in own.items() if len(peaks) > 1}):
        return

    def places(gpus: list[RunGpu]) -> list[str]:
        indexes, nodes = [gpu.gpu for gpu in gpus], [gpu.node for gpu in gpus]
        return [one_of("gpu", indexes), one_of(scope.place, nodes)]

    device = scope.of_nodes("gpumem_device_memory_peak_bytes", *places(list(at_most)))
    in_use = sorted(scope.archive.highest(device, scope.span), key=itemgetter(1))
    by_uuid = {labels.get("gpu_uuid"): peak for labels, peak in in_use}
    at_most = {gpu: min(most, by_uuid.get(gpu.gpu_uuid) or most) for gpu, most in at_most.items()}
    step = _step(scope, _GPU_STEP_SECONDS)
    points = {gpu: len(own[gpu]) * node.span.seconds / step for node, gpu in scope.gpus()}
    selector = scope.of_runs(_PEAK, *places(_affordable(scope, at_most, points)))
    sums = _together(scope, selector, step, RunNode.gpu, "gpu", "gpu_uuid")
    for gpu, most in at_most.items():
        gpu.peak_bytes = max(gpu.peak_bytes or 0, min(most, sums.get(gpu, most)))


def _add_host_peaks(scope: QueryScope) -> None:
    own = _own_peaks(scope, scope.of_runs(_HOST, names=_fullest_hosts(scope)), lambda node, _: node)
    for node, peaks in own.items():
        node.host_peak_bytes = max(node.host_peak_bytes or 0, *peaks.values())
    if at_most := {node: sum(peaks.values()) for node, peaks in own.items() if len(peaks) > 1}:
        step = _step(scope, _HOST_STEP_SECONDS)
        points = {node: len(peaks) * node.span.seconds / step for node, peaks in own.items()}
        names = [node.name for node in _affordable(scope, at_most, points)]
        selector = scope.of_runs(_HOST, names=names)
        for node, peak in _together(scope, selector, step, lambda node, _: node).items():
            node.host_peak_bytes = max(node.host_peak_bytes or 0, min(peak, at_most.get(node, 0)))


def _own_peaks(
    scope: QueryScope, selector: str, holder: Callable[[RunNode, Labels], _Holder]
) -> dict[_Holder, dict[str, float]]:
    """Return the peak of each process, by its GPU or node and then by its PID."""
    own: dict[_Holder, dict[str, float]] = defaultdict(dict)
    found = sorted(scope.archive.highest(selector, scope.span), key=itemgetter(1))
    for _, node, labels, peak in scope.each(found):
        own[holder(node, labels)][labels.get("pid", "")] = peak
    return own


def _fullest_hosts(scope: QueryScope) -> list[str]:
    """Return the nodes to read in full: all, or if too many, the fullest at a few instants."""
    processes = sum(len(gpu.pids) for _, gpu in scope.gpus())
    samples = processes * scope.span.seconds / scope.scrape_seconds
    affordable = _HOST_SAMPLES_A_RUN * _share_of_runs(scope)
    if samples <= affordable or not scope.is_one_run:
        return scope.names
    query = _in_one_scrape(scope, scope.of_runs(_HOST))
    for glimpse in range(_GLIMPSES):
        time = scope.span.end - scope.span.seconds * glimpse / _GLIMPSES
        for _, node, _, held in scope.each(scope.archive.instant(query, time)):
            node.host_peak_bytes = max(held, node.host_peak_bytes or 0)
    nodes = sorted((node for _, node in scope.parts), key=lambda node: -(node.host_peak_bytes or 0))
    return [node.name for node in nodes[: math.ceil(len(nodes) * affordable / samples)]]


def _share_of_runs(scope: QueryScope) -> float:
    """Return how many whole runs the scope's nodes amount to."""
    return sum(1 / len(run.nodes) for run, _ in scope.parts)


def _step(scope: QueryScope, longest: float) -> float:
    return max(scope.scrape_seconds, min(longest, scope.span.seconds / _STEPS))


def _affordable(
    scope: QueryScope, at_most: dict[_Holder, float], points: dict[_Holder, float]
) -> list[_Holder]:
    """Return the holders with the highest possible peaks that fit in the scope's query budget."""
    left = _POINTS_A_RUN * _share_of_runs(scope)
    chosen = []
    for holder in sorted(at_most, key=lambda holder: -at_most[holder]):
        if left > 0:
            chosen.append(holder)
            left -= points[holder]
    return chosen


def _in_one_scrape(scope: QueryScope, selector: str, *by: str) -> str:
    window = _ms(min(scope.scrape_seconds, scope.span.seconds) - 0.001)
    return scope.added_up(f"last_over_time({selector}[{window}])", *by)


def _highest_at_steps(query: str, step: float) -> str:
    return f"max_over_time({query}[{WINDOW}:{_ms(step)}])"


def _together(
    scope: QueryScope,
    selector: str,
    step: float,
    holder: Callable[[RunNode, Labels], _Holder],
    *by: str,
) -> dict[_Holder, float]:
    """Return the highest sums within one scrape: at each step, and at the end."""
    query = _in_one_scrape(scope, selector, *by)
    found = scope.archive.instant(query, scope.span.end)
    if (span := Span(scope.span.start + scope.scrape_seconds, scope.span.end)).seconds > 0:
        found += scope.archive.fold(_highest_at_steps(query, step), span)
    highest_last = scope.each(sorted(found, key=itemgetter(1)))
    return {holder(node, labels): peak for _, node, labels, peak in highest_last}


def add_curve(scope: QueryScope, gpu: RunGpu) -> None:
    """Fill in the most that the run held of the GPU, in each of a few hundred windows."""
    selector, scrape = scope.of_runs(_PEAK, equals("gpu_uuid", gpu.gpu_uuid)), scope.scrape_seconds
    count = max(1, min(_CURVE_POINTS, int(scope.span.seconds / scrape / 2)))
    step = max(scrape, min(_GPU_STEP_SECONDS, scope.span.seconds / count / 2))
    if len(gpu.pids) == 1:
        query = f"max({over_time('max', selector)})"
    else:
        query = _highest_at_steps(_in_one_scrape(scope, selector), step)
    for _, windows in scope.archive.windows(query, scope.span, count):
        gpu.curve = [(span.end, min(held, gpu.peak_bytes or held)) for span, held in windows]


def _ms(seconds: float) -> str:
    return f"{max(1, seconds * 1000):.0f}ms"


def _add_allocations(scope: QueryScope) -> None:
    shares = scope.of_runs("gpumem_device_allocation_gpus")
    found = scope.archive.latest(shares, scope.span)
    # A job of several nodes keeps its whole cards. A share can change as neighbours come and go.
    if any(len(run.nodes) == 1 for run, _ in scope.parts) or any(share != 1 for _, share in found):
        found = scope.archive.fold(over_time("avg", shares), scope.span, fmean)
    for _, node, labels, share in scope.each(found):
        node.gpu(labels).share = share
    if not found:
        found = scope.archive.highest(scope.of_runs("gpumem_device_allocation_info"), scope.span)
    for run, node, labels, _ in scope.each(found):
        node.gpu(labels).given = True
        for name in labels.keys() & {"account", "partition"}:
            run.owner.setdefault(name, labels[name])
    # Only the exporter can say that a GPU was not given: a record may have been read in part.
    for _, node, labels, _ in scope.highest("gpumem_process_outside_allocation"):
        node.gpu(labels).given = node.gpu(labels).given or False


def _add_devices(scope: QueryScope) -> None:
    def read(metric: str) -> dict[tuple[str, str], tuple[Labels, float]]:
        found = scope.archive.latest(scope.of_nodes(metric), scope.span)
        return {
            (labels[scope.place], labels.get("gpu_uuid", "")): (labels, value)
            for labels, value in found
        }

    totals, infos = read("gpumem_device_memory_total_bytes"), read("gpumem_device_info")
    for node, gpu in scope.gpus():
        _, gpu.total_bytes = totals.get((node.name, gpu.gpu_uuid), (None, None))
        info, _ = infos.get((node.name, gpu.gpu_uuid), ({}, 0))
        gpu.model, gpu.is_mig = info.get("model"), "parent_uuid" in info
    for _, node, labels, quota in scope.highest("gpumem_process_memory_quota_bytes"):
        node.gpu(labels).quota_bytes = quota


def _add_host_limits(scope: QueryScope) -> None:
    for _, node, _, limit in scope.latest("gpumem_process_host_memory_limit_bytes"):
        node.host_limit_bytes = max(limit, node.host_limit_bytes or 0)
    headroom = scope.of_runs("gpumem_process_host_memory_headroom_bytes")
    found = scope.archive.latest(headroom, scope.last_minutes if scope.is_one_run else scope.span)
    for _, node, _, least in scope.each(sorted(found, key=itemgetter(1), reverse=True)):
        node.host_last_headroom_bytes = least


def _add_pools(scope: QueryScope) -> None:
    """Add what probes saw. For a job of several nodes, only its fullest GPUs get live bytes."""
    uuids = ""
    if scope.is_one_run and len(scope.parts[0][0].nodes) > 1:
        fullest = sorted((gpu for _, gpu in scope.gpus()), key=lambda gpu: -gpu.fullness)
        uuids = one_of("gpu_uuid", (gpu.gpu_uuid for gpu in fullest[:_MAX_GPUS_WITH_LIVE_BYTES]))
    most = over_time("max", scope.of_runs("gpumem_process_pool_live_bytes", uuids))
    for _, node, labels, live in scope.fold(scope.added_up(most, "gpu", "gpu_uuid")):
        gpu = node.gpu(labels)
        gpu.live_bytes = min(live, gpu.peak_bytes or live)
    for _, node, labels, count in scope.latest("gpumem_process_pool_failed_allocations_total"):
        node.gpu(labels).had_failed_allocations |= count > 0
