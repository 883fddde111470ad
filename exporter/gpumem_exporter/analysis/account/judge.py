"""Turns each process's measurements into its account: verdict, cause of death and notes."""

import signal
from collections.abc import Iterator, Sequence

from gpumem_exporter.analysis.fixes import HOST_ADVICE, fix_for, leak_advice, name_of
from gpumem_exporter.analysis.oom.causes import Explanation, died_of_memory, leaked_bytes
from gpumem_exporter.analysis.retention import gaining_seconds, was_needed
from gpumem_exporter.model.endings import ENDED_BY_SOMEBODY
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.units import size

from . import blind_spots, deaths, devices, native, summary, trends
from .growth import Growth, gpu_growth, host_growth, sites_of
from .history import ProcessHistory, RunHistory
from .records import VERDICTS, Account, ProcessAccount

STILL_RUNNING = "It was still running when the command ended."
_ENDED_WITH_COMMAND_SECONDS = 30  # torchrun takes a while to end its other workers


def judge(
    history: RunHistory,
    command: Sequence[str],
    status: int,
    now: float,
    expected: Sequence[str] = (),
) -> Account:
    """Return the account of a run. `expected` has the names given to --expect-growth."""
    processes = []
    for process in history.processes:
        ended_early = (process.ended_at or now) < now - _ENDED_WITH_COMMAND_SECONDS
        # Only the command's own status is known. It says little of a worker that ended long ago.
        own_status = None if status and ended_early else status
        processes.append(_account(history, process, own_status, expected))
    processes.sort(key=lambda p: (not p.out_of_memory, VERDICTS.index(p.verdict), p.pid))
    return Account(
        command=tuple(command),
        status=status,
        ending=_ending(status),
        seconds=now - history.started_at,
        processes=tuple(processes),
        notes=(*blind_spots.run_notes(history), *_other_kills(history, processes)),
        inconclusive=blind_spots.why_inconclusive(history, processes),
    )


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _other_kills(history: RunHistory, accounts: Sequence[ProcessAccount]) -> Iterator[str]:
    """Yield a note on each kill by the kernel that no process's account explains."""
    died = {account.pid for account in accounts if account.out_of_memory}
    explained = [process.lost for process in history.processes if process.pid in died]
    for command, lost in history.kernel_victims:
        if lost not in explained:
            yield (
                f"The kernel ran out of memory, and killed PID {lost.pid} ({command}) "
                f"{deaths.describe_loss(lost)}."
            )


def _account(
    history: RunHistory, process: ProcessHistory, status: int | None, expected: Sequence[str]
) -> ProcessAccount:
    gpu, death, caught = _judge_gpu(process, status, expected)
    host = host_growth(process, expected)
    death = death or deaths.explain_kill(process, host, status)
    if unseen := blind_spots.why_pools_are_unseen(history, process):
        gpu = gpu if gpu.verdict in ("leak", "too_short") else Growth("unknown")
    growth, lesser = gpu, host
    if host.goes_on:
        killed = death and death.memory == "host" and host.verdict == "leak"
        if killed or VERDICTS.index(host.verdict) < VERDICTS.index(gpu.verdict):
            growth, lesser = host, gpu
    failure = process.failure if death and not death.by_kernel else None
    on_devices = devices.device_accounts(history, process, failure)
    peaks = [d.peak_driver_bytes or d.peak_reserved_bytes or d.peak_live_bytes for d in on_devices]
    curves = [points for device in on_devices for _, points in device.curves]
    times = [seconds for points in curves for seconds, _ in (points[0], points[-1])]
    shown_sites = [*growth.sites, failure.site] if failure and failure.site else growth.sites
    notes = list(blind_spots.process_notes(process, unseen))
    if lesser.goes_on:
        notes.append(f"Also {lesser.verdict}: {summary.of_growth(lesser, process)}")
    notes += _notes(history, process, growth, shown_sites, status)
    return ProcessAccount(
        pid=process.pid,
        command=process.command,
        verdict=growth.verdict,
        summary=summary.of_growth(growth, process, died=bool(death)),
        steps=death.steps if death and death.cause != "leak" else _steps(growth),
        peak_bytes=sum(filter(None, peaks)) or None,
        growth_bytes_per_second=_rate(growth),
        grew_in=growth.kind or None,
        grown_bytes=int(growth.bytes),
        retainers=death.retainers if death and growth.verdict != "leak" else growth.retainers,
        sites=growth.sites,
        out_of_memory=death,
        caught=caught,
        failure=failure,
        failed_at=failure.time - history.started_at if failure else None,
        failed_allocations=_failed_allocations(process),
        seconds=max(times, default=0) - min(times, default=0),
        still_running=process.ended_at is None,
        devices=on_devices,
        host=devices.points_of(process.host, history),
        notes=tuple(notes),
        excerpts=dict(process.excerpts),
        native=native.outstanding(process, gpu.trend),
    )


def _judge_gpu(
    process: ProcessHistory, status: int | None, expected: Sequence[str]
) -> tuple[Growth, Explanation | None, Explanation | None]:
    """Return its growth, the cause if it ran out of memory, and that of a caught failure."""
    record, ended = process.record, process.ended_at is not None
    died = bool(ended and record and died_of_memory(record, status))
    # A program that catches the error and exits with 0 has not died, but its work ended there.
    gave_up = not died and bool(ended and record and status == 0 and died_of_memory(record))
    ran_out = died or gave_up
    growth = gpu_growth(process, trends.strongest_trend(process, ran_out), expected)
    death = caught = None
    if ran_out or (ended and status and status not in ENDED_BY_SOMEBODY):
        finer, cause = deaths.explain_failure(process, growth, certain=ran_out)
        death, caught = (None, cause) if gave_up else (cause, None)
        if cause and cause.cause == "leak":
            return _fatal_leak(process, finer, cause), death, caught
    is_curve_alone = growth.verdict == "leak" and growth.kind == "live" and not growth.retainers
    rate = growth.bytes_per_second
    if is_curve_alone and ran_out and record and was_needed(record, growth.bytes, rate):
        growth = growth._replace(verdict="growing")
    if process.failure and not (gave_up or death):
        _, caught = deaths.explain_failure(process, growth, certain=True)
    if growth.verdict == "leak":
        pool = growth.trend.pool if growth.trend and growth.kind == "live" else None
        most = max(pool.live.peak, pool.peak.peak) if pool else None
        amount = leaked_bytes(growth.bytes, growth.retainers, growth.sites, most)
        growth = growth.resized(caught.leaked_bytes if caught and caught.leaked_bytes else amount)
    return growth, death, caught


def _fatal_leak(process: ProcessHistory, growth: Growth, death: Explanation) -> Growth:
    """Return the leak as the cause of death has it, so that both give one amount."""
    if growth.verdict != "leak":
        trend = growth.trend
        rate = trend.whole.bytes_per_second if trend and trend.grows else 0
        is_graphs = death.retainers and death.retainers[0].reason == "cuda_graph"
        kind = "cache" if is_graphs else trend.kind if trend and trend.grows else "live"
        growth = Growth("leak", trend, kind, rate, 1 if rate else 0)
    growth = growth.resized(death.leaked_bytes)._replace(retainers=death.retainers, pattern=None)
    if death.retainers and not growth.seconds:
        first = death.retainers[0]
        growth = growth._replace(seconds=gaining_seconds(first))
    return growth._replace(sites=sites_of(process, growth))


def _rate(growth: Growth) -> float | None:
    if growth.goes_on:
        return growth.bytes_per_second or None
    return None if growth.verdict in ("too_short", "unknown") else 0


def _steps(growth: Growth) -> tuple[str, ...]:
    if growth.verdict == "growing":
        return summary.what_would_settle(growth)
    if growth.verdict != "leak":
        return ()
    if growth.kind == "host" and not (growth.retainers or growth.sites):
        return (HOST_ADVICE,)
    return (leak_advice(growth.retainers, growth.sites, growth.kind == "outside_pools"),)


def _failed_allocations(process: ProcessHistory) -> int | None:
    """Count the errors that the program got, if known. One error can take several attempts."""
    if not process.record:
        return None
    errors = process.failure.errors if process.failure else None
    return errors or sum(pool.last.failures for pool in process.pools.values())


def _notes(
    history: RunHistory,
    process: ProcessHistory,
    growth: Growth,
    shown_sites: Sequence[Site],
    status: int | None,
) -> Iterator[str]:
    record, lost = process.record, process.lost
    is_unnamed_leak = growth.verdict == "leak" and not (growth.retainers or growth.sites)
    if is_unnamed_leak and growth.kind == "driver":
        yield "No line is known, and a growing cache would look the same as this leak."
    still_growing = growth.bytes if growth.goes_on else 0
    yield from native.notes(process, growth.trend, growth.kind, still_growing)
    if record and record.walks.stopped_short and growth.goes_on:
        yield "It has too many objects to search in full, so a retainer may be missing."
    for retainer in process.retainers if growth.verdict != "leak" else ():
        most = max((held for _, _, held in retainer.history), default=0)
        if retainer.reason == "garbage" and most >= trends.LEAST_BYTES["host"]:
            waited = f"Up to {size(most)} in {name_of(retainer)} waited for the garbage collector."
            yield f"{waited} {fix_for(retainer)}"
    if growth.retainers and growth.retainers[0] in process.workers_retainers.values():
        yield f"The figures of {name_of(growth.retainers[0])} are those of one worker."
    if lost and lost.killed_by_kernel is False and status == -signal.SIGKILL:
        yield "The kernel counted no out-of-memory kill then, so something else sent the signal."
    if devices.is_capped(history, process):
        yield (
            "Its framework counted memory that was not on the GPU, as in vLLM's sleep mode, so "
            "its figures are capped at what it can have held."
        )
    if process.ended_at is None:
        yield STILL_RUNNING
    excerpts = [(site.file, process.excerpts.get((site.file, site.line))) for site in shown_sites]
    for file in sorted({file for file, excerpt in excerpts if excerpt and excerpt.file_changed}):
        yield f"{file} changed during the run, so its text is not shown."
