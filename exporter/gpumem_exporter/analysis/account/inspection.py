"""The account of a process that `inspect` watched for a part of its life."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

from gpumem_exporter.analysis.fixes import name_of
from gpumem_exporter.analysis.retention import growing_retainers, keeps_gaining
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.units import duration, size

from .history import MissingProbe, ProcessHistory, RunHistory
from .judge import STILL_RUNNING, judge
from .records import Account, ProcessAccount
from .trends import LEAST_BYTES, SHORTEST_SECONDS

_WATCH_LONGER = "Watch it for longer with --seconds, while it has work. A leak will go on growing."
_MAX_LARGEST = 8


class ReadBy(Enum):
    """How the process was read."""

    VISIT = auto()
    OWN_PROBE = auto()
    DRIVER_ALONE = auto()


def judge_inspection(
    history: RunHistory, pid: int, command: Sequence[str], read_by: ReadBy, now: float
) -> Account:
    others = [each.pid for each in history.processes if each.pid != pid]
    process = history.keep_only(pid)
    if read_by is ReadBy.DRIVER_ALONE:
        process.missing_probe = MissingProbe("it is not a Python program", expected=True)
    account = judge(history, command, 0, now)
    notes = [*account.notes, *_notes(process, read_by, others)]
    return account._replace(
        status=None,
        ending="ended" if process.ended_at else "was still running",
        processes=tuple(_amend(each, process, account.seconds) for each in account.processes),
        notes=tuple(notes),
    )


def _notes(process: ProcessHistory, read_by: ReadBy, others: Sequence[int]) -> Iterator[str]:
    if read_by is ReadBy.OWN_PROBE:
        yield "It has the probe, so it was not entered. Its variables' growth is since it started."
    if read_by is ReadBy.DRIVER_ALONE:
        yield "To see its allocations by line, start it under `gpumem-exporter run`."
    if others:
        pids = ", ".join(map(str, others[:16]))
        yield f"Processes that it started hold GPU memory too. Inspect each by itself: {pids}."


def _amend(account: ProcessAccount, process: ProcessHistory, seconds: float) -> ProcessAccount:
    """Add what holds its memory now, and say what so short a watch can't show."""
    record = process.record or Record(0)
    steps = [_WATCH_LONGER if step.startswith("Run it ") else step for step in account.steps]
    account = account._replace(
        largest=_largest(record),
        steps=tuple(steps),
        notes=tuple(note for note in account.notes if note != STILL_RUNNING),
    )
    if account.verdict not in ("steady", "too_short") or account.out_of_memory:
        return account
    # A leak that takes hours to fill a GPU gains too little in one watch for the usual verdict.
    recently = record.time - seconds / 3
    gaining = [
        each
        for each in growing_retainers(record)
        if each.memory == "gpu" and keeps_gaining(each) and (each.last_gain_at or 0) >= recently
    ]
    if gaining:
        grown = sum(each.growth_bytes for each in gaining)
        return account._replace(
            verdict="growing",
            grew_in="live",
            grown_bytes=grown,
            growth_bytes_per_second=None,
            retainers=tuple(gaining),
            summary=f"{name_of(gaining[0])} only gained items, but {size(grown)} is too little to "
            "call a leak.",
            steps=(_WATCH_LONGER,),
        )
    if account.verdict == "too_short" and not account.devices:
        return account._replace(summary="It was not seen to use a GPU, so nothing was judged.")
    if account.verdict == "too_short":
        watched = f"It was seen to work on a GPU for under {SHORTEST_SECONDS} s"
        return account._replace(summary=f"{watched}: too short to judge growth.")
    least = size(LEAST_BYTES["live" if process.pools else "driver"])
    return account._replace(
        summary=f"It kept less than {least} more in {duration(seconds)}. A slower leak, or "
        "one in work that it did not do meanwhile, needs more --seconds."
    )


def _largest(record: Record) -> tuple[Retainer, ...]:
    """Return the largest holders of GPU memory, or of host RAM if there are none."""
    held = [each for each in record.retainers if each.bytes and not each.ended]
    on_gpu = [each for each in held if each.memory == "gpu"]
    shown = on_gpu or [each for each in held if each.memory == "host"]
    return tuple(sorted(shown, key=lambda each: -each.bytes)[:_MAX_LARGEST])
