"""What to make of each holder. The table, the page, the JSON and `check` all read these."""

from typing import Literal, NamedTuple

from gpumem_exporter.model import OTHER_PID, Device, Holding, OrphanReason, Process, Snapshot
from gpumem_exporter.views.advice import find_openers, free_command
from gpumem_exporter.views.units import duration, size

Verdict = Literal[
    "orphaned", "stopped", "growing", "idle", "levelled_off", "active", "quiet", "unknown"
]

SIMULATED_NOTICE = "SIMULATED: this is the demo's node. No GPU, process or user here is real."
_IDLE_SECONDS = 3600
_ACTIVE_SECONDS = 120
_ORPHANS: dict[OrphanReason, str] = {
    "owner_dead": "owner is dead",
    "zombie": "zombie",
    "pod_deleted": "its pod was deleted",
    "job_ended": "its job has ended",
    "parent_died": "its parent died",
}


class Row(NamedTuple):
    process: Process
    holding: Holding
    verdict: Verdict
    detail: str
    seconds_left: float | None
    free_command: str

    @property
    def pid(self) -> str:
        return "other" if self.holding.pid == OTHER_PID else str(self.holding.pid)

    @property
    def belongs_to(self) -> str:
        owner, info = self.process.owner, self.process.info
        if owner.job_id:
            return f"job {owner.job_id}" + (owner.job_name and f" ({owner.job_name})")
        if owner.pod or info.pod_uid:
            return f"pod {owner.namespace}/{owner.pod}" if owner.pod else f"pod {info.pod_uid}"
        if info.container_id:
            return f"container {info.container_id[:12]}"
        return info.systemd_unit


class Gpu(NamedTuple):
    device: Device
    rows: list[Row]  # largest first
    note: str

    @property
    def title(self) -> str:
        card = self.device.card
        return f"GPU {card.gpu} {card.model}".strip()

    @property
    def usage(self) -> str:
        if not (memory := self.device.memory):
            return ""
        return f"{size(memory.used)} of {size(memory.total)} used, {size(memory.free)} free"

    def share(self, row: Row) -> float | None:
        memory, used = self.device.memory, row.holding.used_bytes
        return min(1, used / memory.total) if memory and memory.total and used is not None else None


def judge(snapshot: Snapshot) -> list[Gpu]:
    everywhere: dict[int, list[Holding]] = {}
    for device in snapshot.devices:
        for holding in device.holdings or ():
            everywhere.setdefault(holding.pid, []).append(holding)
    gpus = []
    for device in snapshot.devices:
        holdings = sorted(device.holdings or (), key=lambda holding: -(holding.used_bytes or 0))
        growth = sum(holding.growth_bytes_per_second or 0 for holding in holdings)
        rows = []
        for holding in holdings:
            process = snapshot.processes[holding.pid]
            growing = device.memory and growth and holding.trend == "growing"
            left = device.memory.free / growth if growing and device.memory else None
            verdict, detail = _verdict(process, holding, everywhere[holding.pid], left)
            advice = free_command(process, device.card)
            rows.append(Row(process, holding, verdict, detail, left, advice))
        gpus.append(Gpu(device, rows, _note(device)))
    return gpus


def _verdict(
    process: Process, holding: Holding, everywhere: list[Holding], left: float | None
) -> tuple[Verdict, str]:
    reason = process.orphan_reason
    if reason and reason != "parent_died":
        holders = " ".join(map(str, process.holder_pids))
        return "orphaned", f"orphan: {_ORPHANS[reason]}" + (holders and f", kept by {holders}")
    if process.stopped:
        return "stopped", "stopped"
    if holding.trend == "growing":
        rate = size((holding.growth_bytes_per_second or 0) * 3600)
        until = "" if left is None else f", full in {duration(left)}"
        return "growing", f"growing {rate}/h{until}"
    verdict, detail = _activity(everywhere)
    if reason:  # nohup looks the same, so it takes idleness too to make an orphan
        return "orphaned" if verdict == "idle" else verdict, f"{detail}, {_ORPHANS[reason]}"
    if holding.trend == "levelled_off" and verdict != "idle":
        return "levelled_off", "grew, then levelled off"
    return verdict, detail


def _activity(everywhere: list[Holding]) -> tuple[Verdict, str]:
    """Over all its GPUs: a rank's side context is not idle while the rank works elsewhere."""
    known = [each for each in everywhere if each.quiet_seconds is not None]
    if any(each.seen_active and (each.quiet_seconds or 0) < _ACTIVE_SECONDS for each in known):
        return "active", "active"
    if len(known) < len(everywhere):
        return "unknown", "activity unknown"
    quiet = min(each.quiet_seconds or 0 for each in known)
    if quiet >= _IDLE_SECONDS:
        return "idle", f"idle for {duration(quiet)}"
    return "quiet", f"quiet for {duration(quiet)}" if quiet >= 15 else "quiet just now"


def _note(device: Device) -> str:
    if not device.up:
        return "Lost: the driver can't reach this GPU. Look for Xid errors in dmesg."
    if device.partitioned:
        return "Split by MIG: its instances follow."
    if device.holdings is None:
        return "The driver did not list its processes."
    if device.blind:
        return "Blind: its holders can't be seen from here. Run in the host's PID namespace."
    if device.unexplained:
        suspects = " ".join(map(str, device.suspect_pids))
        lead = f"Open in PID {suspects}." if suspects else f"Try: {find_openers(device.card)}"
        return f"{size(device.unattributed_bytes)} is charged to no process. {lead}"
    return "" if device.holdings else "No process holds memory."


def notices(snapshot: Snapshot) -> list[str]:
    """What a reader must know before trusting the table."""
    found = [f"Warning: {source.problem}" for source in snapshot.sources if source.problem]
    if not snapshot.devices and not snapshot.failure:
        found.append("The driver lists no GPU.")
    return [SIMULATED_NOTICE] * snapshot.simulated + found
