"""Real jobs, under each of the ways in which Slurm tracks them ($TRACK)."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.exporter import run
from tests.support.tools import ROOT, eventually

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")
NO_GRACE = "orphans: {grace_seconds: 0}"
AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env", "-i"]
HOLD = "sh -c 'echo $$ >>pids; exec sleep 600'"


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


class Jobs:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir="/run/jobs"))
        self.folder.chmod(0o777)

    def submit(self, script, *flags):
        settings = ["PATH=/usr/bin:/bin", f"SLURM_CONF={os.environ['SLURM_CONF']}"]
        sbatch = ["sbatch", "--parsable", f"--chdir={self.folder}", *flags, f"--wrap={script}"]
        return slurm(*AS_NOBODY, *settings, *sbatch)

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
    for hook in ("prolog", "epilog"):
        slurm("install", "/bin/true", f"/run/slurm/{hook}")
    slurm("scancel", "--user=nobody")
    eventually(lambda: not slurm("squeue", "-h"), timeout=90)
    subprocess.run(["scontrol", "update", "NodeName=node1", "State=RESUME"], capture_output=True)


@pytest.fixture
def leftover(jobs, driver):
    """A running job's child that will outlive it."""
    wait = "until [ -e finish ]; do sleep .1; done"
    job_id = jobs.submit(f"setsid -f {HOLD}; {wait}", "--gres=gpu:1", "--job-name=leaver")
    jobs.escape(pid := jobs.holder())
    driver.charge(pid, 6000)
    yield job_id, pid
    os.kill(pid, signal.SIGKILL)


def check(driver, *flags):
    return run("check", "--timeout=30", *flags, env=driver.environment)


def install_hook(name, driver):
    settings = driver.environment | {"PATH": str(Path(sys.executable).parent)}
    command = ["env", *map("=".join, settings.items()), str(ROOT / "deploy/slurm/gpumem-check")]
    Path(f"/run/slurm/{name}").write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")


@pytest.mark.parametrize("launcher", ["", "srun", "env -u SLURM_JOB_NAME SLURM_JOB_ID=999"])
def test_a_job_gets_its_labels(launcher, jobs, driver, serve):
    job_id = jobs.submit(f"{launcher} {HOLD}; true", '--job-name=big "run"')
    driver.charge(pid := jobs.holder(), 100)
    exporter = serve(config=NO_GRACE)
    scrape = exporter.scrape()
    owner = [scrape.owner(pid)[key] for key in ("job_id", "job_name", "user")]
    assert owner == [job_id, 'big "run"', "nobody"]
    assert scrape.labels("process_info")["scheduler"] == "slurm"
    assert not scrape.find("process_orphaned")
    assert scrape.value("source_success", source="slurm") == 1
    assert f"scancel {job_id}" in exporter.get("/")
    assert check(driver, "--jobs-only").returncode == 0


def test_an_array_task_gets_its_labels(jobs, driver, serve):
    work = f"[ $SLURM_ARRAY_TASK_ID = 4 ] || {{ echo $SLURM_JOB_ID >id; {HOLD}; }}"
    array_id = jobs.submit(work, "--array=3-4", "--job-name=sweep")
    driver.charge(pid := jobs.holder(), 100)
    scrape, own_id = serve().scrape(), (jobs.folder / "id").read_text().strip()
    assert own_id != array_id
    assert (scrape.owner(pid)["job_id"], scrape.owner(pid)["job_name"]) == (own_id, "sweep")
    info = scrape.labels("process_info")
    assert (info["array_job_id"], info["array_task_id"]) == (array_id, "3")


def test_the_advice_for_an_arrays_last_task_spares_the_others(jobs, driver):
    work = f"[ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] && {HOLD} || exec sleep 600"
    array_id = jobs.submit(work, "--array=1-2")
    driver.charge(jobs.holder(), 100)
    advice = run("who", env=driver.environment).stdout.partition("scancel")[2].split()[0]
    slurm("scancel", advice)
    eventually(lambda: slurm("squeue", "-h", "-o", "%i %T") == f"{array_id}_1 RUNNING", timeout=60)


def test_check_asks_the_exporter_about_a_process_with_no_environment(jobs, driver, serve):
    job_id = jobs.submit(f"setsid env -i {HOLD} & until [ -e finish ]; do sleep .1; done")
    driver.charge(pid := jobs.holder(), 6000)
    exporter = serve()
    assert exporter.scrape().owner(pid)["job_id"] == job_id
    jobs.escape(pid)
    jobs.finish()
    assert check(driver).returncode == 0
    env = driver.environment | {"GPUMEM_EXPORTER_URL": exporter.url}
    assert "its job has ended" in run("check", "--timeout=30", env=env).stdout
    os.kill(pid, signal.SIGKILL)


def test_without_root_the_job_is_still_known(jobs, unprivileged):
    driver, start = unprivileged
    job_id = jobs.submit(HOLD)
    driver.charge(pid := jobs.holder(), 100)
    with start() as exporter:
        owner = exporter.scrape().owner(pid)
    assert (owner["job_id"], owner["user"], owner.get("job_name")) == (job_id, "nobody", None)
    assert exporter.log().count("job names need CAP_SYS_PTRACE") == 1


def test_a_child_that_outlives_its_job_is_an_orphan_and_fails_check(leftover, jobs, driver, serve):
    job_id, pid = leftover
    exporter = serve(config=NO_GRACE)
    before = exporter.scrape()
    assert before.orphan_reason(pid) != "job_ended"
    assert check(driver).returncode == 0
    jobs.finish()
    after = exporter.until(lambda scrape: scrape.orphan_reason(pid) == "job_ended")
    assert after.owner(pid) == before.owner(pid)
    assert (after.owner(pid)["job_id"], after.owner(pid)["user"]) == (job_id, "nobody")
    result = check(driver)
    assert result.returncode == 1
    assert f"job {job_id} (leaver)" in result.stdout
    assert result.stdout.endswith(f"its job has ended. Next: kill {pid}\n")
    assert check(driver, "--gpus=1").returncode == 0


def test_the_example_prolog_keeps_a_job_off_a_dirty_gpu(leftover, jobs, driver):
    jobs.finish()
    install_hook("prolog", driver)
    jobs.submit("touch ran-without-gpu")
    eventually((jobs.folder / "ran-without-gpu").exists, timeout=60)
    jobs.submit("touch ran", "--gres=gpu:2")
    eventually(lambda: slurm("squeue", "-h", "-o", "%T") == "PENDING" and drained(), timeout=90)
    assert f"kill {leftover[1]}" in slurm("sinfo", "-h", "-o", "%E")
    assert not (jobs.folder / "ran").exists()


def test_the_example_epilog_drains_the_node_with_the_reason(leftover, jobs, driver):
    install_hook("epilog", driver)
    jobs.finish()
    assert drained()
    assert f"kill {leftover[1]}" in slurm("sinfo", "-h", "-o", "%E")


def drained():
    return slurm("sinfo", "-h", "-o", "%T").startswith("drain")
