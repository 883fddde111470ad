"""History across restarts of the real exporter, with a detector 600 times faster."""

import json
import os
import resource
import signal
import time

import pytest

from gpumem_exporter.node import state
from tests.support.tools import eventually

FAST = "growth: {step_seconds: 0.1}"
GROWING = 2


@pytest.fixture
def file(tmp_path):
    return tmp_path / "kept/state.json"


@pytest.fixture
def start(serve, file):
    return lambda: serve(f"--state.file={file}", config=FAST)


def grow(driver, exporter, pid):
    began = time.monotonic()

    def growing(scrape):
        driver.charge(pid, 1000 + 500 * (time.monotonic() - began))
        return scrape.value("growth_trend", pid=pid, kind="gpu") == GROWING

    exporter.until(growing, timeout=60)


def stop(exporter, how=signal.SIGTERM):
    exporter.process.send_signal(how)
    exporter.process.wait()


def steps_kept(file, pid):
    content = json.loads(file.read_text())
    kept = state.decode(file.read_bytes(), content["boot_id"], content["step_seconds"])
    for (kind, key), detector in kept.holders.detectors.items():
        if kind == "gpu" and pid in key:
            return detector.history.steps
    return 0


def result(exporter):
    return exporter.scrape().labels("state_loaded_info")["result"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.long
def test_history_and_names_outlive_the_exporter(driver, start, puppet, file, how):
    child, first = puppet(), start()
    assert result(first) == "missing"
    grow(driver, first, child.pid)
    before = first.scrape().owner(child.pid)
    steps = eventually(lambda: (n := steps_kept(file, child.pid)) >= 28 and n)
    child.do("rename(b'renamed')")
    stop(first, how)

    second = start()
    assert result(second) == "restored"
    assert second.scrape().owner(child.pid) == before
    stop(second)
    assert steps_kept(file, child.pid) > steps
    assert (file.stat().st_mode & 0o777, os.listdir(file.parent)) == (0o600, [file.name])


@pytest.mark.long
def test_a_reused_pid_inherits_nothing(driver, start, puppet, file):
    child, first = puppet(), start()
    grow(driver, first, child.pid)
    stop(first)
    content = json.loads(file.read_text())
    for kind, key, _ in content["holders"]:
        if kind in ("gpu", "host"):
            key[-1] -= 100  # as if an earlier process with this PID had grown
    content["names"] = [
        [pid, started - 100, "earlier", "", ""] for pid, started, *_ in content["names"]
    ]
    file.write_text(json.dumps(content))

    scrape = (second := start()).scrape()
    assert scrape.find("growth_trend") == []
    assert scrape.value("state_dropped_processes") == 1
    assert "dropped the saved history of 1 processes" in second.log()
    assert scrape.owner(child.pid)["command"] != "earlier"
    stop(second)
    assert "earlier" not in file.read_text()
    kept = [key for _, key, _ in json.loads(file.read_text())["holders"]]
    assert [key for _, key, _ in content["holders"] if key in kept] == []


def _with_a_changed_history(text):
    packed = json.loads(text)["holders"][0][2]
    return text.replace(packed, packed[:20] + ("B" if packed[20] == "A" else "A") + packed[21:])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda text: text[: len(text) // 2], "corrupt"),
        (lambda text: "\0" * len(text), "corrupt"),
        (_with_a_changed_history, "corrupt"),
        (lambda text: text.replace('"boot_id": "', '"boot_id": "x'), "rebooted"),
        (lambda text: text.replace('"step_seconds": 0.1', '"step_seconds": 60'), "reconfigured"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "foreign"),
        (lambda text: "somebody's notes\n", "foreign"),
    ],
)
@pytest.mark.long
def test_a_bad_file_costs_only_the_history(driver, start, puppet, file, damage, expected):
    pid = puppet().pid
    driver.charge(pid, 1000)
    (first := start()).until(lambda scrape: scrape.owner(pid))
    stop(first)
    file.write_text(damaged := damage(file.read_text()))

    second = start()
    assert result(second) == expected
    assert "growth history starts afresh" in second.log()
    assert second.until(lambda scrape: scrape.owner(pid)).value("source_success", source="state")
    kept = [each.read_text() for each in file.parent.glob("*.kept")]
    assert kept == [damaged] * (expected == "foreign")


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda path: path.parent.rmdir() or path.parent.touch()]
)
def test_a_place_that_cannot_be_written_is_reported_and_left_alone(start, file, make):
    file.parent.mkdir()
    make(file)
    exporter = start()
    assert (
        exporter.until(lambda scrape: scrape.value("up")).value("source_success", source="state")
        == 0
    )
    assert "can't write" in exporter.log()
    assert not file.is_file()


@pytest.mark.long
def test_a_disk_that_fills_keeps_the_last_good_file_and_recovers(driver, start, puppet, file):
    pids = [puppet().pid for _ in range(8)]
    for pid in pids:
        driver.charge(pid, 1000)
    exporter = start()
    eventually(lambda: exporter.scrape() and file.stat().st_size > 2000)
    # Past this limit a write is cut short and fails, as on a full disk. The log stays below it.
    limits = resource.prlimit(exporter.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(exporter.process.pid, resource.RLIMIT_FSIZE, (1500, limits[1]))
    exporter.until(lambda scrape: scrape.value("source_success", source="state") == 0)
    assert len(json.loads(file.read_text())["names"]) == len(pids)
    resource.prlimit(exporter.process.pid, resource.RLIMIT_FSIZE, limits)
    exporter.until(lambda scrape: scrape.value("source_success", source="state") == 1)


@pytest.mark.long
def test_where_it_goes_without_the_flag_and_with_an_empty_one(serve, tmp_path):
    exporter = serve(env={"STATE_DIRECTORY": str(tmp_path / "unit")})
    assert result(exporter) == "missing"
    assert (tmp_path / "unit/state.json").is_file()
    assert result(exporter := serve()) == "missing"
    assert (tmp_path / f"gpumem-exporter/state-{exporter.port}.json").is_file()
    assert serve("--state.file=").scrape().find("state_loaded_info") == []
    assert len(list((tmp_path / "gpumem-exporter").iterdir())) == 1
