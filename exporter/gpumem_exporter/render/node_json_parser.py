"""Reads the JSON of /api/v1/node back into a snapshot.

The answer is untrusted. Only its facts are taken, and msgspec checks each against the model's
types. Its verdicts and commands are ignored, so whoever answered can't write the advice we print.
"""

import json
import math
import re
from typing import Any

import msgspec

from gpumem_exporter.model.growth import Finding, Outlook, Recurrence, Room
from gpumem_exporter.model.hardware import Card, Failure, Memory, Xid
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
    Loss,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
    SourceStatus,
    Spin,
    Tenant,
    Ties,
    Workers,
    record_from,
)

# These names end up in ssh and kubectl commands, so they must not look like options.
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)

_Object = dict[str, Any]


def parse(text: bytes) -> Snapshot:
    """Raises ValueError if the text is not an exporter's report."""
    try:
        return _snapshot(json.loads(text, parse_float=_finite, parse_constant=_finite))
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ValueError("the answer is not a gpumem-exporter's") from error


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _snapshot(report: _Object) -> Snapshot:
    failure, host_memory = report["driver_failure"], report["host_memory"]
    gpu_rows = (row for gpu in report["gpus"] for row in gpu["processes"] or ())
    names = (report["node"], report["exporter_namespace"], report["exporter_pod"])
    return record_from(
        Snapshot,
        {key: report[key] for key in ("simulated", "driver_version", "reading_age_seconds")},
        failure=failure and record_from(Failure, failure),
        devices=list(map(_device, report["gpus"])),
        processes={row["pid"]: _process(row) for row in (*report["host_processes"], *gpu_rows)},
        host_memory=host_memory and record_from(HostMemory, host_memory),
        location=[name if _HOST_NAME.fullmatch(name) else "" for name in names],
        deaths=[
            record_from(Death, _with_recurrences(row), card=_card(row), owner=_owner(row))
            for row in report["out_of_memory"]
        ],
        # An exporter of version 0.2.0 has no findings.
        leaks=list(map(_leak, report.get("leaks", ()))),
        cgroups=[
            record_from(Cgroup, row, owner=_owner(row), outlook=_outlook(row["growth"]))
            for row in report.get("cgroups", ())
        ],
        faults=list(map(_fault, report.get("xids", ()))),
        sources=[SourceStatus(name, 0, problem) for name, problem in report["problems"].items()],
    )


def _device(gpu: _Object) -> Device:
    memory = [gpu[f"{name}_bytes"] for name in Memory._fields]
    rows, allocations, loss = gpu["processes"], gpu["allocations"], gpu.get("loss")
    return record_from(
        Device,
        gpu,
        card=record_from(Card, gpu),
        memory=None if gpu["total_bytes"] is None else memory,
        holdings=rows and list(map(_holding, rows)),
        much_unattributed=gpu["unexplained"],
        workers=[
            record_from(Workers, row, owner=_owner(row), outlook=_outlook(row["growth"]))
            for row in gpu["workers"]
        ],
        loss=loss and record_from(Loss, loss, tenants=list(map(_tenant, loss["tenants"]))),
        uncharged=_outlook(gpu["uncharged_growth"]),
        allocations=allocations
        and [record_from(Allocation, row, owner=_owner(row | {"pid": 0})) for row in allocations],
    )


def _process(row: _Object) -> Process:
    return record_from(
        Process,
        _with_recurrences(row),
        owner=_owner(row),
        info=record_from(ProcessInfo, row),
        keeper_pids=row["holder_pids"],
        host_outlook=_outlook(row["host_growth"]),
        ties=record_from(Ties, row["ties"]),
    )


def _holding(row: _Object) -> Holding:
    pools = list(map(_pool, row["pools"]))
    spin = row.get("spin") and record_from(Spin, row["spin"])
    retainers = [record_from(Retainer, each) for each in row.get("retainers", ())]
    outlook = _outlook(row["growth"])
    native_sites = [record_from(Site, each) for each in row.get("native_sites", ())]
    parts = {"pools": pools, "spin": spin, "retainers": retainers, "native_sites": native_sites}
    return record_from(Holding, row, outlook=outlook, **parts)


def _with_recurrences(row: _Object) -> _Object:
    keys = ("recurrence", "ran_out_of_gpu", "ran_out_of_ram")
    return row | {key: record_from(Recurrence, row[key]) for key in keys if row.get(key)}


def _tenant(row: _Object) -> Tenant:
    return record_from(Tenant, row, owner=_owner(row))


def _card(row: _Object) -> Card | None:
    return None if row["gpu"] is None else record_from(Card, row)


def _leak(row: _Object) -> Leak:
    return record_from(Leak, _with_recurrences(row), card=_card(row), tenant=_tenant(row))


def _fault(row: _Object) -> Fault:
    owner, tenants = row["owner"] and _owner(row["owner"]), list(map(_tenant, row["tenants"]))
    return record_from(Fault, row, xid=record_from(Xid, row), owner=owner, tenants=tenants)


def _owner(row: _Object) -> Owner:
    return record_from(Owner, row, extra=list(row["labels"].items()))


def _pool(pool: _Object) -> Pool:
    sites = [record_from(Site, site) for site in pool["sites"]]
    unreported = {"device": 0, "gpu_uuid": "", "lowest_bytes": pool["live_bytes"]}
    return record_from(Pool, pool | unreported, sites=sites)


def _outlook(growth: _Object | None) -> Outlook | None:
    if growth is None:
        return None
    finding = record_from(Finding, growth)
    # The report has only the shortest time left, and not which limit that is until.
    seconds = msgspec.convert(growth["seconds_left"], float | None)
    rooms = () if seconds is None else (Room("", seconds * finding.bytes_per_second, seconds),)
    return record_from(Outlook, growth, finding=finding, rooms=rooms)
