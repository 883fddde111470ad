"""The command, with real Prometheus and Alertmanager."""

import fcntl
import json
import os
import pty
import re
import signal
import socket
import subprocess
import termios

import psutil
import pytest

from tests.support.exporter import COMMAND, run, serving
from tests.support.stack_command import (
    PATIENCE,
    free_ports,
    get,
    own_environment,
    stack_command,
    url,
)
from tests.support.standin import NOT_LOADED
from tests.support.tools import eventually
from tests.support.webhook import webhook

pytestmark = pytest.mark.long


def still_running(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def where_it_opens(notification, row):
    """The section that the row's link names."""
    link, anchor = re.search(rf"{row} +(\S+)#(\S+)", notification).groups()
    return re.split("<section|<h2 id", get(link).partition(f'id="{anchor}"')[2])[0]


def refusal(home, *flags):
    command = [*COMMAND, "stack", f"--port={free_ports().exporter}", *flags]
    done = subprocess.run(
        command, env=own_environment(home), capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    return done.stderr


def test_the_demo_pages_and_the_page_leads_to_its_cause(tmp_path):
    hooked = []
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        webhook(hooked.append) as hook,
    ):
        address = url(proxy.getsockname()[1])
        proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), address)
        env = proxies | {"no_proxy": "", "NO_PROXY": ""}
        flags = ("--demo", f"--webhook={hook}")
        with stack_command(tmp_path, *flags, env=env) as stack:
            page = stack.notification("PID 11001")
            assert re.match(r"\S+ \S+  PAGE  GPUMemoryLeak\n  SIMULATED", page)
            assert re.search(r"GPU 0: out of memory in 1h \d+m", page)
            assert "api.py:88" in page
            assert "11001" in where_it_opens(page, "See")
            assert where_it_opens(page, "Runbook").startswith(">GPUMemoryLeak</h2>")
            page = stack.notification("HostMemoryLeak")
            assert "a limit of 32.0 GiB" in page
            assert "11003" in where_it_opens(page, "See")

            for alert in eventually(lambda: hooked)[0]["alerts"]:
                assert alert["labels"]["simulated"] == "true"
                assert alert["annotations"]["summary"].startswith("SIMULATED: ")
                assert alert["annotations"]["runbook"].startswith(url(stack.ports.runbooks))

            everything = [psutil.Process(stack.process.pid), *stack.descendants()]
            sockets = [each for process in everything for each in process.net_connections()]
            bound = {tuple(each.laddr) for each in sockets if not each.raddr}
            assert bound == {("127.0.0.1", port) for port in stack.ports}
            assert stack.told().endswith("Ctrl-C stops it all.\n\n")  # no server complains
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert not list(tmp_path.glob("gpumem-demo-*"))
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("how", ["ctrl-c", "closed terminal", "SIGTERM", "SIGKILL"])
def test_no_server_is_left_running_after_the_stack_ends(how, tmp_path, driver):
    keyboard, terminal = pty.openpty()
    in_terminal = {
        "stdin": terminal,
        "start_new_session": True,
        "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    }
    with (
        open(keyboard, "wb", buffering=0) as window,
        open(terminal),
        stack_command(tmp_path, env=driver.environment, **in_terminal) as stack,
    ):
        started = stack.descendants()
        assert len(started) == 4  # with the driver's worker
        if how == "ctrl-c":
            window.write(b"\x03")
        elif how == "closed terminal":
            window.close()
        else:
            stack.process.send_signal(signal.Signals[how])
        assert stack.process.wait(PATIENCE) == (-signal.SIGKILL if how == "SIGKILL" else 0)
        if how != "SIGKILL":
            assert len(still_running(started)) <= 1  # the worker follows the exporter
        eventually(lambda: not still_running(started), 60)


def test_the_folder_keeps_metrics_silences_state_and_the_users_files(tmp_path, driver, puppet):
    folder = tmp_path / "our [gpus] *"
    flags = (f"--folder={folder}",)
    driver.charge(pid := puppet().pid, 100)
    with stack_command(tmp_path, *flags, env=driver.environment) as stack:
        assert f"(PID {stack.process.pid}) is using {folder}" in refusal(tmp_path, *flags)
        eventually(lambda: stack.query(f'gpumem_process_memory_used_bytes{{pid="{pid}"}}'), 60)
        who = re.search(r"Holders +gpumem-exporter (.*)", stack.told())[1]
        assert f" {pid} " in run(*who.split()).stdout
        silence = re.search(r"To silence +(.*)", stack.told())[1]
        subprocess.run(silence.replace("PID", "7"), shell=True, check=True)
        stack.post_page("sent before", "HostMemoryLeak")
        stack.wait_for("sent before")
    driver.free(pid)

    hooked = []
    with webhook(hooked.append) as hook:
        edits = {
            # As if from a release that had only this threshold.
            "settings.rules.yaml": "groups: [{name: ours, interval: 1s, rules: [{record: "
            "'fleet:gpumem_setting:value', labels: {name: idle_bytes}, expr: vector(5)}]}]",
            "retention.yaml": "days: 400",
            "exporter.yaml": "processes: {limit: 1}",
            "receivers.yaml": "receivers: [{name: gpumem-page, webhook_configs: "
            f"[{{url: '{hook}'}}]}}]",
        }
        for name, text in edits.items():
            assert (folder / name).exists()
            (folder / name).write_text(text)
        for _ in range(2):
            driver.charge(puppet().pid, 100)
        with stack_command(tmp_path, *flags, env=driver.environment) as stack:
            assert stack.query(f'gpumem_process_memory_used_bytes{{pid="{pid}"}}[1h]')
            [kept] = json.loads(stack.alertmanager().request("api/v2/silences"))
            assert kept["matchers"][0]["value"] == "7"
            metrics = get(url(stack.ports.exporter, "metrics"))
            assert re.search(r'gpumem_state\w*\{\w+="restored"\} 1', metrics)
            assert 'pid="other"' in metrics
            assert '"400d"' in stack.ask_prometheus("status/flags")

            setting = 'fleet:gpumem_setting:value{name="%s"}'
            eventually(lambda: stack.query(setting % "idle_bytes" + " == 5"), 60)
            rules = stack.ask_prometheus("rules")
            defined = [
                rule["labels"].get("name")
                for group in json.loads(rules)["data"]["groups"]
                for rule in group["rules"]
                if rule["name"] == "fleet:gpumem_setting:value"
            ]
            assert defined == ["idle_bytes"]

            stack.post_page("sent before", "HostMemoryLeak")
            stack.post_page("a real one")
            assert "SIMULATED" not in stack.notification("a real one")
            assert eventually(lambda: hooked)[0]["receiver"] == "gpumem-page"
    assert "sent before" not in stack.printed()
    assert {name: (folder / name).read_text() for name in edits} == edits


def test_the_stack_outlives_the_terminal_under_nohup_and_passes_on_the_reset_signal(
    tmp_path, driver
):
    with stack_command(tmp_path, env=driver.environment, command=["nohup", *COMMAND]) as stack:
        os.kill(stack.process.pid, signal.SIGHUP)
        os.kill(stack.process.pid, signal.SIGUSR1)
        eventually(lambda: 'reason="released"' in get(url(stack.ports.exporter, "metrics")))
        assert stack.process.poll() is None


def test_the_stack_watches_a_running_exporter_and_says_when_a_webhook_fails(tmp_path, driver):
    ports = free_ports()
    with (
        serving(tmp_path, env=driver.environment, port=ports.exporter) as exporter,
        webhook(print, status=400) as hook,
    ):
        assert "give --running-exporter" in refusal(tmp_path, f"--port={ports.exporter}")
        flags = ("--running-exporter", f"--webhook={hook}/SECRET")
        with stack_command(tmp_path, *flags, ports=ports) as stack:
            eventually(lambda: stack.query("gpumem_up == 1"), 60)
            stack.post_page("for the terminal all the same")
            stack.wait_for("for the terminal all the same")
            stack.wait_for("status code 400")
            assert "SECRET" not in stack.told()
        assert exporter.process.poll() is None


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "settings.rules.yaml",
            "groups: [{name: a, rules: [{record: b, expr: 4 hours}]}]",
            "hours",
        ),
        ("receivers.yaml", "receivers: [{name: gpumem-page, slak_configs: []}]", "slak_configs"),
        ("exporter.yaml", "proceses: {}", "did you mean 'processes'"),
    ],
)
def test_a_file_that_a_server_refuses_is_named_and_nothing_stays(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    ports = free_ports()
    said = refusal(tmp_path, f"--folder={tmp_path}", f"--port={ports.exporter}")
    assert cause in said
    assert str(tmp_path / name) in said
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_a_webhook_on_another_host_goes_through_the_users_proxy(tmp_path, driver):
    proxied = []
    with webhook(proxied.append) as proxy:
        env = driver.environment | {"http_proxy": proxy.removeprefix("http://"), "no_proxy": ""}
        with stack_command(tmp_path, "--webhook=http://hook.invalid/", env=env) as stack:
            stack.post_page("for both")
            stack.wait_for("for both")
            [body] = eventually(lambda: proxied)
    assert body["alerts"][0]["annotations"]["summary"] == "for both"


def test_with_no_driver_the_stack_says_so_and_waits_for_one(tmp_path, driver):
    driver.fault("nvmlInit", "error", NOT_LOADED)
    with stack_command(tmp_path, env=driver.environment) as stack:
        assert "No GPU can be read now" in stack.told()
        driver.heal()
        eventually(lambda: stack.query("gpumem_up == 1"), PATIENCE)
