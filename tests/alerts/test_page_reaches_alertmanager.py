"""The real exporter, Prometheus and Alertmanager together, with the rules' time running faster."""

import json
import signal
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.support.exporter import run
from tests.support.stack import stack
from tests.support.tools import eventually

pytestmark = pytest.mark.long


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


def faster(speed):
    return f"growth: {{step_seconds: {60 / speed}}}"


def test_a_leak_pages_when_backtest_says_it_would_have(driver, serve, puppet, tmp_path):
    speed, leaking, healthy = 40, puppet().pid, puppet().pid
    driver.charge(healthy, 10000, percent=60)

    def leak(minute):
        driver.charge(leaking, min(71000, 2000 + 1100 * minute), percent=30)

    def samples(selector):
        return running.api("query", query=f"{selector}[1h]")["result"]

    exporter = serve(config=faster(speed))
    with stack(f"127.0.0.1:{exporter.port}", tmp_path, speed) as running, playing(speed, leak):
        page = running.wait_for("GPUMemoryLeak", minutes=70)
        (firing,), scraped = samples("ALERTS"), samples("gpumem_process_memory_used_bytes")
    assert exporter.scrape().value("device_memory_free_bytes", gpu=0) > 2**30
    assert page["labels"]["severity"] == "critical"
    assert page["labels"]["user"] == psutil.Process(leaking).username()
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking)}

    def at_true_pace(seconds):
        return 1e9 + (seconds - firing["values"][0][0]) * speed

    rows = [
        f"{at_true_pace(at):.0f}, GPU-0, {series['metric']['pid']}, {float(size) / 2**20}, 81408\n"
        for series in scraped
        for at, size in series["values"]
    ]
    header = "timestamp, gpu_uuid, pid, used_gpu_memory [MiB], memory.total [MiB]\n"
    (tmp_path / "log.csv").write_text(header + "".join(rows))
    (alert,) = json.loads(run("backtest", tmp_path / "log.csv", "--json").stdout)["alerts"]
    assert (alert["alertname"], alert["pid"]) == ("GPUMemoryLeak", leaking)
    assert alert["starts_at"] == pytest.approx(1e9, abs=120)


def test_restarts_neither_hide_a_leak_nor_invent_one(driver, serve, puppet, tmp_path):
    leaking, pool = puppet().pid, puppet().pid
    exporter = serve(config=faster(60))

    def grow(minute):
        driver.charge_quietly(pool, 74000 - 50000 * 0.5 ** (minute // 12), device=1, percent=60)
        driver.charge(leaking, min(81000, 2000 + 700 * minute), percent=30)

    def restart(how):
        exporter.process.send_signal(how)
        exporter.process.wait()
        return serve(port=exporter.port, config=faster(60))

    with stack(f"127.0.0.1:{exporter.port}", tmp_path, speed=60) as running, playing(60, grow):
        # No life of the exporter is long enough to see a leak by itself.
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
            time.sleep(18)
            exporter = restart(how)
        page = running.wait_for("GPUMemoryLeak", minutes=45)
        seen = exporter.scrape().value("growth_seen_seconds", pid=leaking, kind="gpu")
        assert seen > time.time() - psutil.Process(exporter.process.pid).create_time()

        began = running.query("ALERTS_FOR_STATE")
        exporter = restart(signal.SIGKILL)
        time.sleep(3)
        assert running.query("ALERTS_FOR_STATE") == began  # it did not flap
        running.restart_prometheus()
        since = f"timestamp(ALERTS) > {time.time()}"
        ((firing, _),) = eventually(lambda: running.query(since))
    assert firing == page["labels"] | {"alertstate": "firing"}
    assert {alert["labels"].get("pid") for alert in running.notified()} == {str(leaking)}
