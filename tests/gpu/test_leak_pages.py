import time

import psutil

from tests.support.stack import stack

SPEED = 60
# Each step keeps a tensor, as when a loss is appended to a list with its graph attached.
LEAK = """
kept, step_bytes = [], torch.cuda.mem_get_info()[0] // 600
def serve_requests():
    while len(kept) < 570:
        kept.append(torch.ones(step_bytes, dtype=torch.uint8, device='cuda'))
        time.sleep(0.2)
"""
TRAIN = """
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train():
    while True:
        optimizer.zero_grad()
        model(torch.randn(2048, 4096, device='cuda')).square().mean().backward()
        optimizer.step()
threading.Thread(target=train, daemon=True).start()
"""


def test_a_leaking_process_pages_and_a_healthy_one_does_not(exporter, cuda, tmp_path):
    healthy, leaking = cuda(TRAIN), cuda(LEAK)
    with stack(f"127.0.0.1:{exporter.port}", tmp_path, SPEED) as running:
        began = time.monotonic()
        leaking.do("threading.Thread(target=serve_requests, daemon=True).start()")
        page = running.wait_for("GPUMemoryLeak", minutes=110)
        seconds, scrape = time.monotonic() - began, exporter.scrape()
        time.sleep(10)  # time for a wrong notification to arrive
    free = scrape.value("device_memory_free_bytes", gpu=0) / 2**30
    print(f"paged after {seconds:.0f} s, with {free:.0f} GiB free: {page['annotations']}")
    assert scrape.value("process_active_seconds_total", pid=healthy.pid) > seconds / 2
    assert page["labels"]["user"] == psutil.Process(leaking.pid).username()
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking.pid)}
