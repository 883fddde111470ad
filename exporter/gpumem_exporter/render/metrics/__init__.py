"""Every metric that the exporter serves: its name, its help text and how it is read.

To add a metric, add a `metric` call under the subject that it describes, in `readings` or
`findings`, and a row to docs/metrics.md. A name that ends in _total is a counter, and any other is
a gauge.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from gpumem_exporter.model.snapshot import Snapshot

from . import findings, readings
from .definition import HELP, SUBJECTS, Scrape

__all__ = ["HELP", "families", "findings", "readings", "render"]


class _Collector(NamedTuple):
    """What prometheus_client's encoders read from."""

    collect: Callable[[], Iterable[Metric]]


def families(snapshot: Snapshot) -> list[Metric]:
    """Return the metrics that have at least one known value. They are reused: change none."""
    scrape = Scrape(snapshot)
    return [family for subjects in SUBJECTS for family in subjects.families(scrape)]


def render(
    snapshot: Snapshot,
    encode: Callable[[Any], bytes] = generate_latest,
    also: Iterable[Metric] = (),
) -> str:
    """`encode` is one of prometheus_client's formats, and `also` has metrics from elsewhere."""
    return encode(_Collector(lambda: [*families(snapshot), *also])).decode()
