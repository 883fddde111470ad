"""Which ranks spin or wait, and whether their job has stalled as far as one node can tell.

A rank that waits for a lost peer spins in a kernel, so its GPU reads busy on little power. Healthy
small programs can look the same, so a stall takes one of the signs that docs/alerts.md describes.
alerts/stalls.rules.yaml looks for the same signs across all the nodes of a job.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec

from gpumem_exporter.analysis.activity import judge_activity
from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.programs import is_notebook
from gpumem_exporter.model.snapshot import Holding, Owner, Process, Snapshot, Spin

from .load import FlatLoad
from .states import ProcessStanding, Seat

STALL_POWER_RATIO = 0.3  # the default of the rules' stall_power_ratio, which the views go by
SPIN_MEMORY_SECONDS = 3600  # a spin's signs outlast a gap this long

_WAITING_SECONDS = 0.25  # of activity in ten minutes; a sign of life adds only a millisecond
_OWN_WORK_SECONDS = 1800  # with less, the power that fell may have been an earlier job's
_LONG_SPIN_SECONDS = 45 * 60  # with the ten minutes that make a spin, about an hour
_LONGEST_STEP_SECONDS = 120  # a longer gap between snapshots does not count as spinning
_SIMILAR_SIZE = 0.25


class Sign(IntEnum):
    """The evidence for a stall, the weakest first."""

    LONG_SPIN = 1
    ONE_WAITS = 2
    POWER_FELL = 3


class Stall(NamedTuple):
    """One rank of a stalled job, on one device."""

    sign: Sign
    spins: bool  # otherwise it waits


class SpinHistory(msgspec.Struct):
    """What is remembered of one process's spinning on one device."""

    seen_at: float
    spin: Spin
    seconds: float = 0  # without a break

    def add(self, load: FlatLoad, holding: Holding, now: float) -> Spin:
        # At half or twice the power, it is doing something else, and has to show the signs again.
        if not self.spin.power_ratio / 2 <= load.power_ratio <= self.spin.power_ratio * 2:
            self.spin, self.seconds = Spin(load.power_ratio), 0
        self.seconds += min(now - self.seen_at, _LONGEST_STEP_SECONDS)
        self.seen_at = now
        if not load.is_saturated:
            return Spin(load.power_ratio)
        worked = max(holding.active_seconds or 0, holding.active_seconds_1h or 0)
        self.spin = self.spin._replace(
            power_fell=self.spin.power_fell or (load.power_fell and worked >= _OWN_WORK_SECONDS),
            is_long=self.spin.is_long or self.seconds >= _LONG_SPIN_SECONDS,
        )
        return self.spin._replace(power_ratio=load.power_ratio)


def job_across_nodes(owner: Owner, snapshot: Snapshot) -> str:
    """Name the owner's batch job or workload, or else its pod or user on this node."""
    if owner.job_id:
        return f"{owner.user}/{owner.namespace}/{owner.workload}/{owner.job_id}"
    if owner.workload:
        return f"/{owner.namespace}/{owner.workload}/"
    node = snapshot.devices[0].card.uuid or snapshot.location.node
    return f"{owner.user}/{node}/{owner.namespace}/{owner.pod}"


def waits(holding: Holding) -> bool:
    return holding.active_seconds_10m is not None and holding.active_seconds_10m <= _WAITING_SECONDS


def find_spinners(
    on_flat_gpu: Sequence[ProcessStanding], snapshot: Snapshot
) -> list[ProcessStanding]:
    """Return the processes behind a flat load. With two busy owners, nothing says which it is."""
    busy = [each for each in on_flat_gpu if each.holding.seen_active and not waits(each.holding)]
    owners = [each.process.owner for each in busy]
    if len({(job_across_nodes(owner, snapshot), owner.pod) for owner in owners}) > 1:
        return []
    # An orphan that spins is reported as an orphan.
    return [each for each in busy if each.holding.active_seconds_10m and each.state != "orphaned"]


def by_job(
    standings: Iterable[ProcessStanding], snapshot: Snapshot
) -> dict[str, list[ProcessStanding]]:
    jobs = defaultdict(list)
    for standing in standings:
        jobs[job_across_nodes(standing.process.owner, snapshot)].append(standing)
    return jobs


def find_lifeless(ranks: Sequence[ProcessStanding]) -> list[ProcessStanding]:
    """Return a job's ranks that show no sign of life, on GPUs where none of the job spins."""
    spinning = [rank.seat for rank in ranks if rank.holding.spin]
    gpus, pids = {uuid for uuid, _ in spinning}, {pid for _, pid in spinning}
    return [
        rank
        for rank in ranks
        if rank.holding.active_seconds_10m == 0
        and rank.device.card.uuid not in gpus
        and rank.holding.pid not in pids
    ]


def find_stalls(everyone: Sequence[ProcessStanding], snapshot: Snapshot) -> dict[Seat, Stall]:
    """Return the ranks of the stalled jobs. A job's ranks on other nodes are not seen."""
    if not any(map(_spin_on_little_power, everyone)):
        return {}
    jobs = by_job(everyone, snapshot).values()
    return {seat: stall for ranks in jobs for seat, stall in _stalls_of_job(ranks).items()}


def find_waiting_ranks(everyone: Sequence[ProcessStanding]) -> set[int]:
    """Return the PIDs that look idle, but may be ranks that wait for the rest of their job.

    Their job keeps another GPU busy with the same program.
    """
    idle = [each for each in everyone if each.activity == "idle" and _may_be_a_rank(each.process)]
    if not idle:
        return set()
    busy_gpus = defaultdict(set)
    for each in everyone:
        if judge_activity([each.holding])[0] == "active":
            busy_gpus[_rank_group(each.process)].add(each.device.card.uuid)
    # A rank has a GPU of its own, whatever small contexts it has on the other ranks' GPUs.
    return {
        each.holding.pid
        for each in idle
        if (busy := busy_gpus[_rank_group(each.process)]) and each.device.card.uuid not in busy
    }


def _rank_group(process: Process) -> tuple[Job, str, str]:
    return process.owner.job, process.owner.user, process.program


def _may_be_a_rank(process: Process) -> bool:
    in_job = process.owner.job.exists
    return in_job and not (process.orphan_reason or process.stopped or is_notebook(process.program))


def _spin_on_little_power(rank: ProcessStanding) -> Spin | None:
    spin = rank.holding.spin
    return spin if spin and spin.power_ratio < STALL_POWER_RATIO else None


def _stalls_of_job(ranks: list[ProcessStanding]) -> dict[Seat, Stall]:
    spins = [(rank, spin) for rank in ranks if (spin := _spin_on_little_power(rank))]
    spinning, long = [rank for rank, _ in spins], [rank for rank, spin in spins if spin.is_long]
    waiting = [rank for rank in ranks if waits(rank.holding)]
    working = [rank for rank in ranks if not (_spin_on_little_power(rank) or waits(rank.holding))]
    power_fell = any(spin.power_fell for _, spin in spins)
    # A workload's other pods, or a user's other processes, may have nothing to do with a spin.
    at_work = {rank.process.owner.job for rank in working if rank.process.owner.job.exists}
    has_long_spin = any(rank.process.owner.job not in at_work for rank in long)
    if power_fell and not working:
        sign = Sign.POWER_FELL
    elif spinning and not working and _one_like_them_is_lifeless(spinning, ranks):
        sign = Sign.ONE_WAITS
    elif has_long_spin and (power_fell or len({rank.device.card for rank in long}) > 1):
        sign = Sign.LONG_SPIN
    else:
        return {}
    if working:  # then only those beside a long spin are taken to wait for it
        pods = {rank.process.owner.pod for rank in long} - {""}
        spinning, waiting = long, [rank for rank in waiting if rank.process.owner.pod in pods]
    return {rank.seat: Stall(sign, not waits(rank.holding)) for rank in (*spinning, *waiting)}


def _one_like_them_is_lifeless(
    spinning: list[ProcessStanding], ranks: list[ProcessStanding]
) -> bool:
    usual = sum(rank.holding.used_bytes or 0 for rank in spinning) / len(spinning)
    sizes = (rank.holding.used_bytes or 0 for rank in find_lifeless(ranks))
    return any(abs(size - usual) < _SIMILAR_SIZE * usual for size in sizes)
