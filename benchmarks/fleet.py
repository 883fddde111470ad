"""Time one evaluation of all the rules, in real Prometheus, on a simulated fleet.

The rules first run over 38 hours of four nodes. Those nodes are then copied, with what the rules
recorded, as far back as any query searches. Prometheus loads the rules and reports their times.
"""

import argparse
import json
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import fleet_model, fleet_writer
from benchmarks.fleet_model import MINUTES, Series
from tests.support.tools import HTTP, ROOT, free_port, tool

RULE_FILES = sorted(ROOT.glob("alerts/*.rules.yaml"))
_WITH_A_PAST = [ROOT / "alerts/settings.rules.yaml", ROOT / "alerts/leaks.rules.yaml"]
SCRAPE_SECONDS = 15
EVALUATIONS = 3
_NOW = MINUTES - 90  # the model's minute at which loading begins
_LEAST_HISTORY = 30


class Prometheus:
    def __init__(self, process: subprocess.Popen[bytes], address: str, config: Path) -> None:
        self.process, self.address, self.config = process, address, config

    def get(self, path: str) -> str:
        with HTTP.open(f"http://{self.address}/{path}") as response:
            return str(response.read().decode())

    def metric(self, name: str) -> float:
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (.*)", self.get("metrics"), re.M)))

    def groups(self) -> list[dict[str, Any]]:
        return list(json.loads(self.get("api/v1/rules"))["data"]["groups"])

    def wait_until_quiet(self) -> None:
        """Compaction of the history must not count as the rules' work."""
        before = -1.0
        while (spent := self.metric("process_cpu_seconds_total")) - before > 0.5:
            before = spent
            time.sleep(5)


@contextmanager
def _prometheus() -> Iterator[Prometheus]:
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "prometheus.yaml")
        config.write_text("{}")
        command = [
            tool("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
            "--web.enable-remote-write-receiver",
            "--log.level=warn",
        ]
        with subprocess.Popen(command) as process:
            try:
                time.sleep(3)
                yield Prometheus(process, address, config)
            finally:
                process.kill()


def _copy(
    server: Prometheus, series: Series, minutes: range, origin: float, copies: int, step: int
) -> None:
    depths = fleet_model.look_back_minutes(RULE_FILES)
    encoded = []
    for labels, values in series.items():
        oldest = _NOW - max(depths[dict(labels)["__name__"]], _LEAST_HISTORY)
        samples = [
            (int(1000 * (origin + 60 * minute + second)), values.get(minute))
            for minute in minutes
            if minute >= oldest and (minute in values or minute - 1 in values)
            for second in range(0, 60 if minute in values else 1, step)
        ]
        if samples:
            encoded.append(fleet_writer.encode(labels, samples))
    if encoded:
        fleet_writer.write(server.address, encoded, copies)


def _load(server: Prometheus, scraped: Series, recorded: Series, copies: int) -> None:
    origin = time.time() - 60 * _NOW

    def copy_both(minutes: range) -> None:
        _copy(server, scraped, minutes, origin, copies, SCRAPE_SECONDS)
        _copy(server, recorded, minutes, origin, copies, 60)

    for start in range(0, _NOW, 30):
        copy_both(range(start, start + 30))
    server.wait_until_quiet()
    now = int((time.time() - origin) / 60) + 1
    copy_both(range(_NOW, now))
    # Scraped ahead of time, so that all the CPU spent from here on is the rules'.
    _copy(server, scraped, range(now, now + EVALUATIONS + 5), origin, copies, SCRAPE_SECONDS)


def _evaluations(server: Prometheus) -> Iterator[tuple[float, float, list[dict[str, Any]]]]:
    """For each minute after the first: the groups' wall time added up, CPU time, and the groups."""
    server.config.write_text(json.dumps({"rule_files": list(map(str, RULE_FILES))}))
    server.process.send_signal(signal.SIGHUP)
    time.sleep(75)
    for _ in range(EVALUATIONS):
        before = server.metric("process_cpu_seconds_total")
        time.sleep(60)
        spent = server.metric("process_cpu_seconds_total") - before
        groups = server.groups()
        yield sum(group["evaluationTime"] for group in groups), spent, groups


def measure(gpus: int, scraped: Series, recorded: Series, slowest: int) -> None:
    copies = gpus // (fleet_model.NODES * fleet_model.GPUS_PER_NODE)
    with _prometheus() as server:
        _load(server, scraped, recorded, copies)
        walls, cpus, reports = zip(*_evaluations(server), strict=True)
        rules = [rule for group in reports[-1] for rule in group["rules"]]
        if failed := [(rule["name"], rule["lastError"]) for rule in rules if "lastError" in rule]:
            raise SystemExit(f"rules failed: {failed}")
        longest = statistics.median(max(g["evaluationTime"] for g in each) for each in reports)
        written = server.metric("prometheus_rule_group_last_evaluation_samples")
        print(
            f"{gpus} GPUs, {gpus * fleet_model.PROCESSES_PER_GPU} processes:",
            f"wall {statistics.median(walls):.2f} s ({min(walls):.2f} to {max(walls):.2f}),",
            f"longest group {longest:.2f} s,",
            f"CPU {statistics.mean(cpus):.2f} s,",
            f"{written:.0f} samples written,",
            f"{sum(len(rule.get('alerts', ())) for rule in rules)} alerts,",
            f"{server.metric('prometheus_tsdb_head_series'):.0f} series in memory,",
            f"{server.metric('process_resident_memory_bytes') / 2**30:.1f} GiB resident",
            flush=True,
        )
        for rule in sorted(rules, key=lambda rule: -rule["evaluationTime"])[:slowest]:
            print(f"  {rule['evaluationTime']:.2f} s {rule['name']} {rule.get('labels', '')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[800, 8000], help="multiples of 32")
    parser.add_argument("--slowest", type=int, default=0, help="list so many of the slowest rules")
    options = parser.parse_args()
    scraped = fleet_model.scraped()
    recorded = fleet_model.recorded(tool("promtool"), _WITH_A_PAST, scraped)
    for gpus in options.gpus:
        measure(gpus, scraped, recorded, options.slowest)


if __name__ == "__main__":
    main()
