"""Slow and odd hosts, met through the tracker itself."""

import os
import threading

import pytest

from gpumem_exporter.analysis.verdicts.leftovers import CheckScope, Outcome, find_leftovers
from gpumem_exporter.commands.demo import scenario
from gpumem_exporter.commands.demo.processes import SimulatedOwner, SimulatedProcess, step_daemon
from gpumem_exporter.commands.demo.sources import (
    SimulatedDriver,
    SimulatedHost,
    SimulatedNode,
    SimulatedPods,
)
from gpumem_exporter.config import Config, OrphansConfig
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.cgroup import parse_cgroup
from gpumem_exporter.sources.host.facts import Credentials
from gpumem_exporter.sources.host.limits import CgroupLimits
from tests.support.tools import eventually

SLUID_GROUP = "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_batch"


@pytest.fixture
def play(monkeypatch):
    """Returns a function from a minute to the snapshot of a simulated node with these processes."""

    def start(*processes, lookup=str, host_type=SimulatedHost):
        monkeypatch.setitem(scenario.INCIDENTS, "test", lambda run: list(processes))
        machine, minutes = SimulatedNode(["test"], 0, 1), []
        driver = SimulatedDriver(machine, minutes.pop)
        config = Config(orphans=OrphansConfig(0))
        tracker = Tracker(
            driver, host_type(machine), Accounts(lookup), SimulatedPods(machine), config
        )
        return lambda minute: minutes.append(minute) or tracker.snapshot()

    return start


def on_gpu(place, **options):
    return SimulatedProcess(501, "python", place, 0, gpus=(0,), gpu_mib=lambda age: 900, **options)


def test_a_sluid_gets_its_number_from_the_sibling_step_daemon(play):
    daemon = step_daemon(500, 4242, -1, 10)._replace(
        identity=SimulatedOwner(0, f"{SLUID_GROUP}/slurm"), title="slurmstepd: [4242.batch stepmgr]"
    )
    at = play(
        daemon, on_gpu(SimulatedOwner(7, f"{SLUID_GROUP}/user/task_0", (("SLURM_JOB_ID", "1"),)))
    )
    running, ended = at(1).processes[501], at(11).processes[501]
    assert (running.owner.job_id, running.orphan_reason) == ("4242", None)
    assert (ended.owner.job_id, ended.orphan_reason) == ("4242", "job_ended")


def test_a_users_own_slurmstepd_keeps_no_job_alive(play):
    fake = step_daemon(500, 42, -1)._replace(identity=SimulatedOwner(7, "0::/"))
    at = play(fake, on_gpu(SimulatedOwner(7, "0::/slurm/uid_7/job_42/step_0")))
    assert at(1).processes[501].orphan_reason == "job_ended"


def test_a_requeued_job_does_not_adopt_its_earlier_runs_leftover(play):
    at = play(step_daemon(500, 42, 5), on_gpu(SimulatedOwner(7, "0::/slurm/uid_7/job_42/step_0")))
    assert at(6).processes[501].orphan_reason == "job_ended"


def test_a_step_daemon_with_an_unknown_title_still_keeps_its_job_alive(play):
    daemon = step_daemon(500, 42, -1)._replace(title="slurmstepd: new format")
    at = play(daemon, on_gpu(SimulatedOwner(7, "0::/slurm/uid_7/job_42/step_0"), parent=500))
    assert at(1).processes[501].job_running


def test_check_leaves_a_running_jobs_dead_process_to_that_job(play):
    task = on_gpu(SimulatedOwner(7, "0::/slurm/uid_7/job_42/step_0"), end=2, charged_until=99)
    at = play(step_daemon(500, 42, -1, 5), task)
    outcomes = [find_leftovers(at(minute), CheckScope(["0"]))[0].outcome for minute in (1, 3, 4, 6)]
    assert outcomes == [Outcome.CLEAN] * 3 + [Outcome.LEFTOVERS]


def test_a_pbs_job_ends_when_its_group_is_renamed(play):
    group = ["4:memory:/pbs_jobs.service/jobid/88.head"]

    class Host(SimulatedHost):
        def credentials(self, pids):
            return {pid: Credentials(7, parse_cgroup("".join(group))) for pid in pids}

    at = play(on_gpu(SimulatedOwner(7, "")), host_type=Host)
    assert find_leftovers(at(1), CheckScope(["0"], ended_job="88"))[0].outcome == Outcome.LEFTOVERS
    assert at(1).processes[501].orphan_reason is None
    group.append(".orphan")
    assert at(2).processes[501].orphan_reason == "job_ended"


def test_what_detached_on_purpose_is_no_orphan(play):
    daemon = on_gpu(SimulatedOwner(7, "0::/system.slice/model.service"), session=499)
    launcher = SimulatedProcess(600, "raylet", SimulatedOwner(7, "0::/"), -5, session=599)
    worker = on_gpu(launcher.identity, parent=600, session=599)._replace(pid=601)
    at = play(daemon, launcher, worker)
    at(-1)
    assert [at(1).processes[pid].orphan_reason for pid in (501, 601)] == [None, None]


def test_a_slow_user_lookup_fills_the_name_in_later(play):
    answer = threading.Event()
    at = play(
        on_gpu(SimulatedOwner(7, "0::/")), lookup=lambda uid: answer.wait(60) and f"name-{uid}"
    )
    waiting = at(1)
    assert waiting.processes[501].owner.user == "7"
    assert [source.name for source in waiting.sources if source.problem] == ["users"]
    answer.set()
    eventually(lambda: at(2).processes[501].owner.user == "name-7")


def test_open_files_are_searched_only_when_much_memory_is_unattributed(play):
    searches = []

    class Host(SimulatedHost):
        def gpu_files(self, pids):
            searches.append(list(pids))
            return {}

    at = play(on_gpu(SimulatedOwner(7, "0::/"), end=5, charged_until=9), host_type=Host)
    at(0)
    assert searches.pop() == [501, 70001, 80001]  # a new holder's own, in case its PID was reused
    for minute in range(1, 6):
        at(minute)
    assert searches == []
    assert at(6).processes[501].orphan_reason == "owner_dead"
    assert len(searches) == 1


@pytest.mark.parametrize(
    ("line", "top", "limit", "usage", "page_cache"),
    [
        ("0::/job/step", ".", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_the_cgroup_limit_with_the_least_headroom_applies(
    line, top, limit, usage, page_cache, tmp_path
):
    for group, its_limit, used in (("job", 1000, 950), ("job/step", 600, 200)):
        os.makedirs(folder := tmp_path / top / group)
        (folder / limit).write_text(f"{its_limit}\n")
        (folder / usage).write_text(f"{used}\n")
        (folder / "memory.stat").write_text(f"anon 5\n{page_cache} 30\n")
    place, outside = parse_cgroup(line), parse_cgroup(line.replace("/job", "/../job"))
    assert CgroupLimits(tmp_path).read([place, outside]) == {place: (1000, 80)}


@pytest.mark.parametrize(
    ("most", "high", "expected"),
    [("max", 800, (800, 100)), (1000, 600, (600, 0)), (1000, "max", (1000, 300))],
)
def test_memory_high_counts_as_a_limit(most, high, expected, tmp_path):
    os.makedirs(folder := tmp_path / "job")
    for name, text in {"max": most, "high": high, "current": 700, "stat": ""}.items():
        (folder / f"memory.{name}").write_text(f"{text}\n")
    place = parse_cgroup("0::/job")
    assert CgroupLimits(tmp_path).read([place]) == {place: expected}
