"""The judgement of `check`: do these GPUs carry anything that no running job accounts for?

A node is drained on LEFTOVERS, so that takes positive evidence. What is unknown is CANNOT_TELL.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.jobs import ControllerAnswer, is_same_job_id
from gpumem_exporter.model.programs import DISPLAY_SERVERS
from gpumem_exporter.model.snapshot import Process, Snapshot
from gpumem_exporter.model.units import duration, size

from .holders import Gpu, Row, judge
from .wording import describe_fault

# The kernel cuts names at 15 characters. MPS serves every job, whichever user's name it runs under.
_MPS = "nvidia-cuda-mps"
_DCGM = ("nv-hostengine", "dcgm-exporter", "dcgmproftester", "nvvs")
_DAEMONS = (_MPS, "nvidia-persiste", "nv-fabricmanage", "nvidia-imex", *_DCGM, *DISPLAY_SERVERS)
_FIRST_USER_UID = 1000
_MOST_REMARKS = 3
_MOST_RESERVED_SHARE = 0.1  # of a card, with room to spare


class CheckScope(NamedTuple):
    """Which GPUs `check` is asked about, and what counts as a leftover there."""

    gpus: Sequence[str] = ()  # all, if empty
    ended_job: str = ""
    jobs_only: bool = False
    # The names of one job's GPUs, which narrow `gpus`. A GPU whose name is unknown is "".
    job_gpus: Sequence[str] = ()


class Outcome(IntEnum):
    """The exit status of `check`."""

    CLEAN = 0
    LEFTOVERS = 1
    CANNOT_TELL = 2


class CheckResult(NamedTuple):
    outcome: Outcome
    reason: str
    card: Card | None = None
    process: Process | None = None
    may_pass: bool = False  # a slow exit looks the same, so it is worth another look


class Witnesses(NamedTuple):
    """Evidence beyond the snapshot, gathered only for processes that may be leftovers."""

    controller: ControllerAnswer = ControllerAnswer()
    exiting: bool = False  # all that keeps its memory is on its way out
    traced: bool = False


_Judgement = tuple[Outcome, str]
_CLEAN: _Judgement = (Outcome.CLEAN, "")


def find_leftovers(
    snapshot: Snapshot, scope: CheckScope, witnesses: Mapping[int, Witnesses] | None = None
) -> list[CheckResult]:
    """Return the leftovers, then what is unknown; or else one finding that all is clean."""
    if snapshot.failure:
        return [cannot_tell(snapshot.failure.message)]
    all_cards = [device.card for device in snapshot.devices]
    for name in scope.gpus:
        if not _called(all_cards, name):
            return [cannot_tell(f"this node has no GPU {name!r}")]
    cards, is_widened = _select(all_cards, scope)
    if not (gpus := [gpu for gpu in judge(snapshot) if gpu.device.card in cards]):
        return [cannot_tell("the driver lists no GPU")]
    found: list[CheckResult] = []
    for gpu in gpus:
        found += _holders(gpu, scope, is_widened, witnesses or {})
        found += _device(gpu)
    processes = (row.process for gpu in gpus for row in gpu.rows)
    if any(each.info.scheduler == "slurm" and each.owner.job_id for each in processes):
        slurm = (source for source in snapshot.sources if source.name == "slurm")
        found += [cannot_tell(source.problem) for source in slurm if source.problem]
    if found:
        return sorted(found, key=lambda finding: finding.outcome)
    # A MIG instance is not named beside its whole GPU.
    uuids = {card.uuid for card in cards if card.uuid}
    names = [_name(gpu.device.card) for gpu in gpus if gpu.device.card.parent_uuid not in uuids]
    remarks = [remark for gpu in gpus for remark in _remarks(gpu)]
    also = f" (but {'; '.join(remarks[:_MOST_REMARKS])})" if remarks else ""
    return [CheckResult(Outcome.CLEAN, f"no leftovers on GPU {','.join(names)}{also}")]


def _remarks(gpu: Gpu) -> Iterator[str]:
    """Yield the findings that are no leftovers, and so never change the outcome."""
    place = f"GPU {_name(gpu.device.card)}"
    yield from (f"{place} had {describe_fault(fault)}" for fault in gpu.faults)
    for row in gpu.rows:
        if row.leak or row.stall:
            yield f"PID {row.pid} on {place}: {row.detail}"


def _select(cards: list[Card], scope: CheckScope) -> tuple[set[Card], bool]:
    """Return the cards to check, and whether they are more than the job's, which are unknown."""
    of_job = [_called(cards, name) for name in scope.job_gpus]
    if of_job and all(of_job):
        return set().union(*of_job), False
    listed = {card for name in scope.gpus for card in _called(cards, name)} or set(cards)
    return listed, bool(of_job) and len(listed) > 1


def _called(cards: list[Card], name: str) -> set[Card]:
    return {card for card in cards if name and card.is_called(name)}


def cannot_tell(why: str) -> CheckResult:
    return CheckResult(Outcome.CANNOT_TELL, f"can't tell: {why}")


def _name(card: Card) -> str:
    return f"{card.gpu} ({card.uuid})" if card.parent_uuid else str(card.gpu)


def _device(gpu: Gpu) -> Iterator[CheckResult]:
    """Judge the memory that no visible process holds."""
    device, memory = gpu.device, gpu.device.memory
    text = f"GPU {_name(device.card)}: {gpu.note}"
    has_running_job = any(row.process.job_running for row in gpu.rows)
    if device.has_unseen_holders:
        yield cannot_tell(text)
    elif has_running_job or not (memory and device.much_unattributed):
        return
    elif gpu.rows:  # it may well be a live process's managed memory, which is not charged
        yield cannot_tell(text)
    elif memory.reserved is None and memory.used < _MOST_RESERVED_SHARE * memory.total:
        yield cannot_tell(f"{text} (this driver counts its own reserve as used)")
    else:
        yield CheckResult(Outcome.LEFTOVERS, text, device.card, may_pass=True)


def _holders(
    gpu: Gpu, scope: CheckScope, is_widened: bool, witnesses: Mapping[int, Witnesses]
) -> Iterator[CheckResult]:
    card = gpu.device.card
    for row in gpu.rows:
        process, seen = row.process, witnesses.get(row.holding.pid, Witnesses())
        outcome, why = _with_witnesses(row, scope, seen)
        if outcome == Outcome.CLEAN:
            continue
        # On another job's GPU, a process outside any job can be that job's container.
        if is_widened and _with_witnesses(row, scope._replace(jobs_only=False), seen) == _CLEAN:
            outcome, why = Outcome.CANNOT_TELL, f"{why}, but this GPU may be another job's"
        text = f"GPU {_name(card)}: {_holder(row)} holds {size(row.holding.used_bytes)}: {why}."
        if outcome == Outcome.LEFTOVERS:
            text += row.free_command and f" Next: {row.free_command}"
            nobody_keeps_it = process.orphan_reason == "owner_dead" and not process.keeper_pids
            yield CheckResult(outcome, text, card, process, may_pass=nobody_keeps_it)
        else:
            yield cannot_tell(text)._replace(card=card, process=process, may_pass=seen.exiting)


def _holder(row: Row) -> str:
    owner, age = row.process.owner, row.process.age_seconds
    started = "" if age is None else f"{duration(age)} old"
    facts = ", ".join(filter(None, (row.program, owner.user, row.belongs_to, started)))
    return f"PID {row.pid}" + (facts and f" ({facts})")


def _with_witnesses(row: Row, scope: CheckScope, seen: Witnesses) -> _Judgement:
    """Judge a process as `_from_the_node` does, unless further evidence casts doubt on that."""
    process, answer = row.process, seen.controller
    if process.job_running is None and answer.own_job == "ended":
        row = row._replace(process=process._replace(job_running=False))
    outcome, why = _from_the_node(row, scope)
    if outcome == Outcome.CLEAN:
        return _CLEAN
    if seen.exiting:
        return Outcome.CANNOT_TELL, "it is still exiting"
    if _is_daemon(process) and not process.stopped and not _is_dead(process):
        return Outcome.CANNOT_TELL, f"{why}, but it is a daemon that others may be using"
    if is_same_job_id(scope.ended_job, process.owner.job_id):
        return outcome, why
    users_jobs = (answer.users_jobs or frozenset()) - {scope.ended_job}
    if answer.own_job == "running":
        if users_jobs or not scope.jobs_only:
            return _CLEAN
        if answer.users_jobs is None:
            return Outcome.CANNOT_TELL, "Slurm does not say whether its job is on this node"
        return Outcome.LEFTOVERS, "its user has no job on this node"
    if answer.own_job == "ending":
        return Outcome.CANNOT_TELL, "Slurm is still ending its job"
    # What is started through ssh or an older tmux names no job, or the wrong one.
    if users_jobs and not process.info.job_verified:
        return Outcome.CANNOT_TELL, f"{why}, but its user has job {min(users_jobs)} on this node"
    if answer.problem:
        return Outcome.CANNOT_TELL, answer.problem
    if seen.traced and why == "stopped":
        return Outcome.CANNOT_TELL, "a debugger has stopped it"
    return outcome, why


def _from_the_node(row: Row, scope: CheckScope) -> _Judgement:
    """Judge a process from the snapshot alone."""
    process, info = row.process, row.process.info
    if process.job_running is False:
        return Outcome.LEFTOVERS, row.detail if process.is_certain_orphan else "its job has ended"
    if is_same_job_id(scope.ended_job, process.owner.job_id):
        return Outcome.LEFTOVERS, "its job is ending"
    # Even when stopped or orphaned: schedulers suspend jobs, and clean up when they end.
    if process.job_running and (info.job_verified or not scope.jobs_only):
        return _CLEAN
    if process.is_certain_orphan:
        return Outcome.LEFTOVERS, row.detail
    if process.owner.job_id and process.job_running is None and info.scheduler == "slurm":
        return Outcome.CANNOT_TELL, "whether its job still runs can't be seen"
    if process.owner.job_id and not scope.jobs_only:
        return _CLEAN
    if process.stopped:
        return Outcome.LEFTOVERS, "stopped"
    if not scope.jobs_only or info.uid is None or _belongs_to_the_node(process):
        return _CLEAN
    if info.scheduler and not process.owner.job_id:
        return Outcome.CANNOT_TELL, f"it came from {info.scheduler}, but names no job"
    return Outcome.LEFTOVERS, "it is in no job"


def _is_dead(process: Process) -> bool:
    return process.orphan_reason in ("owner_dead", "zombie")


def _is_daemon(process: Process) -> bool:
    return process.owner.command.startswith(_DAEMONS)


def _belongs_to_the_node(process: Process) -> bool:
    """Whether the process is one of the node's own services.

    Any user can choose a name or an environment, so these count only under a system account.
    """
    info = process.info
    by_slurm = info.scheduler == "slurm" or info.systemd_unit == "slurmd.service"
    is_system = info.uid is not None and info.uid < _FIRST_USER_UID
    return process.owner.command.startswith(_MPS) or (
        is_system and (_is_daemon(process) or (by_slurm and not process.owner.job_id))
    )
