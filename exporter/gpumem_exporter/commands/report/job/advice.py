"""One sentence of advice on a run. It asks for less only where nothing speaks against that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.units import count, size

from ..document import amount
from .records import JUDGED_AFTER_SECONDS, Run, RunGpu

_GIB = 2**30
_START_UP_SECONDS = 600
MARGIN = 1.25  # over the peak, in the size that is advised
_SMALL_RATIO, _MOSTLY_FULL_RATIO = 0.4, 0.7
_MUCH_WASTE_RATIO, _NEARLY_ALL = 0.25, 0.9
_CONTEXT_BYTES = (200 * 2**20, 800 * 2**20)  # what a CUDA context adds to a pool
_ROUND_SHARES = (0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6)


class _Family(NamedTuple):
    """What all the runs of a job, array or pod show together. One request serves them all."""

    most_used: dict[int, int]  # GPUs, by how many a run had
    peak_bytes: float
    preallocates: bool  # only the runs that held the most have a curve to tell by
    is_in_doubt: bool


def advise(runs: Sequence[Run]) -> dict[Run, str]:
    """Return the advice for each run of one job, array or pod."""
    family = _Family(
        {len(run.gpus): run.gpus_used for run in sorted(runs, key=lambda run: run.gpus_used)},
        max(run.peak_bytes or 0 for run in runs),
        any(_seems_to_preallocate(gpu) for run in runs if (gpu := run.fullest)),
        any(trouble(run) or _doubt_about_shrinking(run) for run in runs),
    )
    return {
        run: trouble(run) or _fewer_gpus(run, family) or _less_time(run) or _size(run, family)
        for run in runs
    }


def trouble(run: Run) -> str:
    """Return advice on the worst thing that went wrong, or "" if nothing did."""
    if oom_exit := run.first_oom_exit:
        return oom_exit.advice or "Read its error message: it ran out of memory."
    if leaks := [growth for growth in run.growth if growth.verdict == "leak"]:
        if all(leak.is_host_ram for leak in leaks):
            return "Fix its leak of host RAM: a higher limit would only put off the end."
        if run.sites:
            site = max(run.sites, key=lambda name: run.sites[name])
            return f"Fix its leak ({site}): a larger GPU would only put off the end."
        if all(leak.kind == "workers" for leak in leaks):
            return "Find what starts its workers and never ends them."
        return "Fix its leak: `gpumem-exporter run` or the probe can name the line."
    if faults := [xid for xid in run.xids if xid.kind not in ("follow_up", "test")]:
        if odd := next((xid for xid in faults if xid.kind != "application"), None):
            where = f"{odd.node} GPU {odd.gpu}"
            return (
                f"Tell the admins of Xid {odd.xid} on {where}: the GPU or driver may be at fault."
            )
        if not all(xid.maybe_a_neighbours for xid in faults):
            return (
                f"Run it under compute-sanitizer: Xid {faults[0].xid} is usually a program's bug."
            )
    if hours := run.wasted_gpu_hours.get("stalled"):
        return (
            f"Find the rank that the others waited for, and give its collectives a timeout: "
            f"it looked stalled for {amount(hours)} GPU-hours."
        )
    if is_at_host_limit(run):
        return "Ask for more host RAM, or load less into it: it was last seen at its limit."
    if any(gpu.given is False for gpu in run.gpus):
        return "Keep it on the GPUs that it was given: see what sets its CUDA_VISIBLE_DEVICES."
    return ""


def is_at_host_limit(run: Run) -> bool:
    return any(
        node.host_limit_bytes
        and node.host_last_headroom_bytes is not None
        and is_full(node.host_last_headroom_bytes, node.host_limit_bytes)
        for node in run.nodes.values()
    )


def _fewer_gpus(run: Run, family: _Family) -> str:
    gpus = run.gpus
    spare = sum(gpu.state in ("unused", "idle") for gpu in gpus)
    if not spare or run.gpus_given is None:
        return ""
    needed, given = len(gpus) - spare, len(gpus)
    if run.state != "ended" and run.span.seconds < JUDGED_AFTER_SECONDS:
        return (
            f"Look again once it is past its start-up: so far it has not used {spare} of its GPUs."
        )
    if any(gpu.state == "unknown" for gpu in gpus):
        return f"See why it hardly used {spare} of its GPUs; the use of some others is unknown."
    if run.is_cut or run.seen_seconds < _NEARLY_ALL * run.span.seconds:
        return f"See why it hardly used {spare} of its GPUs in the time seen: it may need fewer."
    if family.most_used[given] > needed:
        return f"See why it hardly used {spare} of its GPUs: another of its runs used more."
    if not needed:
        return "Check that it finds a GPU, or ask for none: it did little or no work on any."
    rest = "the other" if spare == 1 else f"the other {spare:,}"
    return f"Ask for {count(needed, 'GPU')} instead of {given:,}, or make it use {rest}."


def _less_time(run: Run) -> str:
    """Advise a run that used each of its GPUs, but left them unused for much of its time."""
    wasted, given = sum(run.wasted_gpu_hours.values()), run.gpu_hours
    if not given or wasted < max(1, _MUCH_WASTE_RATIO * given):
        return ""
    return (
        "Move the steps that need no GPU into a job of their own, or end it sooner: "
        f"it wasted {amount(wasted)} of its {amount(given)} GPU-hours."
    )


def _size(run: Run, family: _Family) -> str:
    gpu = run.fullest
    if gpu is None or gpu.peak_bytes is None or not gpu.size_bytes:
        return "No advice on size: how much of a GPU it held is unknown."
    if any(growth.verdict == "growing" for growth in run.growth):
        return "Leave it room, and watch it: its memory was still growing when it was last seen."
    if any(other.had_failed_allocations for other in run.gpus):
        return "Give it no less memory: some of its allocations failed, though it went on."
    if gpu.live_bytes is not None and gpu.fullness > _SMALL_RATIO > gpu.live_bytes / gpu.size_bytes:
        return (
            f"Cap its pool and measure again before you choose a smaller GPU: it held "
            f"{size(gpu.peak_bytes)}, but at most {size(gpu.live_bytes)} was seen live."
        )
    if family.preallocates and gpu.live_bytes is None:
        return (
            "Turn on the probe to see what it needs: it holds a constant share of the GPU, "
            "as a framework that preallocates does."
        )
    if is_full(gpu.size_bytes - gpu.peak_bytes, gpu.size_bytes):
        return f"Give it no less memory: its peak was {gpu.fullness:.0%} of the GPU."
    if gpu.fullness > _SMALL_RATIO:
        return f"Keep this size of GPU: its peak was {gpu.fullness:.0%} of it."
    if doubt := _doubt_about_shrinking(run):
        return f"No advice on size: {doubt}."
    if family.is_in_doubt:
        return "No advice on size: another of its runs went wrong, or was not seen well enough."
    peak = family.peak_bytes
    if peak > _SMALL_RATIO * gpu.size_bytes:
        return f"Keep this size of GPU: another of its runs held {size(peak)}."
    needed = math.ceil(peak * MARGIN / _GIB)
    # One large request can end a job well below the card's size, and only a probe sees that.
    lead = "If it finished its work, try" if run.state == "ended" else "Try"
    its_peak = "its peak" if run.state == "ended" else "its peak so far"
    return (
        f"{lead} a smaller GPU or a MIG instance, of {needed} GiB or more: "
        f"{its_peak} was {size(peak)} of {size(gpu.size_bytes)}."
    )


def _doubt_about_shrinking(run: Run) -> str:
    if run.is_cut:
        return "only a part of it was looked at"
    is_shared = any(gpu.is_shared for gpu in run.gpus)
    return doubt_about_peak(run) or ("it shares its GPU already" if is_shared else "")


def doubt_about_peak(run: Run, gaps_matter: bool = True) -> str:
    """Say why the run may need more than it was seen to hold, or return ""."""
    gpus, has_gaps = run.gpus, run.gaps or run.ending in ("unknown", "ended_in_a_gap")
    doubts = {
        "its data has gaps, which may hide its peak": gaps_matter and has_gaps,
        "it is too short to tell whether it grows": run.span.seconds < JUDGED_AFTER_SECONDS,
        "it was still growing": any(growth.verdict == "growing" for growth in run.growth),
        "some of its allocations failed": any(gpu.had_failed_allocations for gpu in gpus),
        "what it held of some GPUs is unknown": not run.peaks_are_known
        or any(gpu.state == "unknown" for gpu in gpus),
        "it hardly used a GPU": not run.gpus_used,
        "an Xid may have cut it short": run.xids,
    }
    return next((doubt for doubt, holds in doubts.items() if holds), "")


def _seems_to_preallocate(gpu: RunGpu) -> bool:
    """Return whether the run held a fixed share of the card, which hides what it needs."""
    if gpu.live_bytes is not None or not (gpu.curve and gpu.peak_bytes and gpu.total_bytes):
        return False
    settled = [held for time, held in gpu.curve if time >= gpu.curve[0][0] + _START_UP_SECONDS]
    if not settled or min(settled) < 0.99 * gpu.peak_bytes:
        return False
    lowest, highest = _CONTEXT_BYTES
    return gpu.fullness >= _MOSTLY_FULL_RATIO or any(
        lowest <= gpu.peak_bytes - share * gpu.total_bytes <= highest for share in _ROUND_SHARES
    )
