"""`report --workload`: a workload's rollouts side by side, and the GPU that each would fit."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.units import duration, size
from gpumem_exporter.render.chart import ChartSeries

from .archive import Archive, Span
from .document import Clock, Document, Record, Section, Table, count, first_few
from .job.advice import MARGIN, doubt_about_peak, trouble
from .job.document import job_notes
from .job.read import JobReport, add_curves, read_runs
from .job.records import VERDICTS, OomExit, Run
from .job.search import Target
from .sizes import Size, mig_profiles, read_cards, smallest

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

    needed_bytes: float | None = None
    mig_profile: str | None = None
    card: str | None = None
    why_none: str | None = None
    change: Literal["smaller", "same", "larger"] | None = None
    choices: Sequence[str] = ()  # of the profile and the card, those that bring that change

    @property
    def name(self) -> str:
        if self.needed_bytes is None:
            return f"no size: {self.why_none}"
        if self.change == "same":
            return "what it has"
        return " or ".join(self.choices) or f"a card of {math.ceil(self.needed_bytes / _GIB)} GiB"


@dataclass
class Rollout:
    name: str
    runs: list[Run]  # its pods, oldest first
    previous_peak_bytes: float | None = None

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
        rates = (
            each.bytes_per_second
            for run in self.runs
            for each in run.growth
            if each.verdict == worst
        )
        return max(filter(None, rates), default=None)

    @property
    def oom_exits(self) -> list[OomExit]:
        return sorted(
            (each for run in self.runs for each in run.oom_exits), key=lambda each: each.at
        )


class WorkloadReport(NamedTuple):
    pods: JobReport
    rollouts: list[Rollout]  # oldest first
    cards: list[Size]


def read_workload(archive: Archive, target: Target, span: Span) -> WorkloadReport:
    for metric in ("gpumem_allocation_start_time_seconds", "gpumem_process_memory_used_bytes"):
        if (
            len(archive.server.label_values("pod", archive.select(metric, target.owner), *span))
            > MAX_PODS
        ):
            raise UsageError(
                f"{target.name} has over the limit of {MAX_PODS:,} pods. Give a later --since"
            )
    pods = read_runs(archive, target, span)
    rollouts = _rollouts(pods.runs)
    drawn = [rollout.largest for rollout in rollouts[-len(_COLOURS) :]]
    add_curves(archive, target, [(run, run.fullest) for run in drawn if run.fullest])
    cards = read_cards(archive, max(run.span.end for run in pods.runs)) if rollouts else []
    return WorkloadReport(pods, rollouts, cards)


def _rollouts(runs: list[Run]) -> list[Rollout]:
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
    by_cluster: dict[str, list[Rollout]] = defaultdict(list)
    for (cluster, name), pods in groups.items():
        by_cluster[cluster].append(Rollout(f"{cluster}/{name}" if has_clusters else name, pods))
    for rollouts in by_cluster.values():
        for before, after in pairwise(rollouts):
            after.previous_peak_bytes = before.peak_bytes or before.previous_peak_bytes
    return sorted(
        (each for rollouts in by_cluster.values() for each in rollouts), key=lambda each: each.span
    )


def _fit(rollout: Rollout, cards: list[Size]) -> Fit:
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
        return Fit(why_none=why_none or "its peak is unknown")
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
    profile, card = smallest(profiles, needed), smallest(cards, needed)
    choices = [
        prefix + each.name
        for prefix, each in (("MIG ", profile), ("", card))
        if each and (needed > has or each.size_bytes < _SAME_SIZE_RATIO * has)
    ]
    fit = Fit(
        needed, profile.name if profile else None, card.name if card else None, choices=choices
    )
    return fit._replace(change="larger" if needed > has else "smaller" if choices else "same")


def _advice(rollout: Rollout, fit: Fit) -> str:
    worst_first = sorted(
        rollout.runs,
        key=lambda run: (not run.oom_exits, VERDICTS.index(run.verdict), -run.span.end),
    )
    if troubles := next(filter(None, map(trouble, worst_first)), ""):
        return troubles
    gpu = rollout.largest.fullest
    if fit.needed_bytes is None or not (gpu and gpu.size_bytes):
        return f"No advice on size: {fit.why_none}."
    peak = f"its peak was {size(rollout.peak_bytes)} of {size(gpu.size_bytes)}"
    if fit.change == "larger":
        first = (
            "Find what made it need more than the rollout before, or give"
            if rollout.needs_more
            else "Give"
        )
        return f"{first} it more room, with {fit.name}: {peak}."
    if fit.change == "smaller":
        return f"The smallest that would hold it is {fit.name}: {peak}. Measure its speed there."
    return f"Keep this size of GPU: {peak}."


def workload_document(workload: WorkloadReport, clock: Clock) -> Document:
    name, rollouts = workload.pods.target.name, workload.rollouts
    fits = [_fit(rollout, workload.cards) for rollout in rollouts]
    records = [_record(rollout, fit) for rollout, fit in zip(rollouts, fits, strict=True)]
    notes = [] if rollouts else job_notes(workload.pods, clock)
    if gaps := sum(bool(run.gaps) for run in workload.pods.runs):
        notes.append(
            f"The data of {count(gaps, 'pod')} has gaps, which may hide a peak or an exit."
        )
    if workload.pods.runs_left_out:
        notes.append(
            f"{count(workload.pods.runs_left_out, 'earlier pod')} of the same names: give --until."
        )
    if any("#" in rollout.name for rollout in rollouts):
        notes.append(
            "Its pods' names have no revision, so pods that started together count as a rollout."
        )
    in_csv = [
        record
        | {"started_at": clock.iso(rollout.span.start), "last_seen_at": clock.iso(rollout.span.end)}
        for rollout, record in zip(rollouts, records, strict=True)
    ]
    since, until = workload.pods.looked_at
    return Document(
        title=f"GPU memory of {name}",
        notes=notes,
        sections=[_section(workload, fits, clock)] if rollouts else [],
        data={"report": "workload", "since": since, "until": until, "rollouts": records},
        columns=[key for key in (records[0] if records else ["rollout"]) if key != "out_of_memory"],
        records=in_csv,
        simulated=any(run.simulated for run in workload.pods.runs),
        found=bool(rollouts),
    )


def _record(rollout: Rollout, fit: Fit) -> Record:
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
        **{
            name: getattr(fit, name) for name in ("needed_bytes", "mig_profile", "card", "why_none")
        },
        "advice": _advice(rollout, fit),
        "out_of_memory": [each._asdict() for each in exits],
    }


def _section(workload: WorkloadReport, fits: list[Fit], clock: Clock) -> Section:
    rollouts, name = workload.rollouts, workload.pods.target.name
    pairs = list(zip(rollouts, fits, strict=True))
    # After a rollback, the current rollout is not the last to have started.
    end = max(rollout.span.end for rollout in rollouts)
    current, fit = [pair for pair in pairs if pair[0].span.end > end - 120][-1]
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
    header = (
        "rollout",
        "start",
        "growth",
        "would fit",
        "time",
        "pods",
        "peak",
        "change",
        "OOM exits",
    )
    start = rollouts[-len(_COLOURS) :][0].span.start
    curves = [
        ChartSeries(rollout.name, colour, [(time - start, held) for time, held in gpu.curve])
        for rollout, colour in zip(rollouts[-len(_COLOURS) :], _COLOURS, strict=False)
        if (gpu := rollout.largest.fullest)
    ]
    if (gpu := current.largest.fullest) and gpu.size_bytes:
        level = [(0, gpu.size_bytes), (end - start, gpu.size_bytes)]
        curves.append(ChartSeries("size", "var(--warn)", level, dashed=True))
    return Section(
        f"{name[0].upper()}{name[1:]}: {count(len(rollouts), 'rollout')}, newest first",
        facts,
        Table(header, [_row(*pair, clock) for pair in reversed(pairs)], 4, _ROWS_IN_TEXT),
        [("What the largest pod of each of the latest rollouts held, over time", curves)],
        _advice(current, fit),
    )


def _row(rollout: Rollout, fit: Fit, clock: Clock) -> tuple[str, ...]:
    growth = "LEAKING" if rollout.verdict == "leak" else rollout.verdict.replace("_", " ")
    if rate := rollout.bytes_per_second:
        growth += f", {size(rate * 3600)} an hour"
    change = rollout.change_bytes
    exits = Counter("GPU" if each.gpu else "host RAM" for each in rollout.oom_exits)
    return (
        rollout.name,
        clock.at(rollout.span.start),
        growth,
        fit.name,
        duration(rollout.span.seconds),
        f"{len(rollout.runs):,}",
        size(rollout.peak_bytes),
        "" if change is None else f"{'-' if change < 0 else '+'}{size(abs(change))}",
        ", ".join(f"{number:,} {kind}" for kind, number in sorted(exits.items())) or "0",
    )
