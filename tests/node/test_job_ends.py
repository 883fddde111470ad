"""When the lack of a step daemon shows that a Slurm job has ended, and who is asked besides."""

import os
import socket

import pytest

from gpumem_exporter.analysis.verdicts.leftovers import (
    CheckScope,
    Outcome,
    Witnesses,
    find_leftovers,
)
from gpumem_exporter.commands.demo import scenario
from gpumem_exporter.commands.demo.processes import SimulatedOwner, SimulatedProcess, step_daemon
from gpumem_exporter.commands.demo.sources import (
    SimulatedDriver,
    SimulatedHost,
    SimulatedNode,
    SimulatedPods,
)
from gpumem_exporter.config import Config, OrphansConfig
from gpumem_exporter.model.jobs import ControllerAnswer
from gpumem_exporter.model.snapshot import Owner, Process, ProcessInfo
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.slurm.controller import Controller

JOB = {"SLURM_JOB_ID": "42", "SLURMD_NODENAME": socket.gethostname()}
PROLOG = JOB | {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}
OVER_SSH = JOB | {"SLURMD_NODENAME": "another-node"}
BETWEEN_STEPS = JOB | {"SLURM_STEP_ID": "0", "SLURM_JOB_NUM_NODES": "2"}
CLEAN, LEFTOVERS, CANNOT_TELL = Outcome


@pytest.fixture
def node(monkeypatch):
    """The snapshot of minute 9, on a simulated node where PID 501 holds GPU 0."""

    def play(variables, *others, command="python", uid=1000, cgroup="0::/"):
        place = SimulatedOwner(uid, cgroup, tuple(variables.items()))
        holder = SimulatedProcess(501, command, place, 0, gpus=(0,), gpu_mib=lambda age: 900)
        monkeypatch.setitem(scenario.INCIDENTS, "test", lambda run: [holder, *others])
        machine, minutes = SimulatedNode(["test"], 0, 1), [9, 2, 1]
        sources = SimulatedDriver(machine, minutes.pop), SimulatedHost(machine), Accounts(str)
        tracker = Tracker(*sources, SimulatedPods(machine), Config(orphans=OrphansConfig(0)))
        return [tracker.snapshot() for _ in range(3)][-1]

    return play


def outcome(snapshot, answer=None, **scope):
    witnesses = {501: Witnesses(answer or ControllerAnswer())}
    return find_leftovers(snapshot, CheckScope(["0"], **scope), witnesses)[0].outcome


@pytest.mark.parametrize("variables", [OVER_SSH, BETWEEN_STEPS])
def test_a_job_can_run_with_no_step_on_this_node(variables, node):
    snapshot = node(variables)
    assert snapshot.processes[501].orphan_reason != "job_ended"
    states = ("unknown", "running", "ending", "ended")
    outcomes = [outcome(snapshot, ControllerAnswer(state)) for state in states]
    assert outcomes == [CANNOT_TELL, CLEAN, CANNOT_TELL, LEFTOVERS]
    assert outcome(snapshot, ControllerAnswer("ending"), ended_job="42") == LEFTOVERS


def test_some_ends_are_certain(node):
    for snapshot in (
        node(JOB),
        node(JOB | {"SLURM_SCRIPT_CONTEXT": "prolog_task"}),
        node(BETWEEN_STEPS, step_daemon(500, 42, -1, 5)),
        node(BETWEEN_STEPS, cgroup="0::/slurm/uid_1000/job_42/step_0"),
    ):
        assert snapshot.processes[501].orphan_reason == "job_ended"
        assert outcome(snapshot) == LEFTOVERS


def test_a_nodes_name_in_slurm_need_not_be_the_hosts(node):
    slurmd = SimulatedProcess(
        400, "slurmd", SimulatedOwner(0, "0::/"), -9, title="slurmd -D -N another-node"
    )
    assert node(OVER_SSH, slurmd).processes[501].orphan_reason == "job_ended"


def test_the_controller_can_speak_for_the_accused(node):
    snapshot = node(JOB)
    assert outcome(snapshot, ControllerAnswer("running")) == CLEAN
    assert outcome(snapshot, ControllerAnswer("ended", frozenset(["43"]))) == CANNOT_TELL
    assert outcome(snapshot, ControllerAnswer(problem="no answer")) == CANNOT_TELL
    in_the_cgroup = node(JOB, cgroup="0::/slurm/uid_1000/job_42/step_0")
    assert outcome(in_the_cgroup, ControllerAnswer("ended", frozenset(["43"]))) == LEFTOVERS


def test_jobs_only_takes_more_than_a_jobs_id(node):
    snapshot = node(OVER_SSH)
    answers = [ControllerAnswer("running", jobs) for jobs in (frozenset(["42"]), frozenset(), None)]
    outcomes = [outcome(snapshot, answer, jobs_only=True) for answer in answers]
    assert outcomes == [CLEAN, LEFTOVERS, CANNOT_TELL]


@pytest.mark.parametrize(
    ("command", "uid", "variables", "expected"),
    [
        ("gpu_burn", 0, PROLOG, CLEAN),
        ("gpu_burn", 0, {"SLURMD_NODENAME": "a-health-check"}, CLEAN),
        ("gpu_burn", 1000, PROLOG, CANNOT_TELL),
        ("nvidia-cuda-mps", 1000, PROLOG, CLEAN),
        ("nvidia-cuda-mps", 1000, JOB, CANNOT_TELL),
        ("Xorg", 120, {}, CLEAN),
        ("Xorg", 1000, {}, CANNOT_TELL),
        ("python", 0, {}, LEFTOVERS),
    ],
)
def test_the_nodes_own_programs_pass_the_strictest_check(command, uid, variables, expected, node):
    snapshot = node(variables, command=command, uid=uid)
    assert outcome(snapshot, jobs_only=True, ended_job="42") == expected


@pytest.fixture
def ask(tmp_path, monkeypatch):
    def with_squeue(script, **info):
        (tmp_path / "squeue").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "squeue").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        owner, info = Owner(501, job_id="42"), ProcessInfo(7, scheduler="slurm", **info)
        return Controller(timeout=1).ask(Process(owner, info, start_time=5000))

    return with_squeue


def test_only_the_run_that_a_process_came_from_counts(ask):
    assert ask("echo 42 7 RUNNING 4000") == ControllerAnswer("running", {"42"})
    assert ask("echo 42 7 RUNNING 6000") == ControllerAnswer("ended", set())
    assert ask("echo 41 8 RUNNING 4000", array_job_id="42") == ControllerAnswer("ended", set())


def test_a_silent_controller_is_not_a_missing_one(ask):
    assert "within 1 s" in ask("exec sleep 60").problem
    assert ask("echo slurm_load_jobs error: Unable to contact >&2; exit 1").problem
    assert ask("echo fatal: no configuration source >&2; exit 1") == ControllerAnswer()
