"""The judgement of `check`: do these GPUs carry anything that no running job accounts for?"""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from gpumem_exporter.driver.readings import Card
from gpumem_exporter.model import Snapshot
from gpumem_exporter.views.units import duration, size
from gpumem_exporter.views.verdicts import Gpu, Row, judge


class Outcome(IntEnum):
    CLEAN = 0
    LEFTOVERS = 1
    CANNOT_TELL = 2


class Finding(NamedTuple):
    outcome: Outcome
    reason: str


class Scope(NamedTuple):
    gpus: Collection[str] = ()  # all, if empty
    ended_job: str = ""
    jobs_only: bool = False


def find_leftovers(snapshot: Snapshot, scope: Scope) -> Finding:
    if snapshot.failure:
        return cannot_tell(snapshot.failure.message)
    everything = judge(snapshot)
    for name in scope.gpus:
        if not any(_is_named(gpu.device.card, name) for gpu in everything):
            return cannot_tell(f"this node has no GPU {name!r}")
    gpus = [
        gpu
        for gpu in everything
        if not scope.gpus or any(_is_named(gpu.device.card, name) for name in scope.gpus)
    ]
    if found := [reason for gpu in gpus for reason in _leftovers(gpu, scope)]:
        more = f" (and {len(found) - 1} more)" if found[1:] else ""
        return Finding(Outcome.LEFTOVERS, found[0] + more)
    for gpu in gpus:
        device = gpu.device
        if device.blind or (device.holdings is None and not device.partitioned):
            return cannot_tell(f"GPU {device.card.gpu}: {gpu.note}")
        if device.unexplained and not any(row.process.job_running for row in gpu.rows):
            return cannot_tell(f"GPU {device.card.gpu}: {gpu.note}")
    in_jobs = any(row.process.info.scheduler == "slurm" for gpu in gpus for row in gpu.rows)
    for source in snapshot.sources:
        if source.name == "slurm" and source.problem and in_jobs:
            return cannot_tell(source.problem)
    if not gpus:
        return cannot_tell("the driver lists no GPU")
    indices = ",".join(map(str, sorted({gpu.device.card.gpu for gpu in gpus})))
    return Finding(Outcome.CLEAN, f"no leftovers on GPU {indices}")


def cannot_tell(why: str) -> Finding:
    return Finding(Outcome.CANNOT_TELL, f"can't tell: {why}")


def _is_named(card: Card, name: str) -> bool:
    names = (str(card.gpu), card.uuid, card.parent_uuid, f"/dev/nvidia{card.minor}")
    return name.lower() in map(str.lower, names)


def _leftovers(gpu: Gpu, scope: Scope) -> list[str]:
    where = f"GPU {gpu.device.card.gpu}"
    found = [
        f"{where}: {_holder(row)} holds {size(row.holding.used_bytes)}: {why}."
        + (row.free_command and f" Next: {row.free_command}")
        for row in gpu.rows
        if (why := _why_left_over(row, scope))
    ]
    # Beside a live process it may well be that one's managed memory, which is not charged.
    if gpu.device.unexplained and not (gpu.rows or gpu.device.blind):
        found.append(f"{where}: {gpu.note}")
    return found


def _holder(row: Row) -> str:
    owner, age = row.process.owner, row.process.age_seconds
    started = "" if age is None else f"{duration(age)} old"
    facts = ", ".join(filter(None, (owner.command, owner.user, row.belongs_to, started)))
    return f"PID {row.pid}" + (facts and f" ({facts})")


def _why_left_over(row: Row, scope: Scope) -> str:
    process = row.process
    job_id = process.owner.job_id
    if process.job_running is False:
        return (
            row.detail
            if process.orphan_reason not in (None, "parent_died")
            else "its job has ended"
        )
    if scope.ended_job and job_id.partition(".")[0] == scope.ended_job.partition(".")[0]:
        return "its job is ending"
    # Even when stopped or orphaned: schedulers suspend jobs, and clean up when they end.
    if process.job_running and (process.info.job_verified or not scope.jobs_only):
        return ""
    if process.orphan_reason not in (None, "parent_died"):
        return row.detail
    if job_id and not scope.jobs_only:
        return ""
    if process.stopped:
        return "stopped"
    is_mps_server = process.owner.command.startswith("nvidia-cuda-mps")
    known = process.info.uid is not None
    return "it is in no job" if scope.jobs_only and known and not is_mps_server else ""
