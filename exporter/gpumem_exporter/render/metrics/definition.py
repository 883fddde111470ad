"""How a metric is defined, and the sets of labels that metrics share."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpumem_exporter.analysis.findings.states import ProcessStanding, find_standings
from gpumem_exporter.analysis.verdicts.advice import Advice, advice_by_pid
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import OTHER_PID, Allocation, Device, Holding, Owner, Snapshot
from gpumem_exporter.model.text import label_value

T = TypeVar("T")
Labels = dict[str, str]
Labelled = Iterable[tuple[Labels, T]]

# Most labels are the same in every scrape. Those from a cache are shared, so never change them.
CACHED_LABELS = 1024
_MOST_REUSED_SERIES = 256  # of one metric; beyond this, the memory counts for more than the time

HELP: dict[str, str] = {}  # by name, without the gpumem_ prefix


def labels_of(**pairs: object) -> Labels:
    """Return the labels that have a value, as safe text."""
    return _safe_labels(**pairs).copy()


@lru_cache(CACHED_LABELS, typed=True)
def _safe_labels(**pairs: object) -> Labels:
    return {
        name: label_value(str(value)) for name, value in pairs.items() if value not in ("", None)
    }


@lru_cache(CACHED_LABELS)
def card_labels(card: Card) -> Labels:
    return labels_of(gpu=card.gpu, gpu_uuid=card.uuid)


@lru_cache(CACHED_LABELS)
def job_labels(owner: Owner) -> Labels:
    """Return the labels that all the processes of a job share."""
    own = {
        "user": owner.user,
        "namespace": owner.namespace,
        "pod": owner.pod,
        "container": owner.container,
        "workload": owner.workload,
        "job_id": owner.job_id,
        "job_name": owner.job_name,
    }
    return labels_of(**own | dict(owner.extra))


@lru_cache(CACHED_LABELS)
def owner_labels(owner: Owner) -> Labels:
    if owner.pid == OTHER_PID:
        return {"pid": "other"}
    return labels_of(pid=owner.pid, command=owner.command) | job_labels(owner)


def allocation_labels(given: Allocation) -> Labels:
    return job_labels(given.owner) | labels_of(account=given.account, partition=given.partition)


class Scrape:
    """A snapshot, with the labels that many metrics share, which are costly to make."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.owners = {pid: owner_labels(each.owner) for pid, each in snapshot.processes.items()}
        self.devices = [(card_labels(device.card), device) for device in snapshot.devices]

    @cached_property
    def standings(self) -> list[list[ProcessStanding]]:
        return find_standings(self.snapshot)

    @cached_property
    def advice(self) -> dict[int, Advice]:
        return advice_by_pid(self.snapshot, self.standings)

    @cached_property
    def holdings(self) -> list[tuple[Labels, Device, Holding]]:
        return [
            (labels | self.owners[holding.pid], device, holding)
            for labels, device in self.devices
            for holding in device.holdings or ()
        ]


SUBJECTS: list["Subjects[Any]"] = []


class Subjects(Generic[T]):
    """Decorates a function that lists the things of one kind, such as GPUs, with their labels."""

    def __init__(self, find: Callable[[Scrape], Labelled[T]]) -> None:
        self._find = find
        self._metrics: list[tuple[str, Callable[[T], Any], Callable[[T], Labels] | None]] = []
        self._last: dict[str, tuple[list[tuple[Labels, float]], Metric]] = {}
        SUBJECTS.append(self)

    def metric(
        self,
        name: str,
        help_text: str,
        read: Callable[[T], float | None] = lambda _: 1,
        labels: Callable[[T], Labels] | None = None,
    ) -> None:
        """Define a series for each subject, unless `read` gives None. `labels` adds to its own."""
        HELP[name] = help_text
        self._metrics.append((name, read, labels))

    def families(self, scrape: Scrape) -> Iterator[Metric]:
        subjects = list(self._find(scrape))
        for name, read, more in self._metrics if subjects else ():
            series = [
                (labels | more(subject) if more else labels, value)
                for labels, subject in subjects
                if (value := read(subject)) is not None
            ]
            if series:
                yield self._family(name, series)

    def _family(self, name: str, series: list[tuple[Labels, float]]) -> Metric:
        """Most metrics rarely change, so return the last family again if it has these series."""
        last = self._last.get(name)
        if last and last[0] == series:
            return last[1]
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        full_name = f"gpumem_{name}"
        family = kind(full_name, HELP[name])
        for labels, value in series:
            family.add_sample(full_name, labels, float(value))
        if len(series) <= _MOST_REUSED_SERIES:
            self._last[name] = (series, family)
        return family
