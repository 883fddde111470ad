"""Run the leak rules in promtool over simulated nodes, and see what fired in each minute."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.tools import ROOT, tool

GIB = 2**30


@dataclass
class Node:
    """One GPU. Each process is its labels, and its GiB by minute (None where it has no series)."""

    processes: list[tuple[dict, Callable]]
    total: float = 80
    scrape_seconds: int = 60
    scrape_fails: Callable = lambda minute: False
    labels: dict = field(default_factory=dict)

    def series(self, name, minutes, step):
        def row(metric, labels, curve):
            values, present = [], False
            for second in range(0, 60 * minutes + 1, step):
                minute = second / 60
                if second % self.scrape_seconds:
                    values.append("_")
                    continue
                value = None if self.scrape_fails(minute) else curve(minute)
                values.append(f"{value:.0f}" if value is not None else "stale" if present else "_")
                present = value is not None
            pairs = {"job": "any", "instance": name, **self.labels, **labels}
            text = ",".join(f'{key}="{value}"' for key, value in pairs.items())
            return {"series": f"gpumem_{metric}{{{text}}}", "values": " ".join(values)}

        def in_bytes(curve):
            return lambda minute: None if curve(minute) is None else curve(minute) * GIB

        def free(minute):
            return max(0, self.total - sum(curve(minute) or 0 for _, curve in self.processes))

        device = {"gpu": "0", "gpu_uuid": f"GPU-{name}"}
        yield row("up", {}, lambda minute: 1)
        yield row("device_memory_total_bytes", device, in_bytes(lambda minute: self.total))
        yield row("device_memory_free_bytes", device, in_bytes(free))
        for labels, curve in self.processes:
            yield row("process_memory_used_bytes", device | labels, in_bytes(curve))


def firing(nodes, minutes, folder, step=60):
    """{node: {(alertname, pid): [the minutes in which it fired]}}"""
    test = {
        "interval": f"{step}s",
        "input_series": [
            row for name, node in nodes.items() for row in node.series(name, minutes, step)
        ],
        # promtool prints what it found as a failed expectation.
        "promql_expr_test": [
            {"expr": f'ALERTS{{alertstate="firing"}} * {minute}', "eval_time": f"{minute}m"}
            for minute in range(minutes + 1)
        ],
    }
    files = [str(ROOT / f"alerts/{name}.rules.yaml") for name in ("settings", "leaks")]
    order = ["gpumem-settings", "gpumem-leaks"]
    path = folder / "timeline.yaml"
    path.write_text(json.dumps({"rule_files": files, "group_eval_order": order, "tests": [test]}))
    run = subprocess.run([tool("promtool"), "test", "rules", path], capture_output=True, text=True)
    output = run.stdout + run.stderr
    assert "err:" not in output, output[-2000:]
    found = {name: defaultdict(list) for name in nodes}
    for text, minute in re.findall(r"\{(alertname=.*?)\} ([\d.E+]+)", output):
        labels = dict(re.findall(r'(\w+)="(.*?)"', text))
        found[labels["instance"]][labels["alertname"], labels.get("pid")].append(int(float(minute)))
    assert any(found.values()), output[-2000:]
    return {name: dict(alerts) for name, alerts in found.items()}


def spell(minutes):
    """The first and last minute of an alert that did not flap."""
    assert minutes == list(range(minutes[0], minutes[-1] + 1)), "it flapped"
    return minutes[0], minutes[-1]
