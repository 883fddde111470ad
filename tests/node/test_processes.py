import os
import pwd
import re
import signal
import subprocess
import threading
import time

import psutil
import pytest

from tests.support.exporter import run
from tests.support.standin import MIB
from tests.support.tools import eventually, tool

EVERY_SECOND = "driver: {activity_interval_seconds: 1}"


def test_a_process_is_described_as_the_kernel_has_it(driver, serve, puppet):
    child = puppet()
    child.do("rename(b'train'), len(ballast := b'x' * 50_000_000)")
    driver.charge(child.pid, 100)
    scrape, truth = serve().scrape(), psutil.Process(child.pid)
    assert scrape.owner(child.pid) == {
        "gpu": "0",
        "gpu_uuid": "GPU-standin-0",
        "pid": str(child.pid),
        "command": "train",
        "user": truth.username(),
    }
    assert scrape.value("process_start_time_seconds") == pytest.approx(truth.create_time(), abs=1.1)
    assert scrape.value("process_host_memory_bytes") == pytest.approx(truth.memory_info().rss, 0.05)


def test_a_process_is_stopped_from_sigstop_until_sigcont(driver, serve, puppet):
    driver.charge(pid := puppet().pid, 100)
    exporter = serve()
    assert exporter.scrape().value("process_stopped") == 0
    os.kill(pid, signal.SIGSTOP)
    exporter.until(lambda scrape: scrape.value("process_stopped") == 1)
    os.kill(pid, signal.SIGCONT)
    assert exporter.scrape().value("process_stopped") == 0


@pytest.mark.long
def test_a_row_of_zero_percent_is_not_activity(driver, serve, puppet):
    busy, asleep = puppet().pid, puppet().pid
    driver.charge(busy, 100, percent=80)
    driver.charge(asleep, 100, percent=0)
    scrape = serve().until(lambda s: (s.value("process_active_seconds_total", pid=busy) or 0) > 2)
    assert scrape.value("process_active_seconds_total", pid=asleep) == 0


@pytest.mark.long
def test_a_burst_counts_after_the_driver_has_forgotten_it(driver, serve, puppet):
    driver.charge(pid := puppet().pid, 100)
    driver.fault("GetProcessUtilization", "note", gpu=0)
    exporter = serve(config=EVERY_SECOND)
    assert exporter.scrape().value("process_active_seconds_total") == 0
    driver.charge(pid, 100, percent=1, burst_at=time.time())
    samples = len(driver.noted_calls())
    eventually(lambda: len(driver.noted_calls()) >= samples + 3)
    driver.charge(pid, 100)
    assert 0 < exporter.scrape().value("process_active_seconds_total") < 14


def test_an_exit_leaves_no_series(driver, serve, puppet):
    child = puppet()
    driver.charge(child.pid, 100)
    exporter = serve()
    assert exporter.scrape().owner(child.pid)
    child.kill()
    driver.free(child.pid)
    assert "gpumem_process_" not in exporter.scrape().text


def test_an_exit_in_the_middle_of_a_read_leaves_no_nameless_series(driver, serve, puppet):
    exporter, child = serve(config="orphans: {grace_seconds: 0}"), puppet()
    exporter.scrape()
    child.kill()
    driver.charge(child.pid, 5000)
    scrape = exporter.scrape()
    assert "gpumem_process_" not in scrape.text
    assert scrape.value("device_memory_unattributed_bytes", gpu=0) == 0


@pytest.mark.long
def test_a_storm_of_exits_causes_no_error_and_no_mix_up(driver, serve):
    exporter, done = serve(), threading.Event()

    def churn():
        while not done.is_set():
            with subprocess.Popen(["sleep", "0.01"]) as child:
                driver.charge(child.pid, 10)
            driver.free(child.pid)

    def catches_one(scrape):
        scrapes.append(scrape)
        return any(s.labels.get("command") == "sleep" for s in scrape.find("process_stopped"))

    (thread := threading.Thread(target=churn)).start()
    try:
        scrapes = [exporter.scrape() for _ in range(200)]
        exporter.until(catches_one)  # on a busy machine, all of those may have come too late
    finally:
        done.set()
        thread.join()
    names = {s.labels.get("command") for each in scrapes for s in each.find("process_stopped")}
    assert "sleep" in names
    assert names <= {"sleep", psutil.Process().name()}  # the second is a fork before its exec
    assert all(each.value("up") == 1 for each in scrapes)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        (b"a) R 1 (b", "a"),
        (b'q"\\n,x"', "q"),
        (b"x\nUid:\t7\x1b[2J", "x"),
        (b"caf\xc3\xa9\xff", "café"),
    ],
)
@pytest.mark.long
def test_an_odd_name_is_cut_to_its_plain_start_and_breaks_no_output(
    name, label, driver, serve, puppet
):
    child = puppet()
    child.do(f"rename({name!r})")
    driver.charge(child.pid, 100)
    exporter = serve()
    scrape = exporter.scrape()
    assert scrape.owner(child.pid)["command"] == label
    assert scrape.labels("process_info")["uid"] == str(os.getuid())
    subprocess.run([tool("promtool"), "check", "metrics"], input=scrape.text, text=True, check=True)
    assert label in run("who", "--url", exporter.url, env=driver.environment).stdout
    assert run("who", env=driver.environment | {"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_labels_outlast_a_rename_and_a_spell_off_the_gpu(driver, serve, puppet):
    child, exporter = puppet(), serve()
    driver.charge(child.pid, 100)
    before = exporter.scrape().owner(child.pid)
    child.do("rename(b'other')")
    driver.free(child.pid)
    exporter.scrape()
    driver.charge(child.pid, 100)
    assert exporter.scrape().owner(child.pid) == before


@pytest.mark.long
def test_names_come_from_the_given_passwd_file_else_the_uid(driver, serve, puppet, tmp_path):
    driver.charge(pid := puppet().pid, 100)
    (named := tmp_path / "named").write_bytes(b"\r\nhost-user:x:%d:0::/:/bin/sh\r\n" % os.getuid())
    (empty := tmp_path / "empty").write_text("")
    assert serve("--path.passwd", named).scrape().owner(pid)["user"] == "host-user"
    assert serve("--path.passwd", empty).scrape().owner(pid)["user"] == str(os.getuid())
    assert serve().scrape().owner(pid)["user"] == pwd.getpwuid(os.getuid()).pw_name


def test_a_job_from_the_environment_is_labelled_but_never_offered_for_cancelling(
    driver, serve, puppet
):
    child = puppet(env={"PBS_JOBID": "77.head", "PBS_JOBNAME": "a\nb" + "c" * 999})
    driver.charge(child.pid, 100)
    exporter = serve()
    scrape = exporter.scrape()
    assert scrape.owner(child.pid)["job_id"] == "77.head"
    assert scrape.owner(child.pid)["job_name"] == "a\ufffdb" + "c" * 253
    assert scrape.labels("process_info")["scheduler"] == "pbs"
    assert f'"free_command": "kill {child.pid}"' in exporter.get("/api/v1/node")


def test_watched_commands_need_no_gpu_and_no_driver(driver, serve, puppet, tmp_path):
    driver.fault("nvmlInit", "error", 9)
    exporter = serve(config=f"processes: {{watch: ['--model {re.escape(tmp_path.name)}']}}")
    watched, _ = puppet("--model", tmp_path.name, "--token=secret"), puppet("--model", "other")
    scrape = exporter.until(lambda scrape: scrape.find("process_host_memory_bytes"))
    assert scrape.labels("process_host_memory_bytes")["pid"] == str(watched.pid)
    assert "secret" not in scrape.text
    watched.kill()
    assert not exporter.scrape().find("process_host_memory_bytes")


def test_past_the_limit_the_largest_stay_and_totals_hold(driver, serve, puppet):
    sizes = {puppet().pid: mib for mib in (10, 4000, 30, 3000)}
    for pid, mib in sizes.items():
        driver.charge(pid, mib)
    scrape = serve(config="processes: {limit: 2}").scrape()
    used = {s.labels["pid"]: s.value / MIB for s in scrape.find("process_memory_used_bytes")}
    assert used == {str(pid): mib for pid, mib in sizes.items() if mib > 100} | {"other": 40}
    assert scrape.value("processes_omitted") == 2
    assert scrape.value("process_host_memory_bytes", pid="other") > 0
