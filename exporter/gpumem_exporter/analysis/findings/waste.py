"""Who wastes how much of a GPU. No card ever counts for more than one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from gpumem_exporter.model.programs import DISPLAY_SERVERS
from gpumem_exporter.model.snapshot import Allocation, Device, Snapshot, Waste, WasteState

from .stalls import waits
from .states import WASTEFUL, ProcessStanding


def is_watched(device: Device, snapshot: Snapshot) -> bool:
    """Return whether we see who is on the device, so that nobody there means nobody."""
    has_sizes = not any(each.name == "process_memory" and each.problem for each in snapshot.sources)
    return device.holdings is not None and not device.blind and has_sizes


def allocation_state(
    allocation: Allocation, on_device: Sequence[ProcessStanding]
) -> WasteState | None:
    """Return how a job wastes a watched device that it was given, or None if it may use it."""
    if own := _processes_of(allocation, on_device):
        return _state_of_all(own)
    present = (each for each in on_device if not each.is_spare)
    # A process of no known job may be this job's: a container that it started, or an MPS server.
    strangers = (each for each in present if not (each.process.owner.job.exists or _displays(each)))
    return "unused" if all(each.state in WASTEFUL for each in strangers) else None


def find_waste(
    device: Device, on_device: Sequence[ProcessStanding], snapshot: Snapshot
) -> list[Waste]:
    """Return who wastes a device. If a scheduler gave it out, only those who got it can."""
    if not device.allocations:
        return list(_split_by_memory(_share_of_card(device, snapshot), on_device))
    if not is_watched(device, snapshot):
        return []
    found = []
    for given in device.allocations:
        if state := allocation_state(given, on_device):
            largest = max(_processes_of(given, on_device), key=_size, default=None)
            found.append(Waste(given.owner, state, given.gpus, largest and largest.process.owner))
    return found


def _split_by_memory(gpus: float, on_device: Sequence[ProcessStanding]) -> Iterator[Waste]:
    owners: dict[tuple[str, ...], list[ProcessStanding]] = defaultdict(list)
    total = 0
    for each in on_device:
        if (size := _size(each)) and not (each.is_spare or _displays(each)):
            owner, total = each.process.owner, total + size
            owners[owner.user, owner.namespace, owner.pod, owner.job_id].append(each)
    for own in owners.values():
        if state := _state_of_all(own):
            largest, share = max(own, key=_size).process.owner, sum(map(_size, own)) / total
            yield Waste(largest._replace(container=""), state, gpus * share, largest)


def _state_of_all(own: Sequence[ProcessStanding]) -> WasteState | None:
    """Return the state of an owner's largest process on a device, unless any may be at work."""
    others = [each.holding for each in own if each.state not in WASTEFUL]
    if not others:
        return cast(WasteState, max(own, key=_size).state)
    return "suspect" if all(holding.spin or waits(holding) for holding in others) else None


def _share_of_card(device: Device, snapshot: Snapshot) -> float:
    """A MIG instance counts for its share of the memory of its card's instances."""
    if not (device.card.is_instance and device.memory):
        return 1
    return device.memory.total / sum(
        each.memory.total
        for each in snapshot.devices
        if each.card.is_instance and each.card.gpu == device.card.gpu and each.memory
    )


def _processes_of(
    allocation: Allocation, on_device: Sequence[ProcessStanding]
) -> list[ProcessStanding]:
    return [
        each for each in on_device if allocation.is_for(each.process.owner) and not each.is_spare
    ]


def _displays(standing: ProcessStanding) -> bool:
    return standing.process.owner.command in DISPLAY_SERVERS


def _size(standing: ProcessStanding) -> int:
    return standing.holding.used_bytes or 0
