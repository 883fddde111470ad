"""A sick driver. The scrapes' 5 s and the recovery's 30 s are promises, so they are deadlines."""

import ctypes
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import standin
from tests.support.exporter import run
from tests.support.standin import MIB, NO_PERMISSION, NOT_LOADED, VERSION_MISMATCH
from tests.support.tools import eventually

pytestmark = pytest.mark.long

PTRACE_SEIZE = 0x4206


def is_up(scrape):
    return scrape.value("up") == 1


def reason(scrape):
    return scrape.labels("driver_failure_info").get("reason")


def workers(exporter):
    return psutil.Process(exporter.process.pid).children()


def scrape_in_time(exporter):
    began = time.monotonic()
    scrape = exporter.scrape()
    assert time.monotonic() - began < 5
    return scrape


def test_a_library_that_does_not_load_is_explained_and_tried_again(serve, library, tmp_path):
    (late := tmp_path / library.name).write_text("not a library")
    exporter = serve(env={"LD_LIBRARY_PATH": str(tmp_path)})
    for _ in range(3):
        assert reason(exporter.scrape()) == "no_library"
    assert exporter.log().count("Install the NVIDIA driver") == 1
    assert exporter.get("/-/healthy") == "Healthy.\n"
    assert exporter.get("/-/ready") == "Ready.\n"
    late.unlink()
    late.symlink_to(library)
    exporter.until(is_up)


def test_the_exporter_can_be_set_to_exit_only_when_the_library_is_missing(
    driver, serve, library, tmp_path
):
    (tmp_path / library.name).write_text("not a library")
    patience = {"GPUMEM_EXIT_WITHOUT_LIBRARY_SECONDS": "1"}
    driver.fault("nvmlInit", "error", NOT_LOADED)
    stays = serve(env=patience)
    stays.until(lambda scrape: reason(scrape) == "not_loaded")
    leaves = serve(env=patience | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert leaves.process.wait(30) == 0
    assert "so that a new container can be given the NVIDIA library" in leaves.log()
    assert reason(stays.scrape()) == "not_loaded"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (NOT_LOADED, "not_loaded"),
        (NO_PERMISSION, "no_permission"),
        (VERSION_MISMATCH, "version_mismatch"),
    ],
)
def test_a_failing_start_names_its_cause(code, expected, driver, serve):
    driver.fault("nvmlInit", "error", code)
    exporter = serve()
    assert reason(exporter.scrape()) == expected
    driver.heal()
    exporter.until(is_up)


def test_after_an_upgrade_a_new_worker_loads_the_library(driver, serve):
    exporter = serve()
    exporter.until(is_up)
    [old] = workers(exporter)
    driver.fault("nvmlDeviceGet", "error", VERSION_MISMATCH)
    assert reason(exporter.scrape()) == "version_mismatch"
    driver.heal()
    exporter.until(is_up)
    assert old not in workers(exporter)


@pytest.mark.parametrize("action", ["hang", "wedge", "crash"])
def test_a_hang_or_crash_serves_nothing_stale_and_recovers(action, driver, serve, puppet):
    child = puppet()
    driver.charge(child.pid, 100)
    exporter = serve()
    exporter.until(is_up)
    driver.raise_xid(119)
    before = exporter.scrape().owner(child.pid)
    driver.fault("ComputeRunningProcesses", action)
    for _ in range(3):
        scrape = scrape_in_time(exporter)
        assert reason(scrape) == ("crashed" if action == "crash" else "timeout")
        assert "gpumem_device_memory" not in scrape.text
        assert "gpumem_process_" not in scrape.text
        assert scrape.value("device_xid_errors_total") == 1
    child.do("rename(b'renamed')")
    driver.charge(child.pid, 200)
    driver.heal()
    scrape = exporter.until(is_up, timeout=30)
    assert scrape.value("process_memory_used_bytes") == 200 * MIB
    assert scrape.owner(child.pid) == before
    assert scrape.value("device_xid_errors_total") == 1


def test_workers_that_cannot_be_killed_do_not_pile_up(driver, serve):
    """To its parent, a process whose tracer never collects it looks like one in state D."""
    driver.fault("nvmlInit", "wedge")
    exporter = serve(config="driver: {start_timeout_seconds: 1}")
    held = set()

    def hold_new_workers():
        for worker in {worker.pid for worker in workers(exporter)} - held:
            assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, worker, 0, 0) == 0
            held.add(worker)
        return all(worker.status() == "zombie" for worker in workers(exporter)) and len(held) >= 2

    try:
        eventually(hold_new_workers, timeout=60)
        for _ in range(20):
            assert reason(scrape_in_time(exporter)) == "timeout"
        assert len(workers(exporter)) == 2
    finally:
        driver.heal()
        for worker in held:
            os.kill(worker, signal.SIGKILL)
            os.waitpid(worker, 0)
    exporter.until(is_up)


def test_a_lost_gpu_leaves_the_others_served(driver, serve, puppet):
    driver.charge(pid := puppet().pid, 100, device=1)
    exporter = serve()
    exporter.until(is_up)
    driver.devices[0].lost = True
    driver.save()
    for _ in ("this worker", "a new one, which can't read the GPU's UUID"):
        scrape = exporter.until(is_up)
        assert scrape.value("device_up", gpu_uuid="GPU-standin-0") == 0
        assert len(scrape.find("device_up")) == 2
        assert not scrape.find("device_memory_used_bytes", gpu=0)
        assert scrape.value("process_memory_used_bytes", pid=pid) == 100 * MIB
        workers(exporter)[0].kill()
    assert serve().scrape().labels("device_up", gpu=0) == {"gpu": "0"}
    driver.devices[0].lost = False
    driver.save()
    exporter.until(lambda scrape: scrape.value("device_up", gpu=0) == 1)


def test_sigusr1_releases_the_driver(driver, serve):
    driver.fault("nvmlShutdown", "note")
    exporter = serve()
    exporter.until(is_up)
    exporter.process.send_signal(signal.SIGUSR1)
    exporter.until(lambda scrape: reason(scrape) == "released")
    eventually(lambda: exporter.scrape() and not workers(exporter))
    assert driver.noted_calls() == ["nvmlShutdown"]
    exporter.process.send_signal(signal.SIGUSR2)
    exporter.until(is_up)


def test_a_released_driver_is_opened_again_after_a_while(serve):
    exporter = serve(config="driver: {release_seconds: 2}")
    exporter.process.send_signal(signal.SIGUSR1)
    eventually(lambda: "let go" in exporter.log())
    exporter.until(is_up)


def test_concurrent_scrapes_share_a_read(driver, serve):
    exporter = serve()
    exporter.until(is_up)
    driver.fault("nvmlDeviceGetCount", "note")
    driver.fault("nvmlDeviceGetCount", "delay", 1500)
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda _: is_up(exporter.scrape()), range(12)))
    assert len(driver.noted_calls()) <= 2


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_clock_step_invents_neither_work_nor_idleness(step, driver, serve, puppet, tmp_path):
    busy, idle = puppet().pid, puppet().pid
    driver.charge(busy, 100, percent=90)
    driver.charge(idle, 100, percent=0)
    library = standin.build(tmp_path / "clock", "STEP_CLOCK")
    began = time.monotonic()
    exporter = serve(env={"LD_PRELOAD": str(library)})

    def work(scrape, pid=busy):
        return scrape.value("process_active_seconds_total", pid=pid)

    before = exporter.until(work)
    driver.clock_step = step
    driver.save()
    exporter.until(lambda scrape: work(scrape) is None)
    after = exporter.until(lambda scrape: (work(scrape) or 0) > work(before) + 1)
    assert work(after) < time.monotonic() - began
    assert work(after, idle) == 0
    assert after.find("process_start_time_seconds") == before.find("process_start_time_seconds")
    assert "idle for" not in exporter.get("/")


def test_who_keeps_the_exporters_history_across_a_clock_step(driver, serve, puppet, tmp_path):
    driver.charge(pid := puppet().pid, 100)
    clock = {"LD_PRELOAD": str(standin.build(tmp_path / "clock", "STEP_CLOCK"))}
    exporter = serve(env=clock)
    started = exporter.until(is_up).value("process_start_time_seconds", pid=pid)
    time.sleep(3)  # a process younger than `who` takes to run could be another with its PID
    driver.clock_step = 3600
    driver.save()
    result = run("who", "--json", "--url", exporter.url, env=driver.environment | clock)
    [row] = json.loads(result.stdout)["gpus"][0]["processes"]
    assert row["start_time"] == started


def test_sigterm_shuts_the_driver_down_and_leaves_no_worker(driver, serve):
    driver.fault("nvmlShutdown", "note")
    exporter = serve()
    exporter.until(is_up)
    [worker] = workers(exporter)
    exporter.process.terminate()
    assert exporter.process.wait(20) == 0
    assert driver.noted_calls() == ["nvmlShutdown"]
    assert not worker.is_running()


def test_being_denied_every_gpu_is_a_failure_but_one_is_not(driver, serve):
    driver.fault("GetHandleByIndex", "error", NO_PERMISSION, gpu=0)
    assert [sample.labels["gpu"] for sample in serve().scrape().find("device_up")] == ["1"]
    driver.fault("GetHandleByIndex", "error", NO_PERMISSION, gpu=1)
    assert reason(serve().scrape()) == "no_permission"
