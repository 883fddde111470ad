"""`report --workload`: a workload's rollouts side by side, and the GPU that each would fit."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.units import count, duration, size
from gpumem_exporter.render.chart import ChartSeries

from .archive import Archive
from .document import Clock, Document, Record, Section, Table, first_few, size_line
from .job.advice import MARGIN, doubt_about_peak, trouble
from .job.document import why_no_runs
from .job.read import add_curves, read_runs
from .job.records import VERDICTS, OomExit, Run
from .job.search import Target
from .sizes import Size, mig_profiles, read_cards, smallest
from .spans import Span

MAX_PODS = 2000
_GIB = 2**30
# A Deployment's pods are named for its template's hash, and a CronJob's for the time of its run.
_REVISION = r"-(\w{6,10})-\w{5}"
_ONE_WAVE_SECONDS = 1800  # other pods are one rollout if each starts so soon after the last
_WELL_SEEN_SECONDS = 4 * 3600  # then gaps are forgiven: a service often outlives the retention
_MORE_RATIO = 1.2  # a peak stands out from this much of the one before, and a GiB more
_SAME_SIZE_RATIO = 0.85  # from this share of what it has, a GPU is no smaller
_ROWS_IN_TEXT = 30
_COLOURS = ("var(--blue)", "var(--amber)", "var(--good)", "var(--faint)")  # one for each curve


class Fit(NamedTuple):
    """What a rollout would fit in. If `needed_bytes` is unknown, `why_none` says why."""

    name: str
    advice: str
    needed_bytes: float | None = None
    mig_profile: str | None = None
    card: str | None = None
    why_none: str | None = None


@dataclass
class Rollout:
    name: str
    runs: list[Run]  # its pods, oldest first
    previous_peak_bytes: float | None
    cards: list[Size]  # that the fleet has

    @property
    def span(self) -> Span:
        return Span(self.runs[0].span.start, max(run.span.end for run in self.runs))

    @property
    def largest(self) -> Run:
        return max(self.runs, key=lambda run: run.peak_bytes or 0)

    @property
    def peak_bytes(self) -> float | None:
        """The most that one pod held of one GPU."""
        return self.largest.peak_bytes

    @property
    def change_bytes(self) -> float | None:
        peak, before = self.peak_bytes, self.previous_peak_bytes
        return peak - before if peak is not None and before is not None else None

    @property
    def needs_more(self) -> bool:
        before = self.previous_peak_bytes or 0
        return (self.change_bytes or 0) >= max(_GIB, (_MORE_RATIO - 1) * before)

    @property
    def verdict(self) -> str:
        return min((run.verdict for run in self.runs), key=VERDICTS.index)

    @property
    def bytes_per_second(self) -> float | None:
        worst = self.verdict
        growth = [each for run in self.runs for each in run.growth if each.verdict == worst]
        return max(filter(None, (each.bytes_per_second for each in growth)), default=None)

    @property
    def oom_exits(self) -> list[OomExit]:
        exits = (each for run in self.runs for each in run.oom_exits)
        return sorted(exits, key=lambda each: each.at)

    @cached_property
    def fit(self) -> Fit:
        return _fit(self)

    @property
    def advice(self) -> str:
        worst_first = sorted(
            self.runs,
            key=lambda run: (not run.oom_exits, VERDICTS.index(run.verdict), -run.span.end),
        )
        return next(filter(None, map(trouble, worst_first)), self.fit.advice)


def workload_report(archive: Archive, target: Target, span: Span, clock: Clock) -> Document:
    for metric in ("gpumem_allocation_start_time_seconds", "gpumem_process_memory_used_bytes"):
        pods = archive.server.label_values("pod", archive.select(metric, target.owner), *span)
        if len(pods) > MAX_PODS:
            cause = f"{target.name} has over the limit of {MAX_PODS:,} pods"
            raise UsageError(f"{cause}. Give a later --since")
    runs, left_out = read_runs(archive, target, span)
    cards = read_cards(archive, max(run.span.end for run in runs)) if runs else []
    rollouts = _rollouts(runs, cards)
    drawn = [rollout.largest for rollout in rollouts[-len(_COLOURS) :]]
    add_curves(archive, target, [(run, run.fullest) for run in drawn if run.fullest])
    notes = [] if runs else why_no_runs(archive, target, span, clock)
    if gaps := sum(bool(run.gaps) for run in runs):
        notes.append(
            f"The data of {count(gaps, 'pod')} has gaps, which may hide a peak or an exit."
        )
    if left_out:
        notes.append(f"{count(left_out, 'earlier pod')} of the same names: give --until.")
    if any("#" in rollout.name for rollout in rollouts):
        notes.append(
            "Its pods' names have no revision, so pods that started together count as a rollout."
        )
    records = list(map(_record, rollouts))
    return Document(
        title=f"GPU memory of {target.name}",
        notes=notes,
        sections=[_section(target, rollouts, clock)] if runs else [],
        data={"report": "workload", "since": span.start, "until": span.end, "rollouts": records},
        columns=[key for key in (records[0] if records else ["rollout"]) if key != "out_of_memory"],
        rows=records,
        simulated=any(run.simulated for run in runs),
        found=bool(runs),
    )


def _rollouts(runs: list[Run], cards: list[Size]) -> list[Rollout]:
    """Group pods by the revision in their names, or else by when they started."""
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    waves: Counter[str] = Counter()
    for run in runs:
        cluster, workload = run.owner.get("cluster", ""), run.owner.get("workload", "")
        if revision := re.fullmatch(re.escape(workload) + _REVISION, run.owner["pod"]):
            groups[cluster, revision[1]].append(run)
            continue
        wave = groups.get((cluster, f"#{waves[cluster]}"), [])
        is_replacement = any(other.owner["pod"] == run.owner["pod"] for other in wave)
        if not wave or is_replacement or run.span.start - wave[-1].span.start > _ONE_WAVE_SECONDS:
            waves[cluster] += 1
        groups[cluster, f"#{waves[cluster]}"].append(run)
    has_clusters = len({cluster for cluster, _ in groups}) > 1
    rollouts, last_peaks = [], dict[str, float | None]()  # by cluster
    for (cluster, name), pods in groups.items():
        before = last_peaks.get(cluster)
        rollouts.append(Rollout(f"{cluster}/{name}" if has_clusters else name, pods, before, cards))
        last_peaks[cluster] = rollouts[-1].peak_bytes or before
    return sorted(rollouts, key=lambda rollout: rollout.span)


def _fit(rollout: Rollout) -> Fit:
    gpu, peak, runs = rollout.largest.fullest, rollout.peak_bytes, rollout.runs
    doubts = [doubt_about_peak(run, run.seen_seconds < _WELL_SEEN_SECONDS) for run in runs]
    obstacles = {
        "it leaks": rollout.verdict == "leak",
        "it ran out of GPU memory": any(each.gpu for each in rollout.oom_exits),
        "it was still growing": rollout.verdict == "growing",
        "some of its allocations failed": any(
            gpu.had_failed_allocations for run in runs for gpu in run.gpus
        ),
        min(doubts): all(doubts),  # one pod that was seen well is enough
    }
    why_none = next((cause for cause, holds in obstacles.items() if holds), None)
    if why_none or not (gpu and peak and gpu.size_bytes):
        why_none = why_none or "its peak is unknown"
        return Fit(f"no size: {why_none}", f"No advice on size: {why_none}.", why_none=why_none)
    needed, has = peak * MARGIN, gpu.size_bytes
    if not is_full(has - peak, has):
        needed = min(needed, has)  # it has been seen to run in that
    # MIG instances can't work together as several GPUs do.
    profiles = mig_profiles(gpu.model or "") if all(len(run.gpus) <= 1 for run in runs) else []
    if gpu.is_mig:  # the real size of its own profile is known
        profiles = [
            Size(has, name) if _SAME_SIZE_RATIO <= least / has <= 1 else Size(least, name)
            for least, name in profiles
        ]
    profile, card = smallest(profiles, needed), smallest(rollout.cards, needed)
    choices = [
        prefix + each.name
        for prefix, each in (("MIG ", profile), ("", card))
        if each and (needed > has or each.size_bytes < _SAME_SIZE_RATIO * has)
    ]
    name = " or ".join(choices) or f"a card of {math.ceil(needed / _GIB)} GiB"
    held = f"its peak was {size(peak)} of {size(has)}"
    if needed > has:
        find = "Find what made it need more than the rollout before, or give"
        advice = f"{find if rollout.needs_more else 'Give'} it more room, with {name}: {held}."
    elif choices:
        advice = f"The smallest that would hold it is {name}: {held}. Measure its speed there."
    else:
        name, advice = "what it has", f"Keep this size of GPU: {held}."
    return Fit(name, advice, needed, profile.name if profile else None, card.name if card else None)


def _record(rollout: Rollout) -> Record:
    gpu, exits = rollout.largest.fullest, rollout.oom_exits
    hosts = [run.host.host_peak_bytes for run in rollout.runs if run.host]
    return {
        "rollout": rollout.name,
        "started_at": rollout.span.start,
        "last_seen_at": rollout.span.end,
        "pods": len(rollout.runs),
        "running_pods": sum(run.state == "running" for run in rollout.runs),
        "model": gpu and gpu.model,
        "size_bytes": gpu and gpu.size_bytes,
        "peak_bytes": rollout.peak_bytes,
        "change_bytes": rollout.change_bytes,
        "needs_more": rollout.needs_more,
        "host_peak_bytes": max(filter(None, hosts), default=None),
        "growth": rollout.verdict,
        "growth_bytes_per_second": rollout.bytes_per_second,
        "gpu_oom_exits": sum(bool(each.gpu) for each in exits),
        "host_oom_exits": sum(not each.gpu for each in exits),
        "needed_bytes": rollout.fit.needed_bytes,
        "mig_profile": rollout.fit.mig_profile,
        "card": rollout.fit.card,
        "why_none": rollout.fit.why_none,
        "advice": rollout.advice,
        "out_of_memory": [each._asdict() for each in exits],
    }


def _section(target: Target, rollouts: list[Rollout], clock: Clock) -> Section:
    # After a rollback, the current rollout is not the last to have started.
    end = max(rollout.span.end for rollout in rollouts)
    current = [rollout for rollout in rollouts if rollout.span.end > end - 120][-1]
    jumps = [
        f"{each.name} held {size(each.peak_bytes)}, up from {size(each.previous_peak_bytes)}"
        for each in reversed(rollouts)
        if each.needs_more
    ]
    facts = [("Latest", f"{current.name}, last seen at {clock.at(current.span.end)}.")]
    if jumps:
        facts.append(("NEEDS MORE", first_few(jumps, 3, "; ") + "."))
    if exits := current.oom_exits:
        facts.append(("Last OOM", f"{clock.at(exits[-1].at)}. {exits[-1].why}".strip()))
    start = rollouts[-len(_COLOURS) :][0].span.start
    curves = [
        ChartSeries(rollout.name, colour, [(time - start, held) for time, held in gpu.curve])
        for rollout, colour in zip(rollouts[-len(_COLOURS) :], _COLOURS, strict=False)
        if (gpu := rollout.largest.fullest)
    ]
    if (gpu := current.largest.fullest) and gpu.size_bytes:
        curves.append(size_line(gpu.size_bytes, end - start))
    rows = [_row(rollout, clock) for rollout in reversed(rollouts)]
    return Section(
        f"{target.title}: {count(len(rollouts), 'rollout')}, newest first",
        facts,
        Table(list(rows[0]), [list(row.values()) for row in rows], 4, _ROWS_IN_TEXT),
        [("What the largest pod of each of the latest rollouts held, over time", curves)],
        current.advice,
    )


def _row(rollout: Rollout, clock: Clock) -> dict[str, str]:
    growth = "LEAKING" if rollout.verdict == "leak" else rollout.verdict.replace("_", " ")
    if rate := rollout.bytes_per_second:
        growth += f", {size(rate * 3600)} an hour"
    change = rollout.change_bytes
    exits = Counter("GPU" if each.gpu else "host RAM" for each in rollout.oom_exits)
    exit_counts = [f"{number:,} {kind}" for kind, number in sorted(exits.items())]
    return {
        "rollout": rollout.name,
        "start": clock.at(rollout.span.start),
        "growth": growth,
        "would fit": rollout.fit.name,
        "time": duration(rollout.span.seconds),
        "pods": f"{len(rollout.runs):,}",
        "peak": size(rollout.peak_bytes),
        "change": "" if change is None else f"{'-' if change < 0 else '+'}{size(abs(change))}",
        "OOM exits": ", ".join(exit_counts) or "0",
    }
