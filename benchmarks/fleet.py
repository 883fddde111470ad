"""Time one evaluation of all the rules, in real Prometheus, on a simulated fleet.

Four nodes first run for 38 hours through the exporter's analysis, and the last hours through the
rules. They are then copied, with what the rules recorded, as far back as any query searches.
Prometheus loads the rules and reports their times.
"""

import argparse
import json
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import fleet_model, fleet_rules, fleet_writer
from benchmarks.fleet_model import MINUTES, NOW, Series
from tests.support.tools import HTTP, eventually, free_port, tool

SCRAPE_SECONDS = 15
EVALUATIONS = 3
_DEPTHS = fleet_rules.look_back_minutes()
_OLDEST = NOW - max(_DEPTHS.values())
_FIRST = _OLDEST - 10  # the minute at which the rules start, and the model's Unix time is 0
_TIMES = re.compile(r"_(since|timestamp)_seconds$|:time$")  # metrics whose values are Unix times
_LEAST_HISTORY = 15
_SLICE_MINUTES = 60  # Prometheus refuses a sample that is further behind its newest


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
        while (spent := self.metric("process_cpu_seconds_total")) - before > 0.2:
            before = spent
            time.sleep(3)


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
                server = Prometheus(process, address, config)
                eventually(lambda: server.get("-/ready"))
                yield server
            finally:
                process.kill()


def history() -> tuple[Series, Series]:
    """What is scraped from the few nodes, and what the rules record about them."""
    minutes = range(_FIRST, MINUTES)
    with ProcessPoolExecutor() as pool:
        run = partial(fleet_model.scraped, first_minute=minutes.start)
        nodes = pool.map(run, range(fleet_model.NODES))
        scraped = {labels: values for node in nodes for labels, values in node.items()}
    return scraped, fleet_rules.recorded(scraped, minutes)


def _encoded(
    series: Series, minutes: range, origin: float, step: int
) -> Iterator[tuple[bytes, bytes]]:
    for labels, values in series.items():
        name = dict(labels)["__name__"]
        searched = NOW - max(_DEPTHS.get(name, 0), _LEAST_HISTORY)
        if _TIMES.search(name):
            values = {minute: at + origin + 60 * _FIRST for minute, at in values.items()}
        present = [minute for minute in minutes if minute in values or minute - 1 in values]
        # Where no query reads a series, one sample keeps it in the index, which all queries search.
        seconds = [60 * minute for minute in present[:1] if minute < searched]
        seconds += [
            60 * minute + second
            for minute in present
            if minute >= searched
            for second in range(0, 60 if minute in values else 1, step)
        ]
        if seconds:
            samples = ((int(1000 * (origin + at)), values.get(at // 60)) for at in seconds)
            yield fleet_writer.encode(labels, samples)


def _load(server: Prometheus, scraped: Series, recorded: Series, copies: int) -> None:
    origin = time.time() - 60 * NOW

    def copy(scraped_minutes: range, recorded_minutes: range) -> None:
        series = [
            *_encoded(scraped, scraped_minutes, origin, SCRAPE_SECONDS),
            *_encoded(recorded, recorded_minutes, origin, 60),
        ]
        fleet_writer.write(server.address, series, copies)

    for start in range(_OLDEST, NOW, _SLICE_MINUTES):
        minutes = range(start, min(start + _SLICE_MINUTES, NOW))
        copy(minutes, minutes)
    server.wait_until_quiet()
    now = int((time.time() - origin) / 60) + 1
    if (end := now + EVALUATIONS + 3) > MINUTES:
        raise SystemExit("loading took so long that the simulated history has run out")
    # Scraped ahead of time, so that all the CPU spent from here on is the rules'.
    copy(range(NOW, end), range(NOW, now))


def _evaluate(server: Prometheus) -> tuple[list[tuple[float, ...]], float]:
    """The time of each group in each minute, and the CPU time of a minute."""
    before = server.metric("process_cpu_seconds_total")
    server.config.with_name("rules.json").write_text(json.dumps({"groups": fleet_rules.GROUPS}))
    server.config.write_text(json.dumps({"rule_files": ["rules.json"]}))
    server.process.send_signal(signal.SIGHUP)
    times: dict[str, list[float]] = defaultdict(list)
    while not times or min(map(len, times.values())) < EVALUATIONS:
        time.sleep(2)
        latest = r"^prometheus_rule_group_last_duration_seconds(\S+) (.*)"
        for group, text in re.findall(latest, server.get("metrics"), re.M):
            # It is 0 before the first evaluation, and no two take the same nanoseconds.
            if float(text) not in (0, *times[group]):
                times[group].append(float(text))
    spent = server.metric("process_cpu_seconds_total") - before
    return list(zip(*times.values(), strict=False)), spent / EVALUATIONS


def measure(gpus: int, scraped: Series, recorded: Series, slowest: int) -> None:
    copies = gpus // (fleet_model.NODES * fleet_model.GPUS_PER_NODE)
    with _prometheus() as server:
        _load(server, scraped, recorded, copies)
        minutes, cpu = _evaluate(server)
        rules = [rule for group in server.groups() for rule in group["rules"]]
        if failed := [(rule["name"], rule["lastError"]) for rule in rules if "lastError" in rule]:
            raise SystemExit(f"rules failed: {failed}")
        walls = [sum(groups) for groups in minutes]
        written = server.metric("prometheus_rule_group_last_evaluation_samples")
        alerts = Counter(rule["name"] for rule in rules for _ in rule.get("alerts", ()))
        print(
            f"{gpus} GPUs, {gpus * fleet_model.PROCESSES_PER_GPU} processes:",
            f"wall {statistics.median(walls):.2f} s ({min(walls):.2f} to {max(walls):.2f}),",
            f"longest group {statistics.median(map(max, minutes)):.2f} s,",
            f"CPU {cpu:.2f} s,",
            f"{written:.0f} samples written,",
            f"{server.metric('prometheus_tsdb_head_series'):.0f} series in memory,",
            f"{server.metric('process_resident_memory_bytes') / 2**30:.1f} GiB resident",
        )
        print("  alerts:", ", ".join(f"{n} {name}" for name, n in alerts.items()), flush=True)
        for rule in sorted(rules, key=lambda rule: -rule["evaluationTime"])[:slowest]:
            print(f"  {rule['evaluationTime']:.2f} s {rule['name']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[800, 8000], help="multiples of 32")
    parser.add_argument("--slowest", type=int, default=0, help="list so many of the slowest rules")
    options = parser.parse_args()
    scraped, recorded = history()
    gpus = fleet_model.NODES * fleet_model.GPUS_PER_NODE
    for name, series in (("scraped", scraped), ("recorded", recorded)):
        print(f"{sum(NOW in each for each in series.values()) / gpus:.1f} series {name} for a GPU")
    names = {dict(labels)["__name__"] for labels, values in recorded.items() if NOW in values}
    empty = {rule["record"] for rule in fleet_rules.RULES if "record" in rule} - names
    print("recorded series that are empty:", ", ".join(sorted(empty)), flush=True)
    for size in options.gpus:
        measure(size, scraped, recorded, options.slowest)


if __name__ == "__main__":
    main()
