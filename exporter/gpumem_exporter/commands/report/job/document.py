"""The report on a job or pod as a document: ten lines for each run, with its JSON and CSV."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpumem_exporter.commands.report.document import (
    Clock,
    Document,
    Record,
    Section,
    Table,
    amount,
    count,
    first_few,
    ran_out,
)
from gpumem_exporter.model.units import duration, size
from gpumem_exporter.render.chart import ChartSeries

from .advice import advise, is_at_host_limit, trouble
from .read import MAX_RUNS_OF_A_NAME, JobReport
from .records import OWNER_LABELS, Run, RunGpu, RunXid

_MAX_IN_FULL, _ROWS_IN_TEXT = 3, 30
_GPU_FIELDS = (
    "node",
    "gpu",
    "gpu_uuid",
    "model",
    "given",
    "share",
    "state",
    "peak_bytes",
    "live_bytes",
    "total_bytes",
    "quota_bytes",
    "busy_ratio",
)
_RUN_COLUMNS = ("run", "run_state", "started_at", "last_seen_at", "gap_seconds", "growth", "advice")
_MAX_PEAKS = 8
_JUST_BEFORE_SECONDS = 300


def job_document(report: JobReport, clock: Clock) -> Document:
    runs, is_pod = report.runs, report.target.is_pod
    related = defaultdict(list)
    for run in runs:
        related[_family(run)].append(run)
    advice = {run: text for family in related.values() for run, text in advise(family).items()}
    sections = [_overview(report, clock)] if runs[_MAX_IN_FULL:] else []
    for run in _in_full(runs):
        heading = _heading(run, is_pod)
        if runs[1:]:
            heading += f" [run {runs.index(run) + 1:,} of {len(runs):,}]"
        charts = [_chart(run, gpu) for gpu in run.gpus if gpu.curve]
        facts = _facts(run, clock)
        sections.append(Section(heading, facts, _gpu_table(run), charts, advice[run]))
    return Document(
        title=f"GPU memory of {report.target.name}",
        notes=job_notes(report, clock),
        sections=sections,
        data={
            "report": "job",
            "since": report.looked_at.start,
            "until": report.looked_at.end,
            "runs": [_record(run, advice[run], clock) for run in runs],
        },
        columns=(*OWNER_LABELS, *_RUN_COLUMNS, *_GPU_FIELDS),
        records=[row for n, run in enumerate(runs, 1) for row in _rows(n, run, advice[run], clock)],
        simulated=any(run.simulated for run in runs),
        found=bool(runs),
    )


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


def job_notes(report: JobReport, clock: Clock) -> list[str]:
    name, runs = report.target.name, report.runs
    if not runs:
        nothing = f"Prometheus has nothing on {name} from {clock.span(report.looked_at)}."
        causes = "It may have had no GPU, or been too short for a scrape."
        if report.oldest is None:
            return [nothing, clock.retention(None)]
        if report.oldest >= report.looked_at.end:
            return [nothing, clock.retention(report.oldest)]
        if report.oldest > report.looked_at.start:
            return [f"{nothing} {causes}", clock.retention(report.oldest)]
        return [f"{nothing} {causes} If it is older, give --since."]
    notes = []
    if report.oldest is not None and report.oldest > runs[0].span.start:
        notes.append(f"Prometheus lacks the start of {name}. {clock.retention(report.oldest)}")
    if len(clusters := {run.owner.get("cluster") for run in runs}) > 1:
        notes.append(f"{len(clusters)} clusters have a {name}: --cluster picks one.")
    names = Counter((*_family(run), run.owner.get("job_id")) for run in runs)
    if max(names.values()) > 1:
        if report.target.is_pod:
            notes.append("The name has been used more than once. Each pod is a run of its own.")
        elif all(run.has_allocations for run in runs):
            notes.append("It was requeued, or its ID was used again. Each run is kept apart.")
        else:
            notes.append(
                "Its GPU processes came in separate runs. Without allocations, a requeue or a "
                "reused ID can't be told from a pause between two steps."
            )
    if report.runs_left_out:
        notes.append(
            f"Only the latest {MAX_RUNS_OF_A_NAME} runs of one name are reported. "
            f"For the {report.runs_left_out:,} before them, give --until."
        )
    return notes


def _overview(report: JobReport, clock: Clock) -> Section:
    runs = report.runs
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
    facts = [
        (
            "Runs",
            ", ".join(f"{n:,} {name}" for name, n in (dict(states) | events).items() if n) + ".",
        ),
        ("GPU-hours", "unknown." if total is None else f"{amount(total)} given."),
    ]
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
    name = report.target.name
    heading = f"{name[0].upper()}{name[1:]}: {count(len(runs), 'run')}"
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
        level = [(0, gpu.size_bytes), (end - start, gpu.size_bytes)]
        series.append(ChartSeries("size", "var(--warn)", level, dashed=True))
    if exits := [each.at for each in run.oom_exits if (each.node, each.gpu) == (gpu.node, gpu.gpu)]:
        moment = [(min(exits) - start, height) for height in (0, gpu.peak_bytes or 0)]
        series.append(ChartSeries("out of memory", "var(--bad)", moment, dashed=True))
    return f"{gpu.node} GPU {gpu.gpu}: the most that it held, over time", series


def _record(run: Run, advice: str, clock: Clock) -> Record:
    sites = Counter(run.sites).most_common()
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
        "growth": {
            "verdict": run.verdict,
            "holders": [growth._asdict() for growth in run.growth],
        },
        "sites": [{"site": site, "growth_bytes": grown} for site, grown in sites],
        "xids": [xid._asdict() for xid in sorted(run.xids, key=lambda xid: xid.at)],
        "out_of_memory": [
            each._asdict() for each in sorted(run.oom_exits, key=lambda each: each.at)
        ],
        "orphans": [leftover._asdict() for leftover in run.leftovers],
        "gaps": [{"node": name} | gap._asdict() for name, node in nodes for gap in node.gaps],
        "ending": _ending(run, clock),
        "advice": advice,
    }


def _gpu_record(gpu: RunGpu) -> Record:
    return {name: getattr(gpu, name) for name in _GPU_FIELDS}


def _rows(number: int, run: Run, advice: str, clock: Clock) -> list[Record]:
    """Return the CSV rows of a run: one for each GPU."""
    shared: Record = {
        **run.owner,
        "run": number,
        "run_state": run.state,
        "started_at": clock.iso(run.began_earlier or run.span.start),
        "last_seen_at": clock.iso(run.span.end),
        "growth": run.verdict,
        "advice": advice,
    }
    gaps = {name: sum(gap.seconds for gap in node.gaps) for name, node in run.nodes.items()}
    return [shared | _gpu_record(gpu) | {"gap_seconds": gaps[gpu.node]} for gpu in run.gpus] or [
        shared
    ]


def _short_name(run: Run) -> str:
    owner = run.owner
    if owner.get("array_task_id"):
        return f"{owner.get('array_job_id')}_{owner['array_task_id']}"
    return owner.get("job_id") or f"{owner.get('namespace', '')}/{owner.get('pod', '')}"


def _heading(run: Run, is_pod: bool) -> str:
    owner = run.owner
    name = (
        f"Pod {owner.get('namespace')}/{owner.get('pod')}" if is_pod else f"Job {_short_name(run)}"
    )
    if not is_pod and "job_name" in owner:
        name += f" ({owner['job_name']})"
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
    text += (
        "".join(f"; {name}: {_places(run, group)}" for name, group in groups.items() if group) + "."
    )
    used = [gpu.busy_ratio for gpu in gpus if gpu.state == "used"]
    if used and None not in used:
        text += f" Busy {sum(filter(None, used)) / len(used):.0%} of the time"
        text += " seen." if run.gaps else "."
    elif used:
        text += " How busy is unknown."
    hours = [f"{amount(hours)} {state}" for state, hours in run.wasted_gpu_hours.items()]
    if run.gpu_hours is not None:
        hours.insert(0, f"{amount(run.gpu_hours)} given")
    return text + (f" GPU-hours: {', '.join(hours)}." if hours else "")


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
    held = [gpu for gpu in run.gpus if gpu.peak_bytes is not None]
    if not (fullest := run.fullest):
        if not run.peaks_are_known:
            return "Unknown: Prometheus lacks its peaks."
        return "No process of it was seen to hold GPU memory."

    def peak(gpu: RunGpu) -> str:
        kind = " quota" if gpu.quota_bytes else " MIG" if gpu.is_mig else ""
        ratio = _with_marks(f"{gpu.fullness:.0%}", {"shared": gpu.is_shared})
        of = f" of {size(gpu.size_bytes)}{kind} ({ratio})" if gpu.size_bytes else ", size unknown"
        return f"{_place(run, gpu.node, gpu.gpu)}: {size(gpu.peak_bytes)}{of}"

    if len(held) <= _MAX_PEAKS:
        text = "; ".join(map(peak, held)) + "."
    else:
        emptiest = min(held, key=lambda gpu: gpu.fullness)
        text = f"Highest {peak(fullest)}; lowest {peak(emptiest)}. --csv has each."
    if fullest.live_bytes is not None:
        text += f" At most {size(fullest.live_bytes)} was seen live."
    if not run.peaks_are_known:
        text += " The peaks of its other GPUs are unknown."
    return text


def _host(run: Run) -> str:
    if not (node := run.host):
        return "Unknown."
    limit = f", with a limit of {size(node.host_limit_bytes)}" if node.host_limit_bytes else ""
    where = f" on {node.name}" if len(run.nodes) > 1 else ""
    return f"{size(node.host_peak_bytes)} at most in its GPU processes{where}{limit}."


def _growth(run: Run) -> str:
    worst = run.verdict
    if worst == "unknown":
        cause = "it held no GPU memory" if run.peaks_are_known else "Prometheus lacks its series"
        return f"Unknown: {cause}."
    if not run.growth:
        return "Steady." if worst == "steady" else "Too short to judge."
    found = [growth for growth in run.growth if growth.verdict == worst]
    holders = []
    for growth in sorted(
        found, key=lambda growth: (-(growth.bytes_per_second or 0), growth.node, growth.gpu or "")
    ):
        where = (
            f"{growth.node}'s host RAM"
            if growth.is_host_ram
            else _place(run, growth.node, growth.gpu)
        )
        rate = (
            f", {size(growth.bytes_per_second * 3600)} an hour" if growth.bytes_per_second else ""
        )
        holders.append(f"{f'PID {growth.pid}' if growth.pid else 'its processes'} on {where}{rate}")
    name = {"leak": "LEAKING", "growing": "Growing", "levelled_off": "Grew, then levelled off"}
    return f"{name[worst]}: {first_few(holders, 2, '; ')}."


def _lines(run: Run) -> str:
    if most_first := Counter(run.sites).most_common():
        if any(each.cause == "leak" for each in run.oom_exits):  # its sentence has the final amount
            return first_few([site for site, _ in most_first], 3, "; ") + "."
        return (
            first_few([f"{site} grew by {size(grown)}" for site, grown in most_first], 3, "; ")
            + "."
        )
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
    over = "Ended" if run.has_allocations else "Its last GPU process ended"
    parts = [
        {
            "running": "Running.",
            "ended": f"{over}.",
            "ended_in_a_gap": f"{over} in a gap in the data, after {clock.at(run.span.end)}.",
            "unknown": f"Unknown: the data stops at {clock.at(run.span.end)}, while it still ran.",
        }[run.ending]
    ]
    if run.went_on:
        since = {"running": " It is running now.", "ended": " It has ended since."}.get(
            run.state, ""
        )
        parts = [f"After {clock.at(run.span.end)}, where --until stops this report.{since}"]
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
        left = first_few(
            sorted({f"PID {orphan.pid} on {orphan.node}" for orphan in run.leftovers}), 2
        )
        last = clock.at(max(orphan.last_seen_at for orphan in run.leftovers))
        parts.append(f"It left orphans, last seen at {last}: {left}.")
    return " ".join(parts)
