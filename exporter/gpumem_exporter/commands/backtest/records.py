"""What goes into a replay, and what comes out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.pools import Pool

Labels = tuple[tuple[str, str], ...]  # sorted by name, and named as the exporter's metrics are


class AmbiguousInput(Exception):
    """A log can't be read with certainty. The message names the cause, and what to do."""


class Moment(msgspec.Struct, frozen=True):
    """One memory, which is a GPU's or a node's RAM, and who held it at one time."""

    time: float  # Unix seconds
    kind: Literal["gpu", "host"]
    memory: Labels  # such as instance, gpu and gpu_uuid
    total_bytes: int | None
    free_bytes: int | None  # None: the total less what is held
    # By owner labels. An owner with no `pid` is a pod or a GPU whose processes are not known.
    held_bytes: Mapping[Labels, int]
    headroom_bytes: Mapping[Labels, int] = {}  # what is left under a holder's own limit
    quota_bytes: Mapping[Labels, int] = {}  # what a holder's container may take of the GPU
    pools: Mapping[Labels, Sequence[Pool]] = {}  # from a holder's probe


class Override(NamedTuple):
    """A threshold for the owners whose labels match."""

    name: str
    value: float
    patterns: Labels  # a regular expression for each label


class Thresholds(NamedTuple):
    """The settings that the leak rules use, named as in alerts/settings.rules.yaml."""

    leak_page_seconds: float
    leak_warning_seconds: float
    leak_pages: float  # 0 turns every page into a ticket
    headroom_ratio: float
    overrides: tuple[Override, ...] = ()  # the most specific first

    def for_owner(self, labels: Mapping[str, str]) -> "Thresholds":
        """Return the thresholds that apply to a holder with these labels."""
        values: dict[str, Any] = {
            override.name: override.value
            for override in reversed(self.overrides)
            if all(re.fullmatch(text, labels.get(label, "")) for label, text in override.patterns)
        }
        return self._replace(**values)


THRESHOLD_NAMES = tuple(name for name in Thresholds._fields if name != "overrides")


class ReplayedAlert(NamedTuple):
    """One time that an alert would have begun to fire."""

    alertname: str
    severity: str
    kind: str  # gpu, host, workers, device or cgroup
    labels: Labels  # the memory's and the holder's
    starts_at: float
    ends_at: float | None  # None if it was still firing when the history ended
    held_bytes: int
    growth_bytes_per_second: float | None
    seconds_left: float | None  # as the alert would have said
    ran_out_at: float | None  # when the memory was then seen to be full, if it was
    spike_bytes: float = 0  # the spike that `seconds_left` allows for, if that matters
    stairs: int = 0  # if the growth was a few equal steps, their number
    earlier: Recurrence | None = None  # how often its workload had run out of memory


class Fill(NamedTuple):
    """A holder filled a memory, and then ended, gave it back or stayed at that limit."""

    at: float
    kind: str  # as an alert's
    labels: Labels
    workload: str  # the same for all lives of one program
    recurrence: Recurrence  # up to and with this time
