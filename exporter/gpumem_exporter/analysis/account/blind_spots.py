"""What `run` could not see of a command and why, and whether a leak can still be ruled out."""

from collections.abc import Iterator, Sequence

from gpumem_exporter.model.units import duration

from .history import ProcessHistory, RunHistory
from .records import ProcessAccount
from .trends import SHORTEST_SECONDS

# A probe has stopped if it is silent for this long, and for this share of the process's GPU time.
_SILENT_SECONDS, _SILENT_SHARE = 10, 0.25
_MAX_PROBE_NOTES = 3
# How the note of a probe that has stopped sampling begins. Its record still lists its pools.
_STOPPED_NOTE = "every framework:"


def run_notes(history: RunHistory) -> Iterator[str]:
    """Yield what was not seen of the run as a whole."""
    if history.watch_problem:
        yield f"`run` could not watch the command: {history.watch_problem}."
    if history.tracer_problem:
        yield f"Native allocations were not traced: {history.tracer_problem}."
    if history.driver_problem:
        yield f"The driver could not be read: {history.driver_problem}"
    elif history.cards and not history.listed_by_driver and history.processes:
        yield (
            "The driver did not list these processes, as in a container whose PIDs it does not "
            "translate. The figures are the probe's alone."
        )
    if not history.processes:
        yield "No process of the command was seen to use a GPU."
    if history.listed_by_driver:
        return
    # Each reason is given once: a command can start thousands of Pythons that fail alike.
    names: dict[str, str] = {}
    for process in history.unprobed():
        reason = why_pools_are_unseen(history, process)
        names.setdefault(reason, f"PID {process.pid} ({process.command})")
    accounted = {process.pid for process in history.processes}
    for pid, reason in history.probe_errors.items():
        if pid not in accounted:
            names.setdefault(reason, f"PID {pid}")
    names.pop("", None)
    for reason, name in list(names.items())[:_MAX_PROBE_NOTES]:
        yield f"The probe could not see {name}: {reason}."


def process_notes(process: ProcessHistory, why_unseen: str) -> Iterator[str]:
    """Yield what the probe did not see of one process."""
    if why_unseen:
        yield f"The probe could not see its memory pools: {why_unseen}."
    elif process.traces:
        pass  # its calls to the driver were seen, with or without a probe
    elif process.missing_probe:
        yield f"It had no probe ({process.missing_probe.reason}), so only the driver was read."
    elif process.record and process.driver and not process.pools:
        yield "It used no memory pool that the probe knows, so only the driver was read."
    for note in _notes_of_probe(process):
        if note not in why_unseen:
            yield f"The probe reports: {note}."


def why_pools_are_unseen(history: RunHistory, process: ProcessHistory) -> str:
    """Say why the probe did not follow a pool that it should have, or return "" if it did."""
    if history.watch_problem:
        return "`run` could not watch it"
    if error := history.probe_errors.get(process.pid):
        return error
    if process.missing_probe:
        return "" if process.missing_probe.expected else process.missing_probe.reason
    if not (record := process.record):
        return ""
    # Any other note beside pools that are still listed is about a detail, such as their lines.
    stopped = any(note.startswith(_STOPPED_NOTE) for note in record.notes)
    if stopped or (record.notes and len(record.pools) < max(1, len(process.pools))):
        return "; ".join(_notes_of_probe(process))
    if process.pools and record.ending == "running":
        first = min(pool.live.points[0][0] for pool in process.pools.values())
        on_gpu_until = [curve.points[-1][0] for curve in process.driver.values()]
        last = max(on_gpu_until, default=process.ended_at or record.time)
        if last - record.time > max(_SILENT_SECONDS, _SILENT_SHARE * (last - first)):
            return f"it sent no reading in the last {duration(last - record.time)}"
    return ""


def why_inconclusive(history: RunHistory, accounts: Sequence[ProcessAccount]) -> str:
    """Say why this run can't rule out a leak, or return "" if it can or has found one.

    A short-lived helper beside a process that was judged does not make a run inconclusive.
    """
    if any(account.verdict == "leak" for account in accounts):
        return ""
    if history.watch_problem:
        return "the command could not be watched"
    if not accounts:
        return "no process was seen to use a GPU"
    unseen = [account.pid for account in accounts if account.verdict == "unknown"]
    if not history.listed_by_driver:
        unseen += [process.pid for process in history.unprobed() if process.may_use_cuda]
    if unseen:
        return f"the memory pools of PID {unseen[0]} could not be seen"
    if all(account.verdict == "too_short" for account in accounts):
        return f"no process worked on a GPU for {SHORTEST_SECONDS} s"
    return ""


def _notes_of_probe(process: ProcessHistory) -> list[str]:
    return [note.removesuffix(".") for note in process.record.notes] if process.record else []
