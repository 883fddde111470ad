"""Looks up what a holder's own series do not say: its program, and its job's account.

Only holders that grow are asked about, which costs far less than reading these series for all.
"""

from gpumem_exporter.prometheus.api import Prometheus
from gpumem_exporter.prometheus.promql import equals, matches, select

from .exporters import OURS, our_labels
from .thresholds import Override

_RECENT = "10m"
_ALLOCATIONS = "gpumem_device_allocation_info"
_NO_OWNERS_LABELS = ("pod_uid", "array_job_id", "array_task_id")


class Details:
    """For a history that has no more than the holders' own labels."""

    def program(self, labels: dict[str, str], at: float) -> str | None:
        return None

    def team(self, labels: dict[str, str], at: float) -> dict[str, str]:
        """Return the further labels that the exporter would have given the holder's alerts."""
        return {}


class PrometheusDetails(Details):
    def __init__(self, server: Prometheus, selector: str) -> None:
        self._server, self._selector = server, selector

    def program(self, labels: dict[str, str], at: float) -> str | None:
        found = self._find("gpumem_process_info", labels, "pid", at)
        return next((each["_program"] for each in found if "_program" in each), None)

    def team(self, labels: dict[str, str], at: float) -> dict[str, str]:
        if "job_id" in labels:
            given = next(iter(self._find(_ALLOCATIONS, labels, "job_id", at)), {})
            return {name: given[name] for name in ("account", "partition") if name in given}
        if labels.keys() & {"pid", "user", "pod"}:
            return {}
        found = self._find(_ALLOCATIONS, labels, "gpu_uuid", at)
        only = found[0] if len(found) == 1 else {}
        return {name: text for name, text in only.items() if name not in _NO_OWNERS_LABELS}

    def matches_nobody(self, override: Override, since: float, until: float) -> bool:
        """Return whether the history lists owners, and none that the override is for."""

        def has_owners(*matchers: str) -> bool:
            selector = select("gpumem_owner_info", self._selector, *matchers)
            return bool(self._server.label_values("__name__", selector, since, until))

        return not has_owners(*(matches(*pair) for pair in override.patterns)) and has_owners()

    def _find(
        self, metric: str, labels: dict[str, str], key: str, at: float
    ) -> list[dict[str, str]]:
        """Return the series on the holder's node that share its `key`, and replicas' only once."""
        if key not in labels or "instance" not in labels:
            return []
        same = (
            equals(name, labels[name]) for name in ("cluster", "instance", key) if name in labels
        )
        query = f"last_over_time({select(metric, self._selector, *same)}[{_RECENT}])"
        found = (our_labels(OURS, series.labels) for series in self._server.query(query, at))
        return list({frozenset(each.items()): each for each in found}.values())
