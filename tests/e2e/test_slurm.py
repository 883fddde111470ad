"""Real jobs, under each of the ways in which Slurm tracks them ($TRACK)."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.e2e.slurm_node import HOLD, UNTIL_FINISH, Hooks, drained, reconfigured, slurm
from tests.support import standin
from tests.support.exporter import run
from tests.support.standin import Device
from tests.support.tools import eventually, running

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")
NO_GRACE = "orphans: {grace_seconds: 0}"
once = pytest.mark.skipif(
    os.environ.get("TRACK") == "cgroup", reason="how jobs are tracked plays no part in it"
)


@pytest.fixture
def leftover(jobs, driver):
    """A running job's child that will outlive it."""
    job_id = jobs.submit(f"setsid -f {HOLD}; {UNTIL_FINISH}", "--gres=gpu:1", "--job-name=leaver")
    jobs.escape(pid := jobs.holder())
    driver.charge(pid, 6000)
    yield job_id, pid
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@pytest.fixture
def stopped(driver, puppet):
    os.kill(pid := puppet().pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    driver.charge(pid, 25081)
    return pid


@pytest.fixture
def hooks(jobs, driver):
    return Hooks(jobs.folder, driver)


def check(driver, *flags):
    env = driver.environment | {"SLURM_CONF": os.environ["SLURM_CONF"]}
    return run("check", "--timeout=30", *flags, env=env)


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
    job_id = jobs.submit(f"setsid env -i {HOLD} & {UNTIL_FINISH}")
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
    before = exporter.until(lambda scrape: scrape.owner(pid))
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


def test_the_epilog_drains_the_node_with_the_reason(leftover, jobs, hooks):
    hooks.install("epilog")
    jobs.finish()
    assert f"kill {leftover[1]}" in drained()


@pytest.mark.parametrize("parameter", ["", "nohold_on_prolog_fail,"])
@once
def test_the_prolog_turns_a_job_away_and_slurm_may_hold_it(parameter, jobs, hooks, stopped):
    key = "SchedulerParameters="
    with reconfigured("slurm.conf", lambda text: text.replace(key, key + parameter)):
        hooks.install("prolog")
        jobs.run()
        job_id = jobs.submit("touch ran", "--gres=gpu:2")
        eventually(lambda: drained() and slurm("squeue", "-h", "-o", "%T") == "PENDING", 90)
        assert f"kill {stopped}" in drained()
        assert not (jobs.folder / "ran").exists()
        is_held = "Priority=0 " in slurm("scontrol", "show", "job", job_id)
        assert is_held == (not parameter)
        if is_held:
            slurm("scontrol", "release", job_id)
            assert "Priority=0 " not in slurm("scontrol", "show", "job", job_id)


@once
def test_the_health_check_drains_for_a_stopped_holder_unless_it_only_logs(hooks, stopped):
    hooks.set("WAIT=0", "MODE=log")
    hooks.health_check()
    assert (drained(), f"would drain: GPU 0: PID {stopped} " in hooks.log()) == ("", True)
    hooks.set("WAIT=0")
    hooks.health_check()
    assert f"kill -CONT {stopped}" in drained()


@once
def test_the_health_check_drains_for_a_dead_owner(hooks, driver, puppet, open_gpu):
    owner = puppet()
    _, holder = owner.do(f"{open_gpu}, fork()")
    driver.charge(owner.pid, 2566)
    owner.kill()
    hooks.health_check()
    assert f"kill {holder}" in drained()


@once
def test_a_prolog_checks_the_jobs_own_mig_instance(jobs, hooks, driver, stopped):
    # Slurm's own means of faking what AutoDetect finds. Its number 0 is the clean instance.
    found = "mig|2|0|-1,0|/dev/tty62|MIG-a|nvidia_gpu_env\nmig|2|0|0,-1|/dev/tty63|MIG-b|"
    driver.devices[1:] = [Device(0, "MIG-b", instance=1), Device(0, "MIG-a", instance=2)]
    driver.free(stopped)
    driver.charge(stopped, 4000, device=1)
    with reconfigured("fake_gpus.conf", lambda _: found + "nvidia_gpu_env\n"):
        eventually(lambda: jobs.run("--gres=gpu:1", script="echo $CUDA_VISIBLE_DEVICES") == "MIG-a")
        hooks.install("prolog")
        jobs.run("--gres=gpu:1")
        assert not drained()
        jobs.submit("true", "--gres=gpu:2")
        assert eventually(drained).startswith(f"GPU 0 (MIG-b): PID {stopped} ")


@once
def test_a_prologs_daemons_and_tests_drain_nothing(jobs, hooks, driver):
    names = ("nvidia-cuda-mps-server", "Xorg", "nvidia-persistenced", "nv-hostengine", "gpu_burn")
    for name in names:
        (jobs.folder / name).symlink_to("/bin/sleep")
    start = "/usr/bin/setsid -f sh -c 'echo $$ >>pids; exec ./{} 600' >/dev/null 2>&1"
    hooks.install("prolog", "\n".join([f"cd {jobs.folder}", *map(start.format, names)]))
    hooks.set("WAIT=0", "JOBS_ONLY=yes")
    jobs.submit(UNTIL_FINISH, "--gres=gpu:2")
    pids = eventually(lambda: jobs.pids()[len(names) - 1 :] and jobs.pids())
    try:
        for pid in pids:
            driver.charge(pid, 60)
        hooks.health_check()
        hooks.install("epilog")
        jobs.finish()
        hooks.install("prolog")
        jobs.run("--gres=gpu:2")
        assert (drained(), hooks.log()) == ("", "")
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def test_what_a_running_job_started_outside_slurm_drains_nothing(jobs, hooks, driver):
    earlier = jobs.run(script="echo $SLURM_JOB_ID")
    job_id = jobs.submit(f"nohup setsid -f {HOLD}; {UNTIL_FINISH}", "--gres=gpu:1")
    jobs.escape(detached := jobs.holder())
    # An allocation has no step here, like a job whose batch script runs on another node.
    elsewhere = jobs.allocate()
    with (
        jobs.outside(SLURM_JOB_ID=elsewhere, SLURMD_NODENAME="node0") as rank_over_ssh,
        jobs.outside(SLURM_JOB_ID=elsewhere, SLURMD_NODENAME="node1") as between_steps,
        jobs.outside(SLURM_JOB_ID=earlier, SLURMD_NODENAME="node1") as in_an_old_tmux,
        jobs.outside() as in_an_ssh_login,
    ):
        for process in (rank_over_ssh, between_steps):
            driver.charge(process.pid, 4000)
        driver.charge(detached, 4000)
        assert check(driver).returncode == check(driver, "--jobs-only").returncode == 0
        for process in (in_an_old_tmux, in_an_ssh_login):
            driver.charge(process.pid, 4000, device=1)
        assert check(driver, "--jobs-only").returncode == 2
        hooks.health_check()
        assert not drained()
        assert f"its user has job {min(job_id, elsewhere)} on this node" in hooks.log()
        slurm("scancel", elsewhere)
        jobs.finish()
        assert "its job has ended" in (result := check(driver)).stdout
        assert (result.returncode, result.stdout.endswith("(and 3 more)\n")) == (1, True)
    os.kill(detached, signal.SIGKILL)


def test_a_slow_exit_drains_nothing(leftover, jobs, hooks, driver):
    """A frozen process keeps its SIGKILL pending, as one does while the driver cleans up."""
    (freezer := Path("/sys/fs/cgroup/freezer/slow")).mkdir(exist_ok=True)
    (freezer / "cgroup.procs").write_text(str(pid := leftover[1]))
    (freezer / "freezer.state").write_text("FROZEN")
    try:
        eventually(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n")
        os.kill(pid, signal.SIGKILL)
        hooks.install("epilog")
        jobs.finish()
        assert (drained(), "it is still exiting" in hooks.log()) == ("", True)
    finally:
        (freezer / "freezer.state").write_text("THAWED")


@pytest.mark.parametrize("variant", ["OLD_DRIVER", None], ids=["old driver", "coherent memory"])
@once
def test_memory_that_is_nobodys_fault_drains_nothing(variant, jobs, hooks, puppet, tmp_path):
    hooks.driver = odd = standin.Driver(tmp_path / "odd", standin.build(tmp_path, variant), gpus=1)
    if variant:
        odd.devices[0].reserved_mib = 850
    else:
        odd.devices[0].numa_node, odd.devices[0].uncharged_mib = 2, 30000
    odd.save()
    hooks.health_check()
    assert not drained()
    # In this sandbox's PID namespace, kept pages could also be those of a process outside.
    assert ("Blind" in hooks.log()) if not variant else not hooks.log()


# It listens on the default port as whichever user starts it, and answers with its argument.
LISTENER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers(), self.wfile.write(sys.argv[1].encode())
server = http.server.HTTPServer(("127.0.0.1", 19835), Handler)
print(flush=True)
server.serve_forever()
"""


@once
def test_another_users_listener_causes_no_kill_and_no_drain(driver, puppet):
    driver.charge(puppet().pid, 100)
    env = driver.environment | {"GPUMEM_EXPORTER_URL": ""}
    reply = json.loads(run("who", "--json", env=env).stdout)
    reply["gpus"][0]["processes"][0] |= {"orphan_reason": "owner_dead", "holder_pids": [777777]}
    as_a_user = ["setpriv", "--reuid=61999", "--regid=61999", "--clear-groups"]
    command = [*as_a_user, "/usr/bin/python3", "-Ic", LISTENER, json.dumps(reply)]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as listener:
        listener.stdout.readline()
        assert run("check", "--timeout=30", env=env).returncode == 0
        unasked, named = run("who", env=env), run("who", "--url=127.0.0.1:19835", env=env)
        assert "777777" not in unasked.stdout + named.stdout
        assert "port 19835 belongs to uid 61999" in unasked.stderr
        assert "can't be verified" in named.stdout
        # In the unit's cgroup it is the exporter, whichever uid DynamicUser has chosen.
        unit = Path("/sys/fs/cgroup/systemd/system.slice/gpumem-exporter.service")
        unit.mkdir(parents=True)
        (unit / "cgroup.procs").write_text(str(listener.pid))
        assert "777777" in run("check", "--timeout=30", env=env).stdout
