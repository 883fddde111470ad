"""Which deaths of a parent make an orphan at once, and which are a user's way to detach."""

import contextlib
import os
import signal
import sys

import psutil
import pytest

from gpumem_exporter.analysis.merge import with_history
from gpumem_exporter.analysis.verdicts.leftovers import CheckScope, Outcome, find_leftovers
from gpumem_exporter.render import metrics
from gpumem_exporter.render import node_json as report
from gpumem_exporter.sources.host.blocking import TimeLimitedReader
from tests.support.exporter import Scrape
from tests.support.fast_node import GIB, FastNode
from tests.support.tools import eventually

CONTAINER = f"0::/system.slice/docker-{'3' * 64}.scope"
NOHUP = "libc.signal(1, 1)"  # ignore SIGHUP


@pytest.fixture
def node():
    node = FastNode()
    yield node
    for pid in node.held:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def family(puppet, node):
    """Each is the child of the one before: a name, or a name and code. The last one spins."""
    started = []

    def start(*members):
        top, code = puppet(), "None"
        top.do("libc.prctl(36, 1), libc.signal(17, 1)")  # adopts, reaps
        top.do("libc.signal(1, 0)")  # the tests themselves may run under nohup
        for name, _, setup in (member.partition(": ") for member in reversed(members)):
            code = f"fork(lambda: (rename(b'{name}'), {setup or None}, {code}))"
        top.do(code)
        started.extend(children := psutil.Process(top.pid).children(recursive=True))
        pids = [child.pid for child in children]
        node.held[pids[-1]] = 48 * GIB
        node.busy.add(pids[-1])
        return pids

    yield start
    for process in started:  # some have left the puppet's process group
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(pid))  # noqa: B023


def outcome(node):
    return find_leftovers(node.snapshot, CheckScope())[0].outcome


@pytest.mark.parametrize(
    ("members", "minutes"),
    [
        (["server", "engine"], 2),
        (["server", "engine", "worker"], 2),
        (["server", "sh", "engine"], 2),
        ([f"server: os.setsid(), {NOHUP}", "engine"], 2),
        (["pt_elastic", "rank: os.setsid()"], 2),
        (["server", "engine: os.setsid()"], 11),
    ],
)
def test_an_engine_whose_program_dies_is_an_orphan_while_it_spins(members, minutes, family, node):
    server, *_, engine = family(*members)
    node.wait(minutes)
    kill(server)
    assert node.wait(2)[engine].verdict == "active"  # a slow exit gets its grace
    row = node.wait(1)[engine]
    assert (row.verdict, row.detail) == ("orphaned", "orphan: its parent died")
    scrape = Scrape(metrics.render(node.snapshot))
    assert (scrape.orphan_reason(engine), scrape.value("process_abandoned")) == ("parent_died", 1)
    assert outcome(node) == Outcome.CLEAN
    fresh = FastNode()
    fresh.held = node.held
    fresh.wait(1)
    served = report.parse(report.render(node.snapshot).encode())
    assert with_history(fresh.snapshot, served).processes[engine].abandoned


@pytest.mark.parametrize(
    ("members", "minutes"),
    [
        (["bash", f"launcher: os.setsid(), {NOHUP}", "worker"], 30),
        (["bash", f"train: os.setpgrp(), {NOHUP}"], 30),
        (["bash", "train: os.setsid()"], 30),
        (["launcher", f"train: {NOHUP}"], 30),
        (["tmux", "tmux: os.setsid()", "bash: os.setsid()", "train"], 30),
        (["launcher", "daemon: os.setsid()", "worker"], 5),
    ],
)
def test_a_process_detached_on_purpose_is_not_an_orphan(members, minutes, family, node):
    parent, *_, worker = family(*members)
    node.wait(minutes)
    kill(parent)
    row = node.wait(4)[worker]
    assert (row.detail, row.process.orphan_reason) == ("active", None)


@pytest.mark.parametrize("parent", ["bash", "sudo", "ipython"])
def test_a_shells_background_job_is_an_orphan_only_once_idle(parent, family, node):
    shell, job = family(parent, "train")
    node.wait(3)
    kill(shell)
    assert node.wait(4)[job].verdict == "active"
    node.busy.clear()
    assert node.wait(61)[job].verdict == "orphaned"


def test_a_shell_that_is_named_after_its_script_is_a_shell(puppet, node, tmp_path):
    script = tmp_path / "launch"
    script.write_text(f"#!/bin/sh\n{sys.executable} -c 'import time; time.sleep(99)' &\nwait\n")
    script.chmod(0o755)
    top = puppet()
    shell = top.do(f"(shell := subprocess.Popen('{script}')).pid")
    job = eventually(psutil.Process(shell).children)[0].pid
    node.held[job] = GIB
    node.wait(3)
    top.do("shell.kill(), shell.wait()")
    process = node.wait(4)[job].process
    assert (process.orphan_reason, process.abandoned) == ("parent_died", False)


def test_a_launcher_that_ends_within_a_minute_abandons_nobody(family, node):
    launcher, job = family("submit", "train")
    node.wait(1)
    node.host.skipped = 10
    kill(launcher)
    assert node.wait(4)[job].verdict == "active"


def test_a_worker_that_outlives_its_container_is_an_orphan(family, node):
    shim, first, worker = family("containerd-shim", "bash: os.setsid()", "worker")
    node.host.cgroups = dict.fromkeys((first, worker), CONTAINER)
    node.wait(2)
    kill(first, shim)
    row = node.wait(3)[worker]
    assert (row.detail, row.free_command) == ("orphan: its container is gone", f"kill {worker}")
    assert Scrape(metrics.render(node.snapshot)).orphan_reason(worker) == "container_gone"
    assert outcome(node) == Outcome.LEFTOVERS


@pytest.mark.parametrize(("has_ended", "verdict"), [(True, "orphaned"), (False, "active")])
def test_an_unread_process_may_be_the_containers_unless_it_has_ended(
    has_ended, verdict, family, node
):
    shim, first, worker = family("containerd-shim", "bash: os.setsid()", "worker")
    _, health_check = family("containerd-shim", "runc")
    del node.held[health_check]
    node.host.cgroups = dict.fromkeys((first, worker), CONTAINER)
    node.wait(2)
    kill(first, shim)
    assert node.wait(3)[worker].verdict == "orphaned"

    def read(pid):
        if pid != health_check:
            return node.host.credentials_of(pid)
        if has_ended:
            kill(pid)
        raise PermissionError

    node.host.credentials = TimeLimitedReader(read, timeout=5)
    assert node.wait(1)[worker].verdict == verdict


@pytest.mark.parametrize("ended", ["an exec", "the supervisor"])
def test_a_container_that_still_runs_is_not_gone(ended, family, node):
    conmon, first, worker = family("conmon", "bash: os.setsid()", "worker")
    node.host.cgroups = dict.fromkeys((first, worker), CONTAINER)
    if ended == "an exec":
        node.host.cgroups[family("conmon", "init: os.setsid()")[1]] = CONTAINER
    node.wait(2)
    kill(*([first, conmon] if ended == "an exec" else [conmon]))
    assert node.wait(4)[worker].verdict == "active"
    assert outcome(node) == Outcome.CLEAN
