"""Drives the one-node Slurm of slurm.sh."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.tools import ROOT, eventually, running

AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env", "-i"]
HOLD = "sh -c 'echo $$ >>pids; exec sleep 600'"
UNTIL_FINISH = "until [ -e finish ]; do sleep .1; done"


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


class Jobs:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir="/run/jobs"))
        self.folder.chmod(0o777)

    def submit(self, script, *flags):
        sbatch = ["sbatch", "--parsable", f"--chdir={self.folder}", *flags, f"--wrap={script}"]
        return slurm(*self._as_a_user(), *sbatch)

    def run(self, *flags, script="true"):
        """Returns its output, once its Epilog is over."""
        output = slurm(*self._as_a_user(), "srun", "--chdir=/", *flags, "sh", "-c", script)
        eventually(lambda: not slurm("squeue", "-h"), timeout=90)
        return output

    def start(self, *flags, script):
        """A context in which srun runs it."""
        srun = ["srun", f"--chdir={self.folder}", *flags, "sh", "-c", script]
        return running([*self._as_a_user(), *srun], stderr=subprocess.DEVNULL)

    def allocate(self, *flags):
        slurm(*self._as_a_user(), "salloc", "--no-shell", "--job-name=allocation", *flags)
        return slurm("squeue", "-h", "--name=allocation", "-o", "%A")

    @contextmanager
    def outside(self, **variables):
        """A process of the jobs' user that Slurm did not start."""
        command = [*AS_NOBODY, *map("=".join, variables.items()), "/bin/sleep", "600"]
        with running(command, start_new_session=True) as process:
            eventually(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n")
            yield process

    def _as_a_user(self):
        return [*AS_NOBODY, "PATH=/usr/bin:/bin", f"SLURM_CONF={os.environ['SLURM_CONF']}"]

    def pids(self):
        return [int(pid) for pid in (self.folder / "pids").read_text().split()]

    def holder(self):
        """Once it has become `sleep`, as a GPU process is past its exec when it gets a context."""
        pid = eventually(self.pids, timeout=60)[-1]
        eventually(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
        return pid

    def escape(self, pid):
        """Slurm's cgroups let nothing out, so root does what a failing kill or a daemon would."""
        if os.environ["TRACK"] == "cgroup":
            for tasks in Path("/sys/fs/cgroup").glob("*/cgroup.procs"):
                tasks.write_text(str(pid))

    def finish(self):
        (self.folder / "finish").touch()
        eventually(lambda: not slurm("squeue", "-h"), timeout=90)


@pytest.fixture
def jobs():
    yield Jobs()
    for hook in ("prolog", "epilog", "health"):
        slurm("install", "/bin/true", f"/run/slurm/{hook}")
    cancel_all()
    subprocess.run(["scontrol", "update", "NodeName=node1", "State=RESUME"], capture_output=True)


def cancel_all():
    slurm("scancel", "--user=nobody")
    eventually(lambda: not slurm("squeue", "-h"), timeout=90)


class Hooks:
    """The shipped hook, with what it would tell syslog kept in a file."""

    def __init__(self, folder, driver):
        self._folder, self.driver = folder, driver
        (folder / "logger").symlink_to("/bin/true")
        (folder / "log").touch()
        self.set("WAIT=0")

    def set(self, *lines):
        conf = f"SLURM_CONF={os.environ['SLURM_CONF']}"  # a health check is not told
        (self._folder / "settings").write_text("\n".join([conf, *lines]))

    def log(self):
        return (self._folder / "log").read_text()

    def install(self, name, before="", after=""):
        settings = self.driver.environment | {
            "PATH": f"{self._folder}:{Path(sys.executable).parent}",
            "GPUMEM_CHECK_SETTINGS": str(self._folder / "settings"),
        }
        hook = ["env", *map("=".join, settings.items()), str(ROOT / "deploy/slurm/gpumem-check")]
        call = f"{shlex.join(hook)} 2>>{self._folder}/log"
        draft = Path(f"/run/slurm/{name}.draft")
        draft.write_text("\n".join(["#!/bin/sh", before, call, after]))
        draft.chmod(0o755)
        draft.replace(f"/run/slurm/{name}")

    def health_check(self):
        """Waits until Slurm has run it, once."""
        (due := self._folder / "due").touch()
        done = self._folder / "done"
        self.install("health", f"/bin/rm {due} 2>/dev/null || exit 0", f": >{done}")
        eventually(done.exists, timeout=60)
        done.unlink()


def drained():
    """The reason, if it is."""
    state, _, reason = slurm("sinfo", "-h", "-o", "%T %E").partition(" ")
    return reason if state.startswith("drain") else ""


def _reconfigure():
    # slurmd caches settings by the second in which it read its config, so two must not share one.
    time.sleep(1)
    slurm("scontrol", "reconfigure")


@contextmanager
def reconfigured(name, change):
    file = Path("/run/slurm", name)
    before = file.read_text() if file.exists() else ""
    file.write_text(change(before))
    _reconfigure()
    try:
        yield
    finally:
        file.write_text(before) if before else file.unlink()
        _reconfigure()


@contextmanager
def restarted(**changes):
    """With slurm.conf, gres.conf or cgroup.conf changed in ways that need a restart."""
    files = {Path(f"/run/slurm/{name}.conf"): change for name, change in changes.items()}
    before = {file: file.read_text() for file in files}
    _restart({file: change(before[file]) for file, change in files.items()})
    try:
        yield
    finally:
        cancel_all()
        _restart(before)


def _restart(texts):
    def daemons():
        return {it.pid for it in psutil.process_iter() if it.name() in ("slurmd", "slurmctld")}

    def is_idle():
        return subprocess.run(["sinfo", "-h", "-o", "%t"], capture_output=True).stdout == b"idle\n"

    for file, text in texts.items():
        file.write_text(text)
    old = daemons()
    slurm("scontrol", "shutdown")
    eventually(lambda: not any(map(psutil.pid_exists, old)) and is_idle(), timeout=90)
