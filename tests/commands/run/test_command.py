"""What must stay the command's: its files, environment, terminal, signals and status."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.exporter import COMMAND, environment, run
from tests.support.tools import eventually, running

RUN = [*COMMAND, "run", "--"]
COUNTER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
print("ready", os.getpid(), flush=True)
print("read", sys.stdin.readline().strip(), flush=True)
"""


@contextmanager
def counting():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*RUN, sys.executable, "-c", COUNTER]
    with running(command, env=environment(), start_new_session=True, **pipes) as process:
        pid = int(process.stdout.readline().split()[1])
        eventually(lambda: psutil.Process(process.pid).num_threads() > 1)
        yield process, pid


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 0", 0),
        ("exit 7", 7),
        ("kill -TERM $$", -15),
        ("kill -KILL $$", -9),
        # Tests that run in the background inherit SIGINT as ignored.
        ("exec env --default-signal=INT sh -c 'kill -INT $$'", -2),
    ],
)
def test_the_status_is_the_commands(script, status, tmp_path):
    gate = ["--fail-on-leak"] if status else []  # the command's failure comes before the gate's
    done = run("run", *gate, "--json", tmp_path / "a.json", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (status, "")
    account = json.loads((tmp_path / "a.json").read_text())
    assert (account["processes"], account["signal"]) == ([], -status if status < 0 else None)


@pytest.mark.long
def test_a_command_that_cannot_start(tmp_path):
    (script := tmp_path / "script").write_text("echo no first line")
    assert run("run", "--", tmp_path / "missing").returncode == 127
    assert run("run", "--", script).returncode == 126
    script.chmod(0o755)
    assert run("run", script).stdout == "no first line\n"
    assert (run("run").returncode, run("run", "--").returncode) == (2, 2)


def test_bytes_files_and_arguments_pass_untouched():
    read, write = os.pipe()
    script = f'cat; echo "$@" >/dev/fd/{write}'
    command = [*RUN, "sh", "-c", script, "sh", "--json", "--", "a  b"]
    data = bytes(range(256))
    done = subprocess.run(
        command, env=environment(), input=data, capture_output=True, pass_fds=[write]
    )
    os.close(write)
    with open(read) as pipe:
        assert (done.stdout, pipe.read()) == (data, "--json -- a  b\n")


@pytest.mark.parametrize(
    "caller",
    [
        ["nohup"],
        ["sh", "-c", 'trap "" PIPE XFSZ INT TERM USR1; "$@"; exit', "sh"],
        ["env", "--block-signal=TERM,INT,CHLD,USR2", "--ignore-signal=CHLD,QUIT"],
        ["sh", "-c", 'trap "" PIPE; export SYSTEMD_EXEC_PID=$$; exec "$@"', "sh"],
    ],
    ids=["nohup", "ignored by a shell", "blocked", "as a systemd service"],
)
def test_the_environment_and_signal_settings_are_as_given(caller):
    pattern = "Sig(Blk|Ign):.[0-9a-f]+|^[A-Z_]+=.*"
    files = ["/proc/self/status", "/proc/self/environ"]

    def seen(*prefix):
        variables = {"PATH": os.environ["PATH"], "PYTHONPATH": environment()["PYTHONPATH"]}
        command = [*caller, *prefix, "grep", "-ahzoE", pattern, *files]
        return set(subprocess.check_output(command, env=variables, text=True).split("\0"))

    changed = dict(line.split("=", 1) for line in seen(*RUN) - seen())
    changed.pop("SYSTEMD_EXEC_PID", None)  # each call has its own
    assert changed.keys() - {"LD_PRELOAD", "ASAN_OPTIONS"} == {
        "PYTHONPATH",
        "GPUMEM_PROBE",
        "GPUMEM_PROBE_ERRORS",
        "GPUMEM_PROBE_FOLDER",
        "GPUMEM_RUN",
    }
    assert not os.path.exists(changed["GPUMEM_PROBE_ERRORS"])
    assert changed["PYTHONPATH"].endswith(f":{environment()['PYTHONPATH']}")


@pytest.mark.long
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(send):
    with counting() as (process, _):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
            send(process.pid, number)
            assert process.stdout.readline() == f"got {number:d}\n"
            time.sleep(0.3)
        assert process.communicate("on\n")[0] == "read on\n"
        assert process.returncode == 0


def test_killing_run_leaves_no_holder_behind():
    with counting() as (process, pid):
        command = psutil.Process(pid)
        process.kill()
        with suppress(psutil.NoSuchProcess):
            eventually(lambda: command.status() == psutil.STATUS_ZOMBIE)
        assert process.stdout.read() == ""


def test_stopping_only_the_command_does_not_strand_run():
    with counting() as (process, pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(pid, signal.SIGCONT)
        assert process.communicate("on\n", timeout=30)[0] == "read on\n"


def test_job_control_in_a_real_shell(tmp_path):
    (program := tmp_path / "counter.py").write_text(COUNTER)
    terminal, theirs = pty.openpty()
    os.set_blocking(terminal, False)
    screen = bytearray()

    def after(keys, expected):
        start = len(screen)
        os.write(terminal, keys.encode())
        eventually(lambda: screen.extend(os.read(terminal, 4096)) or expected in screen[start:])

    shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    files = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with running(shell, env=environment({"HISTFILE": ""}), **files) as process:
        after(f"{' '.join(RUN)} {sys.executable} {program}\n", b"ready")
        after("\x03", b"got 2")
        after("\x1a", b"Stopped")
        after("fg\n", b"counter.py")
        after("typed\n", b"exited with status 0")
        after("echo status $?; exit\n", b"status 0")
        process.wait(30)
    os.close(terminal)
    os.close(theirs)
    assert (screen.count(b"got 2"), screen.count(b"read typed")) == (1, 1)


@pytest.mark.parametrize("flag", ["--json", "--html"])
@pytest.mark.parametrize("name", ["missing/file", ".", "-"])
def test_an_unwritable_file_is_refused_before_the_command_starts(flag, name, tmp_path):
    done = run("run", flag, name if name == "-" else tmp_path / name, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert flag in done.stderr


def test_a_report_that_is_lost_at_the_end_is_an_error_but_hides_no_status():
    assert run("run", "--json", "/dev/full", "--", "true").returncode == 2
    done = run("run", "--json", "/dev/full", "--", "sh", "-c", "exit 7")
    assert (done.returncode, "No space left" in done.stderr) == (7, True)


@pytest.mark.long
def test_a_hung_driver_does_not_hold_the_command_up(driver):
    driver.fault("nvmlInit", "wedge")
    done = run("run", "--", "echo", "done", env=driver.environment)
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_the_probe_is_copied_but_over_nobody_elses_file(tmp_path):
    assert run("run", "--copy-probe", tmp_path / "probe").returncode == 0
    code = "import sys; print(sys.modules['gpumem_probe'].__file__)"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env={"PYTHONPATH": tmp_path / "probe"}
    )
    assert found.decode() == f"{tmp_path}/probe/gpumem_probe.py\n"
    (tmp_path / "sitecustomize.py").write_text("theirs")
    assert run("run", "--copy-probe", tmp_path).returncode == 2
    assert (tmp_path / "sitecustomize.py").read_text() == "theirs"
