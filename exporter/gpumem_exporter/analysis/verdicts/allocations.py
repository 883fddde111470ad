"""Whether a job uses the GPU that it was given."""

from gpumem_exporter.model.snapshot import Allocation, Device, Owner, Snapshot
from gpumem_exporter.model.units import duration

_SHOWN_OWNERS = 4


def is_used(allocation: Allocation, device: Device, snapshot: Snapshot) -> bool | None:
    """Return whether the job has more than a spare context on the device, or None if unknown."""
    if allocation.unused == "unused":
        return False
    if device.holdings is None:
        return None
    owners = [snapshot.processes[holding.pid].owner for holding in device.holdings]
    if any(allocation.is_for(owner) for owner in owners):
        return True
    # A process with no known job may still belong to this one, as in a Docker container.
    return None if device.blind or not all(owner.job.exists for owner in owners) else False


def describe_allocations(device: Device, snapshot: Snapshot) -> str:
    """Return a sentence that says who was given the device, or "" if that is unknown."""
    if not device.allocations:
        return "" if device.allocations is None else "Given to no job or pod."
    shown = [_describe(given, device, snapshot) for given in device.allocations[:_SHOWN_OWNERS]]
    more = len(device.allocations) - len(shown)
    return f"Given to {'; '.join(shown)}" + (f"; and {more} more." if more else ".")


def _describe(allocation: Allocation, device: Device, snapshot: Snapshot) -> str:
    facts = [describe_owner(allocation.owner)]
    if allocation.gpus < 1:
        facts.append(f"{allocation.gpus:.0%} of the card")
    if allocation.unused == "idle":
        facts.append("idle")
    elif allocation.unused and allocation.unused_seconds:
        facts.append(f"unused for {duration(allocation.unused_seconds)}")
    elif is_used(allocation, device, snapshot) is False:
        facts.append("unused")
    return ", ".join(facts)


def describe_owner(owner: Owner) -> str:
    job = owner.job.describe(owner.job_name)
    return " of ".join(filter(None, (job, owner.user)))
