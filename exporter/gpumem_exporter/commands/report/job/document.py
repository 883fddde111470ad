"""The report on a job or pod as a document: ten lines for each run, with its JSON and CSV."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import fields

from gpumem_exporter.model.units import count, duration, size
from gpumem_exporter.render.chart import ChartSeries

from ..archive import Archive
from ..document import (
    Clock,
    Document,
    Record,
    Section,
    Table,
    amount,
    first_few,
    ran_out,
    size_line,
)
from ..spans import Span
from .advice import advise, is_at_host_limit, trouble
from .read import MAX_RUNS_OF_A_NAME, add_curves, read_runs
from .records import OWNER_LABELS, ReportedGpu, Run, RunGpu, RunXid
from .search import Target

_MAX_IN_FULL, _ROWS_IN_TEXT = 3, 30
_MAX_CURVES, _MAX_RUNS_WITH_CURVES = 4, 5
_GPU_FIELDS = [field.name for field in fields(ReportedGpu)]
_RUN_COLUMNS = ("run", "run_state", "started_at", "last_seen_at", "gap_seconds", "growth", "advice")
_MAX_PEAKS = 8
_JUST_BEFORE_SECONDS = 300


def job_report(archive: Archive, target: Target, span: Span, clock: Clock) -> Document:
    runs, left_out = read_runs(archive, target, span)
    highest = sorted(runs, key=lambda run: (run.peak_bytes or 0, run.span), reverse=True)
    drawn = [(run, gpu) for run in highest[:_MAX_RUNS_WITH_CURVES] for gpu in _drawn(run)]
    add_curves(archive, target, drawn)
    related = defaultdict(list)
    for run in runs:
        related[_family(run)].append(run)
    advice = {run: text for family in related.values() for run, text in advise(family).items()}
    sections = [_overview(target, runs, clock)] if runs[_MAX_IN_FULL:] else []
    for run in _in_full(runs):
        heading = _heading(run, target.is_pod)
        if runs[1:]:
            heading += f" [run {runs.index(run) + 1:,} of {len(runs):,}]"
        charts = [_chart(run, gpu) for gpu in run.gpus if gpu.curve]
        facts = _facts(run, clock)
        sections.append(Section(heading, facts, _gpu_table(run), charts, advice[run]))
    if runs:
        notes = _notes(archive, target, runs, left_out, clock)
    else:
        notes = why_no_runs(archive, target, span, clock)
    records = [_record(run, advice[run], clock) for run in runs]
    return Document(
        title=f"GPU memory of {target.name}",
        notes=notes,
        sections=sections,
        data={"report": "job", "since": span.start, "until": span.end, "runs": records},
        columns=(*OWNER_LABELS, *_RUN_COLUMNS, *_GPU_FIELDS),
        rows=[row for n, run in enumerate(runs, 1) for row in _rows(n, run, advice[run])],
        simulated=any(run.simulated for run in runs),
        found=bool(runs),
    )


def _drawn(run: Run) -> list[RunGpu]:
    """Return the GPUs that get a graph: the fullest, those that leak, then the next fullest."""
    leaking = {(growth.node, growth.gpu) for growth in run.growth if growth.verdict == "leak"}
    held, fullest = run.held_gpus, run.fullest
    held.sort(
        key=lambda gpu: (gpu is not fullest, (gpu.node, gpu.gpu) not in leaking, -gpu.fullness)
    )
    return held[:_MAX_CURVES]


def _family(run: Run) -> tuple[str | None, ...]:
    """Return a key that the runs of one submission share."""
    owner = run.owner
    job = owner.get("array_job_id") or owner.get("job_id")
    return owner.get("cluster"), job, owner.get("namespace"), None if job else owner.get("pod")


def _in_full(runs: list[Run]) -> list[Run]:
    """Return the runs to tell in full. Of many: the latest that went wrong, and the largest."""
    if not runs[_MAX_IN_FULL:]:
        return runs
    highest = max(reversed(runs), key=lambda run: run.peak_bytes or 0)
    troubled = next((run for run in reversed(runs) if trouble(run)), highest)
    return list(dict.fromkeys((troubled, highest)))


def why_no_runs(archive: Archive, target: Target, span: Span, clock: Clock) -> list[str]:
    nothing = f"Prometheus has nothing on {target.name} from {clock.span(span)}."
    causes = "It may have had no GPU, or been too short for a scrape."
    if archive.oldest is None or archive.oldest >= span.end:
        return [nothing, clock.retention(archive.oldest)]
    if archive.oldest > span.start:
        return [f"{nothing} {causes}", clock.retention(archive.oldest)]
    return [f"{nothing} {causes} If it is older, give --since."]


def _notes(
    archive: Archive, target: Target, runs: list[Run], left_out: int, clock: Clock
) -> list[str]:
    name, notes = target.name, []
    begins_with_a_gap = any(gap.start <= run.span.start for run in runs for gap in run.gaps)
    if begins_with_a_gap and (archive.oldest or 0) > runs[0].span.start:
        notes.append(f"Prometheus lacks the start of {name}. {clock.retention(archive.oldest)}")
    if len(clusters := {run.owner.get("cluster") for run in runs}) > 1:
        notes.append(f"{len(clusters)} clusters have a {name}: --cluster picks one.")
    names = Counter((*_family(run), run.owner.get("job_id")) for run in runs)
    if max(names.values()) > 1:
        if target.is_pod:
            notes.append("The name has been used more than once. Each pod is a run of its own.")
        elif all(run.has_allocations for run in runs):
            notes.append("It was requeued, or its ID was used again. Each run is kept apart.")
        else:
            notes.append(
                "Its GPU processes came in separate runs. Without allocations, a requeue or a "
                "reused ID can't be told from a pause between two steps."
            )
    if left_out:
        notes.append(
            f"Only the latest {MAX_RUNS_OF_A_NAME} runs of one name are reported. "
            f"For the {left_out:,} before them, give --until."
        )
    return notes


def _overview(target: Target, runs: list[Run], clock: Clock) -> Section:
    states = Counter(run.state for run in runs)
    hours = [run.gpu_hours for run in runs]
    total = None if None in hours else sum(filter(None, hours))
    events = {
        "ran out of memory": sum(bool(run.oom_exits) for run in runs),
        "leaked": sum(run.verdict == "leak" for run in runs),
        "had an Xid": sum(bool(run.xids) for run in runs),
        "left GPUs unused": sum(any(gpu.state == "unused" for gpu in run.gpus) for run in runs),
        "have gaps in their data": sum(bool(run.gaps) for run in runs),
    }
    tally = ", ".join(f"{n:,} {name}" for name, n in (dict(states) | events).items() if n)
    given = "unknown." if total is None else f"{amount(total)} given."
    facts = [("Runs", f"{tally}."), ("GPU-hours", given)]
    header = ("run", "name", "start", "state", "growth", "time", "GPUs used", "peak", "of its GPU")
    rows = [
        (
            str(number),
            "/".join(filter(None, (run.owner.get("cluster"), _short_name(run)))),
            clock.at(run.span.start),
            _with_marks(run.state, {"out of memory": bool(run.oom_exits), "gaps": bool(run.gaps)}),
            run.verdict.replace("_", " "),
            duration(run.span.seconds),
            f"{run.gpus_used} of {run.gpus_given or '?'}",
            *_peak_cells(run.fullest),
        )
        for number, run in enumerate(runs, 1)
    ]
    heading = f"{target.title}: {count(len(runs), 'run')}"
    return Section(heading, facts, Table(header, rows, 5, _ROWS_IN_TEXT))


def _peak_cells(gpu: RunGpu | None) -> tuple[str, str]:
    if not gpu or gpu.peak_bytes is None:
        return "", ""
    return size(gpu.peak_bytes), f"{gpu.fullness:.0%}" if gpu.size_bytes else "unknown"


def _busy_cell(gpu: RunGpu) -> str:
    if gpu.busy_ratio is None:
        return "unknown" if gpu.pids else ""
    return f"{gpu.busy_ratio:.0%}"


def _gpu_table(run: Run) -> Table:
    rows = [
        (
            gpu.node,
            _index(gpu),
            gpu.model or "unknown",
            _with_marks(gpu.state, {"shared": gpu.is_shared, "not given": gpu.given is False}),
            size(gpu.size_bytes),
            *_peak_cells(gpu),
            _busy_cell(gpu),
        )
        for gpu in run.gpus
    ]
    return Table(("node", "GPU", "model", "use", "size", "peak", "of it", "busy"), rows, 4, 0)


def _chart(run: Run, gpu: RunGpu) -> tuple[str, list[ChartSeries]]:
    start, end = run.span
    gaps = [(gap.start - start, gap.end - start) for gap in run.nodes[gpu.node].gaps]
    points = [(time - start, held) for time, held in gpu.curve]
    series = [ChartSeries("held", "var(--blue)", points, gaps=gaps)]
    if gpu.size_bytes:
        series.append(size_line(gpu.size_bytes, end - start))
    if exits := [each.at for each in run.oom_exits if (each.node, each.gpu) == (gpu.node, gpu.gpu)]:
        moment = [(min(exits) - start, height) for height in (0, gpu.peak_bytes or 0)]
        series.append(ChartSeries("out of memory", "var(--bad)", moment, dashed=True))
    return f"{gpu.node} GPU {gpu.gpu}: the most that it held, over time", series


def _record(run: Run, advice: str, clock: Clock) -> Record:
    sites, exits = Counter(run.sites).most_common(), sorted(run.oom_exits, key=lambda each: each.at)
    nodes = sorted(run.nodes.items())
    return {name: run.owner.get(name) for name in OWNER_LABELS} | {
        "state": run.state,
        "started_at": run.began_earlier or run.span.start,
        "last_seen_at": run.span.end,
        "nodes": [name for name, _ in nodes],
        "gpus_given": run.gpus_given,
        "gpus_used": run.gpus_used,
        "gpu_hours": run.gpu_hours,
        "wasted_gpu_hours": run.wasted_gpu_hours,
        "gpus": [_gpu_record(gpu) for gpu in run.gpus],
        "host_peak_bytes": run.host and run.host.host_peak_bytes,
        "host_limit_bytes": run.host and run.host.host_limit_bytes,
        "growth": {"verdict": run.verdict, "holders": [growth._asdict() for growth in run.growth]},
        "sites": [{"site": site, "growth_bytes": grown} for site, grown in sites],
        "xids": [xid._asdict() for xid in sorted(run.xids, key=lambda xid: xid.at)],
        "out_of_memory": [each._asdict() for each in exits],
        "orphans": [leftover._asdict() for leftover in run.leftovers],
        "gaps": [{"node": name} | gap._asdict() for name, node in nodes for gap in node.gaps],
        "ending": _ending(run, clock),
        "advice": advice,
    }


def _gpu_record(gpu: RunGpu) -> Record:
    return {name: getattr(gpu, name) for name in _GPU_FIELDS}


def _rows(number: int, run: Run, advice: str) -> list[Record]:
    """Return the CSV rows of a run: one for each GPU."""
    shared: Record = {
        **run.owner,
        "run": number,
        "run_state": run.state,
        "started_at": run.began_earlier or run.span.start,
        "last_seen_at": run.span.end,
        "growth": run.verdict,
        "advice": advice,
    }
    gaps = {name: sum(gap.seconds for gap in node.gaps) for name, node in run.nodes.items()}
    rows = [shared | _gpu_record(gpu) | {"gap_seconds": gaps[gpu.node]} for gpu in run.gpus]
    return rows or [shared]


def _short_name(run: Run) -> str:
    owner = run.owner
    if owner.get("array_task_id"):
        return f"{owner.get('array_job_id')}_{owner['array_task_id']}"
    return owner.get("job_id") or f"{owner.get('namespace', '')}/{owner.get('pod', '')}"


def _heading(run: Run, is_pod: bool) -> str:
    owner = run.owner
    if is_pod:
        name = f"Pod {owner.get('namespace')}/{owner.get('pod')}"
    else:
        name = f"Job {_short_name(run)}" + (
            f" ({owner['job_name']})" if "job_name" in owner else ""
        )
    shown = ("user", "workload", "account", "partition", "cluster")
    return ", ".join([name, *(f"{label} {owner[label]}" for label in shown if label in owner)])


def _facts(run: Run, clock: Clock) -> list[tuple[str, str]]:
    return [
        ("Time", _time(run, clock)),
        ("GPUs", _gpus(run)),
        ("Peak", _peaks(run)),
        ("Host RAM", _host(run)),
        ("Growth", _growth(run)),
        ("Lines", _lines(run)),
        ("Xids", _xids(run, clock)),
        ("End", _ending(run, clock)),
    ]


def _time(run: Run, clock: Clock) -> str:
    names = sorted(run.nodes)
    where = count(len(names), "node") if names[3:] else ", ".join(names)
    text = f"{clock.span(run.span)} ({duration(run.span.seconds)}) on {where}."
    if run.began_earlier is not None:
        text += f" It began earlier, at {clock.at(run.began_earlier)}: see --since."
    if gaps := run.gaps:
        lacking = [node.name for node in run.nodes.values() if node.gaps]
        which = f" of {first_few(sorted(lacking), 3)}" if names[1:] else ""
        text += f" NO DATA{which} for {clock.gaps(gaps)}."
    return text


def _gpus(run: Run) -> str:
    gpus, given = run.gpus, run.gpus_given
    if given is None:
        text = f"{run.gpus_used:,} used; how many it was given is unknown"
    else:
        text = f"{run.gpus_used:,} used of {given:,} given"
    states = {"unused": "unused", "idle": "idle", "unknown": "use unknown"}
    groups = {name: [gpu for gpu in gpus if gpu.state == state] for state, name in states.items()}
    groups["NOT GIVEN to it"] = [gpu for gpu in gpus if gpu.given is False]
    listed = [f"{name}: {_places(run, group)}" for name, group in groups.items() if group]
    text = "; ".join([text, *listed]) + "."
    used = [gpu.busy_ratio for gpu in gpus if gpu.state == "used"]
    if used and None not in used:
        text += f" Busy {sum(filter(None, used)) / len(used):.0%} of the time"
        text += " seen." if run.gaps else "."
    elif used:
        text += " How busy is unknown."
    hours = [f"{amount(hours)} {state}" for state, hours in run.wasted_gpu_hours.items()]
    if run.gpu_hours is not None:
        hours.insert(0, f"{amount(run.gpu_hours)} given")
    seen = " in the time seen" if run.gaps and run.wasted_gpu_hours else ""
    return text + (f" GPU-hours: {', '.join(hours)}{seen}." if hours else "")


def _with_marks(text: str, marks: dict[str, bool]) -> str:
    """Append each mark that applies, after a comma."""
    return ", ".join([text, *(mark for mark, applies in marks.items() if applies)])


def _index(gpu: RunGpu) -> str:
    return f"{gpu.gpu} (MIG)" if gpu.is_mig else gpu.gpu


def _places(run: Run, gpus: Iterable[RunGpu]) -> str:
    by_node = defaultdict(list)
    for gpu in gpus:
        by_node[gpu.node].append(_index(gpu))
    return first_few([_place(run, node, ",".join(indexes)) for node, indexes in by_node.items()], 2)


def _place(run: Run, node: str, gpu: str | None) -> str:
    return f"GPU {gpu}" if len(run.nodes) == 1 else f"{node} GPU {gpu}"


def _peaks(run: Run) -> str:
    if not (fullest := run.fullest):
        if not run.peaks_are_known:
            return "Unknown: Prometheus lacks its peaks."
        return "No process of it was seen to hold GPU memory."

    def peak(gpu: RunGpu) -> str:
        kind = " quota" if gpu.quota_bytes else " MIG" if gpu.is_mig else ""
        ratio = _with_marks(f"{gpu.fullness:.0%}", {"shared": gpu.is_shared})
        of = f" of {size(gpu.size_bytes)}{kind} ({ratio})" if gpu.size_bytes else ", size unknown"
        return f"{_place(run, gpu.node, gpu.gpu)}: {size(gpu.peak_bytes)}{of}"

    if len(held := run.held_gpus) <= _MAX_PEAKS:
        text = "; ".join(map(peak, held)) + "."
    else:
        emptiest = min(held, key=lambda gpu: gpu.fullness)
        text = f"Highest {peak(fullest)}; lowest {peak(emptiest)}. --csv has each."
    if fullest.live_bytes is not None:
        text += f" At most {size(fullest.live_bytes)} was seen live."
    if not run.peaks_are_known:
        text += " The peaks of its other GPUs are unknown."
    return text


def _process(run: Run) -> str:
    return "GPU process" if run.gpus else "watched process"


def _host(run: Run) -> str:
    if not (node := run.host):
        return "Unknown."
    limit = f", with a limit of {size(node.host_limit_bytes)}" if node.host_limit_bytes else ""
    where = f" on {node.name}" if len(run.nodes) > 1 else ""
    return f"{size(node.host_peak_bytes)} at most in its {_process(run)}es{where}{limit}."


def _growth(run: Run) -> str:
    worst = run.verdict
    if worst == "unknown":
        cause = "it held no GPU memory" if run.peaks_are_known else "Prometheus lacks its series"
        return f"Unknown: {cause}."
    if not run.growth:
        return "Steady." if worst == "steady" else "Too short to judge."
    found = [growth for growth in run.growth if growth.verdict == worst]
    found.sort(key=lambda growth: (-(growth.bytes_per_second or 0), growth.node, growth.gpu or ""))
    holders = []
    for growth in found:
        who = f"PID {growth.pid}" if growth.pid else "its processes"
        on_gpu = _place(run, growth.node, growth.gpu)
        text = f"{who} on {growth.node}'s host RAM" if growth.is_host_ram else f"{who} on {on_gpu}"
        if growth.bytes_per_second:
            text += f", {size(growth.bytes_per_second * 3600)} an hour"
        holders.append(text)
    name = {"leak": "LEAKING", "growing": "Growing", "levelled_off": "Grew, then levelled off"}
    return f"{name[worst]}: {first_few(holders, 2, '; ')}."


def _lines(run: Run) -> str:
    if most_first := Counter(run.sites).most_common():
        # The sentence on an exit from a leak has the final amount.
        has_amount = any(each.cause == "leak" for each in run.oom_exits)
        sites = [site if has_amount else f"{site} grew by {size(by)}" for site, by in most_first]
        return first_few(sites, 3, "; ") + "."
    if any(gpu.live_bytes is not None for gpu in run.gpus):
        return "Its probe saw no line grow."
    return "Unknown: only the probe can name a line that leaks."


def _xids(run: Run, clock: Clock) -> str:
    if not run.xids:
        return "None seen."
    alike: dict[tuple[str, str, str], list[RunXid]] = defaultdict(list)
    for xid in sorted(run.xids, key=lambda xid: xid.at):
        alike[xid.xid, xid.node, xid.gpu].append(xid)
    texts = []
    for first, *again in alike.values():
        kind = " (a program's fault)" if first.kind == "application" else ""
        text = f"{first.xid}{kind} on {_place(run, first.node, first.gpu)} at {clock.at(first.at)}"
        if again:
            text += " and later"
        texts.append(_with_marks(text, {"maybe a neighbour's": first.maybe_a_neighbours}))
    return first_few(texts, 3, "; ") + "."


def _ending(run: Run, clock: Clock) -> str:
    """Say what was seen around the end of a run. Prometheus has no exit status."""
    over = "Ended" if run.has_allocations else f"Its last {_process(run)} ended"
    end = clock.at(run.span.end)
    if run.went_on:
        endings = {"running": " It is running now.", "ended": " It has ended since."}
        parts = [f"After {end}, where --until stops this report.{endings.get(run.state, '')}"]
    else:
        endings = {
            "running": "Running.",
            "ended": f"{over}.",
            "ended_in_a_gap": f"{over} in a gap in the data, after {end}.",
            "unknown": f"Unknown: the data stops at {end}, while it still ran.",
        }
        parts = [endings[run.ending]]
    if first := run.first_oom_exit:
        who = f"PID {first.pid}" if first.pid else "It"
        who += f" ({first.program})" if first.program else ""
        what = ran_out(first.certain, first.gpu and _place(run, first.node, first.gpu))
        others = f", as did {len(run.oom_exits) - 1:,} more" if run.oom_exits[1:] else ""
        parts.append(f"{who} {what} at {clock.at(first.at)}{others}. {first.why}".strip())
    if run.state == "ended" and not run.went_on:
        late = [xid for xid in run.xids if xid.at >= run.span.end - _JUST_BEFORE_SECONDS]
        if late:
            parts.append(f"Xid {min(late, key=lambda xid: xid.at).xid} came in its last minutes.")
        if is_at_host_limit(run):
            parts.append("It was last seen at its limit of host RAM.")
        parts.append("Its exit status is unknown.")
    if run.leftovers:
        left = sorted({f"PID {orphan.pid} on {orphan.node}" for orphan in run.leftovers})
        last = clock.at(max(orphan.last_seen_at for orphan in run.leftovers))
        parts.append(f"It left orphans, last seen at {last}: {first_few(left, 2)}.")
    return " ".join(parts)
