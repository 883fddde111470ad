"""CPU and memory on a real GPU, beside nvitop-exporter and the bare NVML calls, in one run.

    python -m benchmarks.cost [SCRAPES]

Run it as root, in a fresh virtual environment after `pip install . nvitop-exporter==1.7.2`. That
exporter reaches for an outside address at start, so all run in a network with only loopback.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.usage import Scraper, usage
from tests.support.tools import eventually, running

PROCESSES, BUSY_PROCESSES = 32, 8
INTERVAL = 15
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1

HOLDER = """
import ctypes, sys, time
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
size = ctypes.c_size_t(256 << 20)
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not (cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), size))
print(flush=True)
while sys.argv[1] == "busy":
    for _ in range(100):
        cuda.cuMemsetD8_v2(memory, 1, size)
    cuda.cuCtxSynchronize()
    time.sleep(0.2)
time.sleep(3600)
"""
# The exporter's own calls at its own pace, with nothing done about the answers.
BARE_CALLS = f"""
import itertools, time
from gpumem_exporter.driver.nvml import Nvml
nvml = Nvml()
for tick in itertools.count():
    nvml.take_xids()
    nvml.sample_activity()
    if tick % 2 == 0:
        nvml.read()
    time.sleep({INTERVAL / 2})
"""
SCRIPTS = Path(sys.executable).parent
NVITOP = [SCRIPTS / "nvitop-exporter", "--hostname=node", "--bind-address=127.0.0.1"]
OURS = "gpumem-exporter"
CONTENDERS = {
    OURS: ([SCRIPTS / OURS, "--web.listen-address=127.0.0.1:9001"], 9001),
    "nvitop-exporter, 15 s": ([*NVITOP, "--port=9002", f"--interval={INTERVAL}"], 9002),
    "nvitop-exporter, default": ([*NVITOP, "--port=9003"], 9003),
    "bare NVML calls": ([sys.executable, "-c", BARE_CALLS], 0),
}


def leave_the_network() -> None:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        raise SystemExit("can't make a network namespace; run this as root")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def names_all(port: int, pids: list[int]) -> bool:
    text = Scraper(port).scrape()
    return all(f'pid="{pid}"'.encode() in text for pid in pids)


def main(scrapes: int) -> None:
    leave_the_network()
    with ExitStack() as stack:
        modes = ["busy" if n < BUSY_PROCESSES else "idle" for n in range(PROCESSES)]
        holders = [
            stack.enter_context(running([sys.executable, "-c", HOLDER, m], stdout=subprocess.PIPE))
            for m in modes
        ]
        if not all(holder.stdout.readline() for holder in holders):
            raise SystemExit("a CUDA process did not start")
        pids = {
            name: stack.enter_context(
                running(command, env={**os.environ, "KUBERNETES_SERVICE_HOST": ""})
            ).pid
            for name, (command, _) in CONTENDERS.items()
        }
        ports = [port for _, port in CONTENDERS.values() if port]
        for port in ports:
            eventually(partial(names_all, port, [holder.pid for holder in holders]), 60, 1)
        scrapers = [Scraper(port) for port in ports]
        time.sleep(3)  # clear of the first polls
        before = {name: usage(pid) for name, pid in pids.items()}
        began = time.monotonic()
        for number in range(1, scrapes + 1):
            for scraper in scrapers:
                scraper.scrape()
            time.sleep(began + number * INTERVAL - time.monotonic())
        after = {name: usage(pid) for name, pid in pids.items()}

    cpu = {name: (after[name].cpu_seconds - before[name].cpu_seconds) / scrapes for name in pids}
    print(f"{PROCESSES} processes, {scrapes} scrapes {INTERVAL} s apart")
    for name, used in after.items():
        print(
            f"{name:25} {cpu[name] * 1000:6.1f} ms CPU a scrape",
            f"(ours is {cpu[OURS] / cpu[name]:.3f} of it),",
            f"PSS {used.pss_mib:.1f} MiB, RSS {used.rss_mib:.1f} MiB",
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 16)
