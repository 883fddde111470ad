"""The command on real processes. The driver is the stand-in, and the framework is simulated."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from gpumem_exporter.commands.inspect import ptrace, target
from tests.support import simulated_cupy
from tests.support.exporter import COMMAND, environment, run
from tests.support.probed import with_probe
from tests.support.tools import eventually, running

MIB = 2**20
SERVER = Path(__file__).with_name("server.py")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


@contextmanager
def server(driver, size, python=sys.executable, prefix=(), env=None):
    """Yield the PID of a server that must end well. Any user can read its files."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(simulated_cupy.__file__, folder)
        library = simulated_cupy.build_libcuda(Path(folder))
        command = [*prefix, python, shutil.copy(SERVER, folder), library, size]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with running(command, env=environment(env), **pipes) as process:
            assert process.stdout.readline(), process.stderr.read()
            pid = [process, *psutil.Process(process.pid).children(recursive=True)][-1].pid
            driver.charge(pid, 9000)
            yield pid
            assert (*process.communicate(timeout=30), process.returncode) == (b"", b"", 0)


def inspect(driver, tmp_path, pid, seconds, *flags):
    """Return the text, and the JSON of the process."""
    file = tmp_path / "account.json"
    flags = (f"--seconds={seconds}", "--timeout=40", f"--json={file}", *flags)
    result = run("inspect", pid, *flags, env=driver.environment)
    assert (result.returncode, result.stderr) == (0, "")
    account = json.loads(file.read_text())
    assert account["exit_status"] is None
    [process] = account["processes"]
    return " ".join(result.stdout.split()), process


def refusal(driver, *arguments):
    result = run("inspect", *arguments, env=driver.environment)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


@pytest.mark.long
def test_it_names_a_leak_and_what_else_holds_memory(driver, tmp_path):
    with server(driver, 8 * MIB) as pid:
        text, process = inspect(driver, tmp_path, pid, 10, f"--html={tmp_path}/page.html")
    assert (process["verdict"], process["still_running"]) == ("leak", True)
    first, second = process["retainers"][:2]
    assert (first["path"], second["path"]) == ("service.answers[*]", "service.weights")
    assert (first["growth_bytes"] > 100 * MIB, second["bytes"]) == (True, 2**30)
    for shown in text, (tmp_path / "page.html").read_text():
        assert "service.answers, a list of" in shown
        assert "service.weights (1.0 GiB)" in shown


@pytest.mark.long
@pytest.mark.parametrize(("size", "verdict"), [(0, "steady"), (MIB // 8, "growing")])
def test_too_little_growth_is_no_leak_and_no_clean_bill_either(driver, tmp_path, size, verdict):
    with server(driver, size) as pid:
        text, process = inspect(driver, tmp_path, pid, 10)
    assert process["verdict"] == verdict
    assert "--seconds" in text


def test_it_enters_a_container_with_a_read_only_root_and_another_user(driver, tmp_path):
    read_only = 'mount -o remount,bind,ro / && mount -t tmpfs -o ro none /dev/shm && exec "$@"'
    container = ["unshare", "--mount", "--pid", "--net", "--fork", "--kill-child", "--mount-proc"]
    prefix = [*container, "sh", "-c", read_only, "sh", *NOBODY]
    with server(driver, 0, "/usr/bin/python3", prefix, {"PYTHONPATH": ""}) as pid:
        text, process = inspect(driver, tmp_path, pid, 0)
    assert (process["verdict"], process["retainers"][0]["bytes"]) == ("too_short", 2**30)
    assert "Holds service.weights (1.0 GiB)" in text


def test_without_a_driver_a_process_that_uses_no_gpu_is_called_that(library, tmp_path):
    (tmp_path / library.name).write_text("not a library")
    no_driver = {"LD_LIBRARY_PATH": str(tmp_path)}
    with running(
        [sys.executable, "-c", "print(flush=True); input()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as plain:
        plain.stdout.readline()
        result = run("inspect", plain.pid, "--seconds=0", "--timeout=40", env=no_driver)
    assert "It was not seen to use a GPU" in result.stdout
    assert "only the driver was read" not in result.stdout


def test_a_process_with_the_probe_is_read_and_not_entered(driver, tmp_path):
    with server(driver, 0, env=with_probe()) as pid:
        text, _ = inspect(driver, tmp_path, pid, 0)
    assert "It has the probe, so it was not entered." in text


def test_a_native_process_gets_the_drivers_figure(driver, tmp_path):
    with running(["sleep", "600"]) as native:
        driver.charge(native.pid, 2048)
        text, process = inspect(driver, tmp_path, native.pid, 0)
    assert "it is not a Python program" in text
    assert (process["peak_bytes"], process["retainers"]) == (2048 * MIB, [])


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_watch_ends_early_with_the_process_or_at_ctrl_c(driver, puppet, interrupted):
    driver.charge((child := puppet()).pid, 100)
    command = [*COMMAND, "inspect", child.pid, "--seconds=600", "--timeout=40"]
    options = {"env": environment(driver.environment), "stdout": subprocess.PIPE, "text": True}
    with running(command, **options) as inspecting:
        eventually(lambda: child.do("'gpumem_probe_visit' in sys.modules"))
        eventually(lambda: psutil.Process(inspecting.pid).num_threads() >= 3)  # it is watching
        time.sleep(0.5)
        inspecting.send_signal(signal.SIGINT) if interrupted else child.kill()
        text, _ = inspecting.communicate(timeout=30)
    assert inspecting.returncode == 0
    assert ("was still running after" if interrupted else "ended after") in text


def test_a_pid_that_is_not_the_one_meant_is_refused(driver, puppet):
    child = puppet()
    assert "there is no PID 99999999" in refusal(driver, 99999999)
    assert "holds no GPU memory" in refusal(driver, child.pid)
    driver.charge(child.pid, 100)
    assert "has been reused" in refusal(driver, child.pid, f"--started={time.time() - 900}")
    thread = child.do("(t := threading.Timer(600, int), t.start())[0].native_id")
    assert f"a thread of PID {child.pid}" in refusal(driver, thread)
    assert not child.do("'gpumem_probe_visit' in sys.modules")


def test_a_process_that_is_traced_stopped_or_dead_is_left_alone(driver, puppet):
    driver.charge((child := puppet()).pid, 100)
    with ptrace.stopped(child.pid, time.monotonic() + 30):
        assert f"traced by PID {os.getpid()}" in refusal(driver, child.pid)
    for number, state, words in (
        (signal.SIGSTOP, psutil.STATUS_STOPPED, "is stopped"),
        (signal.SIGKILL, psutil.STATUS_ZOMBIE, "has exited"),
    ):
        os.kill(child.pid, number)
        eventually(lambda state=state: psutil.Process(child.pid).status() == state)
        assert words in refusal(driver, child.pid)
        assert psutil.Process(child.pid).status() == state


def test_a_process_that_forbids_remote_debugging_is_left_alone(driver, puppet):
    driver.charge(pid := puppet(env={"PYTHON_DISABLE_REMOTE_DEBUG": "1"}).pid, 100)
    assert "it has set PYTHON_DISABLE_REMOTE_DEBUG" in refusal(driver, pid)


def test_root_without_the_capability_is_told_which(driver):
    with server(driver, 0, "/usr/bin/python3", NOBODY, {"PYTHONPATH": ""}) as pid:
        command = ["setpriv", "--bounding-set=-sys_ptrace", *COMMAND, "inspect", str(pid)]
        env = environment(driver.environment)
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"no permission to debug PID {pid}: root needs CAP_SYS_PTRACE" in result.stderr


@pytest.mark.parametrize(("scope", "advice"), [(1, "Use sudo"), (2, "Use sudo"), (3, "the probe")])
def test_yama_is_named_as_the_cause(monkeypatch, tmp_path, scope, advice):
    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr(target, "_YAMA", tmp_path / "scope")
    with running([*NOBODY, "sleep", "600"]) as own:
        eventually(lambda: psutil.Process(own.pid).name() == "sleep")
        monkeypatch.setattr(os, "geteuid", lambda: 65534)
        message = str(target.InspectedProcess(own.pid).denied())
    assert f"ptrace_scope={scope}" in message
    assert advice in message
