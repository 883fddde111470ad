"""The simulated nodes that the dashboards are shown."""

import json
import re
from functools import cache

from prometheus_client.parser import text_string_to_metric_families

from gpumem_exporter.commands.demo import INCIDENTS
from gpumem_exporter.commands.demo.simulation import Simulation
from gpumem_exporter.render.metrics import render
from tests.dashboards.grafana import DASHBOARDS
from tests.dashboards.history import FIRST_MINUTE, RULE_FILES, epoch, replay, store

GIB = 2**30
PRICE = 2.5
LAST_MINUTE = 170
# Both leaks are near their end, and a rank has died.
BUSY = 75
# Between them, these minutes have every alert that the demo raises.
ALERTS_AT = (30, 110, 160)
# Dots and brackets have to be escaped in filters.
SICK, WELL = "gpu.a[1]:19835", "gpu-a1:19835"
ODD_USER = "CORP\\a&b"
_STOP_WORKERS = "Have the owner stop what starts them."
KUBERNETES = ("namespace", "pod", "container", "workload")
SLURM = ("job_id", "job_name")
# Whether the scrape adds `node`, and the owner labels that such a site lacks.
SITES = {"mixed": (False, ()), "kubernetes": (True, SLURM), "bare": (False, KUBERNETES + SLURM)}
_OF_PROCESSES = ("gpumem_process_", "gpumem_rank_", "gpumem_job_", "gpumem_node_memory_held")
TROUBLE_BEGINS, TROUBLE_SEEN = FIRST_MINUTE + 60, FIRST_MINUTE + 100


@cache
def _parsed(series):
    (family,) = text_string_to_metric_families(f"{series} 0")
    return family.samples[0][:2]


@cache
def _scrapes(incidents):
    simulation = Simulation(incidents, began=epoch(0))

    scrapes = {}

    def take(minute):
        lines = render(simulation.snapshot_at(minute)).splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return [(*_parsed(series), float(value)) for series, value in samples]

    def scrape(minute):
        for earlier in range(FIRST_MINUTE + len(scrapes), minute + 1):
            scrapes[earlier] = take(earlier)
        return scrapes[minute]

    return scrape


def node(instance, incidents=(), site="mixed", change=lambda samples, minute: samples):
    has_node_label, lacking = SITES[site]
    target = {"job": "any-name", "instance": instance} | (
        {"node": instance} if has_node_label else {}
    )
    scrapes = _scrapes(incidents)

    def scrape(minute):
        for name, labels, value in change([*scrapes(minute), ("up", {}, 1)], minute):
            of_allocations = "allocat" in name + labels.get("source", "")
            if "pod" in lacking and (of_allocations or labels.get("state") == "unused"):
                continue
            kept = {label: text for label, text in labels.items() if label not in lacking}
            if "gpu_uuid" in kept and instance != SICK:
                kept["gpu_uuid"] += "-b"
            yield name, kept | target, value

    return scrape


def with_incidents(site):
    """The mixed site has a second node, with the healthy processes under the same PIDs."""
    return [node(SICK, INCIDENTS, site), *[node(WELL)] * (site == "mixed")]


def _later(change):
    return lambda samples, minute: change(samples) if minute >= TROUBLE_BEGINS else samples


def _card(gpu):
    return {"gpu": str(gpu), "gpu_uuid": f"GPU-simulated-{gpu}"}


def _xid(gpu, xid, kind, minute=TROUBLE_SEEN - 10, was_there="PID 703 (python), user faulting"):
    labels, time = _card(gpu) | {"xid": str(xid)}, epoch(minute) - 20
    text = {"_class": kind, "_detail": f"On the GPU just before: {was_there}."}
    return [
        ("gpumem_device_xid_last_timestamp_seconds", labels, time),
        ("gpumem_finding_xid_timestamp_seconds", labels | text, time),
    ]


def _without(samples, *prefixes):
    return [sample for sample in samples if not sample[0].startswith(prefixes)]


def _setting(samples, metric, value, **where):
    return [
        (name, labels, value if name == metric and where.items() <= labels.items() else old)
        for name, labels, old in samples
    ]


def _blind(samples):
    seen = _setting(_without(samples, *_OF_PROCESSES), "gpumem_device_blind", 1, gpu="7")
    return [*seen, ("gpumem_finding_blind_devices", {}, 1)]


def _no_driver(samples):
    rest = _without(samples, *_OF_PROCESSES, "gpumem_device_", "gpumem_node_")
    return [
        *_setting(rest, "gpumem_up", 0),
        ("gpumem_driver_failure_info", {"reason": "timeout"}, 1),
    ]


def _lost_silently(samples):
    rest = [s for s in samples if s[1].get("gpu") != "7" or s[0] == "gpumem_device_up"]
    text = {"_detail": "On the GPU just before: PID 80001 (vllm)."}
    finding = ("gpumem_finding_lost_timestamp_seconds", _card(7) | text, epoch(TROUBLE_BEGINS))
    return [*_setting(rest, "gpumem_device_up", 0, gpu="7"), finding]


def _lost_gpu(samples):
    return _lost_silently(samples) + _xid(7, 79, "hardware", TROUBLE_BEGINS, "PID 80001 (vllm)")


def _outdated(samples, minute):
    return _without(samples, "gpumem_finding", "gpumem_node_", "gpumem_owner_")


def _no_api(samples):
    return _setting(samples, "gpumem_source_success", 0, source="kubernetes")


def _no_allocations(samples):
    rest = _without(samples, "gpumem_allocation_", "gpumem_device_allocat")
    return _setting(rest, "gpumem_source_success", 0, source="allocations")


def _mig(samples, minute):
    """GPU 7 is an instance of a card, and nobody's activity is known."""
    card = {"gpu": "7", "gpu_uuid": "GPU-card"}
    held = [sample for sample in samples if sample[0] == "gpumem_process_memory_used_bytes"]
    return [
        *(finding for _, labels, size in held for finding in _finding(labels, size, "unknown")),
        ("gpumem_device_up", card, 1),
        ("gpumem_device_info", card, 1),
        *(
            (name, labels | {"parent_uuid": "GPU-card-b"}, value)
            if name == "gpumem_device_info" and labels["gpu"] == "7"
            else (name, labels, value)
            for name, labels, value in _without(samples, "gpumem_process_active")
        ),
    ]


def _action(labels):
    return {"_action": f"Ask the owner. To free the memory: `kill {labels['pid']}` on {{node}}"}


def _finding(labels, size, state):
    return [
        ("gpumem_finding_memory_bytes", labels | _action(labels), size),
        *[("gpumem_process_state_since_seconds", labels | {"state": state}, 0)] * bool(state),
    ]


def _holding(gpu, gib, user, pid, state=None, **owner):
    labels = _card(gpu) | {"pid": str(pid), "command": "python", "user": user} | owner
    samples = [("gpumem_process_memory_used_bytes", labels, gib * GIB)]
    return samples if state is None else samples + _finding(labels, gib * GIB, state)


def _leak(holder, gib, hourly_gib, hours_left, pace, action="Have the owner save their work."):
    growth = {"seen_bytes": hourly_gib * GIB, "seen_seconds": 3600}
    growth["room_bytes"] = hourly_gib * hours_left * GIB
    return [
        *(
            (f"gpumem_growth_{name}", holder | {"_limit": "x"}, each)
            for name, each in growth.items()
        ),
        ("gpumem_growth_held_bytes", holder, gib * GIB),
        ("gpumem_growth_trend", holder, 2),
        ("gpumem_leak_least_time_left_seconds", holder | {"_pace": pace}, hours_left * 3600),
        ("gpumem_leak_time_left_seconds", holder | {"_action": action}, hours_left * 3600),
    ]


def _assorted(samples, minute):
    """Every ticket that the demo lacks, on one node, so that each has to be found among others."""
    slow, pool, stray = (
        _holding(0, 30, "slow", 700),
        _holding(1, 78, "pool", 701),
        _holding(2, 4, "stray", 702, "", job_id="77", job_name="a|b (c)"),
    )
    ram = {"pid": "704", "command": "python", "user": "ram"}
    levelled_off = pool[0][1] | {"kind": "gpu"}
    retainer = {"retainer": "meter.history[*]", "reason": "autograd_graph"}
    look = {"_action": "Run `gpumem-exporter who` on {node}."}
    return [
        *samples,
        *slow,
        *_leak(slow[0][1] | {"kind": "gpu"}, 30, 1, 40, "slow"),
        ("gpumem_process_retainer_growth_bytes", slow[0][1] | retainer, 8 * GIB),
        *pool,
        ("gpumem_growth_trend", levelled_off, 1),
        ("gpumem_headroom_ratio", levelled_off | {"_action": "Have the owner cap the pool."}, 0.01),
        *stray,
        ("gpumem_process_outside_allocation", stray[0][1], 1),
        ("gpumem_process_host_memory_bytes", ram, 90 * GIB),
        *_leak(ram | {"kind": "host"}, 90, 2, 50, "slow"),
        ("gpumem_finding_unattributed_bytes", _card(3) | look, 6 * GIB),
        *_holding(4, 9, "pile", 710),
        *_leak(_card(4) | {"user": "pile", "kind": "workers"}, 9, 1, 50, "slow", _STOP_WORKERS),
        *(_xid(5, 94, "other") + _xid(6, 48, "hardware") if minute >= TROUBLE_SEEN - 10 else ()),
    ]


def _crowded(samples, minute):
    """Workers pile up on GPU 0. There are idle ones of every sort, and some past the limit."""
    workers = 2 + (minute - FIRST_MINUTE) // 2
    added = [("gpumem_process_memory_used_bytes", _card(1) | {"pid": "other"}, 3 * GIB)]
    for pid in range(500, 500 + workers):
        added += _holding(0, 1, ODD_USER, pid)
    added += _leak(
        _card(0) | {"user": ODD_USER, "kind": "workers"}, workers, 30, 1, "fast", _STOP_WORKERS
    )
    for gpu in (2, 3):
        added += _holding(gpu, 5, "wide", 601, "idle")
        added += [("gpumem_waste_gpus", _card(gpu) | {"user": "wide", "state": "idle"}, 1)]
    for pid in (610, 611, 612):
        added += _holding(4, 1, "many", pid, "idle")
    added += _holding(4, 1, "small", 620, "idle")
    added += _holding(5, 9, "exempt", 630, "idle", command="Xorg")
    added += _holding(5, 7, "light", 640, "barely_used")
    return samples + added


def _refilled(samples, minute):
    """One leak has reached its limit. A pod and a script ran out of memory, and are back."""
    full = _holding(0, 79, "full", 900)
    batch = _holding(3, 5, "batch", 903)
    pod = {"namespace": "ml", "workload": "llm"}
    death = _holding(1, 79, "again", 901, pod="llm-a", **pod)[0][1]
    death |= {"cause": "leak", "certain": "true"}
    return [
        *samples,
        *full,
        *_leak(full[0][1] | {"kind": "gpu"}, 79, 10, 0, "fast"),
        ("gpumem_out_of_memory_timestamp_seconds", death, epoch(FIRST_MINUTE)),
        ("gpumem_workload_out_of_memory_times", pod | {"kind": "gpu"}, 1),
        *_holding(2, 5, "again", 902, pod="llm-b", **pod),
        *batch,
        ("gpumem_process_earlier_out_of_memory_times", batch[0][1] | {"kind": "gpu"}, 2),
    ]


def troubled():
    changes = {
        "down": _later(lambda samples: [("up", {}, 0)]),
        "blind": _later(_blind),
        "no-driver": _later(_no_driver),
        "lost-gpu": _later(_lost_gpu),
        "lost-silently": _later(_lost_silently),
        "outdated": _outdated,
        "assorted": _assorted,
        "no-api": _later(_no_api),
        "no-allocations": _later(_no_allocations),
        "mig": _mig,
        "crowded": _crowded,
        "refilled": _refilled,
        "database": lambda samples, minute: [("up", {}, 0)],  # a target that is not ours
    }
    return [node(name, change=change) for name, change in changes.items()]


def make(name, folder):
    """Stores the fleet's history for a Prometheus in that folder, and gives its series."""
    if name == "empty":
        return {}
    if name == "mixed":
        series = replay(folder, with_incidents(name), LAST_MINUTE, alerts_at=ALERTS_AT)
    elif name in SITES:
        series = replay(folder, with_incidents(name), BUSY)
    elif name == "troubled":
        series = replay(folder, troubled(), TROUBLE_SEEN, alerts_at=[TROUBLE_SEEN])
        series['fleet:gpumem_setting:value{name="gpu_hour_price"}'] = {epoch(TROUBLE_SEEN): PRICE}
    elif name == "misspelt":
        typo = {
            "record": "fleet:gpumem_setting:value",
            "labels": {"name": "idle"},
            "expr": "vector(1)",
        }
        file = folder / "typo.rules.yaml"
        file.write_text(json.dumps({"groups": [{"name": "typo", "rules": [typo]}]}))
        rules = [file, *RULE_FILES]
        series = replay(folder, [node(WELL)], TROUBLE_SEEN, rules, alerts_at=[TROUBLE_SEEN])
    else:
        but_policy = [file for file in RULE_FILES if "policy" not in file.name]
        rules = {"healthy": RULE_FILES, "no policy": but_policy, "no rules": ()}[name]
        series = replay(folder, [node(WELL)], TROUBLE_SEEN, rules, alerts_at=[TROUBLE_SEEN])
    store(folder, series)
    return series


def copy_name(number):
    return f"10.20.{number // 250}.{number % 250}:19835"


def copies(series, count, minutes):
    """So many nodes like the one with incidents, in the minutes up to BUSY."""
    times = [epoch(minute) for minute in range(BUSY - minutes + 1, BUSY + 1)]
    read = set(re.findall(r"[\w:]+", json.dumps(DASHBOARDS)))
    return {
        name.replace(SICK, copy_name(number)): recent
        for name, samples in series.items()
        if SICK in name and name.partition("{")[0] in read
        if (recent := {at: samples[at] for at in times if at in samples})
        for number in range(count)
    }
