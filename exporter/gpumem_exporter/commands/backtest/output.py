"""The result of a backtest, for people and as JSON."""

import json
from collections.abc import Sequence
from datetime import datetime, tzinfo

from msgspec.structs import asdict

from gpumem_exporter.analysis.verdicts.wording import describe_again, describe_earlier, ordinal
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import count, duration, size
from gpumem_exporter.render.terminal import plain_lines, table

from .records import Fill, Labels, ReplayedAlert
from .summary import MIN_SAMPLES, MIN_SECONDS, Summary
from .thresholds import THRESHOLD_NAMES, Thresholds

_SIMULATED = "Some of this history is SIMULATED: it comes from `gpumem-exporter demo`."
_TOO_SHORT = (
    f"The history is too short to judge: nothing in it was seen for {MIN_SECONDS // 60} minutes "
    f"and {MIN_SAMPLES} samples."
)
_OWNER_LABELS = ("user", "namespace", "pod", "workload", "job_id", "job_name", "account")


def caveats(alerts: Sequence[ReplayedAlert], summary: Summary) -> list[str]:
    """Return the notes that go with the alerts, in either format."""
    found = [_SIMULATED] if summary.simulated else []
    if summary.first is None:
        cause = "no sample lies in the time asked for" if summary.rows else "no sample was read"
        found.append(f"There is nothing to judge: {cause}.")
    elif _too_short(alerts, summary):
        found.append(_TOO_SHORT)
    return found + summary.notes()


def as_json(alerts: Sequence[ReplayedAlert], summary: Summary, thresholds: Thresholds) -> str:
    history = {
        "sources": summary.sources,
        "first_at": summary.first,
        "last_at": summary.last,
        "rows": summary.rows,
        "skipped_rows": summary.skipped,
        "gpus": summary.memories("gpu"),
        "hosts": summary.memories("host"),
        "holders": summary.holders(),
        "holders_judged": summary.holders_judged(),
        "too_short": _too_short(alerts, summary),
        "simulated": summary.simulated,
        "partial": summary.partial,
        "formats": [
            {"source": source, "format": name, "columns": columns}
            for source, (name, columns) in summary.formats.items()
        ],
        "peaks": [{"labels": dict(gpu), **peak._asdict()} for gpu, peak in summary.peaks.items()],
    }
    result = {
        "alerts": [_entry(alert) for alert in alerts],
        "fills": [
            {"at": fill.at, "kind": fill.kind, "labels": dict(fill.labels)}
            | fill.recurrence._asdict()
            for fill in summary.fills
        ],
        "history": history,
        "thresholds": {name: getattr(thresholds, name) for name in THRESHOLD_NAMES},
        "notes": caveats(alerts, summary),
    }
    return json.dumps(result, indent=2)


def _too_short(alerts: Sequence[ReplayedAlert], summary: Summary) -> bool:
    return not alerts and not summary.holders_judged()


def _entry(alert: ReplayedAlert) -> dict[str, object]:
    labels = dict(alert.labels)
    return {
        **asdict(alert),
        "gpu_uuid": labels.get("gpu_uuid"),
        "pid": int(labels["pid"]) if labels.get("pid", "").isdecimal() else None,
        "labels": labels,
        "earlier": alert.earlier and alert.earlier._asdict(),
        "lead_seconds": None if alert.ran_out_at is None else alert.ran_out_at - alert.starts_at,
    }


def as_text(
    alerts: Sequence[ReplayedAlert], summary: Summary, thresholds: Thresholds, zone: tzinfo | None
) -> str:
    def when(time: float) -> str:
        return datetime.fromtimestamp(time).astimezone(zone).strftime("%Y-%m-%d %H:%M %Z")

    lines = []
    for alert in alerts:
        urgency = "PAGE  " if alert.severity == "critical" else "ticket"
        lines += [
            f"{when(alert.starts_at)}  {urgency}  {alert.alertname}",
            f"  {_who(alert)}",
            f"  {_state(alert)}",
            f"  {_outcome(alert)}",
            "",
        ]
    for fill in {each.workload: each for each in summary.fills}.values():
        again = describe_again(fill.recurrence)
        what = "The memory filled up" + (again and f", {again}")
        lines += [f"{when(fill.at)}  full", f"  {_who(fill)}", f"  {what}.", ""]
    pages = sum(alert.severity == "critical" for alert in alerts)
    if alerts:
        tickets = count(len(alerts) - pages, "ticket")
        lines.append(f"It would have raised {count(pages, 'page')} and {tickets}.")
    elif summary.partial:
        lines.append("No alert was found, but the history is partial, so some may be missing.")
    elif summary.holders_judged():
        lines.append("No alert would have fired.")
    lines += caveats(alerts, summary)
    sources = summary.sources
    named = ", ".join(sources) if len(sources) <= 3 else count(len(sources), "file")
    skipped = f", and skipped {summary.skipped:,}" if summary.skipped else ""
    facts = [("Read:", f"{count(summary.rows, 'sample')} from {named}{skipped}")]
    readings = (
        f"{name}: " + "; ".join(f"{meaning} = {column}" for meaning, column in columns.items())
        for name, columns in summary.formats.values()
    )
    facts += [("Columns:", reading) for reading in dict.fromkeys(readings)]
    if summary.first is not None and summary.last is not None:
        length, hosts = duration(summary.last - summary.first), summary.memories("host")
        ram = f" and the RAM of {count(hosts, 'node')}" if hosts else ""
        judged = f"{summary.holders_judged():,} seen for long enough to judge"
        facts += [
            ("Time:", f"{when(summary.first)} to {when(summary.last)} ({length})"),
            ("Memory:", f"{count(summary.memories('gpu'), 'GPU')}{ram}"),
            ("Holders:", f"{summary.holders():,} (processes or whole GPUs), {judged}"),
        ]
    page = f"page under {duration(thresholds.leak_page_seconds)} left"
    ticket = f"ticket under {duration(thresholds.leak_warning_seconds)}"
    rest = f"{ticket}, headroom {thresholds.headroom_ratio:.0%}"
    facts.append(("Thresholds:", f"{page if thresholds.leak_pages else 'no pages'}, {rest}"))
    if overrides := thresholds.overrides:
        labels = ", ".join(sorted({label for each in overrides for label, _ in each.patterns}))
        facts.append(("Overrides:", f"{len(overrides)}, by {labels}"))
    lines += plain_lines(table(("", ""), facts))
    if peaks := [
        (_place(gpu, "gpu"), size(peak.used_bytes), size(peak.total_bytes), when(peak.at))
        for gpu, peak in sorted(summary.peaks.items())
    ]:
        lines += ["", *plain_lines(table(("GPU", "PEAK", "OF", "AT"), peaks, (1, 2)))]
    return "\n".join(map(printable, lines))


def _who(alert: ReplayedAlert | Fill) -> str:
    labels = dict(alert.labels)
    if "pid" in labels:
        name = alert.program or labels.get("command")
        who = f"PID {labels['pid']}" + (f" ({name})" if name else "")
    elif alert.kind == "cgroup":
        who = "A whole job or container"
    elif alert.kind == "workers":
        who = "Workers piling up"
    else:
        who = "Memory (the history names no process for it)"
    owner = ", ".join(f"{name} {labels[name]}" for name in _OWNER_LABELS if name in labels)
    return f"{who} on {_place(alert.labels, alert.kind)}" + (f"; {owner}" if owner else "")


def _place(pairs: Labels, kind: str) -> str:
    labels = dict(pairs)
    names = ("gpu", "gpu_uuid", "pci_address", "serial", "gpu_of_process")
    gpu = [labels[name] for name in names if name in labels]
    memory = " ".join(["GPU", *gpu[:2]]) if gpu else "the GPU"
    place = [
        labels.get("cluster") or labels.get("run"),
        labels.get("node") or labels.get("instance") or labels.get("log"),
        "host RAM" if kind in ("host", "cgroup") else memory,
        f"MIG instance {labels['mig_instance']}" if "mig_instance" in labels else None,
    ]
    return " ".join(filter(None, place))


def _state(alert: ReplayedAlert) -> str:
    rate, left = alert.growth_bytes_per_second, alert.seconds_left
    growth = f" and grew by {size(rate * 3600)} an hour" if rate else ""
    forecast = "" if left is None else f": out of memory in {duration(left)}"
    if alert.stairs:
        growth += f", in {alert.stairs} equal steps"
    if alert.spike_bytes:
        forecast += f", if a spike of {size(alert.spike_bytes)} that was seen before comes again"
    state = f"It held {size(alert.held_bytes)}{growth}{forecast}."
    if earlier := alert.earlier:
        state += f" It had run out {describe_earlier(earlier)}."
        state += f" This would be the {ordinal(earlier.times + 1)} time."
    return state


def _outcome(alert: ReplayedAlert) -> str:
    if alert.ran_out_at is not None:
        return f"The memory ran out {duration(alert.ran_out_at - alert.starts_at)} later."
    if alert.ends_at is None:
        return "It was still firing when the history ended."
    lasted = duration(alert.ends_at - alert.starts_at)
    return f"It ended after {lasted}, and the memory was not seen full."
