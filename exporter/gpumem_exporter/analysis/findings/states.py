"""The state of each process on each of its GPUs."""

from typing import Literal, NamedTuple

from gpumem_exporter.analysis.activity import (
    BARELY_USED_SECONDS,
    IDLE_SECONDS,
    MIN_IDLE_BYTES,
    Activity,
    judge_activity,
)
from gpumem_exporter.model.snapshot import Device, Holding, Process, Snapshot
from gpumem_exporter.model.units import duration

State = Literal["orphaned", "stopped", "idle", "barely_used", "unknown"]

WASTEFUL: tuple[State, ...] = ("orphaned", "stopped", "idle")
_SPARE_CONTEXT_SECONDS = 1  # of work in an hour

# A process on one device: the device's UUID and the PID.
Seat = tuple[str, int]


class ProcessStanding(NamedTuple):
    """One process on one device, judged."""

    device: Device
    process: Process
    holding: Holding
    state: State | None  # None while it may be at work
    # Nothing ran on this context, while the process works on another GPU. JAX and TensorFlow open
    # a context on each GPU that they can see.
    is_spare: bool
    activity: Activity  # of the process, on all its GPUs
    activity_text: str
    idle_seconds: float | None  # if it is idle: since its last sign of life on any GPU
    works_elsewhere: bool = False  # it is idle only on this GPU, which `idle_seconds` is then about

    @property
    def seat(self) -> Seat:
        return self.device.card.uuid, self.holding.pid


def find_standings(snapshot: Snapshot) -> list[list[ProcessStanding]]:
    """Return a list for each of the snapshot's devices, in the order of its holdings."""
    holdings: dict[int, list[Holding]] = {}  # by PID
    for device in snapshot.devices:
        for holding in device.holdings or ():
            holdings.setdefault(holding.pid, []).append(holding)
    activities = {pid: judge_activity(on_all_gpus) for pid, on_all_gpus in holdings.items()}

    def standing(device: Device, holding: Holding) -> ProcessStanding:
        process, (activity, text) = snapshot.processes[holding.pid], activities[holding.pid]
        state = _state(process, activity, device.blind)
        on_all_gpus = holdings[holding.pid]
        may_work = state in (None, "barely_used")
        if may_work and _is_left_behind(holding, on_all_gpus, device, process):
            quiet = holding.quiet_seconds
            text = f"idle here for {duration(quiet)}, while it works on another GPU"
            return ProcessStanding(
                device, process, holding, "idle", False, activity, text, quiet, works_elsewhere=True
            )
        is_spare = not state and len(on_all_gpus) > 1 and _is_spare(holding, on_all_gpus)
        idle = min([each.still_seconds or 0 for each in on_all_gpus]) if state == "idle" else None
        return ProcessStanding(device, process, holding, state, is_spare, activity, text, idle)

    return [[standing(gpu, holding) for holding in gpu.holdings or ()] for gpu in snapshot.devices]


def _state(process: Process, activity: Activity, is_blind: bool) -> State | None:
    # To a blind exporter every owner looks dead. A shell's background job loses its parent too, so
    # that alone makes no orphan.
    reason = None if is_blind else process.orphan_reason
    if reason and (reason != "parent_died" or process.abandoned or activity == "idle"):
        return "orphaned"
    if process.stopped:
        return "stopped"
    return activity if activity in ("idle", "barely_used", "unknown") else None


def _is_left_behind(
    holding: Holding, on_all_gpus: list[Holding], device: Device, process: Process
) -> bool:
    """Return whether a process that works elsewhere keeps much of a GPU that nobody works on.

    A neighbour at work may be using the memory through CUDA IPC. A GPU that a job was given, and
    does not use, has its own finding.
    """
    if len(on_all_gpus) == 1 or (holding.used_bytes or 0) < MIN_IDLE_BYTES:
        return False
    return (
        any((each.active_seconds_1h or 0) >= _SPARE_CONTEXT_SECONDS for each in on_all_gpus)
        and all((each.quiet_seconds or 0) >= IDLE_SECONDS for each in device.holdings or ())
        and not any(given.is_for(process.owner) for given in device.allocations or ())
    )


def _is_spare(holding: Holding, on_all_gpus: list[Holding]) -> bool:
    worked = holding.active_seconds_1h
    if worked is None or worked >= _SPARE_CONTEXT_SECONDS:
        return False
    return any((each.active_seconds_1h or 0) >= BARELY_USED_SECONDS for each in on_all_gpus)
