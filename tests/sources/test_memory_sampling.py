"""What the driver's worker sees between two readings."""

import json
import subprocess
import sys
import time
from contextlib import closing

import pytest

from gpumem_exporter.config import DriverConfig
from gpumem_exporter.model.readings import MAX_SAMPLES, Reading
from gpumem_exporter.sources.nvml.client import WorkerDriver
from tests.support.exporter import environment
from tests.support.standin import MIB, NOT_SUPPORTED, UNKNOWN_ERROR, Device
from tests.support.tools import eventually, running

# NVML with polls on demand and a clock that can be put forward, so that tests need not wait.
BY_HAND = """
import json, sys
from gpumem_exporter.sources.nvml import gpus, memory
real, ahead = memory.uptime, 0
memory.uptime = gpus.uptime = lambda: real() + ahead
nvml = gpus.Nvml()
for line in sys.stdin:
    ahead += 1
    if line == "read\\n":
        print(json.dumps({d.card.uuid: d.samples for d in nvml.read().devices}), flush=True)
    else:
        nvml.sample_memory(lambda: line == "poll while asked\\n")
        print("null", flush=True)
"""
GPU = "GPU-standin-0"


class ByHand:
    def __init__(self, process):
        self._process = process

    def do(self, line):
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def poll(self, times=1):
        for _ in range(times):
            self.do("poll")

    def changes(self, uuid=GPU):
        """For each sample of a new reading: the device's MiB, and each process's."""
        return [
            (memory and memory[1] / MIB, {int(pid): n and n / MIB for pid, n in sizes.items()})
            for _, memory, sizes in self.do("read")[uuid]
        ]


@pytest.fixture
def gpus(driver):
    driver.charge(7, 100)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", BY_HAND]
    with running(command, env=environment(driver.environment), **pipes) as process:
        by_hand = ByHand(process)
        assert by_hand.changes() == []
        yield by_hand


@pytest.fixture
def worker(driver, monkeypatch):
    for name, value in driver.environment.items():
        monkeypatch.setenv(name, value)
    driver.charge(7, 100)
    with closing(WorkerDriver(DriverConfig(), answer_seconds=30)) as client:
        assert client.read().devices[0].samples == ()
        yield client


def lists(driver):
    return [call.removeprefix("nvmlDeviceGet").partition("Run")[0] for call in driver.noted_calls()]


def allocate_and_wait_for_a_look(driver, mib):
    before = len(driver.noted_calls())
    driver.charge(7, mib)
    eventually(lambda: len(driver.noted_calls()) > before)


def test_the_worker_sees_a_peak_between_two_readings(driver, worker):
    driver.fault("ComputeRunning", "note", gpu=0)
    began = time.monotonic()
    allocate_and_wait_for_a_look(driver, 9000)
    driver.charge(7, 100)
    busy, steady = worker.read().devices
    peak, now = busy.samples
    assert (peak.memory.used, peak.used_bytes) == (9000 * MIB, {7: 9000 * MIB})
    assert (now.memory, now.used_bytes) == (busy.memory, {7: 100 * MIB})
    assert 0 <= now.seconds_ago < peak.seconds_ago < time.monotonic() - began
    assert steady.samples == worker.read().devices[0].samples == ()


def test_samples_outlast_an_answer_that_came_too_late(driver, worker):
    driver.fault("ComputeRunning", "note", gpu=0)
    allocate_and_wait_for_a_look(driver, 9000)
    driver.fault("GetPowerUsage", "hang")
    worker.answer_seconds = 0.1
    assert worker.read().reason == "timeout"
    worker.answer_seconds = 30
    driver.heal()
    reading = eventually(lambda: isinstance(answer := worker.read(), Reading) and answer)
    assert [sample.used_bytes for sample in reading.devices[0].samples] == [{7: 9000 * MIB}]


@pytest.mark.long
def test_an_xid_gets_out_before_a_poll_hangs_on_its_fault(driver, worker):
    driver.faults += ["fault GetMemoryInfo note 0 0", "fault GetMemoryInfo wedge 0 0"]
    driver.raise_xid(119)
    eventually(driver.noted_calls)
    worker.answer_seconds = 0.1
    assert worker.read().reason == "timeout"
    assert [xid.xid for xid in worker.take_xids()] == [119]


def test_processes_are_listed_only_after_a_change_and_empty_lists_are_skipped(driver, gpus):
    driver.fault("RunningProcesses", "note")
    gpus.poll(5)
    assert lists(driver) == []
    driver.charge(7, 200)
    gpus.poll(5)
    assert lists(driver) == ["Compute"] * 2
    assert gpus.changes() == [(200, {7: 200})]


def test_creeping_memory_is_listed_less_often_but_a_jump_or_a_fall_at_once(driver, gpus):
    for mib in (101, 102, 103, 104, 105, 106, 107, 200, 199):
        driver.charge(7, mib)
        gpus.poll()
    assert [used for used, _ in gpus.changes()] == [101, 106, 200, 199]


def test_a_new_process_is_found_in_a_list_that_was_empty(driver, gpus):
    driver.charge(8, 300, lists="G")
    gpus.poll()
    driver.charge(8, 400, lists="G")
    gpus.poll()
    driver.free(8)
    assert gpus.changes() == [(400, {7: 100, 8: 300}), (500, {7: 100, 8: 400}), (100, {7: 100})]


def test_a_reading_finds_a_new_process_however_small(driver, gpus):
    driver.charge(8, 1, lists="G")
    gpus.poll()
    assert gpus.changes()[-1] == (101, {7: 100, 8: 1})
    driver.charge(9, 0, device=1, lists="G")
    gpus.poll(60)
    assert gpus.changes("GPU-standin-1") == [(0, {9: 0})]


def test_a_list_that_lags_behind_the_total_is_read_again(driver, gpus):
    driver.devices[0].uncharged_mib = 400
    driver.save()
    gpus.poll()
    driver.devices[0].uncharged_mib = 0
    driver.charge(7, 500)
    gpus.poll()
    driver.free(7)
    assert gpus.changes() == [(500, {7: 100}), (500, {7: 500}), (0, {})]


@pytest.mark.parametrize(("call", "total"), [("ComputeRunning", 200), ("GetMemoryInfo", None)])
def test_a_failing_call_gives_unknown_and_not_zero(call, total, driver, gpus):
    driver.fault(call, "error", UNKNOWN_ERROR)
    driver.charge(7, 200)
    gpus.poll(3)
    driver.heal()
    assert gpus.changes() == [(total, {7: None}), (200, {7: 200})]


def test_only_the_slow_device_is_polled_less_often(driver, gpus):
    driver.fault("ComputeRunning", "delay", 600, gpu=0)
    driver.charge(7, 200)
    gpus.poll()
    driver.heal()
    for mib in (300, 400):
        driver.charge(7, mib)
        driver.charge(8, mib, device=1)
        gpus.poll()
    reading = gpus.do("read")
    assert [memory[1] / MIB for _, memory, _ in reading[GPU]] == [200, 400]
    assert [memory[1] / MIB for _, memory, _ in reading["GPU-standin-1"]] == [300, 400]


def test_a_request_does_not_wait_for_every_devices_list(driver, gpus):
    driver.fault("ComputeRunning", "note")
    driver.charge(7, 200)
    driver.charge(8, 200, device=1)
    gpus.do("poll while asked")
    assert lists(driver) == ["Compute"]


def test_a_device_without_a_total_is_listed_every_five_seconds(driver, gpus):
    driver.fault("GetMemoryInfo", "error", NOT_SUPPORTED)
    gpus.changes()
    for second in range(1, 13):
        driver.charge(7, 100 + second)
        gpus.poll()
    *looks, reading = gpus.changes()
    assert len(looks) in (2, 3)  # a loaded machine adds real time
    assert all(total is None and 100 < sizes[7] < 113 for total, sizes in looks)
    assert reading == (None, {7: 112})


def test_mig_instances_are_sampled_and_a_reused_handle_is_ignored(driver, gpus):
    driver.devices.append(instance := Device(1, "MIG-a", instance=3))
    driver.save()
    assert gpus.changes("MIG-a") == []
    driver.charge(8, 300, device=2)
    gpus.poll()
    instance.uuid = "MIG-b"
    driver.charge(8, 999, device=2)
    gpus.poll()
    instance.uuid = "MIG-a"
    driver.free(8)
    assert gpus.changes("MIG-a") == [(300, {8: 300}), (None, {8: None}), (0, {})]


def test_only_the_latest_samples_are_kept(driver, gpus):
    sizes = [40 * step for step in range(1, MAX_SAMPLES + 11)]
    for mib in sizes:
        driver.charge(7, mib)
        gpus.poll()
    assert [total for total, _ in gpus.changes()] == sizes[10:]
