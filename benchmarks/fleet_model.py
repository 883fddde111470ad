"""A few simulated nodes, and what the rules record about them. fleet.py copies them to a fleet."""

import json
import math
import random
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support.tools import seconds_in

NODES, GPUS_PER_NODE, PROCESSES_PER_GPU = 4, 8, 2
MINUTES = 38 * 60
MIB = 1 << 20
_CARD_MIB, _HOST_MIB, _LIMIT_MIB = 81920, 1 << 20, 65536
_JOB_MINUTES = 8 * 60

Labels = tuple[tuple[str, str], ...]
Series = dict[Labels, dict[int, float]]  # values by minute
Shape = Callable[[int, random.Random], float]  # MiB, by age in minutes

_SHAPES: dict[str, Shape] = {
    "flat": lambda age, r: 30000,
    "idle": lambda age, r: 8000,
    "noisy": lambda age, r: r.uniform(20000, 30000),
    "sawtooth": lambda age, r: 10000 + 1000 * (age % 20),
    "pool": lambda age, r: 30000 - 20000 * 0.6 ** (age // 40),
    "leak": lambda age, r: 10000 + 17 * age,
}
_MIX = {"flat": 42, "idle": 6, "noisy": 5, "sawtooth": 3, "pool": 6, "leak": 2}


class Slot(NamedTuple):
    """A place on a GPU, and the processes that follow one another in it."""

    number: int
    shape: str

    def process_at(self, minute: int) -> tuple[dict[str, str], int]:
        """Owner labels and age. Every other GPU gets a new job each eight hours."""
        gpu_number = self.number // PROCESSES_PER_GPU
        run, age = 0, minute
        if gpu_number % 2 and self.shape != "leak":
            run, age = divmod(minute + 37 * gpu_number, _JOB_MINUTES)
        # On a quarter of the GPUs both processes belong to one pod.
        job = f"job-{gpu_number if gpu_number % 4 == 1 else 100 + self.number}"
        return {
            "pid": str(10000 + 100 * run + self.number),
            "command": "python",
            "user": f"user-{job}",
            "namespace": f"team-{gpu_number % 5}",
            "pod": f"{job}-{run}-5d8f7c9b6",
            "container": "main",
            "workload": job,
        }, age


def _node_at(
    slots: list[Slot], minute: int, r: random.Random
) -> Iterator[tuple[str, dict[str, str], float]]:
    host_used = 0.0
    for gpu in range(GPUS_PER_NODE):
        device = {"gpu": str(gpu), "gpu_uuid": f"GPU-{gpu}c1f0e2a-7b3d-4e5f-8a9b-NODE"}
        used = 20.0
        for slot in slots[gpu * PROCESSES_PER_GPU : (gpu + 1) * PROCESSES_PER_GPU]:
            owner, age = slot.process_at(minute)
            loaded = min(1, (age + 1) / 4)
            held = 2 * (loaded * _SHAPES[slot.shape](age, r) // 2)
            busy = slot.shape != "idle"
            # Host RAM never stands still in a busy process, and in one in four it creeps up.
            creep = 300 * math.log1p(age / 10) * (slot.number % 4 == 0)
            resident = 6000 * loaded + busy * (r.randrange(100) + round(creep))
            used, host_used = used + held, host_used + resident
            yield "process_memory_used_bytes", device | owner, held * MIB
            yield "process_active_seconds_total", device | owner, 60 * age * busy
            yield "process_start_time_seconds", device | owner, 60 * (minute - age)
            yield "process_stopped", device | owner, 0
            yield "process_info", {"pid": owner["pid"], "uid": "1000"}, 1
            yield "process_host_memory_bytes", owner, resident * MIB
            yield "process_host_memory_limit_bytes", owner, _LIMIT_MIB * MIB
            yield "process_host_memory_headroom_bytes", owner, (_LIMIT_MIB - resident) * MIB
        memory = {"total": _CARD_MIB, "used": used, "free": _CARD_MIB - used, "unattributed": 20}
        for name, mib in memory.items():
            yield f"device_memory_{name}_bytes", device, mib * MIB
        yield "device_up", device, 1
        yield "device_blind", device, 0
    yield "host_memory_available_bytes", {}, (_HOST_MIB - host_used) * MIB
    yield "up", {}, 1


def scraped() -> Series:
    r = random.Random(1)
    shapes = [shape for shape, count in _MIX.items() for _ in range(count)]
    r.shuffle(shapes)
    slots = [Slot(number, shape) for number, shape in enumerate(shapes)]
    each = len(slots) // NODES
    series: Series = defaultdict(dict)
    for node in range(NODES):
        target = {"job": "gpumem", "instance": f"n{node}-NODE", "node": f"n{node}-NODE"}
        for minute in range(MINUTES):
            for name, labels, value in _node_at(slots[node * each : (node + 1) * each], minute, r):
                labels = {"__name__": f"gpumem_{name}", **target, **labels}
                series[tuple(sorted(labels.items()))][minute] = value
        series[tuple(sorted({"__name__": "up", **target}.items()))] = dict.fromkeys(
            range(MINUTES), 1
        )
    return series


def _minutes(duration: str) -> int:
    return int(seconds_in(duration)) // 60


def look_back_minutes(rule_files: list[Path]) -> dict[str, int]:
    """How far back Prometheus searches for each metric: as far as any query with it looks."""
    depths: dict[str, int] = defaultdict(int)
    selector = r"([\w:]*gpumem[\w:]*)(?:\{[^}]*\}|%s)?(?:\[(\w+)\])?(?: offset (\w+))?"
    groups = [group for file in rule_files for group in yaml.safe_load(file.read_text())["groups"]]
    for rule in (rule for group in groups for rule in group["rules"]):
        for query in (rule["expr"], *"".join(rule.get("annotations", {}).values()).split("{{")):
            found = re.findall(selector, query)
            deepest = max((_minutes(span + offset) for _, span, offset in found), default=0)
            for name, _, _ in found:
                depths[name] = max(depths[name], deepest + 5)
    return depths


def recorded(promtool: str, rule_files: list[Path], inputs: Series) -> Series:
    """Run the rules minute by minute. promtool prints their results as failed expectations."""

    def row(labels: Labels, values: dict[int, float]) -> dict[str, str]:
        text = " ".join(f"{values[m]:.0f}" if m in values else "_" for m in range(max(values) + 1))
        pairs = ",".join(f'{name}="{value}"' for name, value in labels)
        return {"series": f"{{{pairs}}}", "values": f"{text} stale"}

    groups = [g["name"] for file in rule_files for g in yaml.safe_load(file.read_text())["groups"]]
    depths = look_back_minutes(rule_files)
    names = [name for name, depth in depths.items() if ":" in name and depth > 5]
    inputs = {labels: each for labels, each in inputs.items() if dict(labels)["__name__"] in depths}
    everything = f'{{__name__=~"{"|".join(names)}", instance!=""}}'
    test = {
        "interval": "1m",
        "input_series": [row(labels, values) for labels, values in inputs.items()],
        "promql_expr_test": [{"expr": everything, "eval_time": f"{m}m"} for m in range(MINUTES)],
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        paths = [str(path) for path in rule_files]
        json.dump({"rule_files": paths, "group_eval_order": groups, "tests": [test]}, file)
        file.flush()
        run = subprocess.run([promtool, "test", "rules", file.name], capture_output=True, text=True)
    results = re.findall(r"time: (\w+),\s+exp: nil\s+got: (.*)", run.stdout + run.stderr)
    if not results:
        raise SystemExit(f"promtool recorded nothing:\n{(run.stdout + run.stderr)[-2000:]}")
    by_text: dict[str, dict[int, float]] = defaultdict(dict)
    for moment, samples in results:
        for text, value in re.findall(r"\{(.*?)\} ([^,]+)", samples):
            by_text[text][_minutes(moment)] = float(value)
    return {tuple(re.findall(r'(\w+)="(.*?)"', text)): values for text, values in by_text.items()}
