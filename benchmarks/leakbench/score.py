"""Score rule files on leaking and healthy GPUs, with promtool's own rule engine."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.leakbench import cases, harder, unseen
from tests.support.tools import ROOT, tool

LEAD_MINUTES = 10
BATCH = 84  # promtool lets a query hold 10,000 samples
LATCH = {
    "record": "first_firing",
    "expr": "first_firing or min by (gpu_uuid, pid, severity) "
    '(timestamp(ALERTS{alertstate="firing",alertname=~"GPUMemoryLeak.*"}))',
}
SUITES: dict[str, Callable[[random.Random], Iterable[cases.Case]]] = {
    "main": lambda r: [
        *cases.generated(r),
        *cases.recorded(r, Path(__file__).with_name("recorded.json")),
    ],
    "harder": lambda r: cases.generated(r, harder.LEAKS, harder.HEALTHY),
    "unseen": lambda r: cases.generated(r, unseen.LEAKS, unseen.HEALTHY, each=12),
}


class Firing(NamedTuple):
    case: int
    pid: str
    severity: str
    minute: float


def _series(number: int, case: cases.Case) -> Iterator[dict[str, str]]:
    def row(name: str, labels: str, values: Sequence[int | None]) -> dict[str, str]:
        text = " ".join("_" if value is None else str(value) for value in values)
        return {"series": f"gpumem_{name}{{{labels}}}", "values": text + " stale"}

    device = f'job="gpumem",instance="n{number}",node="n{number}",gpu="0",gpu_uuid="GPU-{number}"'
    total = case.card_mib << 20
    used = [0] * max(map(len, case.processes))
    for pid, curve in enumerate(case.processes, 1):
        held = [int(v * case.card_mib / 2) << 21 or None for v in curve]  # the driver's 2 MiB pages
        for minute, value in enumerate(held):
            used[minute] += value or 0
        start = 60 * next(minute for minute, value in enumerate(held) if value)
        process = f'{device},pid="{pid}",command="python",user="u{pid}"'
        yield row("process_memory_used_bytes", process, held)
        yield row("process_start_time_seconds", process, [value and start for value in held])
    yield row("device_memory_total_bytes", device, [total] * len(used))
    yield row("device_memory_used_bytes", device, used)
    yield row("device_memory_free_bytes", device, [max(total - value, 0) for value in used])


def _first_firings(rules: list[Path], batch: list[tuple[int, cases.Case]]) -> list[Firing]:
    """promtool prints them as a failed expectation."""
    with tempfile.TemporaryDirectory() as folder:
        latch, test_file = Path(folder, "latch.yaml"), Path(folder, "test.yaml")
        latch.write_text(json.dumps({"groups": [{"name": "latch", "rules": [LATCH]}]}))
        files = [*rules, latch]
        test = {
            "interval": "1m",
            "input_series": [row for number, case in batch for row in _series(number, case)],
            "promql_expr_test": [
                {"expr": "first_firing or vector(0)", "eval_time": f"{cases.DAY}m"}
            ],
        }
        groups = [g["name"] for file in files for g in yaml.safe_load(file.read_text())["groups"]]
        paths = [str(file.resolve()) for file in files]
        test_file.write_text(
            json.dumps({"rule_files": paths, "group_eval_order": groups, "tests": [test]})
        )
        command = [tool("promtool"), "test", "rules", test_file]
        run = subprocess.run(command, capture_output=True, text=True)
    output = run.stdout + run.stderr
    if "got:" not in output:
        raise SystemExit(output[-2000:])
    found = []
    for labels, seconds in re.findall(r"(gpu_uuid[^}]*)\} ([\d.E+]+)", output.split("got:")[1]):
        label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        number = int(label["gpu_uuid"].removeprefix("GPU-"))
        found.append(Firing(number, label.get("pid", ""), label["severity"], float(seconds) / 60))
    return found


def report(rules: list[Path], todo: list[cases.Case]) -> None:
    numbered = list(enumerate(todo))
    batches = [numbered[start : start + BATCH] for start in range(0, len(todo), BATCH)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        firings = [f for found in pool.map(partial(_first_firings, rules), batches) for f in found]
    leads: list[float] = []
    wrong: Counter[str] = Counter()
    named = paged = alerted = 0
    for number, case in numbered:
        mine = [firing for firing in firings if firing.case == number]
        pages = {firing.pid: firing.minute for firing in mine if firing.severity == "critical"}
        if case.leak:
            lead = len(case.processes[0]) - 1 - pages.get("1", pages.get("", cases.DAY))
            if lead >= LEAD_MINUTES and pages.keys() <= {"1", ""}:
                leads.append(lead)
                named += "1" in pages
            else:
                wrong[f"missed {case.family}"] += 1
        elif mine:
            alerted += 1
            paged += bool(pages)
            wrong[f"false {'page' if pages else 'warning'} {case.family}"] += 1
    for what, count in sorted(wrong.items()):
        print(f"  {what}: {count}")
    leaks = sum(case.leak for case in todo)
    healthy = len(todo) - leaks
    print(
        f"{leaks} leaks, {healthy} healthy: caught {len(leads) / leaks:.1%},",
        f"named {named / leaks:.1%}, false pages {paged / healthy:.1%},",
        f"false alerts {alerted / healthy:.1%},",
        f"median lead {statistics.median(leads or [0]):.0f} min",
    )


def main() -> None:
    shipped = [ROOT / "alerts/settings.rules.yaml", ROOT / "alerts/leaks.rules.yaml"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", type=Path, default=shipped, help="default: ours")
    parser.add_argument("--suite", choices=SUITES, default="main")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    report(options.rules, list(SUITES[options.suite](random.Random(options.seed))))


if __name__ == "__main__":
    main()
