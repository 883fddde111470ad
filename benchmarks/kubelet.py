"""What asking the kubelet for allocations costs, with stand-ins for it, the API and the driver.

python -m benchmarks.kubelet [--seconds N]
"""

import argparse
import json
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.usage import usage
from tests.support import standin
from tests.support.exporter import serving
from tests.support.kubelet import Kubelet, container
from tests.support.pod_api import pod_api, running_pod

PODS, GPUS, INTERVAL = 110, 8, 15
# How many replicas of each GPU there are. All are given out. None switches allocations off.
CASES = {"off": None, "on": 10, "on, replies near the limit": 8_000}


def measure(folder: Path, replicas: int | None, seconds: int) -> str:
    driver = standin.Driver(folder / "driver", standin.build(folder), GPUS)
    (folder / "token").write_text("first")
    kubelet = Kubelet(folder / "kubelet.sock")
    ids = [f"{d.uuid}::{number:029}" for d in driver.devices for number in range(replicas or 0)]
    for each in ids:  # as long as real ones, and each in a message of its own
        kubelet.offer(each)
    for number in range(PODS):
        kubelet.add(f"pod-{number}", container(*ids[number::PODS]))
    with ExitStack() as stack:
        stack.enter_context(kubelet.running())
        api = stack.enter_context(pod_api([running_pod(f"pod-{n}") for n in range(PODS)]))
        access = {"api_server": f"http://127.0.0.1:{api.server_port}", "token_file": "token"}
        config = {
            "kubernetes": access | {"node_name": "node1"},
            "allocations": {"enabled": bool(replicas), "kubelet_socket": str(kubelet.socket)},
        }
        exporter = stack.enter_context(
            serving(folder, env=driver.environment, config=json.dumps(config))
        )
        exporter.until(
            lambda scrape: scrape.find("device_allocation_info" if replicas else "device_up")
        )
        before = usage(exporter.process.pid)
        for _ in range(scrapes := max(1, seconds // INTERVAL)):
            time.sleep(INTERVAL)
            exporter.scrape()
        after = usage(exporter.process.pid)
        status = Path(f"/proc/{exporter.process.pid}/status").read_text()
    peak = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024
    cpu = 1000 * (after.cpu_seconds - before.cpu_seconds) / scrapes
    return f"{cpu:.0f} ms | {after.rss_mib:.0f} MiB | {peak:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each case")
    seconds = parser.parse_args().seconds
    print("| allocations | CPU for each 15 s | RSS, with the worker | the server's peak RSS |")
    for name, replicas in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {measure(Path(folder), replicas, seconds)} |", flush=True)


if __name__ == "__main__":
    main()
