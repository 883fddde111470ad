"""Peak memory with everything at once: 2,000 processes, each with two days of history and a leak,
32 readers that stall, and 110 pods of 360 kB. It fails at 200 MiB.

python -m benchmarks.overload
"""

import itertools
import json
import random
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.scrape import GPUS, holders, scrape_all
from benchmarks.usage import MIB, Scraper
from gpumem_exporter.analysis.growth.detector import Detector
from gpumem_exporter.analysis.growth.outlook import Holders
from gpumem_exporter.node import state
from gpumem_exporter.sources.host.procfs import Procfs
from tests.support import standin
from tests.support.exporter import Exporter, serving
from tests.support.pod_api import large_pod, pod_api

PROCESSES, READERS, PODS, POD_BYTES = 2000, 32, 110, 360_000
LIMIT_MIB = 200
HELD_BYTES = 4096 * MIB
HISTORY_MINUTES = 2 * 24 * 60
SECONDS = 70  # the state file is written in that time
PATHS = ("/metrics", "/metrics", "/api/v1/node", "/")


def history(now: float, first: int, last: int) -> Detector:
    detector, noise = Detector(60), random.Random(0)
    for minute in range(HISTORY_MINUTES + 1):
        size = first + (last - first) * minute / HISTORY_MINUTES
        detector.add(now - 60 * (HISTORY_MINUTES - minute), size + noise.randrange(MIB))
    return detector


def fill(driver: standin.Driver) -> None:
    """Each process holds what its history ends on, and each GPU is half full."""
    for number, device in enumerate(driver.devices):
        device.total_mib = 2 * HELD_BYTES // MIB * len(device.rows)
        for pid in device.rows:
            driver.charge_quietly(pid, HELD_BYTES / MIB, device=number, percent=1)
    driver.save()


def write_state(file: Path, driver: standin.Driver) -> None:
    host, kept = Procfs(), Holders()
    leaking = history(host.uptime(), HELD_BYTES // 8, HELD_BYTES)
    steady = history(host.uptime(), MIB, MIB)
    for device in driver.devices:
        for pid, stat in host.stats(device.rows).items():
            assert stat
            kept.detectors["gpu", (device.uuid, pid, stat.started)] = leaking
            kept.detectors["host", (pid, stat.started)] = steady
    file.write_bytes(state.encode(state.State(kept), host.boot_id))


def stalled_reader(port: int, path: str) -> socket.socket:
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.connect(("127.0.0.1", port))
    reader.sendall(f"GET {path} HTTP/1.1\r\nHost: benchmark\r\n\r\n".encode())
    return reader


def peak_mib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def overload(exporter: Exporter, list_pods_again: Callable[[], None]) -> list[float]:
    """Returns the scrapes' milliseconds. Readers come all at once, and then one after another."""
    times, until = [], time.monotonic() + SECONDS
    for pause in itertools.cycle((0, 0.25)):
        if time.monotonic() > until:
            break
        list_pods_again()
        with ExitStack() as readers:
            for number in range(READERS):
                readers.enter_context(stalled_reader(exporter.port, PATHS[number % len(PATHS)]))
                time.sleep(pause)
            times += [scrape_all(Scraper(exporter.port), PROCESSES) for _ in range(3)]
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        driver = standin.Driver(folder / "driver", standin.build(folder), GPUS)
        stack.enter_context(holders(driver, PROCESSES))
        fill(driver)
        write_state(state_file := folder / "state.json", driver)
        template = large_pod("", POD_BYTES)
        pods = [
            template | {"metadata": template["metadata"] | {"uid": f"uid-{number}"}}
            for number in range(PODS)
        ]
        api = stack.enter_context(pod_api([]))
        page = {"metadata": {"resourceVersion": "1"}, "items": pods}
        api.raw_list = json.dumps(page, separators=(",", ":")).encode()
        (folder / "token").write_text(api.token)
        address = f"http://127.0.0.1:{api.server_port}"
        cluster = {"api_server": address, "token_file": "token", "node_name": "node"}
        config = json.dumps({"kubernetes": cluster})
        exporter = stack.enter_context(
            serving(folder, f"--state.file={state_file}", env=driver.environment, config=config)
        )
        exporter.until(lambda scrape: scrape.value("state_loaded_info", result="restored"), 60)
        saved_at = state_file.stat().st_mtime
        times = overload(exporter, lambda: api.events.put(None))
        last, server = exporter.scrape(), psutil.Process(exporter.process.pid)
        own, worker = peak_mib(server), sum(map(peak_mib, server.children()))
        lists = sum("watch" not in query for _, query in api.requests)
        if state_file.stat().st_mtime == saved_at or lists < 2:
            raise SystemExit("the state was not saved, or the pods not listed, under the load")
        print(
            f"{len(last.find('growth_peak_bytes'))} leaks, /metrics {len(last.text) / 1e6:.1f} MB, "
            f"state {state_file.stat().st_size / 1e6:.1f} MB, {lists} lists of pods of "
            f"{len(json.dumps(pods[0], separators=(',', ':'))) / 1e3:.0f} kB, "
            f"slowest scrape {max(times) / 1000:.1f} s\n"
            f"peak RSS {own + worker:.0f} MiB: the exporter {own:.0f}, its worker {worker:.0f}"
        )
        if own + worker >= LIMIT_MIB:
            raise SystemExit(f"over {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
