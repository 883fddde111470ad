"""The real exporter, Prometheus and Alertmanager together, with the rules' time running faster."""

import threading
import time
from contextlib import contextmanager

import psutil

from tests.support.stack import stack


@contextmanager
def playing(speed, set_memory):
    """Keep calling set_memory with the minute of the rules' time."""
    done, began = threading.Event(), time.monotonic()

    def play():
        while not done.wait(0.1):
            set_memory((time.monotonic() - began) * speed / 60)

    (thread := threading.Thread(target=play)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_leak_pages_with_its_pid_and_its_neighbour_does_not(driver, serve, puppet, tmp_path):
    leaking, healthy = puppet().pid, puppet().pid
    driver.charge(healthy, 10000, percent=60)
    exporter = serve()

    def leak(minute):
        driver.charge(leaking, min(71000, 2000 + 500 * minute), percent=30)

    with stack(f"127.0.0.1:{exporter.port}", tmp_path, speed=120) as running, playing(120, leak):
        page = running.wait_for("GPUMemoryLeak", minutes=130)
    assert exporter.scrape().value("device_memory_free_bytes", gpu=0) > 2**30
    assert page["labels"]["severity"] == "critical"
    assert page["labels"]["user"] == psutil.Process(leaking).username()
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking)}


def test_restarts_neither_hide_a_leak_nor_invent_one(driver, serve, puppet, tmp_path):
    leaking, pool = puppet().pid, puppet().pid
    exporter = serve()

    def grow(minute):
        driver.charge_quietly(pool, 74000 - 50000 * 0.5 ** (minute // 12), device=1, percent=60)
        driver.charge(leaking, min(81000, 20000 + 400 * minute), percent=30)

    with stack(f"127.0.0.1:{exporter.port}", tmp_path, speed=60) as running, playing(60, grow):
        time.sleep(20)
        exporter.process.terminate()
        exporter.process.wait()
        exporter = serve(port=exporter.port)
        time.sleep(10)
        running.restart_prometheus()
        page = running.wait_for("GPUMemoryLeak", minutes=130)
        assert exporter.scrape().value("device_memory_free_bytes", gpu=0) > 2**30

        running.restart_prometheus()
        time.sleep(3)
        since = f"timestamp(ALERTS) > {time.time() - 2}"
        ((firing, _),) = running.query(since)
    assert firing == page["labels"] | {"alertstate": "firing"}
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking)}
