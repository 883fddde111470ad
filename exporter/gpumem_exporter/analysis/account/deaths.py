"""Decides whether a process of the command ran out of GPU memory or host RAM, and why."""

from collections.abc import Iterable

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.analysis.oom.causes import Circumstances, Explanation, explain
from gpumem_exporter.analysis.oom.exits import probably_ran_out
from gpumem_exporter.analysis.oom.ram_kills import FATAL_KILL_SECONDS, explain_ram_kill, judge_kill
from gpumem_exporter.model.endings import Ending
from gpumem_exporter.model.units import size

from . import trends
from .growth import Growth, judge_curve, sites_of
from .history import DeviceSample, LostProcess, ProcessHistory


def explain_failure(
    process: ProcessHistory, growth: Growth, certain: bool
) -> tuple[Growth, Explanation | None]:
    """Explain the last failed allocation, or if not `certain`, a failure on a full card.

    A leak can be too fast for the usual steps, so the growth that is returned may be another.
    """
    death = _explain(process, growth, certain)
    if (death and death.cause == "leak") or (growth.trend and growth.trend.grows):
        return growth, death
    for step in trends.FINER_STEPS:
        trend = trends.strongest_trend(process, certain, step)
        # A first step that loads kernels as it goes also climbs for seconds, but unevenly.
        if trend and trend.grows and trend.finding.expected_bytes >= trend.finding.seen_bytes / 5:
            finer = judge_curve(trend)
            if (other := _explain(process, finer, certain)) and other.cause == "leak":
                return finer, other
    return growth, death


def explain_kill(process: ProcessHistory, host: Growth, status: int | None) -> Explanation | None:
    """Explain a failed command whose process or worker the kernel killed for want of host RAM."""
    lost, ended_at = process.lost, process.ended_at
    if not (lost and ended_at) or ended_at - lost.time > FATAL_KILL_SECONDS:
        return None
    is_leak, ending = host.verdict == "leak", None if status is None else Ending(status)
    if not (kill := judge_kill(ending, lost.killed_by_kernel, is_leak and ending is not None)):
        return None
    victim = "it" if lost.pid == process.pid else f"its worker, PID {lost.pid},"
    why = f"The kernel killed {victim} {describe_loss(lost)}."
    leaked, has_workers = host.bytes if is_leak else 0, bool(process.workers_host.peak)
    return explain_ram_kill(why, kill == "certain", leaked, has_workers, host.retainers)


def describe_loss(lost: LostProcess) -> str:
    limit = f", under a limit of {size(lost.limit_bytes)}" if lost.limit_bytes else ""
    return f"when it held {size(lost.held_bytes)} of host RAM{limit}"


def _explain(process: ProcessHistory, growth: Growth, certain: bool) -> Explanation | None:
    trend, record, is_leak = growth.trend, process.record, growth.verdict == "leak"
    finding = trend.whole if trend else None
    if is_leak:
        finding = Finding("growing", growth.bytes, growth.seconds)
    kind = growth.kind if is_leak or not trend else trend.kind
    sample = _sample_at_failure(process) if certain else _fullest(process.last_samples)
    memory = sample.memory if sample else None
    if not certain:
        # A framework's own failure would have been seen, so only a native library's is guessed.
        native = not process.pools or (is_leak and kind in ("outside_pools", "driver"))
        if not (native and sample):
            return None
        demand, left_at = process.demand[sample.card.uuid], process.last_samples[-1].time
        if not probably_ran_out(memory, finding, demand, left_at):
            return None
        record = record._replace(failure=None) if record else None
    if record and trend and trend.pool and (is_leak or trend.grows):
        sites = sites_of(process, growth._replace(verdict="leak", kind=kind))
        pools = (p._replace(sites=sites if p is trend.pool.last else ()) for p in record.pools)
        record = record._replace(pools=tuple(pools))
    # If the driver uses other PIDs than we do, this process is one of the holders. Only a holder
    # that is clearly larger than its pools is then surely another process.
    least = 0 if process.driver else sum(p.reserved.peak for p in process.pools.values()) + 2**30
    holders = sample.holders if sample else ()
    others = [each for each in holders if each.pid != process.pid and each.used_bytes > least]
    return explain(
        Circumstances(
            record,
            finding,
            grew_outside_pools=kind == "outside_pools",
            used_bytes=sample.used_by(process.pid) if sample else None,
            total_bytes=memory.total if memory else None,
            free_bytes=memory.free if memory else None,
            neighbours=others,
            retainers=growth.retainers if is_leak else (),
            native_sites=[site for site in sites_of(process, growth) if site.native],
        )
    )


def _sample_at_failure(process: ProcessHistory) -> DeviceSample | None:
    """Return the sample of the device that failed, or else of the fullest candidate."""
    uuid = process.failure.gpu_uuid if process.failure else ""
    samples = list(process.at_failure.values())
    named = [sample for sample in samples if uuid and sample.card.uuid.endswith(uuid)]
    used = [sample for sample in samples if sample.card.uuid in process.driver]
    return _fullest(named or used or samples)


def _fullest(samples: Iterable[DeviceSample]) -> DeviceSample | None:
    return min(samples, key=lambda sample: sample.free_bytes, default=None)
