"""What goes into a replay, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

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
    shares_ram: bool = False  # a GPU with no memory of its own: the total and free are the node's


class ReplayedAlert(msgspec.Struct, kw_only=True):
    """One time that an alert would have begun to fire."""

    alertname: str
    severity: str
    kind: str  # gpu, host, workers, device or cgroup
    labels: Labels  # the memory's and the holder's
    program: str | None = None  # its script, where `command` is only the interpreter
    starts_at: float
    ends_at: float | None = None  # None if it was still firing when the history ended
    held_bytes: int
    growth_bytes_per_second: float | None
    seconds_left: float | None  # as the alert would have said
    ran_out_at: float | None = None  # when the memory was then seen to be full, if it was
    spike_bytes: float  # the spike that `seconds_left` allows for, if that matters
    stairs: int  # if the growth was a few equal steps, their number
    earlier: Recurrence | None  # how often its workload had run out of memory


class Fill(NamedTuple):
    """A holder filled a memory, and then ended, gave it back or stayed at that limit."""

    at: float
    kind: str  # as an alert's
    labels: Labels
    workload: str  # the same for all lives of one program
    recurrence: Recurrence  # up to and with this time
    program: str | None
