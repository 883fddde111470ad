"""Reads history from Prometheus as Moments, a few GPUs and a few hours at a time."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.prometheus.api import Prometheus, Series, TooLarge
from gpumem_exporter.prometheus.promql import one_of, select

from .exporters import METRICS, OURS, OWNER_LABELS, POOL_MEANINGS, SHARED_RAM, MetricSet, our_labels
from .progress import progress_bar
from .records import Labels, Moment
from .sizes import MIB
from .summary import Summary

MAX_STEPS = 1_000_000  # nearly two years, at a step of a minute
_PAGE_KEYS = 32  # GPUs or nodes
_PAGE_STEPS = 720  # Prometheus allows 11,000
_MAX_BYTES = 2**50  # DCGM writes "no value" as a number near 2^63
_Page = dict[str, list[Series]]  # a few GPUs or nodes over a few hours, by metric
_Samples = list[tuple[float, int]]


class PrometheusHistory:
    def __init__(
        self, server: Prometheus, selector: str, since: float, until: float, step: float
    ) -> None:
        self._server, self._selector = server, selector
        self._since, self._until, self._step_ms = since, until, round(step * 1000)
        # Steps are numbered from 1970, so that every run reads the same samples.
        self._first = math.ceil(since * 1000 / self._step_ms)
        self._end = math.floor(until * 1000 / self._step_ms) + 1
        if self._end - self._first > MAX_STEPS:
            cause = f"that is more than the limit of {MAX_STEPS:,} steps"
            raise UsageError(f"{cause}. Give a later --since or a longer --step")
        self._page_keys, self._page_steps = _PAGE_KEYS, _PAGE_STEPS

    def moments(self, exporter: str | None, summary: Summary) -> Iterator[Moment]:
        exporter = self._choose(exporter, summary)
        summary.sources.append(source := f"{exporter} at {self._server.name}")
        sets = [self._present(metrics) for metrics in METRICS[exporter]]
        taken: dict[str, str] = {}
        for name, meaning in sets[0].meanings.items():
            taken[meaning] = f"{taken[meaning]}, {name}" if meaning in taken else name
        summary.formats[source] = (exporter, taken)
        keys = [self._keys(metrics) for metrics in sets]
        total = sum(map(len, keys)) * (self._end - self._first)
        with progress_bar("Replaying", total) as advance:
            for metrics, its_keys in zip(sets, keys, strict=True):
                for page, size in self._pages(metrics, its_keys):
                    for series in page.get("gpumem_simulated", ()):
                        summary.simulated |= any(value for _, value in series.samples)
                    yield from _join(exporter, metrics, page, summary)
                    advance(size)
        summary.partial = bool(self._server.warnings)  # Thanos reports a partial answer this way
        for note in self._server.warning_notes():
            summary.note(note)

    def _choose(self, wanted: str | None, summary: Summary) -> str:
        present = [each for each, metrics in METRICS.items() if self._present(metrics[0]).in_use()]
        if not present or (wanted and wanted not in present):
            names = (METRICS[each][0].in_use()[0] for each in ([wanted] if wanted else METRICS))
            hint = f"It has those of {', '.join(present)}" if present else ""
            hint = hint or " ".join(sorted(self._server.warnings))[:300]
            raise UsageError(
                f"{self._server.name} has no series {', '.join(names)} in that time. "
                f"{hint or 'Check --since, --selector and --tenant'}"
            )
        if not wanted and present[1:]:
            summary.note(f"It also has the series of {', '.join(present[1:])}: see --exporter.")
        return wanted or present[0]

    def _present(self, metrics: MetricSet) -> MetricSet:
        """Return the set without the metrics that the server lacks."""
        names = [name for name in metrics.meanings if name in self._values("__name__", name)]
        return metrics._replace(meanings={name: metrics.meanings[name] for name in names})

    def _keys(self, metrics: MetricSet) -> list[str]:
        keys = {key for name in metrics.in_use() for key in self._values(metrics.key_label, name)}
        # An empty value matches the series of a server that drops the label.
        return sorted(keys) or ([""] if metrics.in_use() else [])

    def _values(self, label: str, metric: str) -> list[str]:
        selector = select(metric, self._selector)
        return self._server.label_values(label, selector, self._since, self._until)

    def _pages(self, metrics: MetricSet, keys: list[str]) -> Iterator[tuple[_Page, int]]:
        """Yield each page with its size, in keys times steps. A key's pages come in order."""
        to_do = [(keys, self._first)]
        while to_do:
            keys, first = to_do.pop()
            if not keys or first >= self._end:
                continue
            if len(keys) > self._page_keys:
                to_do += [(keys[self._page_keys :], first), (keys[: self._page_keys], first)]
                continue
            steps = min(self._page_steps, self._end - first)
            try:
                page = self._fetch(metrics, keys, first, steps)
            except TooLarge as refusal:
                self._shrink(len(keys), steps, refusal)
                to_do.append((keys, first))
            else:
                yield page, len(keys) * steps
                to_do.append((keys, first + steps))

    def _shrink(self, keys: int, steps: int, refusal: TooLarge) -> None:
        if keys > 1 and (steps <= 60 or "series" in str(refusal)):
            self._page_keys = keys // 2
        elif steps > 1:
            self._page_steps = steps // 2
        else:
            raise UsageError(f"{refusal}, even for one GPU or node at one time")

    def _fetch(self, metrics: MetricSet, keys: list[str], first: int, steps: int) -> _Page:
        times = [n * self._step_ms / 1000 for n in (first, first + steps - 1, 1)]
        page = {
            name: self._server.query_range(self._last(name, metrics.key_label, keys), *times)
            for name in metrics.meanings
        }
        if processes := _on_gpus_without_memory(page):
            uuids = {labels.get("gpu_uuid", "") for labels in processes}
            instances = {labels.get("instance", "") for labels in processes}
            gpus = self._last("gpumem_device_up", "gpu_uuid", uuids)
            for name in SHARED_RAM:
                ram = self._last(name, "instance", instances)
                query = f"({gpus} == 1) * ignoring (gpu, gpu_uuid) group_left () {ram}"
                page[name] = self._server.query_range(query, *times)
        return page

    def _last(self, metric: str, label: str, values: Collection[str]) -> str:
        """A plain selector would repeat the last sample for five minutes into a gap."""
        selector = select(metric, self._selector, one_of(label, sorted(values)))
        return f"last_over_time({selector}[{self._step_ms}ms])"


def _on_gpus_without_memory(page: _Page) -> list[dict[str, str]]:
    """Return the labels of our processes whose GPU gives no sizes of its own."""
    sizes = (page[name] for name in page if name.startswith("gpumem_device_memory_"))
    with_memory = {series.labels.get("gpu_uuid") for each in sizes for series in each}
    processes = (series.labels for series in page.get("gpumem_process_memory_used_bytes", ()))
    return [labels for labels in processes if labels.get("gpu_uuid") not in with_memory]


@dataclass(slots=True)
class _Step:
    """One memory at one time."""

    sizes: dict[str, int] = field(default_factory=dict)
    process: dict[Labels, int] = field(default_factory=dict)
    headroom: dict[Labels, int] = field(default_factory=dict)
    quota: dict[Labels, int] = field(default_factory=dict)
    pools: dict[tuple[Labels, str], dict[str, int]] = field(default_factory=dict)  # by framework
    used: dict[Labels, int] = field(default_factory=dict)  # by the pod or job on the series


def _join(exporter: str, metrics: MetricSet, page: _Page, summary: Summary) -> Iterator[Moment]:
    """Yield the moments of one page."""
    steps: dict[Labels, dict[float, _Step]] = {}
    by_key: dict[str | None, list[Labels]] = defaultdict(list)
    key_label = "gpu_uuid" if metrics.kind == "gpu" else "instance"
    meaning_of = SHARED_RAM | metrics.meanings

    def series_of(meanings: Collection[str]) -> Iterator[tuple[str, dict[str, str], _Samples]]:
        for name in (name for name in page if meaning_of[name] in meanings):
            unit = 1 if name.lower().endswith("_bytes") else MIB
            for labels, samples in page[name]:
                sizes = [(time, int(n * unit)) for time, n in samples if 0 <= n * unit < _MAX_BYTES]
                summary.rows += len(sizes)
                _skip(summary, len(samples) - len(sizes), "that are no possible size")
                yield meaning_of[name], our_labels(exporter, labels), sizes

    for meaning, labels, sizes in series_of(
        ("total", "used", "free", "reserved", *SHARED_RAM.values())
    ):
        owner = tuple(sorted(pair for pair in labels.items() if pair[0] in OWNER_LABELS))
        memory = tuple(sorted(labels.items() - set(owner)))
        if memory not in steps:
            steps[memory] = defaultdict(_Step)
            by_key[labels.get(key_label)].append(memory)
        its_steps = steps[memory]
        for time, size in sizes:
            if meaning == "used":
                its_steps[time].used[owner] = size
            else:
                its_steps[time].sizes[meaning] = size
    for meaning, labels, sizes in series_of(("process", "headroom", "quota", *POOL_MEANINGS)):
        framework = labels.pop("framework", "") if meaning in POOL_MEANINGS else ""
        # A process's series has all the labels of its memory, and the rest are the owner's.
        possible = [each for each in by_key[labels.get(key_label)] if labels.items() >= set(each)]
        if not possible:
            summary.rows -= len(sizes)
            _skip(summary, len(sizes), "of processes whose GPU or node has no series")
            continue
        memory = max(possible, key=len)
        owner, its_steps = tuple(sorted(labels.items() - set(memory))), steps[memory]
        for time, size in sizes:
            if meaning in POOL_MEANINGS:
                its_steps[time].pools.setdefault((owner, framework), {})[meaning] = size
            else:
                getattr(its_steps[time], meaning)[owner] = size
    for memory, its_steps in steps.items():
        card = tuple(pair for pair in memory if pair[0] != "mig_instance")
        if exporter != OURS and card != memory and card in steps:
            # Under MIG a process fills its instance, so the whole card is not judged.
            for time in its_steps.keys() & steps[card].keys():
                if steps[card].pop(time).process:
                    summary.note("Processes whose series name no MIG instance were left out.")
    for memory, its_steps in steps.items():
        for time in sorted(its_steps):
            if moment := _moment(time, metrics, memory, its_steps[time]):
                yield moment
            else:
                _skip(summary, 1, "with no total or free memory beside them")


def _moment(time: float, metrics: MetricSet, memory: Labels, step: _Step) -> Moment | None:
    free, total = step.sizes.get("free"), step.sizes.get("total")
    # On a shared GPU, dcgm-exporter either repeats the GPU's figure for each pod, or gives each
    # pod's own figure beside one with no pod.
    used = step.used.pop((), None)
    pods = step.used
    remainder_owner: Labels = ()
    if used is None and pods:
        used, remainder_owner = max(pods.values()), next(iter(pods)) if len(pods) == 1 else ()
        pods = {}
    if total is None and used is not None and free is not None:
        total = used + free + step.sizes.get("reserved", 0)
    if shares_ram := total is None and free is None:
        free, total = step.sizes.get("ram_free"), step.sizes.get("ram_total")
    if total is None and free is None:
        return None
    # The exporter sums its smallest processes as pid="other", which is nobody's leak.
    held = {owner: size for owner, size in step.process.items() if ("pid", "other") not in owner}
    if used is not None:
        held |= pods
        held[remainder_owner] = max(0, used - sum(step.process.values()) - sum(pods.values()))
        if free is None and total is not None:
            free = max(0, total - used)
    pools = defaultdict(list)
    for (owner, framework), sizes in step.pools.items():
        live, reserved, limit = map(sizes.get, POOL_MEANINGS)
        if live is not None:
            pools[owner].append(Pool(framework, 0, "", live, live, live, reserved, limit))
    return Moment(
        time, metrics.kind, memory, total, free, held, step.headroom, step.quota, pools, shares_ram
    )


def _skip(summary: Summary, count: int, which: str) -> None:
    if count:
        summary.skipped += count
        summary.note(f"Skipped samples {which}.")
