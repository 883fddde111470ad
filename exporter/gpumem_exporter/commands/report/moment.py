"""`report --at --node`: who held what on a node at one time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.units import duration, size
from gpumem_exporter.prometheus.promql import equals, literal, matches

from .archive import Archive, Labels, Span, node_of, presences, program_of, stamps
from .document import Clock, Document, Record, Section, Table, first_few, ran_out

EVENTS_WITHIN_SECONDS = 900
_CURRENT_SECONDS = 300  # a scrape counts as current for this long, as in Prometheus
_AROUND_SECONDS = 7 * 86400
_DEVICE_METRICS = {
    "up": "gpumem_device_up",
    "blind": "gpumem_device_blind",
    "allocated": "gpumem_device_allocated",
    "total_bytes": "gpumem_device_memory_total_bytes",
    "used_bytes": "gpumem_device_memory_used_bytes",
    "peak_bytes": "gpumem_device_memory_peak_bytes",
    "unattributed_bytes": "gpumem_device_memory_unattributed_bytes",
}
OWNER = ("user", "namespace", "pod", "container", "workload", "job_id", "job_name")
HOLDER_HEADER = ("PID", "program", "user", "job or pod", "state", "held")
_COLUMNS = ("cluster", "node", "scraped_at", "gpu", "gpu_uuid", "total_bytes", "given_to")
_HOLDER_COLUMNS = ("pid", "command", *OWNER, "used_bytes", "peak_bytes", "states", "program")
RULES_SECONDS = 61  # the rules run once a minute, and not at the time of a scrape
_NOTICEABLE_BYTES = 2**30  # of unattributed memory
_OLD_SECONDS = 90


class PastHolder(NamedTuple):
    labels: Labels
    used_bytes: float
    peak_bytes: float | None
    states: list[str]  # such as idle or leaking
    program: str | None

    @property
    def cells(self) -> tuple[str, ...]:
        """Its part of a table's row, under HOLDER_HEADER."""
        pid, user = self.labels.get("pid", ""), self.labels.get("user", "")
        states = ", ".join(self.states)
        return pid, self.program or "", user, _owner(self.labels), states, size(self.used_bytes)

    @property
    def record(self) -> Record:
        figures = {
            name: getattr(self, name) for name in ("used_bytes", "peak_bytes", "states", "program")
        }
        return _picked(self.labels, "pid", "command", *OWNER) | figures


@dataclass
class PastDevice:
    labels: Labels
    figures: dict[str, float] = field(default_factory=dict)  # by the keys of _DEVICE_METRICS
    allocations: list[Labels] = field(default_factory=list)  # with `state` if unused or idle
    holders: list[PastHolder] = field(default_factory=list)


class Event(NamedTuple):
    at: float
    labels: Labels  # of an Xid, or of a process that ran out of memory


class PastScrape(NamedTuple):
    labels: Labels
    at: float
    driver_answered: bool
    simulated: bool
    devices: list[PastDevice]
    events: list[Event]


class NodeAtTime(NamedTuple):
    node: str
    at: float
    scrapes: list[PastScrape]  # several, if clusters share the name
    # If there is no scrape, these explain why.
    data_before: float | None = None
    data_after: float | None = None
    oldest: float | None = None
    known_nodes: tuple[str, ...] = ()


def read_moment(archive: Archive, node: str, at: float) -> NodeAtTime:
    around = Span(at - _AROUND_SECONDS, min(archive.until, at + _AROUND_SECONDS))
    known = [
        matcher
        for matcher in _spellings(node)
        if archive.has(archive.select("gpumem_up", matcher), around)
    ]
    if not known:
        names = archive.server.label_values("node", archive.select("gpumem_up"), *around)
        names = names or archive.server.label_values(
            "instance", archive.select("gpumem_up"), *around
        )
        return NodeAtTime(node, at, [], oldest=archive.oldest(), known_nodes=tuple(names))
    up = partial(archive.select, "gpumem_up", known[0])
    latest: dict[tuple[str, str], tuple[tuple[float, float], Labels]] = {}
    for labels, samples in archive.samples(up(), Span(at - _CURRENT_SECONDS, at)):
        key = labels.get("cluster", ""), node_of(labels)
        sample, _ = latest.get(key, (None, None))
        if sample is None or samples[-1] > sample:
            latest[key] = samples[-1], labels
    if latest:
        return NodeAtTime(
            node,
            at,
            [_scrape(archive, *sample, labels) for _, (sample, labels) in sorted(latest.items())],
        )
    before = max(
        (seen.span.end for seen in presences(archive, up, Span(around.start, at))), default=None
    )
    after = min(
        (seen.span.start for seen in presences(archive, up, Span(at, around.end))), default=None
    )
    return NodeAtTime(node, at, [], before, after, archive.oldest())


def _spellings(node: str) -> list[str]:
    """Return matchers for a node, the exact name first. People add or omit a port or domain."""
    host = re.sub(r":\d+$", "", node)
    is_address = re.fullmatch(r"[\d.]+|\[.*\]", host)
    short = (
        literal(host) if is_address else rf"{literal(host)}(\..+)?|{literal(host.split('.')[0])}"
    )
    exact = [equals("node", node), equals("instance", node)]
    return [*exact, *(matches(label, rf"(?i)({short})(:\d+)?") for label in ("node", "instance"))]


def _scrape(archive: Archive, at: float, is_up: float, target: Labels) -> PastScrape:
    place = [equals(name, target.get(name, "")) for name in ("cluster", "instance")]

    def read(metric: str) -> list[tuple[Labels, float]]:
        """Read this scrape alone, which lists nothing that ended, or the rules' last result."""
        span = Span(at - (RULES_SECONDS if ":" in metric else 0.002), at)
        found = archive.samples(archive.select(metric, *place), span)
        return [(labels, samples[-1][1]) for labels, samples in found]

    devices: dict[tuple[str, str], PastDevice] = {}

    def device(labels: Labels) -> PastDevice:
        key = labels.get("gpu", ""), labels.get("gpu_uuid", "")
        return devices.setdefault(key, PastDevice(labels))

    for labels, _ in read("gpumem_device_info"):
        device(labels)
    for name, metric in _DEVICE_METRICS.items():
        for labels, value in read(metric):
            device(labels).figures[name] = value
    allocations = {
        (labels.get("gpu_uuid"), Job.from_labels(labels), labels.get("container")): labels
        for metric in ("gpumem_device_allocation_info", "gpumem_allocation_unused_since_seconds")
        for labels, _ in read(metric)
    }
    for labels in allocations.values():
        device(labels).allocations.append(labels)
    for holder in read_holders(read):
        device(holder.labels).holders.append(holder)
    in_order = [devices[key] for key in sorted(devices, key=lambda key: (len(key[0]), key))]
    simulated = any(value for _, value in read("gpumem_simulated"))
    events = _events(archive, place, at)
    return PastScrape(target, at, bool(is_up), simulated, in_order, events)


def read_holders(read: Callable[[str], list[tuple[Labels, float]]]) -> list[PastHolder]:
    """Return the processes on GPUs, largest first. `read` gives the series of a metric."""

    def key(labels: Labels, *more: str) -> tuple[str | None, ...]:
        return tuple(map(labels.get, ("cluster", "instance", "pid", *more)))

    states = defaultdict(set)
    for labels, _ in read("process:gpumem_memory_bytes:by_state"):
        if labels.get("state") != "unknown":
            states[key(labels, "gpu_uuid")].add(labels.get("state", "").replace("_", " "))
    for state, metric in (
        ("stalled", "process:gpumem_stalled:seen"),
        ("leaking", "holder:gpumem_leak:held"),
        ("stopped", "gpumem_process_stopped"),
        ("not given this GPU", "gpumem_process_outside_allocation"),
    ):
        for labels, value in read(metric):
            if value or state == "leaking":  # its value is the time left
                states[key(labels, "gpu_uuid")].add(state)
    for names in states.values():
        if "stalled" in names:  # an idle rank waits for the others
            names.discard("idle")
    programs = {key(labels): program_of(labels) for labels, _ in read("gpumem_process_info")}
    peaks = {
        key(labels, "gpu_uuid"): peak for labels, peak in read("gpumem_process_memory_peak_bytes")
    }
    holders = {
        (seat := key(labels, "gpu_uuid")): PastHolder(
            labels,
            used,
            peaks.get(seat),
            sorted(states[seat]),
            programs.get(key(labels)) or program_of(labels),
        )
        for labels, used in read("gpumem_process_memory_used_bytes")
    }
    return [
        holders[seat]
        for seat in sorted(holders, key=lambda seat: (-holders[seat].used_bytes, str(seat)))
    ]


def _events(archive: Archive, place: list[str], at: float) -> list[Event]:
    near = Span(at - EVENTS_WITHIN_SECONDS, min(archive.until, at + EVENTS_WITHIN_SECONDS))
    events = {
        (span.start, *(labels.get(name, "") for name in ("gpu", "xid", "pid", "pod"))): Event(
            span.start, labels
        )
        for name in ("device_xid_last_timestamp_seconds", "out_of_memory_timestamp_seconds")
        for labels, span in stamps(archive, partial(archive.select, f"gpumem_{name}", *place), near)
        if span.start >= near.start
    }
    return [events[key] for key in sorted(events)]


def moment_document(moment: NodeAtTime, clock: Clock) -> Document:
    notes = [] if moment.scrapes else _why_nothing(moment, clock)
    for scrape in moment.scrapes:
        node = node_of(scrape.labels)
        if moment.at - scrape.at > _OLD_SECONDS:
            notes.append(
                f"The last scrape of {node} was {duration(moment.at - scrape.at)} earlier."
            )
        if not scrape.driver_answered:
            notes.append(f"The driver of {node} did not answer then, so who held what is unknown.")
    return Document(
        title=f"GPU memory of {moment.node} at {clock.at(moment.at)}",
        notes=notes,
        sections=[section for scrape in moment.scrapes for section in _sections(scrape, clock)],
        data={"report": "moment", "at": moment.at, "nodes": list(map(_record, moment.scrapes))},
        columns=(*_COLUMNS, *_HOLDER_COLUMNS),
        records=[row for scrape in moment.scrapes for row in _rows(scrape, clock)],
        simulated=any(scrape.simulated for scrape in moment.scrapes),
        found=any(scrape.driver_answered for scrape in moment.scrapes),
    )


def _why_nothing(moment: NodeAtTime, clock: Clock) -> list[str]:
    nothing = f"Prometheus has nothing on {moment.node} at {clock.at(moment.at)}."
    if moment.oldest is None or moment.at < moment.oldest:
        return [nothing, clock.retention(moment.oldest)]
    if moment.known_nodes:
        return [nothing, f"It knows no such node, but {first_few(moment.known_nodes, 5)}."]
    sides = {"last scrape before": moment.data_before, "first scrape after": moment.data_after}
    known = [f"the {side} is at {clock.at(time, True)}" for side, time in sides.items() if time]
    details = f": {', and '.join(known)}" if known else ""
    return [nothing, f"That is a gap in the data{details}."]


def _owner(labels: Labels) -> str:
    return Job.from_labels(labels).describe(labels.get("job_name", ""))


def _given_to(device: PastDevice) -> str | None:
    if device.allocations:
        return ", ".join(
            _owner(labels) + (f" of {labels['user']}" if "user" in labels else "")
            for labels in device.allocations
        )
    return "nobody" if device.figures.get("allocated") == 0 else None


def _sections(scrape: PastScrape, clock: Clock) -> Iterator[Section]:
    cluster = f" in cluster {scrape.labels['cluster']}" if "cluster" in scrape.labels else ""
    heading = f"{node_of(scrape.labels)}{cluster}, as scraped at {clock.at(scrape.at, True)}"
    cards = {device.labels.get("parent_uuid") for device in scrape.devices} - {None}
    shown = [device for device in scrape.devices if device.labels.get("gpu_uuid") not in cards]
    facts = [(_name(device), _summary(device)) for device in shown]
    rows = [
        (_name(device).removeprefix("GPU "), *holder.cells, size(holder.peak_bytes))
        for device in shown
        for holder in device.holders
    ]
    yield Section(heading, facts, Table(("GPU", *HOLDER_HEADER, "2-minute peak"), rows, 6))
    if scrape.events:
        events = [(clock.at(event.at, True).split()[1], _event(event)) for event in scrape.events]
        yield Section("Within 15 minutes of then", events)


def _name(device: PastDevice) -> str:
    is_mig = "parent_uuid" in device.labels
    instance = f" {device.labels.get('gpu_uuid', '')[:12]}" if is_mig else ""
    return f"GPU {device.labels.get('gpu', '?')}{instance}"


def _summary(device: PastDevice) -> str:
    figures = device.figures
    if figures.get("up") == 0:
        parts = ["LOST: the driver could not reach it"]
    else:
        parts = [f"{size(figures.get('used_bytes'))} of {size(figures.get('total_bytes'))} in use"]
        if figures.get("blind"):
            parts.append("the exporter could not see whose it was")
        elif not device.holders:
            parts.append("no process" if "blind" in figures else "its processes are unknown")
    if figures.get("unattributed_bytes", 0) >= _NOTICEABLE_BYTES:
        parts.append(f"{size(figures['unattributed_bytes'])} unattributed")
    if given_to := _given_to(device):
        parts.append(f"given to {given_to}")
    parts += sorted({labels["state"] for labels in device.allocations if "state" in labels})
    return "; ".join(parts) + "."


def _event(event: Event) -> str:
    labels = event.labels
    if "xid" in labels:
        return f"Xid {labels['xid']} on GPU {labels.get('gpu')}."
    about = ", ".join(filter(None, (program_of(labels), labels.get("user"), _owner(labels))))
    who = f"PID {labels['pid']}" if "pid" in labels else "A container"
    what = ran_out(labels.get("certain") == "true", labels.get("gpu") and f"GPU {labels['gpu']}")
    return f"{who} ({about}) {what}. {labels.get('why', '')}".strip()


def _picked(labels: Labels, *names: str) -> Record:
    return {name: labels.get(name) for name in names}


def _device_record(device: PastDevice) -> Record:
    sizes = ("total_bytes", "used_bytes", "peak_bytes", "unattributed_bytes")
    figures = device.figures
    allocations = [
        _picked(labels, *OWNER, "account", "partition", "state") for labels in device.allocations
    ]
    return {
        **_picked(device.labels, "gpu", "gpu_uuid", "model", "parent_uuid"),
        **{name: bool(figures[name]) if name in figures else None for name in ("up", "blind")},
        **{name: figures.get(name) for name in sizes},
        "allocations": allocations if _given_to(device) else None,
        "holders": [holder.record for holder in device.holders],
    }


def _record(scrape: PastScrape) -> Record:
    def events(is_xid: bool, *names: str) -> list[Record]:
        chosen = [event for event in scrape.events if ("xid" in event.labels) == is_xid]
        return [
            {"at": at}
            | _picked(labels, "gpu", "gpu_uuid", *names)
            | ({} if is_xid else {"program": program_of(labels)})
            for at, labels in chosen
        ]

    return {
        "cluster": scrape.labels.get("cluster"),
        "node": node_of(scrape.labels),
        "scraped_at": scrape.at,
        "driver_answered": scrape.driver_answered,
        "gpus": list(map(_device_record, scrape.devices)),
        "xids": events(True, "xid"),
        "out_of_memory": events(False, "pid", "command", *OWNER, "cause", "why"),
    }


def _rows(scrape: PastScrape, clock: Clock) -> Iterator[Record]:
    """Yield the CSV rows: one for each holder, and one for a GPU that has none."""
    for device in scrape.devices:
        shared = _picked(device.labels, "cluster", "gpu", "gpu_uuid") | {
            "node": node_of(scrape.labels),
            "scraped_at": clock.iso(scrape.at),
            "total_bytes": device.figures.get("total_bytes"),
            "given_to": _given_to(device),
        }
        for holder in device.holders:
            yield shared | holder.record | {"states": ", ".join(holder.states)}
        if not device.holders:
            yield shared
