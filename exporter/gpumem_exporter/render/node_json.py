"""Writes a snapshot as the JSON of `who --json` and /api/v1/node. `node_json_parser` parses it.

Most keys are the field names of the model's records, flattened into one object for each GPU and
process. They are a public interface, which docs/commands.md lists.
"""

import json
from typing import Any, NamedTuple

from gpumem_exporter.analysis.verdicts.allocations import is_used
from gpumem_exporter.analysis.verdicts.holders import Gpu, Row, judge, judge_host_ram
from gpumem_exporter.model.growth import Outlook, Recurrence
from gpumem_exporter.model.hardware import Memory
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import (
    Allocation,
    Cgroup,
    Death,
    Device,
    Fault,
    Leak,
    Owner,
    Snapshot,
    Tenant,
)

CONTENT_TYPE = "application/json"

_Object = dict[str, Any]


def render(snapshot: Snapshot) -> str:
    report = {
        "simulated": snapshot.simulated,
        "node": snapshot.location.node,
        "exporter_namespace": snapshot.location.namespace,
        "exporter_pod": snapshot.location.pod,
        "driver_version": snapshot.driver_version,
        "reading_age_seconds": snapshot.reading_age_seconds,
        "driver_failure": snapshot.failure and _fields(snapshot.failure),
        "problems": {source.name: source.problem for source in snapshot.sources if source.problem},
        "gpus": [_gpu(gpu, snapshot) for gpu in judge(snapshot)],
        "host_memory": snapshot.host_memory and _fields(snapshot.host_memory),
        "host_processes": [_process(row) for row in judge_host_ram(snapshot)],
        "cgroups": list(map(_cgroup, snapshot.cgroups)),
        "out_of_memory": list(map(_oom_exit, snapshot.deaths)),
        "leaks": list(map(_leak, snapshot.leaks)),
        "xids": list(map(_fault, snapshot.faults)),
    }
    # Unlike msgspec's encoder, this one writes only ASCII, which is safe in any terminal.
    return json.dumps(report, indent=2) + "\n"


def _fields(record: NamedTuple, without: tuple[str, ...] = ()) -> _Object:
    return {
        name: value._asdict() if isinstance(value, Recurrence) else value
        for name, value in record._asdict().items()
        if name not in without
    }


def _gpu(gpu: Gpu, snapshot: Snapshot) -> _Object:
    device, allocations = gpu.device, gpu.device.allocations
    return {
        **_fields(device.card),
        "up": device.up,
        "partitioned": device.partitioned,
        "blind": device.blind,
        **{f"{name}_bytes": getattr(device.memory, name, None) for name in Memory._fields},
        "unattributed_bytes": device.unattributed_bytes,
        "unexplained": device.much_unattributed,
        "suspect_pids": device.suspect_pids,
        "note": gpu.note,
        "allocations": allocations
        and [_allocation(allocation, device, snapshot) for allocation in allocations],
        "loss": device.loss and _fields(device.loss) | _tenants(device.loss.tenants),
        "uncharged_growth": _growth(device.uncharged),
        "workers": [
            {**_owner(owner), "processes": count, "growth": _growth(outlook)}
            for owner, count, outlook in device.workers
        ],
        "processes": None if device.holdings is None else [_process(row) for row in gpu.rows],
    }


def _process(row: Row) -> _Object:
    process, holding, outlook = row.process, row.holding, row.holding.outlook
    nested_or_renamed = ("owner", "info", "ties", "host_outlook", "keeper_pids")
    return {
        **_owner(process.owner),
        **_fields(holding, without=("outlook", "pools", "spin")),
        "native_sites": [_fields(site, without=("stack",)) for site in holding.native_sites],
        "retainers": [_retainer(retainer) for retainer in holding.retainers],
        "spin": holding.spin and _fields(holding.spin),
        "verdict": row.verdict,
        "detail": row.detail,
        "state": row.state,
        "stall": row.stall and _fields(row.stall),
        "leaking": row.leak is not None,
        "seconds_left": row.seconds_left,
        "free_command": row.free_command,
        "free_on_node": row.advice.on_node,
        "free_hint": row.advice.hint,
        "holder_pids": process.keeper_pids,
        "ties": _fields(process.ties),
        "trend": outlook and outlook.finding.trend,
        "growth_bytes_per_second": (outlook and outlook.finding.bytes_per_second) or None,
        "growth": _growth(outlook),
        "pools": list(map(_pool, holding.pools)),
        "host_growth": _growth(process.host_outlook),
        **_fields(process, without=(*nested_or_renamed, "gpu_quota")),
        **_fields(process.info),
    }


def _owner(owner: Owner, without: tuple[str, ...] = ()) -> _Object:
    return {**_fields(owner, without=("extra", *without)), "labels": dict(owner.extra)}


def _cgroup(cgroup: Cgroup) -> _Object:
    own = _fields(cgroup, without=("owner", "outlook"))
    return _owner(cgroup.owner) | own | {"growth": _growth(cgroup.outlook)}


def _allocation(allocation: Allocation, device: Device, snapshot: Snapshot) -> _Object:
    return {
        **_owner(allocation.owner, without=("pid", "command")),
        **_fields(allocation, without=("owner",)),
        "used": is_used(allocation, device, snapshot),
    }


def _growth(outlook: Outlook | None) -> _Object | None:
    if not outlook:
        return None
    now = {"held_bytes": outlook.held_bytes, "seconds_left": outlook.seconds_left}
    return _fields(outlook.finding) | now


def _pool(pool: Pool) -> _Object:
    keys = ("framework", "live_bytes", "reserved_bytes", "limit_bytes")
    sites = [_fields(site, without=("stack",)) for site in pool.sites]
    return {key: getattr(pool, key) for key in keys} | {"sites": sites}


def _retainer(retainer: Retainer) -> _Object:
    keys = ("path", "reason", "memory", "bytes", "growth_bytes", "count", "trend")
    details = ("container", "item", "viewed_bytes", "in_library", "estimated")
    return {key: getattr(retainer, key) for key in (*keys, *details)}


def _tenant(tenant: Tenant) -> _Object:
    return _owner(tenant.owner) | _fields(tenant, without=("owner",))


def _tenants(tenants: tuple[Tenant, ...]) -> _Object:
    return {"tenants": list(map(_tenant, tenants))}


def _leak(leak: Leak) -> _Object:
    card = {"gpu": leak.card and leak.card.gpu, "uuid": leak.card and leak.card.uuid}
    return card | _tenant(leak.tenant) | _fields(leak, without=("card", "tenant"))


def _fault(fault: Fault) -> _Object:
    owner = fault.owner and _owner(fault.owner)
    return _fields(fault.xid) | {"kind": fault.kind, "owner": owner} | _tenants(fault.tenants)


def _oom_exit(oom_exit: Death) -> _Object:
    return {
        "gpu": oom_exit.card and oom_exit.card.gpu,
        "uuid": oom_exit.card and oom_exit.card.uuid,
        **_owner(oom_exit.owner),
        **_fields(oom_exit, without=("card", "owner")),
    }
