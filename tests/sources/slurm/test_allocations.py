"""What one node of real Slurm 22.05 can't be made to show, on the demo's simulated node."""

import os
import socket
import subprocess
import time

import pytest

from gpumem_exporter.commands.demo import scenario
from gpumem_exporter.commands.demo.processes import SimulatedOwner, SimulatedProcess, step_daemon
from gpumem_exporter.commands.demo.sources import (
    SimulatedDriver,
    SimulatedHost,
    SimulatedNode,
    SimulatedPods,
)
from gpumem_exporter.config import AllocationsConfig, Config
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.slurm.allocations import SlurmAllocations
from tests.support.tools import ROOT, eventually

SLURMD = SimulatedProcess(900, "slurmd", SimulatedOwner(0, "0::/system.slice/slurmd.service"), -100)
SLUID_GROUP = "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0"


def step(name, cgroup="0::/", **variables):
    """The daemon of a step of job 41, and its task."""
    daemon = step_daemon(100, 41, -10)._replace(title=f"slurmstepd: [41.{name}]")
    place = SimulatedOwner(2001, f"{cgroup}/user/task_0", tuple(variables.items()))
    task = SimulatedProcess(101, "python", place, -9, parent=100, session=100)
    return [daemon._replace(identity=SimulatedOwner(0, f"{cgroup}/slurm")), task]


@pytest.fixture
def node(tmp_path, monkeypatch):
    def start(processes, slurm_conf="", gres="AutoDetect=nvml", **settings):
        our_line = f"NodeName={socket.gethostname()} Gres=gpu:{len(scenario.CARDS)}"
        (tmp_path / "slurm.conf").write_text(f"{our_line}\n{slurm_conf}")
        if gres is not None:
            (tmp_path / "gres.conf").write_text(gres)
        monkeypatch.setattr(scenario, "healthy", lambda run: [SLURMD, *processes])
        machine = SimulatedNode([], time.time(), 1)
        host, accounts = SimulatedHost(machine), Accounts(str)
        driver = SimulatedDriver(machine, lambda: 0)
        tracker = Tracker(driver, host, accounts, SimulatedPods(machine), Config())
        files = {"slurm_conf": tmp_path / "slurm.conf", "slurm_records": tmp_path / "records"}
        config = AllocationsConfig(True, **files, **settings)
        tracker.allocations.sources = [
            SlurmAllocations(config, host, tracker.slurm_steps, accounts)
        ]
        if gres is not None:
            eventually(lambda: "blocks" not in problem(tracker.snapshot()))
        return tracker.snapshot

    return start


@pytest.fixture
def hook(tmp_path):
    def run(context, job_id, gpus, age=0, folder=tmp_path / "records", **variables):
        (tmp_path / "logger").write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/log\n')
        (tmp_path / "logger").chmod(0o755)
        env = {"PATH": str(tmp_path), "GPUMEM_RECORDS": str(folder), "SLURM_JOB_UID": "2001"}
        env |= {"SLURM_SCRIPT_CONTEXT": f"{context}_slurmd", "SLURM_JOB_ID": job_id}
        env |= {"SLURM_JOB_GPUS": gpus} | variables
        subprocess.run([ROOT / "deploy/slurm/gpumem-record"], env=env, check=True)
        if age:
            os.utime(folder / job_id, (time.time() - age,) * 2)

    return run


def given(snapshot):
    return {
        device.card.gpu: allocation.owner.job_id
        for device in snapshot.devices
        for allocation in device.allocations or ()
    }


def free(snapshot):
    return [device.card.gpu for device in snapshot.devices if device.allocations == ()]


def problem(snapshot):
    return next(source.problem for source in snapshot.sources if source.name == "allocations")


@pytest.mark.parametrize("cgroup", ["0::/", SLUID_GROUP])
def test_a_step_does_not_take_the_gpus_of_its_jobs_first_node(cgroup, node):
    told = {"SLURM_JOB_ID": "41", "SLURM_JOB_GPUS": "0,1", "SLURM_STEP_GPUS": "5,6"}
    snapshot = node(step("0", cgroup, SLURM_JOB_START_TIME="1000", **told), "PrologFlags=Contain")()
    assert (given(snapshot), free(snapshot)) == ({5: "41", 6: "41"}, [])
    assert snapshot.devices[5].allocations[0].start_time == 1000


def test_a_task_cannot_speak_for_another_job_or_user(node):
    told = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "0", "SLURM_JOB_NAME": "theirs"}
    (allocation,) = node(step("batch", SLURM_JOB_GPUS="0", **told))().devices[0].allocations
    assert (allocation.owner.job_id, allocation.owner.user) == ("41", "2001")
    assert not allocation.owner.job_name


@pytest.mark.parametrize(("gpus", "expected"), [("3", {3: "41"}), ("", {})])
def test_a_child_stands_in_for_a_wiped_task_but_not_by_its_silence(gpus, expected, node):
    daemon, task = step("batch")
    told = (("SLURM_JOB_ID", "41"), ("SLURM_JOB_GPUS", gpus))
    child = task._replace(pid=102, parent=101, start=-8, gpus=(3,))
    child = child._replace(identity=task.identity._replace(environment=told))
    snapshot = node([daemon, task, child], "PrologFlags=Contain")()
    assert (given(snapshot), bool(free(snapshot))) == (expected, bool(expected))
    assert not snapshot.devices[3].holdings[0].outside_allocation


@pytest.mark.parametrize("gpus", ["8", "-1", "0,x", "1" * 5000])
def test_a_number_of_no_gpu_leaves_the_rest_unknown(gpus, node):
    snapshot = node(step("batch", SLURM_JOB_ID="41", SLURM_JOB_GPUS=gpus), "PrologFlags=Contain")()
    assert not free(snapshot)
    assert "can't tell which GPUs" in problem(snapshot)


def test_where_slurm_names_no_gpu_none_is_free_and_no_job_is_outside(node):
    daemon, task = step("batch", SLURM_JOB_ID="41")
    job = [daemon, task._replace(gpus=(0,))]
    assert node(job)().devices[0].holdings[0].outside_allocation
    snapshot = node(job, "PrologFlags=Contain", gres="Name=gpu Count=8")()
    assert not free(snapshot)
    assert not snapshot.devices[0].holdings[0].outside_allocation
    assert "names no GPU" in problem(snapshot)


def test_without_gres_conf_the_setting_gives_the_order(node):
    job = step("batch", SLURM_JOB_ID="41", SLURM_JOB_GPUS="0,1")
    look = node(job, gres=None)
    eventually(lambda: "gres.conf" in problem(look()))
    assert not given(look())
    snapshot = node(job, gres=None, slurm_gpus=("GPU-simulated-7", "/dev/nvidia2"))()
    assert (given(snapshot), problem(snapshot)) == ({7: "41", 2: "41"}, "")


def test_a_gres_conf_that_blocks_stalls_no_snapshot(node, tmp_path):
    os.mkfifo(tmp_path / "gres.conf")
    look = node(step("batch", SLURM_JOB_ID="41", SLURM_JOB_GPUS="0"), gres=None)
    assert "blocks" in problem(look())
    (tmp_path / "gres.conf").write_text("AutoDetect=nvml")
    assert eventually(lambda: given(look())) == {0: "41"}


def test_a_record_keeps_any_account_whole_until_the_epilog(node, hook):
    look = node([], "PrologFlags=Alloc\nEpilog=/x")
    hook("prolog", "41", "1", SLURM_JOB_ACCOUNT="%s $(id)\nSLURM_JOB_GPUS=2")
    assert given(look()) == {1: "41"}
    assert look().devices[1].allocations[0].account == "%s $(id)\ufffdSLURM_JOB_GPUS=2"
    hook("epilog", "41", "1")
    assert len(free(look())) == len(scenario.CARDS)


@pytest.mark.parametrize(
    ("slurm_conf", "expected"),
    [
        ("", {}),
        ("Epilog=/x", {1: "42", 3: "43"}),
        ("Epilog=/x\nPrologFlags=Contain", {1: "42"}),
    ],
)
def test_a_record_that_no_epilog_removed_is_not_believed(slurm_conf, expected, node, hook):
    hook("prolog", "41", "0,1", age=9000)
    hook("prolog", "42", "1")
    hook("prolog", "43", "3", age=9000)
    assert given(node([], slurm_conf)()) == expected


def test_records_that_are_damaged_or_open_to_all_make_nothing_free(node, hook, tmp_path):
    hook("prolog", "41", "1")
    look = node([], "PrologFlags=Alloc\nEpilog=/x")
    (tmp_path / "records/42").write_text("")
    assert "42 is not a job's record" in problem(look())
    assert not free(look())
    (tmp_path / "records").chmod(0o777)
    assert "is not believed" in problem(look())


def test_a_record_that_cannot_be_written_is_logged_and_fails_no_job(hook, tmp_path):
    (tmp_path / "file").touch()
    hook("prolog", "41", "1", folder=tmp_path / "file/records")
    assert "can't change the record" in (tmp_path / "log").read_text()
