"""What on a node needs a person's attention, and in which order."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from gpumem_exporter.analysis.activity import MIN_IDLE_BYTES
from gpumem_exporter.analysis.findings.leaks import PressingLeaks, would_page
from gpumem_exporter.analysis.fixes import CGROUP_ADVICE, describe, leak_advice
from gpumem_exporter.model.hardware import Memory
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Death,
    Device,
    Fault,
    HolderKind,
    Owner,
    Snapshot,
)
from gpumem_exporter.model.units import duration, size

from .allocations import describe_owner
from .holders import Row, judge, judge_cgroups, judge_groups, judge_host_ram
from .wording import describe_fault

# The most urgent first. An empty string is no concern.
Concern = Literal[
    "lost",
    "hardware fault",
    "leak",  # this and those above it page
    "death",
    "running out",
    "blind",
    "orphaned",
    "stalled",
    "stopped",
    "fault",
    "growing",
    "ran_out_before",
    "unattributed",
    "outside allocation",
    "unused",
    "idle",
    "barely_used",
    "",
]
SEVERE: tuple[Concern, ...] = ("lost", "hardware fault", "leak", "death", "orphaned")

_RANKS: dict[Concern, int] = {concern: rank for rank, concern in enumerate(get_args(Concern))}
_RUNNING_OUT_SECONDS = 86400
_RECENT_DEATH_SECONDS = 3600
_START_UP_SECONDS = 900  # a job may load its data before it opens a GPU


class Holder(NamedTuple):
    """A process, a group of workers, or the memory that no process is charged for."""

    id: str  # unique on the node, and the same from one snapshot to the next
    row: Row
    idle_bytes: int = 0  # of all its job's idle processes, which may each be small

    @property
    def kind(self) -> HolderKind:
        return self.row.kind

    @property
    def name(self) -> str:
        if self.is_process or self.row.group_name:
            return self.row.program or "unknown program"
        return "Processes past the limit"

    @property
    def is_process(self) -> bool:
        return self.kind in ("gpu", "host") and self.row.holding.pid != OTHER_PID

    @property
    def whose(self) -> str:
        pid = f"PID {self.row.pid}" if self.is_process else ""
        return _joined(pid, self.row.process.owner.user, self.row.belongs_to)

    @property
    def concern(self) -> Concern:
        verdict, left, holding = self.row.verdict, self.row.seconds_left, self.row.holding
        if leak := self.row.leak:
            return "leak" if would_page(leak) else "running out"
        if verdict == "growing":
            return "running out" if left is not None and left < _RUNNING_OUT_SECONDS else verdict
        if verdict in ("orphaned", "stalled", "stopped", "ran_out_before"):
            return verdict
        if holding.outside_allocation:
            return "outside allocation"
        held = max(holding.used_bytes or 0, self.idle_bytes)
        if verdict in ("idle", "barely_used") and held >= MIN_IDLE_BYTES:
            return verdict
        return ""

    @property
    def urgency(self) -> tuple[float, ...]:
        """A sort key that puts the most urgent holder first."""
        held, left = self.row.holding.used_bytes or 0, self.row.seconds_left
        if self.row.verdict == "growing":
            held = held.bit_length()  # or workers that grow together would keep swapping places
        return _RANKS[self.concern], math.inf if left is None else left, -held, self.row.holding.pid

    @property
    def kept_by(self) -> list[str]:
        """A phrase for each variable that keeps the memory that grows."""
        return [describe(retainer) for retainer in self.row.holding.leaking_retainers]

    @property
    def leak_remedy(self) -> str:
        """What to change in a process that grows. Empty for any other holder."""
        if self.row.leak and self.row.leak.grows_in:
            return CGROUP_ADVICE[self.row.leak.grows_in]
        if self.row.verdict != "growing" or not self.is_process:
            return ""
        holding = self.row.holding
        retainers, sites = holding.leaking_retainers, holding.leaking_sites
        remedy = leak_advice(retainers, sites, holding.grows_outside_pools)
        if self.kind == "gpu" and not (holding.pools or retainers or sites):
            remedy += " With gpumem-exporter's probe in a Python program, its leak is named here."
        return remedy


class Space(NamedTuple):
    """One memory and its holders: a GPU's, a MIG instance's, or the node's RAM."""

    id: str
    name: str
    memory: Memory | None
    holders: list[Holder]  # the most urgent first
    device: Device | None = None
    note: str = ""
    faults: Sequence[Fault] = ()  # newest first
    deaths: Sequence[Death] = ()  # its out-of-memory exits of the last hour, newest first

    @property
    def is_unused(self) -> bool:
        allocations = (self.device and self.device.allocations) or ()
        return any(given.unused for given in allocations)


class Issue(NamedTuple):
    """One line in the list of what needs attention."""

    urgency: tuple[float, ...]
    id: str
    concern: Concern
    place: str
    what: str
    who: str = ""
    space_id: str = ""  # empty for out-of-memory exits
    holder_id: str = ""


def find_spaces(snapshot: Snapshot, now: float) -> list[Space]:
    """Return the node's memories, as they are at the Unix time `now`."""
    gpus, leaks = judge(snapshot), PressingLeaks(snapshot)
    deaths = _last_hours_deaths(snapshot, now)
    idle_bytes: Counter[tuple[str, ...]] = Counter()
    for row in (row for gpu in gpus for row in gpu.rows if row.verdict == "idle"):
        idle_bytes[row.process.owner.worker_group] += row.holding.used_bytes or 0
    spaces = []
    instances: Counter[int] = Counter()  # MIG instances follow their GPU, and share its index
    for device, rows, note, faults in gpus:
        index = device.card.gpu
        name = f"GPU {index} instance {instances[index]}" if instances[index] else f"GPU {index}"
        instances[index] += 1
        space_id = name.lower().replace(" ", "-")
        groups = [row for row, _ in judge_groups(device, leaks)]
        holders = _holders(space_id, rows + groups, idle_bytes)
        own = [death for death in deaths if death.card and death.card.uuid == device.card.uuid]
        spaces.append(Space(space_id, name, device.memory, holders, device, note, faults, own))
    if rows := judge_cgroups(snapshot) + judge_host_ram(snapshot):
        ram = snapshot.host_memory
        memory = ram and Memory(ram.total, ram.total - ram.available, ram.available)
        holders = _holders("host-ram", rows, idle_bytes)
        own = [death for death in deaths if not death.card]
        spaces.append(Space("host-ram", "Host RAM", memory, holders, deaths=own))
    return spaces


def _holders(space_id: str, rows: list[Row], idle_bytes: Counter[tuple[str, ...]]) -> list[Holder]:
    holders = []
    for row in rows:
        suffix = f"{row.kind}-{row.holding.pid}" if row.group_name else f"pid-{row.pid}"
        holder_id = f"{space_id}-{'unattributed' if row.kind == 'device' else suffix}"
        idle = idle_bytes[row.process.owner.worker_group] if row.verdict == "idle" else 0
        holders.append(Holder(holder_id, row, idle))
    return sorted(holders, key=lambda holder: holder.urgency)


def find_issues(snapshot: Snapshot, spaces: list[Space], now: float) -> list[Issue]:
    """Return what needs attention at the Unix time `now`, the most urgent first."""
    issues = [*_stall_issues(spaces), *_unused_issues(spaces), *_death_issues(snapshot, now)]
    for space in spaces:
        issues += [*_device_issues(space), *_fault_issues(space), *_holder_issues(space)]
    return sorted(issues)


def _holder_issues(space: Space) -> Iterator[Issue]:
    """Yield one issue for all the workers of a program, which would crowd out everything else."""
    groups: dict[tuple[str, ...], list[Holder]] = {}
    for holder in space.holders:
        if holder.concern not in ("", "stalled"):
            user, job = holder.row.process.owner.user, holder.row.belongs_to
            groups.setdefault((holder.concern, holder.name, user, job), []).append(holder)
    for first, *others in groups.values():
        more = f"and {len(others)} more like it" if others else ""
        who = _joined(first.name, size(first.row.holding.used_bytes), first.whose, more)
        issue_id, what = f"{first.id}-attention", first.row.detail
        yield Issue(
            first.urgency, issue_id, first.concern, space.name, what, who, space.id, first.id
        )


def _stall_issues(spaces: list[Space]) -> Iterator[Issue]:
    """A stalled job has one issue, however many GPUs it has."""
    jobs: dict[tuple[str, str], list[tuple[Space, Holder]]] = {}
    for space in spaces:
        for holder in (each for each in space.holders if each.concern == "stalled"):
            job = (holder.row.process.owner.user, holder.row.belongs_to)
            jobs.setdefault(job, []).append((space, holder))
    for (space, first), *others in jobs.values():
        places = dict.fromkeys(other.name for other, _ in others if other is not space)
        who = _joined(first.name, first.whose, f"also {', '.join(places)}" if places else "")
        issue_id, what = f"{first.id}-attention", first.row.detail
        yield Issue(first.urgency, issue_id, "stalled", space.name, what, who, space.id, first.id)


def _device_issues(space: Space) -> Iterator[Issue]:
    def issue(concern: Concern, what: str) -> Issue:
        issue_id = f"{space.id}-attention"
        return Issue((_RANKS[concern],), issue_id, concern, space.name, what, space_id=space.id)

    if not (device := space.device):
        return
    if not device.up:
        yield issue("lost", "lost: the driver can't reach it")
    elif device.has_unseen_holders:
        yield issue("blind", "blind: its holders can't be seen from here")
    elif device.much_unattributed:
        yield issue("unattributed", f"{size(device.unattributed_bytes)} is charged to no process")


def _fault_issues(space: Space) -> Iterator[Issue]:
    """A GPU's Xids share one issue, which names the worst. A lost GPU's own issue says enough."""
    if not (space.faults and space.device and space.device.up):
        return
    fault = next((each for each in space.faults if each.kind == "hardware"), space.faults[0])
    concern: Concern = "hardware fault" if fault.kind == "hardware" else "fault"
    more = f"and {len(space.faults) - 1} more in the last hour" if space.faults[1:] else ""
    who = _joined(describe_owner(fault.owner) if fault.owner else "", more)
    issue_id, what = f"{space.id}-xid-attention", describe_fault(fault)
    yield Issue((_RANKS[concern],), issue_id, concern, space.name, what, who, space.id)


def _unused_issues(spaces: list[Space]) -> Iterator[Issue]:
    """A job has one issue, however many of its GPUs it leaves unused."""
    allocations = [
        (space, given)
        for space in spaces
        if space.device
        for given in space.device.allocations or ()
    ]
    gpu_counts = Counter(given.owner.job for _, given in allocations)
    unused: dict[Owner, list[tuple[Space, float]]] = {}
    for space, given in allocations:
        noted = (holder.row.process.owner.job for holder in space.holders if holder.concern)
        is_said = given.unused == "idle" and given.owner.job in noted
        if (seconds := given.unused_seconds or 0) >= _START_UP_SECONDS and not is_said:
            unused.setdefault(given.owner, []).append((space, seconds))
    for number, (owner, places) in enumerate(unused.items()):
        first, *others = (space for space, _ in places)
        count, least = gpu_counts[owner.job], min(seconds for _, seconds in places)
        which = f"{len(places)} of its {count} GPUs here" if count > 1 else "its GPU"
        also = f"also {', '.join(space.name for space in others)}" if others else ""
        yield Issue(
            (_RANKS["unused"], -len(others)),
            f"{first.id}-unused-{number}",
            "unused",
            first.name,
            f"unused for {duration(least)}: {which}",
            _joined(describe_owner(owner), also),
            first.id,
        )


def _last_hours_deaths(snapshot: Snapshot, now: float) -> list[Death]:
    oldest = now - _RECENT_DEATH_SECONDS / snapshot.speed
    return [death for death in reversed(snapshot.deaths) if death.time > oldest]


def _death_issues(snapshot: Snapshot, now: float) -> Iterator[Issue]:
    """All recent out-of-memory exits share one issue, which names the latest."""
    if deaths := _last_hours_deaths(snapshot, now):
        death, *others = deaths
        age = duration((now - death.time) * snapshot.speed)
        what = f"{'' if death.certain else 'probably '}ran out of {death.memory} {age} ago"
        more = f"and {len(others)} more in the last hour" if others else ""
        who = _joined(death.name, f"PID {death.owner.pid}", death.owner.user, more)
        place = f"GPU {death.card.gpu}" if death.card else "Host RAM"
        yield Issue((_RANKS["death"],), "deaths-attention", "death", place, what, who)


def _joined(*facts: str) -> str:
    return " · ".join(filter(None, facts))
