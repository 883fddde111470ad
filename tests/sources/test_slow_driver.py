"""A driver that is slow is served in time, and one that hangs is not taken for slow."""

import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from gpumem_exporter.config import DriverConfig
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.readings import DeviceReading, Reading, Sample, StillReadingError
from gpumem_exporter.sources.nvml.client import WorkerDriver, merge_readings
from tests.support.standin import MIB
from tests.support.timed_scrape import scrape_within
from tests.support.tools import HTTP, eventually

pytestmark = pytest.mark.long


@pytest.fixture
def exporter(driver, serve, puppet):
    driver.charge(puppet().pid, 100, percent=50)
    exporter = serve()
    exporter.until(lambda scrape: scrape.value("up"))
    return exporter


def test_a_slow_reading_is_waited_for_and_a_hasty_scrape_gets_the_one_before(driver, exporter):
    driver.fault("nvmlDeviceGetCount", "note")
    driver.fault("nvmlDeviceGetCount", "delay", 4500)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(scrape_within, exporter, 10)
        eventually(driver.noted_calls)
        hasty = scrape_within(exporter, 3)
    assert hasty.value("up") == patient.result().value("up") == 1
    assert patient.result().value("reading_age_seconds") < 1 < hasty.value("reading_age_seconds")

    again = scrape_within(exporter, 3)
    assert again.value("process_memory_used_bytes") == 100 * MIB
    assert again.value("reading_age_seconds") > 1
    work = "process_active_seconds_total"
    assert again.value(work) == patient.result().value(work)


def test_a_hung_driver_is_down_within_the_scrapes_timeout(driver, exporter):
    driver.fault("nvmlDeviceGetCount", "hang")
    hung = scrape_within(exporter, 5)
    assert (hung.value("up"), hung.value("reading_age_seconds")) == (0, None)


@pytest.mark.parametrize("timeout", ["soon", "nan", "inf", "-1"])
def test_a_timeout_that_makes_no_sense_is_ignored(timeout, exporter):
    headers = {"X-Prometheus-Scrape-Timeout-Seconds": timeout}
    with HTTP.open(urllib.request.Request(f"{exporter.url}/metrics", headers=headers)) as response:
        assert b"gpumem_up 1" in response.read()


def test_each_slow_reading_is_given_once_until_the_driver_hangs(driver, monkeypatch):
    for name, value in driver.environment.items():
        monkeypatch.setenv(name, value)
    driver.charge(7, 100, percent=50)
    driver.fault("nvmlDeviceGetCount", "delay", 1000)
    began = time.monotonic()

    def answer():
        try:
            return client.read_within(0.05)
        except StillReadingError:
            return None

    with closing(WorkerDriver(DriverConfig(), answer_seconds=30)) as client:
        readings = [client.read()]
        driver.charge(7, 200, percent=50)
        assert answer() is None
        readings += [eventually(answer) for _ in range(3)]
        gpus = [reading.devices[0] for reading in readings]
        assert [sample.used_bytes for gpu in gpus for sample in gpu.samples] == [{7: 200 * MIB}]
        assert 1 < sum(gpu.activity.get(7, 0) for gpu in gpus) < time.monotonic() - began

        driver.fault("GetPowerUsage", "hang")
        assert eventually(lambda: getattr(answer(), "reason", None)) == "timeout"


@pytest.mark.parametrize(("earlier", "both"), [({1: 2, 3: 1}, {1: 7, 3: 1}), (None, None)])
def test_an_unused_reading_adds_its_work_and_its_samples(earlier, both):
    def reading(activity, size):
        samples = (Sample(1, None, {1: size}),)
        return Reading("", (DeviceReading(Card(0, "a"), activity=activity, samples=samples),))

    [device] = merge_readings(reading({1: 5}, 20), reading(earlier, 10), seconds_apart=4).devices
    assert device.activity == both
    assert device.samples == (Sample(5, None, {1: 10}), Sample(1, None, {1: 20}))


def test_a_hung_worker_ends_when_the_exporter_is_killed(driver, exporter):
    [worker] = psutil.Process(exporter.process.pid).children()
    driver.faults += ["fault GetMemoryInfo note 0 0", "fault GetMemoryInfo wedge 0 0"]
    driver.save()
    eventually(driver.noted_calls)
    exporter.process.send_signal(signal.SIGKILL)

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        eventually(has_ended)
    finally:
        if not has_ended():
            worker.kill()
