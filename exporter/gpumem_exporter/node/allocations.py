"""Joins the schedulers' records with the devices, so that no GPU counts twice."""

from collections.abc import Collection

from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.ledger import AllocationSource, Ledger
from gpumem_exporter.model.snapshot import (
    Allocation,
    Device,
    Owner,
    Process,
    Snapshot,
    SourceStatus,
)

_NO_SCHEDULER = "allocations are switched on, but neither Slurm nor a kubelet was found here"
# The MPS server has a context on every GPU that it serves, on behalf of others.
_MPS_SERVER = "nvidia-cuda-mps"


class AllocationTracker:
    """Adds the allocations to a snapshot, and marks the processes that are outside their own."""

    def __init__(self) -> None:
        self.sources: list[AllocationSource] = []  # none while allocations are switched off
        self._pod_owners: dict[str, Owner] = {}  # by the pod's UID

    def update(self, snapshot: Snapshot) -> Snapshot:
        if not self.sources or snapshot.failure:
            return snapshot
        ledgers = [ledger for source in self.sources if (ledger := source.read(snapshot.devices))]
        self._learn_owners(ledgers, snapshot.processes.values())
        fully_known = {key for ledger in ledgers for key in ledger.fully_known}
        devices = []
        for device in snapshot.devices:
            given = _given(device, ledgers)
            device = device._replace(
                allocations=given and tuple(map(self._with_process_labels, given))
            )
            devices.append(_mark_outsiders(device, snapshot, fully_known))
        problem = "; ".join(ledger.problem for ledger in ledgers if ledger.problem)
        seconds = sum(ledger.seconds for ledger in ledgers)
        status = SourceStatus("allocations", seconds, problem if ledgers else _NO_SCHEDULER)
        return snapshot._replace(devices=tuple(devices), sources=(*snapshot.sources, status))

    def _learn_owners(self, ledgers: list[Ledger], processes: Collection[Process]) -> None:
        """Keep the owner of each pod's first GPU process, for the pod's life.

        A pod's spec need not name the user that it runs as, and its labels can be edited.
        """
        seen = {process.info.pod_uid: process.owner for process in processes if process.owner.pod}
        seen |= self._pod_owners
        lists = (allocations for ledger in ledgers for allocations in ledger.given.values())
        pods = {each.pod_uid for allocations in lists for each in allocations if each.pod_uid}
        self._pod_owners = {uid: seen[uid] for uid in pods & seen.keys()}

    def _with_process_labels(self, allocation: Allocation) -> Allocation:
        known = self._pod_owners.get(allocation.pod_uid, allocation.owner)
        owner = allocation.owner._replace(
            user=known.user, workload=known.workload, extra=known.extra
        )
        return allocation._replace(owner=owner)


def _given(device: Device, ledgers: list[Ledger]) -> tuple[Allocation, ...] | None:
    """Return the device's allocations: () if it is free, and None if that is unknown."""
    if device.partitioned or not device.card.uuid:  # the latter was lost before it was read
        return None
    card = device.card
    by_owner: dict[Job, Allocation] = {}
    for ledger in ledgers:
        # Whoever has a whole card has each of its MIG instances.
        of_its_card = ledger.given.get(card.parent_uuid, ()) if card.parent_uuid else ()
        for new in (*ledger.given.get(card.uuid, ()), *of_its_card):
            first = by_owner.get(new.owner.job, new._replace(gpus=0))
            by_owner[new.owner.job] = first._replace(gpus=min(1, first.gpus + new.gpus))
    if not by_owner:
        return () if ledgers and all(card.uuid in ledger.given for ledger in ledgers) else None
    # Owners that were each promised the whole device, as under one DRA claim, split it.
    promised = max(1, sum(allocation.gpus for allocation in by_owner.values()))
    scale = (device.instance.share if device.instance else 1) / promised
    return tuple(each._replace(gpus=each.gpus * scale) for _, each in sorted(by_owner.items()))


def _mark_outsiders(device: Device, snapshot: Snapshot, known: Collection[Job]) -> Device:
    if not device.holdings:
        return device
    given = {allocation.owner.job for allocation in device.allocations or ()}

    def is_outside(process: Process) -> bool:
        key = process.owner.job
        return key in known and key not in given and _acts_for_its_owner(process)

    holdings = (
        held._replace(outside_allocation=True) if is_outside(snapshot.processes[held.pid]) else held
        for held in device.holdings
    )
    return device._replace(holdings=tuple(holdings))


def _acts_for_its_owner(process: Process) -> bool:
    """Whether the process is of the present run. A leftover has the same job ID or pod name."""
    if process.is_certain_orphan or process.owner.command == _MPS_SERVER:
        return False
    if process.owner.pod:
        return not process.ties.pod_name_is_unsafe
    return process.info.job_verified and bool(process.job_running)
