"""Reports which Slurm job was given each GPU, without asking the controller."""

import time
from collections.abc import Collection, Sequence

from gpumem_exporter.config import AllocationsConfig
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.ledger import Ledger
from gpumem_exporter.model.snapshot import Allocation, Device, Owner
from gpumem_exporter.model.text import label_value
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.facts import Host

from .conf import SlurmConf
from .grants import Grant, SlurmTasks, read_records
from .numbering import gpu_name
from .steps import SlurmSteps

_LONGEST_PROLOG_SECONDS = 600
_DENIED = "Slurm's allocations need CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, or the Prolog's records"
_UNPLACED = "can't tell which GPUs Slurm means by its numbers; set allocations.slurm_gpus"


class SlurmAllocations:
    """The AllocationSource for Slurm."""

    def __init__(
        self, config: AllocationsConfig, host: Host, steps: SlurmSteps, accounts: Accounts
    ) -> None:
        self._config, self._host, self._steps, self._accounts = config, host, steps, accounts
        self._tasks = SlurmTasks(host, steps.table)
        self._conf = SlurmConf(config, steps, timeout=0.2)
        self._user_names: dict[int, str] = {}

    def read(self, devices: Sequence[Device]) -> Ledger | None:
        if not self._steps.daemons_outside_pods():
            return None
        began = time.monotonic()
        self._conf.refresh()
        try:
            records, problem = read_records(self._config.slurm_records), ""
        except OSError as error:
            records, problem = None, f"can't read the Prolog's records: {error}"
        grants = self._grants(records or {})
        if not (self._config.slurm_gpus or self._conf.setup.gpus.names_gpus):
            why = self._conf.problem or "gres.conf names no GPU of this node"
            return Ledger({}, (), time.monotonic() - began, f"jobs' GPUs are unknown: {why}")
        cards = [device.card for device in devices if not device.partitioned]
        order = self._conf.gpu_order(devices)
        self._name_users({grant.uid for grant in grants.values() if grant and grant.gpus})

        given: dict[str, list[Allocation]] = {}
        fully_known = set()
        for job_id, grant in grants.items():
            if not grant:
                continue
            grant = grant.on_a_node_of(len(order)) if order else grant
            found = [_find(devices, order, *gpu) for gpu in grant.gpus.items()]
            job_cards = set().union(*found)
            for card in job_cards:
                share = self._share(grant, card, len(job_cards), len(order) or len(cards))
                given.setdefault(card.uuid, []).append(self._allocation(grant, share))
            if not all(found):
                problem = problem or _UNPLACED
            elif self._is_whole(grant):
                fully_known.add(Job(job_id=job_id))
        if self._tasks.denied - (records or {}).keys():
            problem = problem or _DENIED
        if not problem and len(fully_known) == len(grants) and self._sees_all(records is not None):
            given = {card.uuid: [] for card in cards} | given
        return Ledger(given, fully_known, time.monotonic() - began, problem)

    def _grants(self, records: dict[str, Grant]) -> dict[str, Grant | None]:
        """Return each job's grant. A record outranks the tasks, since no user can alter it."""
        grants = self._tasks.grants(self._steps.running)
        for job_id in records.keys() & grants.keys():
            from_tasks = grants[job_id]
            grants[job_id] = (
                records[job_id].joined_with(from_tasks) if from_tasks else records[job_id]
            )
        between_steps = {job_id: records[job_id] for job_id in records.keys() - grants.keys()}
        return grants | {
            job_id: record
            for job_id, record in between_steps.items()
            if not self._has_ended(record, records.values())
        }

    def _has_ended(self, record: Grant, records: Collection[Grant]) -> bool:
        """Whether a job that has a record but no step here ended without its Epilog."""
        setup, written = self._conf.setup, record.start_time or 0
        if not setup.has_epilog:
            return True
        if setup.contains_jobs:
            return self._host.wall_time(self._host.uptime()) - written > _LONGEST_PROLOG_SECONDS
        return not setup.gres_types & {"shard", "mps"} and any(
            (other.start_time or 0) > written and other.gpus.keys() & record.gpus.keys()
            for other in records
        )

    def _is_whole(self, grant: Grant) -> bool:
        # On a node with both shards and MPS, Slurm names no GPU to a job that has shards.
        has_shards = grant.shards and "shard" in self._conf.setup.gres_types
        return grant.is_whole and bool(grant.gpus or not has_shards)

    def _sees_all(self, has_records: bool) -> bool:
        """Whether the node knows of all its jobs. By default it learns of one at its first step."""
        setup = self._conf.setup
        shows = setup.contains_jobs or (setup.prolog_at_allocation and has_records)
        return shows and self._steps.all_known and bool(self._steps.slurmd_pid())

    def _share(self, grant: Grant, card: Card, job_gpus: int, all_gpus: int) -> float:
        # A user's shell may set these variables too, so they count only where Slurm would.
        if grant.shards and (shards := self._conf.setup.shards_of(card, all_gpus)):
            return min(1, grant.shards / job_gpus / shards)
        if grant.mps_percent and "mps" in self._conf.setup.gres_types:
            return min(1, grant.mps_percent / 100)
        return 1

    def _name_users(self, uids: Collection[int]) -> None:
        """Look up user names once, so that a directory service's outage changes no series."""
        named = {uid: name for uid, name in self._user_names.items() if name and uid in uids}
        self._user_names = self._accounts.names([uid for uid in uids if uid not in named]) | named

    def _allocation(self, grant: Grant, share: float) -> Allocation:
        job, user = grant.job, self._user_names.get(grant.uid) or str(grant.uid)
        return Allocation(
            Owner(0, user=label_value(user), job_id=job.job_id, job_name=label_value(job.name)),
            share,
            grant.start_time,
            label_value(grant.account),
            label_value(grant.partition),
            job.array_job_id,
            job.array_task_id,
        )


def _find(devices: Sequence[Device], order: Sequence[str], number: str, uuid: str) -> set[Card]:
    """Find a job's GPU. Its number outranks its UUID: scripts often set CUDA_VISIBLE_DEVICES."""
    if not (name := gpu_name(order, number) or uuid):
        return set()
    return {
        device.card
        for device in devices
        if not device.partitioned
        and (device.card.is_called(name) or (device.instance and name in device.instance.uuids))
    }
