"""What a scheduler says of the GPUs that it gave out. Each scheduler has one source of this."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from .jobs import Job
from .snapshot import Allocation, Device


class Ledger(NamedTuple):
    """One scheduler's record of this node."""

    # By the device's UUID. An empty entry is known to be free, and a missing one is unknown.
    # Each `gpus` is a part of that device alone: the tracker scales it to a whole card.
    given: Mapping[str, Sequence[Allocation]]
    # The jobs and pods that have no GPU here beyond those in `given`, which may be none at all.
    # Only their processes can be found outside their allocation.
    fully_known: Collection[Job] = ()
    seconds: float = 0
    problem: str = ""


class AllocationSource(Protocol):
    def read(self, devices: Sequence[Device]) -> Ledger | None:
        """Called for each snapshot, so it never blocks. None if the scheduler is not here."""
