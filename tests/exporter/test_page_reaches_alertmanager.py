import threading
import time

import psutil

from tests.support.stack import stack

SPEED = 120
MIB_A_MINUTE = 500


def test_a_leak_pages_with_its_pid_and_its_neighbour_does_not(driver, serve, puppet, tmp_path):
    leaking, healthy = puppet().pid, puppet().pid
    driver.charge(healthy, 10000, percent=60)
    exporter, done = serve(), threading.Event()

    def leak():
        began = time.monotonic()
        while not done.wait(0.1):
            minutes = (time.monotonic() - began) * SPEED / 60
            driver.charge(leaking, min(71000, 2000 + MIB_A_MINUTE * minutes), percent=30)

    with stack(f"127.0.0.1:{exporter.port}", tmp_path, SPEED) as running:
        (thread := threading.Thread(target=leak)).start()
        try:
            page = running.wait_for("GPUMemoryLeak", minutes=130)
        finally:
            done.set()
            thread.join()
    assert exporter.scrape().value("device_memory_free_bytes", gpu=0) > 2**30
    assert page["labels"]["severity"] == "critical"
    assert page["labels"]["user"] == psutil.Process(leaking).username()
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking)}
