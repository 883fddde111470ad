"""What is known of one run of a job or pod. None is unknown."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gpumem_exporter.model.xids import XidKind, xid_kind

from ..archive import WASTE_STATES, Labels
from ..spans import Span, gaps_between, joined

OWNER_LABELS = (
    "cluster",
    "job_id",
    "array_job_id",
    "array_task_id",
    "job_name",
    "user",
    "account",
    "partition",
    "namespace",
    "pod",
    "pod_uid",
    "workload",
)
VERDICTS = ("leak", "growing", "levelled_off", "steady", "too_short", "unknown")  # worst first
JUDGED_AFTER_SECONDS = 1800  # growth can't be told from a start-up any sooner
_ALWAYS = Span(0, float("inf"))
_Ending = Literal["running", "ended", "ended_in_a_gap", "unknown"]  # the best evidence first
Curve = list[tuple[float, float]]  # Unix seconds and bytes


@dataclass(eq=False)
class ReportedGpu:
    """The figures of a RunGpu that JSON and CSV have."""

    node: str
    gpu: str
    gpu_uuid: str
    model: str | None = None
    given: bool | None = None
    share: float | None = None  # of a whole card
    state: Literal["used", "idle", "unused", "unknown"] = "unknown"
    peak_bytes: float | None = None  # of the run's own processes together
    live_bytes: float | None = None  # the highest that a probe reported in any scrape
    total_bytes: float | None = None
    quota_bytes: float | None = None
    busy_ratio: float | None = None  # of the time seen


@dataclass(eq=False)
class RunGpu(ReportedGpu):
    """A run's use of one GPU or MIG instance."""

    is_mig: bool = False
    pids: set[str] = field(default_factory=set)
    had_failed_allocations: bool = False
    wasted_seconds: dict[str, float] = field(default_factory=dict)  # by the node's finding
    curve: Curve = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return self.quota_bytes is not None or (not self.is_mig and (self.share or 1) < 0.999)

    @property
    def size_bytes(self) -> float | None:
        """The most memory that the run could take."""
        return self.quota_bytes or self.total_bytes

    @property
    def fullness(self) -> float:
        return (self.peak_bytes or 0) / self.size_bytes if self.size_bytes else 0


@dataclass(eq=False)
class RunNode:
    """A run's part on one node."""

    name: str
    span: Span
    allocation_start: float | None = None
    gpus: dict[str, RunGpu] = field(default_factory=dict)  # by UUID
    process_spans: dict[str, Span] = field(default_factory=dict)  # by UUID; without allocations
    gaps: list[Span] = field(default_factory=list)
    host_peak_bytes: float | None = None
    host_limit_bytes: float | None = None
    host_last_headroom_bytes: float | None = None
    ending: _Ending = "unknown"

    @property
    def seen_seconds(self) -> float:
        return sum(part.seconds for part in gaps_between(joined(self.gaps), self.span))

    def gpu(self, labels: Labels) -> RunGpu:
        uuid = labels.get("gpu_uuid", "")
        return self.gpus.setdefault(uuid, RunGpu(self.name, labels.get("gpu", ""), uuid))


class RunGrowth(NamedTuple):
    verdict: Literal["leak", "growing", "levelled_off"]
    kind: str  # gpu, workers, host or cgroup
    node: str
    gpu: str | None
    pid: str | None
    bytes_per_second: float | None

    @property
    def is_host_ram(self) -> bool:
        return self.kind in ("host", "cgroup")


class RunXid(NamedTuple):
    xid: str
    node: str
    gpu: str
    at: float
    maybe_a_neighbours: bool

    @property
    def kind(self) -> XidKind:
        return xid_kind(int(self.xid)) if self.xid.isdecimal() else "other"


class OomExit(NamedTuple):
    """A process or container that ran out of memory: of a GPU, or else of host RAM."""

    at: float
    node: str
    gpu: str | None
    pid: str | None
    program: str | None
    certain: bool
    cause: str
    why: str
    advice: str


class Leftover(NamedTuple):
    node: str
    pid: str
    reason: str
    last_seen_at: float


@dataclass(eq=False)
class Run:
    """One execution of a job or pod. A requeued job, or a reused name or ID, has several."""

    owner: Labels
    span: Span  # from its start to the last scrape that had it
    place_label: str  # `node`, or `instance` where the scrape adds no `node`
    nodes: dict[str, RunNode] = field(default_factory=dict)
    began_earlier: float | None = None  # its true start, if that is before the time looked at
    went_on: bool = False  # past the time looked at
    alone: Span = _ALWAYS  # the time in which no other run had this run's labels
    foreign_pids: set[str] = field(default_factory=set)  # orphans of earlier runs
    has_allocations: bool = False
    simulated: bool = False
    growth: list[RunGrowth] = field(default_factory=list)
    sites: dict[str, float] = field(default_factory=dict)  # FILE:LINE, and its growth in bytes
    xids: list[RunXid] = field(default_factory=list)
    oom_exits: list[OomExit] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    wasted_minutes: list[tuple[str, float]] = field(default_factory=list)  # of GPUs, by state

    @property
    def gpus(self) -> list[RunGpu]:
        found = [gpu for node in self.nodes.values() for gpu in node.gpus.values()]
        return sorted(found, key=lambda gpu: (gpu.node, len(gpu.gpu), gpu.gpu, gpu.gpu_uuid))

    @property
    def gpus_given(self) -> int | None:
        given = [sum(bool(gpu.given) for gpu in node.gpus.values()) for node in self.nodes.values()]
        return sum(given) if all(given) else None

    @property
    def gpus_used(self) -> int:
        return sum(gpu.state == "used" for gpu in self.gpus)

    @property
    def gpu_hours(self) -> float | None:
        if self.gpus_given is None or any(gpu.given and not gpu.share for gpu in self.gpus):
            return None
        return sum((gpu.share or 0) * self.nodes[gpu.node].span.seconds for gpu in self.gpus) / 3600

    @property
    def wasted_gpu_hours(self) -> dict[str, float]:
        hours = dict.fromkeys(WASTE_STATES, 0.0)
        for state, minutes in self.wasted_minutes:
            hours[state] = hours.get(state, 0) + minutes / 60
        return {state: count for state, count in hours.items() if count}

    @property
    def held_gpus(self) -> list[RunGpu]:
        """The GPUs on which its peak is known."""
        return [gpu for gpu in self.gpus if gpu.peak_bytes is not None]

    @property
    def fullest(self) -> RunGpu | None:
        return max(self.held_gpus, key=lambda gpu: (gpu.fullness, gpu.peak_bytes), default=None)

    @property
    def peak_bytes(self) -> float | None:
        return max((gpu.peak_bytes or 0.0 for gpu in self.held_gpus), default=None)

    @property
    def peaks_are_known(self) -> bool:
        """Whether the history has the peak of every GPU on which the run had a process."""
        return all(gpu.peak_bytes is not None for gpu in self.gpus if gpu.pids)

    @property
    def host(self) -> RunNode | None:
        """The node where it held the most host RAM."""
        known = [node for node in self.nodes.values() if node.host_peak_bytes is not None]
        return max(known, key=lambda node: node.host_peak_bytes or 0, default=None)

    @property
    def first_oom_exit(self) -> OomExit | None:
        """The first certain one, or else the first probable one."""
        return max(self.oom_exits, key=lambda each: (each.certain, -each.at), default=None)

    @property
    def verdict(self) -> str:
        """The worst that was recorded of its growth."""
        if self.growth:
            return min((growth.verdict for growth in self.growth), key=VERDICTS.index)
        if not self.fullest or not self.peaks_are_known:
            return "unknown"
        return "steady" if self.seen_seconds >= JUDGED_AFTER_SECONDS else "too_short"

    @property
    def gaps(self) -> list[Span]:
        """The times in which one or more of its nodes had no data."""
        return joined([gap for node in self.nodes.values() for gap in node.gaps])

    @property
    def seen_seconds(self) -> float:
        return self.span.seconds - sum(gap.seconds for gap in self.gaps)

    @property
    def is_cut(self) -> bool:
        """Whether --since or --until leaves out a part of it."""
        return self.began_earlier is not None or self.went_on

    @property
    def ending(self) -> str:
        """The run has ended if one node saw it end, and no other node saw it go on."""
        lasting = [node for node in self.nodes.values() if node.span.end > self.span.end - 120]
        return min((node.ending for node in lasting), key=get_args(_Ending).index)

    @property
    def state(self) -> str:
        return self.ending.removesuffix("_in_a_gap")
