"""The account of `run`, as JSON."""

import json
from typing import Any

from gpumem_exporter.analysis.account.records import Account, ProcessAccount
from gpumem_exporter.analysis.oom.causes import Explanation
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.probe_record import FailedAllocation
from gpumem_exporter.model.retainers import Retainer

_GRAPHS = ("curves", "whole_card")


def render(account: Account) -> str:
    signal = -account.status if account.status and account.status < 0 else None
    document = {
        "simulated": account.simulated,
        "command": account.command,
        "exit_status": 128 + signal if signal else account.status,
        "signal": signal,
        "seconds": round(account.seconds, 2),
        "processes": [_process(process) for process in account.processes],
        "inconclusive": account.inconclusive or None,
        "notes": account.notes,
    }
    return json.dumps(document, indent=2) + "\n"


def _process(process: ProcessAccount) -> dict[str, Any]:
    rate, named = process.growth_bytes_per_second, {each.path for each in process.retainers}
    others = [each for each in process.largest if each.path not in named]
    return {
        "pid": process.pid,
        "command": process.command,
        "verdict": process.verdict,
        "summary": process.summary,
        "advice": process.advice or None,
        "peak_bytes": process.peak_bytes,
        "growth_bytes_per_second": None if rate is None else round(rate),
        "grew_in": process.grew_in,
        "growth_bytes": process.grown_bytes,
        "retainers": [_retainer(retainer) for retainer in (*process.retainers, *others)],
        "sites": [
            _site(site, process) | {"growth_bytes": site.growth_bytes, "bytes": site.bytes}
            for site in process.sites
        ],
        "out_of_memory": _death(process),
        "failed_allocations": process.failed_allocations,
        "caught_out_of_memory": _explanation(process.caught) if process.caught else None,
        "peak_host_bytes": max((held for _, held in process.host), default=None),
        "seconds": round(process.seconds, 2),
        "still_running": process.still_running,
        "devices": [
            {name: value for name, value in device._asdict().items() if name not in _GRAPHS}
            for device in process.devices
        ],
        "native": process.native,
        "notes": process.notes,
    }


def _retainer(retainer: Retainer) -> dict[str, Any]:
    keys = ("path", "bytes", "growth_bytes", "count", "reason", "estimated", "partly_seen")
    known = {key: getattr(retainer, key) for key in keys}
    return known | {"bytes": None} if retainer.memory == "unknown" else known


def _site(site: Site, process: ProcessAccount) -> dict[str, Any]:
    return {
        "file": site.file,
        "line": site.line or None,
        "function": site.function,
        "source": process.source_line(site),
        "cell": process.cell_of(site),
        "native": site.native or None,
        "stack": [frame._asdict() for frame in site.stack],
    }


def _explanation(explanation: Explanation) -> dict[str, Any]:
    keys = ("cause", "why", "advice", "steps", "certain", "memory")
    return {key: getattr(explanation, key) for key in keys}


def _death(process: ProcessAccount) -> dict[str, Any] | None:
    if not process.out_of_memory:
        return None
    failure = process.failure or FailedAllocation(time=0)
    return _explanation(process.out_of_memory) | {
        "breakdown": failure.contents.breakdown if failure.contents else None,
        "requested_bytes": failure.requested_bytes,
        "live_bytes": failure.live_bytes,
        "reserved_bytes": failure.reserved_bytes,
        "limit_bytes": failure.limit_bytes,
        "site": _site(failure.site, process) if failure.site else None,
    }
