import os
import signal
import subprocess
import time

import psutil

from tests.support.exporter import serving
from tests.support.standin import MIB

HOLD = "held = torch.ones({} << 20, dtype=torch.uint8, device='cuda'); torch.cuda.synchronize()"
WORK = """
def work():
    square = torch.randn(4096, 4096, device='cuda')
    while True:
        (square @ square).sum().item()
threading.Thread(target=work, daemon=True).start()
"""
OUT_OF_BOUNDS = """
import cupy
source = 'extern "C" __global__ void stray(float* p) { p[1ll << 36] = 1; }'
cupy.RawKernel(source, "stray")((1,), (1,), (cupy.zeros(1, cupy.float32),))
try:
    cupy.cuda.Device().synchronize()
except cupy.cuda.runtime.CUDARuntimeError:
    pass
"""


def nvidia_smi():
    flags = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(["nvidia-smi", *flags], text=True).splitlines()
    return dict(map(int, line.split(",")) for line in lines)


def work_done(exporter, pids, during):
    before = exporter.scrape()
    during()
    after, name = exporter.scrape(), "process_active_seconds_total"
    return [after.value(name, pid=pid) - before.value(name, pid=pid) for pid in pids]


def test_memory_equals_nvidia_smi(exporter, cuda):
    pids = {cuda(HOLD.format(mib)).pid for mib in (100, 3000)}
    scrape = exporter.scrape()
    ours = {int(s.labels["pid"]): s.value / MIB for s in scrape.find("process_memory_used_bytes")}
    print(scrape.labels("device_info", gpu=0), f"\nours {ours}, nvidia-smi {nvidia_smi()}")
    assert ours == nvidia_smi()
    assert ours.keys() == pids
    parts = [scrape.value(f"device_memory_{k}_bytes", gpu=0) for k in ("used", "free", "reserved")]
    assert sum(parts) == scrape.value("device_memory_total_bytes", gpu=0)


def test_busy_idle_and_stopped_are_told_apart(exporter, cuda):
    pids = [cuda(code).pid for code in (HOLD.format(500), HOLD.format(500), WORK)]
    os.kill(pids[1], signal.SIGSTOP)
    time.sleep(3)
    idle, stopped, busy = work_done(exporter, pids, lambda: time.sleep(12))
    print(f"active in 12 s: busy {busy:.1f}, idle {idle}, stopped {stopped}")
    assert (idle, stopped) == (0, 0)
    assert busy > 10
    assert [exporter.scrape().value("process_stopped", pid=pid) for pid in pids] == [0, 1, 0]


def test_a_burst_counts_at_a_scrape_long_after_it(exporter, cuda):
    child = cuda("square = torch.randn(8192, 8192, device='cuda'); (square @ square).sum().item()")
    time.sleep(3)

    def burst():
        child.do("(square @ square).sum().item()")
        time.sleep(20)  # longer than the driver remembers

    [seconds] = work_done(exporter, [child.pid], burst)
    print(f"one matrix product counted as {seconds:.1f} s")
    assert 0 < seconds < 12


def test_an_out_of_bounds_kernel_is_xid_31(exporter, cuda):
    assert not exporter.scrape().find("device_xid_errors_total")
    cuda(OUT_OF_BOUNDS)
    scrape = exporter.until(lambda scrape: scrape.value("device_xid_errors_total", xid=31))
    print({s.labels["xid"]: s.value for s in scrape.find("device_xid_errors_total")})
    assert scrape.value("device_xid_errors_total", xid=31) == 1


def test_in_its_own_pid_namespace_it_is_blind_and_finds_no_orphans(cuda, tmp_path):
    cuda(HOLD.format(1000))
    prefix = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    prefix = [word for word in prefix if os.geteuid() or "user" not in word]
    with serving(tmp_path, prefix=prefix) as inside:
        scrape = inside.until(lambda scrape: scrape.value("device_blind", gpu=0))
        inside.process.kill()
    assert not scrape.find("process_orphaned")


def test_released_it_has_no_gpu_file_open(exporter):
    def gpu_files():
        family = [psutil.Process(exporter.process.pid)]
        folders = [f"/proc/{p.pid}/fd" for p in family + family[0].children()]
        paths = [os.path.realpath(fd) for folder in folders for fd in os.scandir(folder)]
        return [path for path in paths if path.startswith("/dev/nvidia")]

    assert gpu_files()
    exporter.process.send_signal(signal.SIGUSR1)
    exporter.until(lambda scrape: scrape.value("driver_failure_info", reason="released"))
    assert not gpu_files()
    exporter.process.send_signal(signal.SIGUSR2)
    exporter.until(lambda scrape: scrape.value("up") == 1)
