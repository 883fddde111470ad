"""A stack that is blind, or stops by itself, says so through the receivers."""

import os
import shutil
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpumem_exporter.commands.stack import folder as files
from gpumem_exporter.commands.stack.configs import Plan
from gpumem_exporter.commands.stack.endpoints import Endpoint, Endpoints
from gpumem_exporter.commands.stack.watchdog import GRACE, Problem, Watchdog, find_problem
from tests.support.exporter import COMMAND
from tests.support.stack_command import PATIENCE, stack_command
from tests.support.tools import eventually, tool
from tests.support.webhook import webhook


def plan_of(folder, endpoints):
    return Plan(folder, endpoints, "server", simulated=False, starts_exporter=True, webhooks=[])


def notified(hooked, name):
    return [body for body in hooked if body["commonLabels"].get("alertname") == name]


def test_a_problem_fires_once_it_has_lasted_and_resolves_when_it_is_gone(tmp_path):
    posted, start, problem = [], datetime(2030, 1, 2, tzinfo=UTC), Problem("cause", "action")
    with webhook(posted.extend) as address:
        endpoints = Endpoints(*[Endpoint(int(address.rpartition(":")[2]))] * 4)
        watchdog = Watchdog(plan_of(tmp_path, endpoints), print)

        def alerts_at(seconds, found):
            posted.clear()
            watchdog.update(found, start + timedelta(seconds=seconds))
            return ["resolved" if "endsAt" in alert else "firing" for alert in posted]

        assert alerts_at(0, problem) + alerts_at(60, problem) + alerts_at(70, None) == []
        assert alerts_at(80, problem) == []
        assert alerts_at(80 + GRACE.seconds, problem) == ["firing"]
        assert alerts_at(600, problem) == ["firing"]
        assert alerts_at(610, None) == ["resolved"]
        assert alerts_at(620, None) == []


@pytest.mark.long
def test_a_full_disk_pages(tmp_path, driver):
    (disk := tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=8m disk "$0" && exec "$@"'
    command = [tool("unshare"), "-rm", "sh", "-c", mount, disk, *COMMAND]
    hooked = []
    with webhook(hooked.append) as address:
        flags = (f"--folder={disk}/stack", f"--webhook={address}")
        with stack_command(tmp_path, *flags, env=driver.environment, command=command) as stack:
            eventually(lambda: stack.query("gpumem_up"), 60)
            with suppress(OSError):
                Path(f"/proc/{stack.process.pid}/root{disk}/filler").write_bytes(bytes(2**23))
            page = stack.notification("PAGE  GPUMemStack")
            [body] = eventually(lambda: notified(hooked, "GPUMemStackBlind"))
    assert body["receiver"] == "gpumem-page"
    assert "No space left on device" in body["commonAnnotations"]["summary"]
    assert f"{disk}/stack" in page


@pytest.mark.long
def test_a_failing_rule_a_hung_prometheus_and_a_deleted_folder_are_found(tmp_path, driver):
    (folder := tmp_path / "stack").mkdir()
    # The rule fails once there are two series to give the same labels.
    (folder / files.THRESHOLDS).write_text(
        "groups: [{name: ours, interval: 1s, rules: [{record: 'fleet:gpumem_setting:value', "
        "labels: {pid: same}, expr: 'max by (pid) (gpumem_process_memory_used_bytes)'}]}]"
    )
    with stack_command(tmp_path, f"--folder={folder}", env=driver.environment) as stack:
        endpoints = Endpoints.starting_at(stack.ports.exporter, files.read_password(folder))

        def cause():
            problem = find_problem(plan_of(folder, endpoints))
            return problem.cause if problem else ""

        eventually(lambda: not cause(), 60)
        for pid in (os.getpid(), stack.process.pid):
            driver.charge(pid, 100)
        eventually(lambda: "the rule fleet:gpumem_setting:value fails" in cause(), 60)
        (prometheus := stack.child("--storage.tsdb.path")).suspend()
        assert cause() == "Prometheus answers no query"
        prometheus.resume()
        shutil.rmtree(folder)
        assert "deleted" in cause()


@pytest.mark.long
def test_a_hung_alertmanager_is_replaced(tmp_path, driver):
    with stack_command(tmp_path, env=driver.environment) as stack:
        stack.child("--cluster.listen-address").send_signal(signal.SIGSTOP)
        stack.wait_for("Starting it again")
        eventually(lambda: stack.alertmanager().request("-/ready"), 60)
        stack.post_page("sent again")
        stack.wait_for("sent again")


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--storage.tsdb.path", "--cluster.listen-address"])
def test_a_server_is_started_again_twice_and_then_the_stack_pages_and_stops(flag, tmp_path, driver):
    hooked = []
    with (
        webhook(hooked.append) as address,
        stack_command(tmp_path, f"--webhook={address}", env=driver.environment) as stack,
    ):
        for deaths in (1, 2):
            stack.child(flag).kill()
            eventually(lambda count=deaths: stack.told().count("Starting it again") == count, 60)
            eventually(lambda: stack.query("vector(1)") and stack.alertmanager().request("-/ready"))
        stack.child(flag).kill()
        assert stack.process.wait(PATIENCE) == 1
    [body] = notified(hooked, "GPUMemStackStopped")
    assert "signal 9" in body["commonAnnotations"]["summary"]


@pytest.mark.long
def test_a_stack_whose_log_is_on_a_full_disk_pages_before_it_stops(tmp_path, driver):
    hooked = []
    with (
        webhook(hooked.append) as address,
        open("/dev/full", "w") as full,
        stack_command(
            tmp_path, f"--webhook={address}", env=driver.environment, stdout=full
        ) as stack,
    ):
        stack.post_page("can't be printed")
        assert stack.process.wait(PATIENCE) != 0
    [body] = notified(hooked, "GPUMemStackStopped")
    assert "No space left on device" in body["commonAnnotations"]["summary"]
