"""`report --at --node`: who held what on a node at one time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.units import duration, size
from gpumem_exporter.prometheus.promql import equals, literal, matches

from .archive import Archive, Labels, Values, node_of, process_of, program_of
from .document import Clock, Document, Record, Section, Table, first_few, ran_out
from .spans import Span

_EVENTS_WITHIN_SECONDS = 900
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
        figures = {name: value for name, value in self._asdict().items() if name != "labels"}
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


def moment_report(archive: Archive, node: str, at: float, clock: Clock) -> Document:
    around = Span(at - _AROUND_SECONDS, min(archive.until, at + _AROUND_SECONDS))
    selectors = (archive.select("gpumem_up", matcher) for matcher in _spellings(node))
    up = next((selector for selector in selectors if archive.has(selector, around)), None)
    scrapes, notes = _last_scrapes(archive, up, at) if up else [], []
    if not scrapes:
        nothing = f"Prometheus has nothing on {node} at {clock.at(at)}."
        notes = [nothing, _why_nothing(archive, up, at, around, clock)]
    for scrape in scrapes:
        name = node_of(scrape.labels)
        if at - scrape.at > _OLD_SECONDS:
            notes.append(f"The last scrape of {name} was {duration(at - scrape.at)} earlier.")
        if not scrape.driver_answered:
            notes.append(f"The driver of {name} did not answer then, so who held what is unknown.")
    return Document(
        title=f"GPU memory of {node} at {clock.at(at)}",
        notes=notes,
        sections=[section for scrape in scrapes for section in _sections(scrape, clock)],
        data={"report": "moment", "at": at, "nodes": list(map(_record, scrapes))},
        columns=(*_COLUMNS, *_HOLDER_COLUMNS),
        rows=[row for scrape in scrapes for row in _rows(scrape)],
        simulated=any(scrape.simulated for scrape in scrapes),
        found=any(scrape.driver_answered for scrape in scrapes),
    )


def _why_nothing(archive: Archive, up: str | None, at: float, around: Span, clock: Clock) -> str:
    """Explain why there is no scrape. `up` selects the node's gpumem_up, if the node is known."""
    if archive.oldest is None or at < archive.oldest:
        return clock.retention(archive.oldest)
    sides = []
    if up:
        if ends := [span.end for _, span in archive.presences(up, Span(around.start, at))]:
            sides.append(f"the last scrape before is at {clock.at(max(ends), True)}")
        if starts := [span.start for _, span in archive.presences(up, Span(at, around.end))]:
            sides.append(f"the first scrape after is at {clock.at(min(starts), True)}")
    else:
        for label in ("node", "instance"):
            if names := archive.server.label_values(label, archive.select("gpumem_up"), *around):
                return f"It knows no such node, but {first_few(names, 5)}."
    details = f": {', and '.join(sides)}" if sides else ""
    return f"That is a gap in the data{details}."


def _spellings(node: str) -> list[str]:
    """Return matchers for a node, the exact name first. People add or omit a port or domain."""
    host = re.sub(r":\d+$", "", node)
    is_address = re.fullmatch(r"[\d.]+|\[.*\]", host)
    short = (
        literal(host) if is_address else rf"{literal(host)}(\..+)?|{literal(host.split('.')[0])}"
    )
    exact = [equals("node", node), equals("instance", node)]
    return [*exact, *(matches(label, rf"(?i)({short})(:\d+)?") for label in ("node", "instance"))]


def _last_scrapes(archive: Archive, up: str, at: float) -> list[PastScrape]:
    """Return the last scrape of each node that `up` selects. Clusters may share a node's name."""
    found = archive.samples(up, Span(at - _CURRENT_SECONDS, at))
    latest = {}
    for labels, samples in sorted(found, key=lambda series: series.samples[-1]):
        latest[labels.get("cluster", ""), node_of(labels)] = *samples[-1], labels
    return [_scrape(archive, *latest[node]) for node in sorted(latest)]


def _scrape(archive: Archive, at: float, is_up: float, target: Labels) -> PastScrape:
    place = [equals(name, target.get(name, "")) for name in ("cluster", "instance")]

    def read(metric: str) -> Values:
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
    for holder in read_holders(read("gpumem_process_memory_used_bytes"), read):
        device(holder.labels).holders.append(holder)
    in_order = [devices[key] for key in sorted(devices, key=lambda key: (len(key[0]), key))]
    simulated = any(value for _, value in read("gpumem_simulated"))
    events = _events(archive, place, at)
    return PastScrape(target, at, bool(is_up), simulated, in_order, events)


def read_holders(used: Values, read: Callable[[str], Values]) -> list[PastHolder]:
    """Describe the processes that `used` has, largest first. `read` gives a metric's series."""

    def key(labels: Labels) -> tuple[str, ...]:
        return *process_of(labels), labels.get("gpu_uuid", "")

    states = defaultdict(set)
    for labels, _ in read("process:gpumem_memory_bytes:by_state"):
        if labels.get("state") != "unknown":
            states[key(labels)].add(labels.get("state", "").replace("_", " "))
    for state, metric in (
        ("stalled", "process:gpumem_stalled:seen"),
        ("leaking", "holder:gpumem_leak:held"),
        ("stopped", "gpumem_process_stopped"),
        ("not given this GPU", "gpumem_process_outside_allocation"),
    ):
        for labels, value in read(metric):
            if value or state == "leaking":  # its value is the time left
                states[key(labels)].add(state)
    for names in states.values():
        if "stalled" in names:  # an idle rank waits for the others
            names.discard("idle")
    programs = {process_of(labels): program_of(labels) for labels, _ in read("gpumem_process_info")}
    peaks = {key(labels): peak for labels, peak in read("gpumem_process_memory_peak_bytes")}
    holders = {}  # by key, since replicas repeat a series
    for labels, used_bytes in used:
        own, program = key(labels), programs.get(process_of(labels)) or program_of(labels)
        holders[own] = PastHolder(labels, used_bytes, peaks.get(own), sorted(states[own]), program)
    return sorted(holders.values(), key=lambda holder: (-holder.used_bytes, key(holder.labels)))


def _events(archive: Archive, place: list[str], at: float) -> list[Event]:
    near = Span(at - _EVENTS_WITHIN_SECONDS, min(archive.until, at + _EVENTS_WITHIN_SECONDS))
    events = {}
    for metric in ("device_xid_last_timestamp_seconds", "out_of_memory_timestamp_seconds"):
        for labels, (time, _) in archive.stamps(archive.select(f"gpumem_{metric}", *place), near):
            if time >= near.start:
                what = tuple(labels.get(name, "") for name in ("gpu", "xid", "pid", "pod"))
                events[time, what] = Event(time, labels)
    return [events[key] for key in sorted(events)]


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
    xids, exits = [], []
    for at, labels in scrape.events:
        event = {"at": at} | _picked(labels, "gpu", "gpu_uuid")
        if "xid" in labels:
            xids.append(event | {"xid": labels["xid"]})
        else:
            details = _picked(labels, "pid", "command", *OWNER, "cause", "why")
            exits.append(event | details | {"program": program_of(labels)})
    return {
        "cluster": scrape.labels.get("cluster"),
        "node": node_of(scrape.labels),
        "scraped_at": scrape.at,
        "driver_answered": scrape.driver_answered,
        "gpus": list(map(_device_record, scrape.devices)),
        "xids": xids,
        "out_of_memory": exits,
    }


def _rows(scrape: PastScrape) -> Iterator[Record]:
    """Yield the CSV rows: one for each holder, and one for a GPU that has none."""
    for device in scrape.devices:
        shared = _picked(device.labels, "cluster", "gpu", "gpu_uuid") | {
            "node": node_of(scrape.labels),
            "scraped_at": scrape.at,
            "total_bytes": device.figures.get("total_bytes"),
            "given_to": _given_to(device),
        }
        for holder in device.holders:
            yield shared | holder.record | {"states": ", ".join(holder.states)}
        if not device.holders:
            yield shared
