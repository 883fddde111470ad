"""How long `report` takes on 1,000 simulated GPUs, in real Prometheus with its defaults.

python -m benchmarks.report [job|workload|cluster] [--days 3] [--nodes 125] [--keep FOLDER]
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.fleet_model import COPY
from benchmarks.fleet_writer import encode, write
from tests.commands.backtest.backfill import START, prometheus
from tests.support.exporter import COMMAND, environment
from tests.support.tools import HTTP

GIB, SCRAPE_SECONDS, TARGET_SECONDS = 2**30, 15, 10
_WRITTEN_AT_ONCE_SECONDS = 1800  # Prometheus refuses what is an hour behind its latest sample
# One job that is a pod on each node, so that all the reports can read the same history.
_JOB = {"job_id": "4411", "job_name": "pretrain", "user": "demo"}
_JOB |= {"namespace": "ml", "workload": "pretrain", "pod": f"pretrain-6d4f8b9c7-a{COPY}"}
_Series = tuple[str, dict[str, str], Callable[[float], float]]


def _node(allocations: bool) -> Iterator[_Series]:
    """What `report` reads of one node: eight ranks with probes, and a second context on GPU 0."""
    chance = random.Random(1)

    def about(size: float) -> Callable[[float], float]:
        return lambda _: size + chance.randrange(512) * 2**21

    yield from ((name, {}, lambda _: 1) for name in ("up", "simulated", "findings_version"))
    if allocations:
        yield "source_success", {"source": "allocations"}, lambda _: 1
        yield "allocation_start_time_seconds", _JOB, lambda _: START
    for gpu in range(8):
        device, first = ({"gpu": str(n), "gpu_uuid": f"GPU-{COPY}-{n}"} for n in (gpu, 0))
        owner = _JOB | {"pid": str(1000 + gpu), "command": "python"}
        yield "device_info", device | {"model": "Simulated"}, lambda _: 1
        yield "device_memory_total_bytes", device, lambda _: 80 * GIB
        yield "device_memory_peak_bytes", device, about(60 * GIB)
        if allocations:
            yield "device_allocation_info", device | _JOB, lambda _: 1
            yield "device_allocation_gpus", device | _JOB, lambda _: 1
        yield "process_host_memory_bytes", owner, about(20 * GIB)
        yield "process_host_memory_limit_bytes", owner, lambda _: 900 * GIB
        yield "process_host_memory_headroom_bytes", owner, about(700 * GIB)
        pool = device | owner | {"framework": "torch"}
        yield "process_pool_live_bytes", pool, about(40 * GIB)
        yield "process_pool_failed_allocations_total", pool, lambda _: 0
        yield "process_memory_used_bytes", device | owner, about(50 * GIB)
        yield "process_memory_peak_bytes", device | owner, about(51 * GIB)
        yield "process_active_seconds_total", device | owner, lambda seconds: seconds
        yield "process_start_time_seconds", device | owner, lambda _: START
        if gpu == 1:
            yield "process_memory_used_bytes", first | owner, lambda _: GIB / 2
            yield "process_memory_peak_bytes", first | owner, lambda _: GIB / 2
            yield "process_active_seconds_total", first | owner, lambda _: 0
            yield "process_start_time_seconds", first | owner, lambda _: START


def _fill(url: str, seconds: int, nodes: int, allocations: bool) -> None:
    target = {"job": "gpumem-exporter", "instance": f"node{COPY}:19835", "node": f"node{COPY}"}
    series = [
        (tuple(sorted(({"__name__": f"gpumem_{name}"} | target | labels).items())), value)
        for name, labels, value in _node(allocations)
    ]
    for start in range(0, seconds, _WRITTEN_AT_ONCE_SECONDS):
        times = range(start + SCRAPE_SECONDS, start + _WRITTEN_AT_ONCE_SECONDS + 1, SCRAPE_SECONDS)
        encoded = [
            encode(labels, [((START + at) * 1000, value(at)) for at in times])
            for labels, value in series
        ]
        write(url.removeprefix("http://"), encoded, nodes)


def _server_cpu_seconds(url: str) -> float:
    lines = HTTP.open(f"{url}/metrics").read().decode().splitlines()
    return next(
        float(line.split()[1]) for line in lines if line.startswith("process_cpu_seconds_total")
    )


def _is_right(report: str, data: dict[str, Any], nodes: int) -> bool:
    if report == "job":
        return [(run["gpus_used"], run["gaps"]) for run in data["runs"]] == [(8 * nodes, [])]
    if report == "workload":
        return [rollout["pods"] for rollout in data["rollouts"]] == [nodes]
    return bool(data["total"]["gpus"] == 8 * nodes and data["holders"])


def _measure(url: str, report: str, until: int, nodes: int) -> float:
    while True:  # until it has compacted what was written
        before = _server_cpu_seconds(url)
        time.sleep(3)
        if _server_cpu_seconds(url) - before < 0.1:
            break
    flags = {
        "job": ["--job=4411", f"--until={until}"],
        "workload": ["--workload=ml/pretrain", f"--until={until}"],
        "cluster": [f"--at={until}"],
    }
    command = [*COMMAND, "report", "--prometheus", url, *flags[report], "--json"]
    own, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    done = subprocess.run(command, env=environment({"no_proxy": "*"}), capture_output=True)
    seconds = time.monotonic() - began
    own = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - own
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    if not _is_right(report, json.loads(done.stdout), nodes):
        raise SystemExit(f"The report is wrong: {done.stdout[:2000].decode()}")
    server = _server_cpu_seconds(url) - before
    print(f"{seconds:.1f} s; CPU time {server:.1f} s in Prometheus and {own:.1f} s in the command")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    reports = ("job", "workload", "cluster")
    parser.add_argument("report", nargs="?", choices=reports, default="job")
    parser.add_argument("--days", type=float, default=3)
    parser.add_argument("--nodes", type=int, default=125, help="of 8 GPUs")
    parser.add_argument("--no-allocations", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep the data here, or use what is there")
    options = parser.parse_args()
    seconds = round(options.days * 48) * _WRITTEN_AT_ONCE_SECONDS
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        is_new = not (folder / "data").exists()
        with prometheus(folder, "--web.enable-remote-write-receiver") as url:
            if is_new:
                _fill(url, seconds, options.nodes, not options.no_allocations)
            print(f"SIMULATED: {8 * options.nodes:,} GPUs for {options.days:g} days")
            slowest = max(
                _measure(url, options.report, START + seconds, options.nodes) for _ in range(3)
            )
    if slowest >= TARGET_SECONDS:
        raise SystemExit(f"That is over the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
