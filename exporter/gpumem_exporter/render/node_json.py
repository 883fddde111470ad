"""A snapshot as the JSON of `who --json` and /api/v1/node, and that JSON as a snapshot again.

Each record becomes an object whose keys are its field names, except as `_LAYOUTS` and `_KEYS` say.
The keys are a public interface, which docs/commands.md lists.

JSON that is read is untrusted. Only its facts are taken, and msgspec checks each against the
model's types. Its verdicts and commands are ignored, so its sender can't write the advice we print.
"""

import json
import math
import re
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from gpumem_exporter.analysis.verdicts.allocations import is_used
from gpumem_exporter.analysis.verdicts.holders import Gpu, Row, judge, judge_host_ram
from gpumem_exporter.model.growth import Finding, Outlook, Room
from gpumem_exporter.model.hardware import Card, Failure, Memory
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import (
    Allocation,
    Cgroup,
    Death,
    Device,
    Fault,
    Holding,
    HostMemory,
    Leak,
    Owner,
    Process,
    Snapshot,
    SourceStatus,
    Tenant,
    Workers,
    record_from,
)

CONTENT_TYPE = "application/json"

# These names end up in ssh and kubectl commands, so they must not look like options.
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)

_Object = dict[str, Any]


class _Layout(NamedTuple):
    """How a record's object differs from its fields."""

    flattened: tuple[str, ...] = ()  # inner records whose keys join the object's own
    only: tuple[str, ...] = ()  # if given, the only fields that are copied
    without: tuple[str, ...] = ()  # fields that are not copied


# Of the fields that are not copied, some are private, and `_irregular_fields` has the others.
_LAYOUTS: dict[type, _Layout] = {
    Allocation: _Layout(without=("owner",)),
    Cgroup: _Layout(flattened=("owner",)),
    Death: _Layout(flattened=("owner",), without=("card",)),
    Device: _Layout(
        flattened=("card",),
        only=(
            *("card", "up", "partitioned", "blind", "loss", "workers", "uncharged"),
            *("unattributed_bytes", "much_unattributed", "suspect_pids"),
        ),
    ),
    Fault: _Layout(flattened=("xid",)),
    Leak: _Layout(flattened=("tenant",), without=("card",)),
    Outlook: _Layout(flattened=("finding",), only=("finding", "held_bytes")),
    Owner: _Layout(without=("extra",)),
    Pool: _Layout(only=("framework", "live_bytes", "reserved_bytes", "limit_bytes", "sites")),
    Process: _Layout(flattened=("owner", "info"), without=("gpu_quota",)),
    Retainer: _Layout(
        only=(
            *("path", "reason", "memory", "bytes", "growth_bytes", "count", "trend"),
            *("container", "item", "viewed_bytes", "in_library", "estimated", "partly_seen"),
        )
    ),
    Site: _Layout(without=("stack",)),
    Tenant: _Layout(flattened=("owner",)),
    Workers: _Layout(flattened=("owner",)),
}
# The keys that differ from their fields' names.
_KEYS = {
    "outlook": "growth",
    "host_outlook": "host_growth",
    "uncharged": "uncharged_growth",
    "keeper_pids": "holder_pids",
    "much_unattributed": "unexplained",
}


class _Field(NamedTuple):
    name: str
    key: str | None  # None if it is flattened
    record_type: Any  # of the records in it, or None if it has only plain values


@cache
def _copied_fields(kind: type) -> list[_Field]:
    layout, hints = _LAYOUTS.get(kind, _Layout()), get_type_hints(kind)
    fields = []
    for name in layout.only or hints:
        if name not in layout.without:
            key = None if name in layout.flattened else _KEYS.get(name, name)
            fields.append(_Field(name, key, _record_type(hints[name])))
    return fields


def _record_type(hint: Any) -> Any:
    """Return the record type in an annotation such as `Owner | None` or `tuple[Pool, ...]`."""
    if hasattr(hint, "_fields"):
        return hint
    return next(filter(None, map(_record_type, get_args(hint))), None)


def render(snapshot: Snapshot) -> str:
    report = {
        "simulated": snapshot.simulated,
        "node": snapshot.location.node,
        "exporter_namespace": snapshot.location.namespace,
        "exporter_pod": snapshot.location.pod,
        "driver_version": snapshot.driver_version,
        "reading_age_seconds": snapshot.reading_age_seconds,
        "driver_failure": _write(snapshot.failure),
        "problems": {source.name: source.problem for source in snapshot.sources if source.problem},
        "gpus": [_write_gpu(gpu, snapshot) for gpu in judge(snapshot)],
        "host_memory": _write(snapshot.host_memory),
        "host_processes": [_write_row(row) for row in judge_host_ram(snapshot)],
        "cgroups": _write(snapshot.cgroups),
        "out_of_memory": _write(snapshot.deaths),
        "leaks": _write(snapshot.leaks),
        "xids": _write(snapshot.faults),
    }
    # Unlike msgspec's encoder, this one writes only ASCII, which is safe in any terminal.
    return json.dumps(report, indent=2) + "\n"


def _write(records: Any) -> Any:
    """Return a record as an object, a tuple of records as a list, and None as it is."""
    if records is None:
        return None
    if hasattr(records, "_fields"):
        return _write_record(records)
    return [_write_record(record) for record in records]


def _write_record(record: NamedTuple) -> _Object:
    written: _Object = {}
    for name, key, record_type in _copied_fields(type(record)):
        value = getattr(record, name)
        if key is None:
            written |= _write_record(value)
        else:
            written[key] = _write(value) if record_type else value
    match record:
        case Owner():
            written["labels"] = dict(record.extra)
        case Outlook():
            written["seconds_left"] = record.seconds_left
        case Death(card=card) | Leak(card=card):
            written |= {"gpu": card and card.gpu, "uuid": card and card.uuid}
    return written


def _write_gpu(gpu: Gpu, snapshot: Snapshot) -> _Object:
    device = gpu.device

    def write_allocation(allocation: Allocation) -> _Object:
        owner = _write_record(allocation.owner)
        del owner["pid"], owner["command"]
        return owner | _write_record(allocation) | {"used": is_used(allocation, device, snapshot)}

    return {
        **_write_record(device),
        **{f"{name}_bytes": getattr(device.memory, name, None) for name in Memory._fields},
        "note": gpu.note,
        "allocations": device.allocations and list(map(write_allocation, device.allocations)),
        "processes": None if device.holdings is None else list(map(_write_row, gpu.rows)),
    }


def _write_row(row: Row) -> _Object:
    """Return a process, what it holds of one memory, and our judgement of that, as one object."""
    outlook = row.holding.outlook
    return {
        **_write_record(row.process),
        **_write_record(row.holding),
        "verdict": row.verdict,
        "detail": row.detail,
        "state": row.state,
        "stall": _write(row.stall),
        "leaking": row.leak is not None,
        "trend": outlook and outlook.finding.trend,
        "growth_bytes_per_second": (outlook and outlook.finding.bytes_per_second) or None,
        "seconds_left": row.seconds_left,
        "free_command": row.free_command,
        "free_on_node": row.advice.on_node,
        "free_hint": row.advice.hint,
    }


def parse(text: bytes) -> Snapshot:
    """Read an exporter's report. Raises ValueError, with a reason to show, for any other text."""
    try:
        report = json.loads(text, parse_float=_finite, parse_constant=_finite)
        is_too_old = "gpus" in report and "leaks" not in report
        if not is_too_old:
            return _read_snapshot(report)
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ValueError("the answer is not a gpumem-exporter's") from error
    raise ValueError("that exporter is older than version 0.3.0; upgrade and restart it")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _read_snapshot(report: _Object) -> Snapshot:
    gpu_rows = [row for gpu in report["gpus"] for row in gpu["processes"] or ()]
    names = (report["node"], report["exporter_namespace"], report["exporter_pod"])
    return record_from(
        Snapshot,
        {key: report[key] for key in ("simulated", "driver_version", "reading_age_seconds")},
        failure=_read(Failure, report["driver_failure"]),
        devices=_read(Device, report["gpus"]),
        processes={row["pid"]: _read(Process, row) for row in report["host_processes"] + gpu_rows},
        host_memory=_read(HostMemory, report["host_memory"]),
        location=[name if _HOST_NAME.fullmatch(name) else "" for name in names],
        cgroups=_read(Cgroup, report["cgroups"]),
        deaths=_read(Death, report["out_of_memory"]),
        leaks=_read(Leak, report["leaks"]),
        faults=_read(Fault, report["xids"]),
        sources=[SourceStatus(name, 0, problem) for name, problem in report["problems"].items()],
    )


def _read(kind: Any, value: Any) -> Any:
    """Return an object as a record, and a list as records. msgspec checks any other value later."""
    if isinstance(value, list):
        return [_read(kind, each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = _irregular_fields(kind, value)
    for name, key, record_type in _copied_fields(kind):
        if key is None:
            fields[name] = _read(record_type, value)
        elif key in value:
            fields[name] = _read(record_type, value[key]) if record_type else value[key]
    return record_from(kind, fields)


def _irregular_fields(kind: type, row: _Object) -> _Object:
    """Return those fields of a record that its object has in another form, or lacks."""
    if kind is Owner:
        return {"extra": list(row["labels"].items())}
    if kind is Allocation:
        return {"owner": _read(Owner, row | {"pid": 0})}
    if kind in (Death, Leak):
        return {"card": None if row["gpu"] is None else _read(Card, row)}
    if kind is Pool:
        return {"device": 0, "gpu_uuid": "", "lowest_bytes": row["live_bytes"]}
    if kind is Device:
        memory = [row[f"{name}_bytes"] for name in Memory._fields]
        return {
            "memory": None if row["total_bytes"] is None else memory,
            "holdings": _read(Holding, row["processes"]),
            "allocations": _read(Allocation, row["allocations"]),
        }
    if kind is Outlook and row["seconds_left"] is not None:
        # The report has only the shortest time left, and not which limit that is until.
        seconds = msgspec.convert(row["seconds_left"], float)
        return {"rooms": [Room("", seconds * _read(Finding, row).bytes_per_second, seconds)]}
    return {}
