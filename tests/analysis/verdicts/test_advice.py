import json
import os
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from gpumem_exporter.analysis.merge import with_history
from gpumem_exporter.analysis.verdicts.advice import advise
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import (
    Device,
    Holding,
    Location,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
    Ties,
)
from gpumem_exporter.render import metrics, who_table
from gpumem_exporter.render import node_json as report
from tests.support import standin
from tests.support.exporter import Scrape, run
from tests.support.tools import eventually

CARD = Card(0, "GPU-0", minor=0)
BARE = Process(Owner(7), ProcessInfo(1000), parent_pid=1)
IN_POD = BARE._replace(
    owner=Owner(7, namespace="ns", pod="web-0", container="main"),
    info=ProcessInfo(1000, pod_uid="a-b"),
    container_pid=12,
)
DEAD = Process(Owner(7), ProcessInfo(1000), orphan_reason="owner_dead")
HERE, CLUSTER = Location("n1"), Location("n1", "monitoring", "gpumem-x")
DEBUG = "kubectl debug node/n1 -it --profile=sysadmin --image=busybox -- sh -c"


def node_with(process, location=HERE):
    device = Device(CARD, holdings=(Holding(7, 2**30),))
    return Snapshot(False, None, "1", (device,), {7: process}, location=location)


@pytest.mark.parametrize(
    ("process", "location", "command"),
    [
        (IN_POD, CLUSTER, "kubectl -n ns delete pod web-0"),
        (IN_POD._replace(ties=Ties(pod_name_is_unsafe=True)), HERE, "kill 7"),
        (IN_POD._replace(orphan_reason="pod_deleted"), CLUSTER, f"{DEBUG} 'kill 7'"),
        (IN_POD._replace(orphan_reason="pod_deleted", container_pid=1), HERE, "kill -KILL 7"),
        (IN_POD._replace(container_pid=1, ties=Ties(shares_container=True)), HERE, ""),
        (
            IN_POD._replace(program="a.ipynb", ties=Ties((8,), (13,))),
            CLUSTER,
            "kubectl -n ns exec web-0 -c main -- sh -c 'kill 12 13'",
        ),
        (BARE._replace(stopped=True, orphan_reason="job_ended"), HERE, "kill 7 && kill -CONT 7"),
        (BARE._replace(owner=Owner(7, "nvidia-cuda-mps")), HERE, ""),
        (BARE._replace(parent_pid=None), HERE, ""),
        (BARE, HERE._replace(is_remote=True), "ssh n1 'kill 7'"),
        (BARE, Location(is_remote=True), ""),
        (DEAD, HERE, "sudo fuser -v /dev/nvidia0"),
    ],
)
def test_the_command_fits_the_holder_and_the_reader(process, location, command):
    advice = advise(process, CARD, location)
    assert advice.command == command
    assert advice.command or advice.hint


def test_a_job_that_has_just_ended_is_not_cancelled_since_it_may_be_requeued():
    info = ProcessInfo(1, scheduler="slurm", job_verified=True)
    process = BARE._replace(owner=Owner(7, job_id="5", job_name="a"), info=info)
    assert advise(process, CARD, HERE).command == "scancel 5"
    assert advise(process._replace(job_running=False), CARD, HERE).command == "kill 7"


def test_a_long_command_is_never_cut():
    snapshot = node_with(DEAD._replace(keeper_pids=tuple(range(100000, 100060))), CLUSTER)
    scrape = Scrape(metrics.render(snapshot))
    labels = scrape.labels("process_advice_info")
    assert ("free_command" in labels, "too long" in labels["free_hint"]) == (False, True)
    who = "kubectl -n monitoring exec gpumem-x -- gpumem-exporter who"
    assert scrape.labels("who_info") == {"who_command": who}

    text = who_table.render(snapshot, 80)
    assert max(map(len, text.splitlines())) <= 80
    mocks = 'kubectl() { shift 6; echo "$(eval "$3")"; }; kill() { echo "$@"; }; '
    pasted = subprocess.check_output(["bash", "-c", mocks + text.partition("to free it:")[2]])
    assert list(map(int, pasted.split())) == list(range(100000, 100060))


def test_a_reply_cannot_name_an_option_or_every_process():
    text = report.render(node_with(DEAD._replace(keeper_pids=(8,)), Location("-oProxyCommand=x")))
    assert report.parse(text.encode()).location.node == ""
    with pytest.raises(ValueError, match="not a gpumem-exporter"):
        report.parse(report.render(node_with(DEAD._replace(keeper_pids=(-1,)))).encode())


def test_who_believes_the_exporter_that_saw_the_pids_earlier_owner_die():
    gone = BARE._replace(parent_pid=None, start_time=10, age_seconds=900)
    successor = BARE._replace(start_time=900, age_seconds=10)
    merged = with_history(node_with(successor), node_with(gone))
    assert advise(merged.processes[7], CARD, HERE).command == ""


def rows(*arguments, env):
    found = json.loads(run("who", "--json", *arguments, env=env).stdout)
    return {row["pid"]: row for row in found["gpus"][0]["processes"]}


@pytest.mark.long
def test_the_kill_ends_stopped_forks_too_and_is_the_same_everywhere(driver, serve, puppet):
    trainer = puppet()
    loader, helper = trainer.do("fork(), subprocess.Popen(['sleep', '600']).pid")
    os.kill(loader, signal.SIGSTOP)
    driver.charge(trainer.pid, 100)
    exporter = serve()
    command = rows(env=driver.environment)[trainer.pid]["free_command"]
    assert command == f"kill {trainer.pid} {loader} && kill -CONT {trainer.pid} {loader}"
    assert exporter.scrape().labels("process_advice_info")["free_command"] == command
    assert command.replace("&", "&amp;") in exporter.get("/")
    fork = psutil.Process(loader)
    subprocess.run(["bash", "-c", command], check=True)
    eventually(lambda: not fork.is_running() or fork.status() == psutil.STATUS_ZOMBIE)
    assert (trainer.process.wait(10), psutil.pid_exists(helper)) == (-signal.SIGTERM, True)


def test_a_healthy_servers_master_is_not_taken_for_a_dead_owners_fork(
    driver, puppet, open_gpu, tmp_path
):
    server, trainer = puppet(), puppet()
    spawn = f"open('{tmp_path}/worker', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    server.do(f"fork(lambda: ({open_gpu}, {spawn}, fork()))")
    server.kill()
    driver.charge(int((tmp_path / "worker").read_text()), 2000)
    loader = trainer.do(f"{open_gpu}, fork(os.setsid)")[1]
    try:
        trainer.kill()
        driver.charge(trainer.pid, 3000)
        assert rows(env=driver.environment)[trainer.pid]["free_command"] == f"kill {loader}"
    finally:
        os.kill(loader, signal.SIGKILL)


def test_a_pid_that_was_reused_before_the_first_look_is_not_killed(driver, puppet, open_gpu):
    trainer = puppet()
    loader = trainer.do(f"{open_gpu}, fork()")[1]
    trainer.kill()
    time.sleep(0.05)  # start times are in hundredths of a second
    successor = puppet()  # charged with no GPU open, as if it had the trainer's PID
    driver.charge(successor.pid, 3000)
    row = rows(env=driver.environment)[successor.pid]
    assert (row["orphan_reason"], row["free_command"]) == ("owner_dead", f"kill {loader}")


@pytest.mark.long
def test_who_names_another_node_and_gives_no_bare_kill(driver, serve, puppet, tmp_path, library):
    driver.charge(pid := puppet().pid, 100)
    url = serve(env={"NODE_NAME": "far-away"}).url
    without_those_gpus = standin.Driver(tmp_path / "other", library)
    without_those_gpus.devices.clear()
    without_those_gpus.save()
    env = without_those_gpus.environment
    command = rows("--url", url, env=env)[pid]["free_command"]
    assert shlex.split(command) == ["ssh", "far-away", f"kill {pid}"]
    assert "GPU memory on far-away" in run("who", "--url", url, env=env).stdout
