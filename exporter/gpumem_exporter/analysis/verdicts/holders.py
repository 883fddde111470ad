"""A verdict and advice for each holder of memory, which every view and `check` share."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpumem_exporter.analysis.findings.leaks import PressingLeaks
from gpumem_exporter.analysis.findings.stalls import Sign, Stall
from gpumem_exporter.analysis.findings.states import ProcessStanding, State, find_standings
from gpumem_exporter.analysis.fixes import CGROUP_NAMES, name_of, place
from gpumem_exporter.model.growth import Outlook, Recurrence
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Device,
    Fault,
    HolderKind,
    Holding,
    Leak,
    OrphanReason,
    Owner,
    Process,
    Snapshot,
    short_container_id,
)
from gpumem_exporter.model.units import duration, size

from .advice import FOR_A_WAITING_RANK, Advice, Adviser, advise, advise_for_cgroup, find_openers
from .wording import OUTSIDE_POOLS, describe_again, describe_earlier, describe_tenants, ordinal

Verdict = Literal[
    "orphaned",
    "stopped",
    "stalled",
    "growing",
    "ran_out_before",
    "idle",
    "barely_used",
    "unused",
    "levelled_off",
    "active",
    "quiet",
    "unknown",
]

_LEVELLED_OFF: tuple[Verdict, str] = "levelled_off", "grew, then levelled off"
_WORKERS_ADVICE = Advice(hint="Their number grows. Look for what starts them and never ends them.")
_UNATTRIBUTED_ADVICE = Advice(hint="No process is charged for it. Look at who has the GPU open.")
_ORPHANS: dict[OrphanReason, str] = {
    "owner_dead": "owner is dead",
    "zombie": "zombie",
    "pod_deleted": "its pod was deleted",
    "job_ended": "its job has ended",
    "container_gone": "its container is gone",
    "parent_died": "its parent died",
}


class Row(NamedTuple):
    """One holder in one memory, judged: a process, unless `kind` says that it is a group."""

    process: Process
    holding: Holding
    verdict: Verdict
    detail: str  # the verdict in words
    advice: Advice
    # The verdict is the first of these that holds, and more than one may.
    state: State | None = None
    stall: Stall | None = None
    leak: Leak | None = None
    kind: HolderKind = "gpu"
    group_name: str = ""  # such as "3 workers"; `process` is then any one of the group

    @property
    def free_command(self) -> str:
        return self.advice.command

    @property
    def seconds_left(self) -> float | None:
        if self.leak:
            return self.leak.seconds_left
        return self.holding.outlook.seconds_left if self.holding.outlook else None

    @property
    def pid(self) -> str:
        if self.kind == "cgroup":
            return "all"
        return "other" if self.holding.pid == OTHER_PID else str(self.holding.pid)

    @property
    def belongs_to(self) -> str:
        owner, info = self.process.owner, self.process.info
        if owner.job_id:  # also inside a pod, since the batch job is the narrower of the two
            return Job(job_id=owner.job_id).describe(owner.job_name)
        if owner.pod or info.pod_uid:
            return owner.job.describe() or f"pod {info.pod_uid}"
        if info.container_id:
            return f"container {short_container_id(info.container_id)}"
        return info.systemd_unit

    @property
    def program(self) -> str:
        return self.group_name or self.process.name

    @property
    def whereabouts(self) -> str:
        container, inside = self.process.owner.container, self.process.container_pid
        facts = (container and f"container {container}", f"PID {inside} inside" if inside else "")
        return ", ".join(filter(None, (self.belongs_to, *facts)))


class Gpu(NamedTuple):
    """One GPU or MIG instance, judged."""

    device: Device
    rows: list[Row]  # largest first
    note: str
    faults: list[Fault]  # its Xids of the last hour, newest first


def judge(snapshot: Snapshot) -> list[Gpu]:
    """Judge each device and the processes on it."""
    standings = find_standings(snapshot)
    adviser, leaks = Adviser(snapshot, standings), PressingLeaks(snapshot)
    gpus = []
    for device, on_device in zip(snapshot.devices, standings, strict=True):
        rows = _largest_first([_process_row(each, adviser, leaks) for each in on_device])
        notes = [_note(device), *(note for _, note in judge_groups(device, leaks))]
        faults = _faults_of(device.card, snapshot)
        gpus.append(Gpu(device, rows, " ".join(filter(None, notes)), faults))
    return gpus


def _process_row(standing: ProcessStanding, adviser: Adviser, leaks: PressingLeaks) -> Row:
    process, holding, card = standing.process, standing.holding, standing.device.card
    stall, leak = adviser.stalls.get(standing.seat), leaks.of("gpu", card, process.owner)
    verdict, detail = _verdict(standing, stall, leak)
    advice = adviser.advise(process, card, standing.works_elsewhere)
    if advice is FOR_A_WAITING_RANK:
        detail += ", while its job is busy: it may be a rank that waits"
    if holding.outside_allocation:
        detail += ", outside its allocation"
    return Row(process, holding, verdict, detail, advice, standing.state, stall, leak)


def judge_groups(device: Device, leaks: PressingLeaks) -> Iterator[tuple[Row, str]]:
    """Yield a row and a note for workers that pile up, and for unattributed memory that grows."""
    for owner, count, outlook in device.workers:
        leak = leaks.of("workers", device.card, owner)
        if growth := _describe_growth(outlook, leak):
            holding = Holding(owner.pid, outlook.held_bytes, outlook=outlook)
            row = Row(Process(owner), holding, "growing", growth, _WORKERS_ADVICE, leak=leak)
            note = f"Workers pile up: {count} processes of {owner.pod or owner.user} ({growth})."
            yield row._replace(kind="workers", group_name=f"{count} workers"), note
    nobody, uncharged = Owner(OTHER_PID), device.uncharged
    leak = leaks.of("device", device.card, nobody)
    if growth := _describe_growth(uncharged, leak):
        held = uncharged.held_bytes if uncharged else leak and leak.tenant.used_bytes
        holding = Holding(OTHER_PID, held, outlook=uncharged)
        row = Row(Process(nobody), holding, "growing", growth, _UNATTRIBUTED_ADVICE, leak=leak)
        note = f"Memory of no known process grows ({growth})."
        yield row._replace(kind="device", group_name="Unattributed memory"), note


def judge_host_ram(snapshot: Snapshot) -> list[Row]:
    """Judge the processes whose host RAM grows, and the watched processes that use no GPU."""
    on_gpus = {holding.pid for device in snapshot.devices for holding in device.holdings or ()}
    rows, leaks = [], PressingLeaks(snapshot)
    for pid, process in snapshot.processes.items():
        leak = leaks.of("host", None, process.owner)
        verdict, detail = _host_ram_verdict(process, leak)
        if verdict in ("growing", "ran_out_before") or pid not in on_gpus:
            holding = Holding(pid, process.host_memory_bytes, outlook=process.host_outlook)
            advice = advise(process, None, snapshot.location)
            rows.append(Row(process, holding, verdict, detail, advice, leak=leak, kind="host"))
    return _largest_first(rows)


def judge_cgroups(snapshot: Snapshot) -> list[Row]:
    """Judge the jobs and containers whose RAM grows by more than their GPU processes explain."""
    rows, leaks = [], PressingLeaks(snapshot)
    for cgroup in snapshot.cgroups:
        leak = leaks.of("cgroup", None, cgroup.owner)
        process = snapshot.processes.get(cgroup.owner.pid)
        if process and (detail := _describe_growth(cgroup.outlook, leak)):
            if part := leak.grows_in if leak else cgroup.grows_in:
                detail += f", in {CGROUP_NAMES[part]}"
            if process.host_limit_bytes:
                detail += f"; limit {size(process.host_limit_bytes)}"
            holding = Holding(cgroup.owner.pid, cgroup.held_bytes, outlook=cgroup.outlook)
            advice = advise_for_cgroup(process, snapshot.location)
            row = Row(process._replace(container_pid=None), holding, "growing", detail, advice)
            name = "whole job" if process.owner.job_id else "whole container"
            rows.append(row._replace(leak=leak, kind="cgroup", group_name=name))
    return _largest_first(rows)


def _faults_of(card: Card, snapshot: Snapshot) -> list[Fault]:
    """Return a GPU's faults. The driver reports an Xid for a whole GPU, not for a MIG instance."""
    if card.is_instance:
        return []
    return [fault for fault in reversed(snapshot.faults) if fault.xid.gpu == card.gpu]


def _largest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -(row.holding.used_bytes or 0))


def _has_levelled_off(outlook: Outlook | None) -> bool:
    return outlook is not None and outlook.finding.trend == "levelled_off"


def _describe_growth(outlook: Outlook | None, leak: Leak | None) -> str:
    """Return the rate and the time left of a holder that grows or leaks, or else ""."""
    if leak:
        return _describe_leak(leak, is_growing=bool(outlook and outlook.is_growing))
    if not (outlook and outlook.is_growing):
        return ""
    finding, left = outlook.finding, outlook.seconds_left
    growing = f"growing {size(finding.bytes_per_second * 3600)}/h"
    if finding.stairs:
        growing += f" in {finding.stairs} steps of {size(finding.stair_bytes)}"
    return growing if left is None else f"{growing}, {_full_in(left, outlook.spike_bytes)}"


def _describe_leak(leak: Leak, is_growing: bool) -> str:
    rate = f"{size(leak.bytes_per_second * 3600)}/h"
    if leak.is_at_limit:
        again = describe_again(leak.recurrence)
        return f"leak: out of memory, after growing {rate}" + (again and f"; {again}")
    lead = "leak:" if is_growing else "leak, paused: it was"
    words = f"{lead} growing {rate}, {_full_in(leak.seconds_left, leak.spike_bytes)}"
    if leak.recurrence:
        words += f", for the {ordinal(leak.recurrence.times + 1)} time"
    return words


def _full_in(seconds: float, spike_bytes: float) -> str:
    spike = f" if it peaks {size(spike_bytes)} higher again" if spike_bytes else ""
    return f"full in {duration(seconds)}{spike}"


def _ran_out_before(recurrence: Recurrence, memory: str) -> tuple[Verdict, str]:
    return "ran_out_before", f"its workload ran out of {memory} {describe_earlier(recurrence)}"


def _host_ram_verdict(process: Process, leak: Leak | None) -> tuple[Verdict, str]:
    outlook, limit = process.host_outlook, process.host_limit_bytes
    if growth := _describe_growth(outlook, leak):
        return "growing", growth + (f", limit {size(limit)}" if limit else "")
    if process.ran_out_of_ram:
        return _ran_out_before(process.ran_out_of_ram, "RAM")
    return _LEVELLED_OFF if _has_levelled_off(outlook) else ("unknown", "no growth seen")


def _verdict(
    standing: ProcessStanding, stall: Stall | None, leak: Leak | None
) -> tuple[Verdict, str]:
    """Return the first finding that holds, and words for all that do."""
    process, holding, state = standing.process, standing.holding, standing.state
    reason = process.orphan_reason
    found: list[tuple[Verdict, str]] = []
    if state == "orphaned" and reason:
        found.append(("orphaned", _describe_orphan(standing, reason)))
    if state == "stopped":
        found.append(("stopped", "stopped"))
    if stall and not standing.is_spare:
        found.append(("stalled", _describe_stall(stall)))
    if growth := _describe_growth(holding.outlook, leak):
        if holding.leaking_retainers:
            growth += f", kept by {name_of(holding.leaking_retainers[0])}"
        if holding.leaking_sites:
            growth += f", at {place(holding.leaking_sites[0])}"
        outside = f", {OUTSIDE_POOLS}" if holding.grows_outside_pools else ""
        found.append(("growing", growth + outside))
    if state in ("idle", "barely_used"):
        found.append((state, standing.activity_text))
    if process.ran_out_of_gpu and not leak and not standing.is_spare:
        found.append(_ran_out_before(process.ran_out_of_gpu, "memory"))
    if standing.is_spare:
        found.append(("unused", "unused: it works on another GPU"))
    if not found and _has_levelled_off(holding.outlook):
        found.append(_LEVELLED_OFF)
    found = found or [(standing.activity, standing.activity_text)]
    detail = "; ".join(words for _, words in found)
    if reason and state not in ("orphaned", "stopped"):
        detail += f", {_ORPHANS[reason]}"
    return found[0][0], detail


def _describe_orphan(standing: ProcessStanding, reason: OrphanReason) -> str:
    if reason == "parent_died" and not standing.process.abandoned:
        return f"{standing.activity_text}, {_ORPHANS[reason]}"
    keepers = " ".join(map(str, standing.process.keeper_pids))
    return f"orphan: {_ORPHANS[reason]}" + (keepers and f", kept by {keepers}")


def _describe_stall(stall: Stall) -> str:
    lead = "stalled" if stall.sign == Sign.POWER_FELL else "may have stalled"
    return f"{lead}: it {'spins on little power' if stall.spins else 'waits while its job spins'}"


def _note(device: Device) -> str:
    if loss := device.loss:
        after = f" after Xid {', '.join(map(str, loss.xids))}" if loss.xids else ""
        return f"Lost{after}: the driver can't reach this GPU. {describe_tenants(loss.tenants)}"
    if not device.up:
        return "Lost: the driver can't reach this GPU. Look for Xid errors in dmesg."
    if device.partitioned:
        return "Split by MIG: its instances follow."
    if device.holdings is None:
        return "The driver did not list its processes."
    if device.blind:
        return "Blind: its holders can't be seen from here. Run in the host's PID namespace."
    if device.much_unattributed:
        suspects = " ".join(map(str, device.suspect_pids))
        lead = f"Open in PID {suspects}." if suspects else f"Try: {find_openers(device.card)}"
        return f"{size(device.unattributed_bytes)} is charged to no process. {lead}"
    return "" if device.holdings else "No process holds memory."
