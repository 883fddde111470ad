"""The findings of a simulated node: when each begins and ends, and what outlasts a restart."""

import json
from pathlib import Path

import pytest

from gpumem_exporter.analysis.findings.leaks import Course
from gpumem_exporter.analysis.merge import with_history
from gpumem_exporter.analysis.process_limit import limit_processes
from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.analysis.verdicts.leftovers import CheckScope, Outcome, find_leftovers
from gpumem_exporter.commands.demo import scenario
from gpumem_exporter.commands.demo.processes import (
    DAY,
    RESEARCH,
    SimulatedProcess,
    in_session,
)
from gpumem_exporter.model.growth import STEADY, Outlook
from gpumem_exporter.node import state
from gpumem_exporter.render import metrics, node_json, who_table
from tests.support.exporter import Scrape
from tests.support.scripted import Script, ScriptedNode, job

BEGAN = 1e9
FINDINGS = ("finding_", "leak_", "rank_", "waste_", "allocation_unused", "process_state")


def scrape(snapshot):
    return Scrape(metrics.render(snapshot))


def findings(snapshot):
    samples = scrape(snapshot).samples
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for sample in samples
        if sample.name.removeprefix("gpumem_").startswith(FINDINGS)
    }


def rows(snapshot):
    return {
        (gpu.device.card.gpu, row.holding.pid): row for gpu in judge(snapshot) for row in gpu.rows
    }


def until(minute):
    """For `busy`, in a process that started a day before minute 0."""
    return lambda age: age - DAY < minute


def after(minute):
    return lambda age: age - DAY >= minute


def user_process(pid, gpu, **fields):
    process = SimulatedProcess(pid, "python", in_session(RESEARCH), -DAY, gpus=(gpu,))
    return process._replace(**{"gpu_mib": lambda age: 5000} | fields)


def test_a_restart_changes_no_finding_of_the_demos_incidents():
    processes = [each for incident in scenario.INCIDENTS.values() for each in incident(0)]
    processes += job(300, {"gpus": (15,), "busy": lambda age: False})
    kept, restarted = (ScriptedNode(Script(processes)) for _ in range(2))
    for minute in range(-60, 76):
        kept.snapshot_at(minute), restarted.snapshot_at(minute)
    restarted.restart()
    before, now = kept.snapshot_at(76), restarted.snapshot_at(76)
    verdicts = {row.verdict for row in rows(now).values()}
    assert verdicts >= {"growing", "orphaned", "stopped", "stalled", "idle"}
    assert findings(now) == pytest.approx(findings(before), abs=1e-3)
    assert rows(now)[6, 66001].free_command == "kill 66002 66003"
    assert scrape(now).value("process_active_seconds_total", pid=70001) < 61  # it starts again


def test_a_process_whose_launcher_died_is_still_an_orphan_after_a_restart():
    launcher = SimulatedProcess(500, "torchrun", in_session(RESEARCH), -DAY, end=5)
    node = ScriptedNode(Script([launcher, user_process(501, 0, parent=500, session=500)]))
    assert rows(node.play_until(10))[0, 501].detail == "orphan: its parent died"
    node.restart()
    assert rows(node.play_until(11))[0, 501].detail == "orphan: its parent died"


def test_a_new_process_with_an_orphans_pid_is_no_orphan():
    processes = [*scenario.job_leftover(0)]
    node = ScriptedNode(Script(processes))
    assert [node.snapshot_at(minute) for minute in range(-30, 0)][-1].processes[77001].orphan_reason
    node.restart()
    processes[:] = [user_process(77001, 6, start=-0.5)]
    assert rows(node.snapshot_at(0))[6, 77001].verdict == "active"


def test_the_released_state_file_has_no_findings_and_opens():
    saved = state.decode(Path(__file__).with_name("state-0.2.0.json").read_bytes(), "simulated", 60)
    assert saved.holders.detectors
    assert (saved.findings.leaks, saved.orphans, saved.activity) == ({}, (), ())


@pytest.mark.parametrize(
    "damage", [{"findings": {"states": []}}, {"orphans": [[1]]}, {"activity": [["a", [1, 1], ""]]}]
)
def test_damaged_findings_make_the_file_corrupt(damage):
    content = json.loads(ScriptedNode(Script()).tracker.save()) | damage
    with pytest.raises(state.UnusableStateError, match="corrupt"):
        state.decode(json.dumps(content).encode(), "simulated", 60)


@pytest.mark.parametrize(("minutes_down", "is_idle"), [(5, True), (30, False)])
def test_idleness_outlasts_only_a_short_outage_of_the_driver(minutes_down, is_idle):
    process = user_process(501, 0, busy=until(10))
    node = ScriptedNode(Script([process], driver_is_down=lambda at: 75 <= at < 75 + minutes_down))
    since = scrape(node.play_until(74)).value("process_state_since_seconds", state="idle")
    assert since == BEGAN + 9 * 60
    later = scrape(node.play_until(110)).value("process_state_since_seconds", state="idle")
    assert later == (since if is_idle else None)


def test_a_leak_is_held_while_the_driver_is_away_and_ends_with_its_process():
    leaking = user_process(501, 0, start=0, end=140, gpu_mib=lambda age: 2000 + 480 * age)
    node = ScriptedNode(Script([leaking], driver_is_down=lambda minute: 120 <= minute < 125))
    seen, unseen = scrape(node.play_until(119)), scrape(node.play_until(124))
    assert unseen.value("up") == 0
    left = seen.value("growth_time_left_seconds", pid=501)
    assert unseen.value("leak_time_left_seconds", pid=501) == left == pytest.approx(2700, rel=0.1)
    assert "`kill 501` on {node}" in seen.labels("leak_time_left_seconds")["_action"]
    assert "kill" not in unseen.labels("leak_time_left_seconds")["_action"]  # it may have ended
    assert node.play_until(139).leaks
    assert not node.play_until(141).leaks


def test_the_least_time_left_is_that_of_the_last_hour():
    course, outlook = Course(), Outlook(STEADY, 0)
    for second in range(0, 7200, 5):
        course.add(outlook, {"fast": 1000 + second}, second)
    assert course.least_time_left(7200)["fast"] == pytest.approx(4600, abs=60)
    assert len(course.by_pace["fast"]) < 130
    assert course.least_time_left(7195 + 3601) == {}


def test_spare_contexts_leave_their_gpus_unused_until_work_runs_there():
    spare = {(gpu, 3001) for gpu in (1, 2, 4)}
    node = ScriptedNode(Script(job(300, {"gpus": (0, 1, 2, 4)}), spare))
    snapshot = node.play_until(30)
    assert [rows(snapshot)[gpu, 3001].verdict for gpu in (0, 1)] == ["active", "unused"]
    unused = scrape(snapshot).find("allocation_unused_since_seconds", state="unused")
    assert {each.labels["_detail"] for each in unused} == {"GPU 1, GPU 2, GPU 4"}
    assert [each.value for each in unused] == [BEGAN + 3 * 60] * 3
    spare.remove((2, 3001))
    wasted = scrape(node.play_until(31)).find("waste_gpus", job_id=300)
    assert [each.labels["gpu"] for each in wasted] == ["1", "4"]


SPINS, WAITS, WORKS = {"spins": after(40)}, {"busy": until(40)}, {}


@pytest.mark.parametrize(
    ("ranks", "minute", "details"),
    [
        ([SPINS, SPINS], 48, ["active"] * 2),
        ([SPINS, SPINS], 52, ["stalled: it spins"] * 2),
        ([SPINS, WAITS], 52, ["stalled: it spins", "stalled: it waits"]),
        ([SPINS, WORKS], 120, ["active"] * 2),
        ([{"spins": after(-9)}, {"busy": until(-9)}], 12, ["may have stalled"] * 2),
        ([{"spins": after(-9)}] * 2, 50, ["active"] * 2),
        ([{"spins": after(-9)}] * 2, 60, ["may have stalled"] * 2),
        ([{"spins": after(-9)}], 120, ["active"]),
    ],
)
def test_a_job_is_stalled_only_with_a_sign(ranks, minute, details):
    processes = job(300, *(rank | {"gpus": (gpu,)} for gpu, rank in enumerate(ranks)))
    found = rows(ScriptedNode(Script(processes)).play_until(minute))
    shown = [found[gpu, 3001 + gpu] for gpu in range(len(ranks))]
    assert [row.detail[: len(start)] for row, start in zip(shown, details, strict=True)] == details
    assert all((row.verdict == "stalled") == (not row.free_command) for row in shown)


def test_a_long_steady_load_on_full_power_is_no_head_start_for_a_stall():
    def at_full_power(minute, reading):
        return reading._replace(power_watts=650) if minute < 100 else reading

    processes = job(300, {"gpus": (0,), "spins": after(-9)}, {"gpus": (1,), "spins": after(-9)})
    node = ScriptedNode(Script(processes, edit=at_full_power))
    assert rows(node.play_until(99))[0, 3001].verdict == "active"
    signs = scrape(node.play_until(112)).labels("rank_spinning_power_ratio", gpu=0)
    assert (signs.get("_power_fell"), signs.get("_long")) == ("true", None)


@pytest.mark.parametrize(
    ("ends", "owner"), [({3001: 10}, "300"), ({3001: 10, 4001: 10}, None), ({}, None)]
)
def test_an_application_xid_on_a_shared_gpu_is_of_the_only_job_that_left(ends, owner):
    processes = [*job(300, {"gpus": (0,)}), *job(400, {"gpus": (0,)})]
    processes = [each._replace(end=ends.get(each.pid, each.end)) for each in processes]
    node = ScriptedNode(Script(processes, xids=[(10, 0, 31)]))
    labels = scrape(node.play_until(11)).labels("finding_xid_timestamp_seconds")
    assert (labels["_class"], labels.get("job_id")) == ("application", owner)
    assert (
        "PID 3001 (train.py), user demo-training, job 300, 29.3 GiB; PID 4001" in labels["_detail"]
    )
    assert scrape(node.play_until(70)).labels("finding_xid_timestamp_seconds") == labels
    assert not node.play_until(71).faults


def test_a_storm_of_xids_on_a_shared_gpu_is_one_finding():
    processes = [*job(300, {"gpus": (0,)}), *job(400, {"gpus": (0,)})]
    node = ScriptedNode(Script(processes, xids=[(step / 4, 0, 13) for step in range(1, 13)]))
    *_, last = (node.snapshot_at(step / 4) for step in range(13))
    assert [(fault.xid.xid, fault.owner) for fault in last.faults] == [(13, None)]


def test_no_more_leaks_are_served_than_the_process_limit():
    def leaking(pid):
        return user_process(pid, 0, start=0, gpu_mib=lambda age: pid + 100 * age)

    snapshot = ScriptedNode(Script([leaking(pid) for pid in range(501, 506)])).play_until(120)
    assert len(snapshot.leaks) == 5
    served = scrape(limit_processes(snapshot, 3)).find("leak_time_left_seconds")
    assert {each.labels["pid"] for each in served} == {"503", "504", "505"}


@pytest.mark.parametrize(
    ("numbers", "classes"),
    [([48], ["hardware"]), ([109], ["other"]), ([109, 154], ["hardware"]), ([45, 106], [])],
)
def test_an_xids_class(numbers, classes):
    node = ScriptedNode(Script(xids=[(1, 6, number) for number in numbers]))
    assert [fault.kind for fault in node.play_until(2).faults] == classes


def test_check_tells_of_a_hardware_xid_but_it_is_no_leftover():
    served = ScriptedNode(Script(xids=[(1, 6, 48)])).play_until(2)
    fresh = ScriptedNode(Script()).snapshot_at(2)
    merged = with_history(fresh, node_json.parse(node_json.render(served).encode()))
    (finding,) = find_leftovers(merged, CheckScope(["6"]))
    assert finding.outcome == Outcome.CLEAN
    assert finding.reason == "no leftovers on GPU 6 (but GPU 6 had Xid 48: a hardware fault)"
    assert "Xid 48: a hardware fault. On the GPU just before: PID 70001" in who_table.render(merged)


def test_a_lost_gpu_keeps_its_xids_and_who_was_on_it_for_hours_and_through_a_restart():
    processes = job(300, {"gpus": (0,), "end": 10})
    node = ScriptedNode(Script(processes, xids=[(10, 0, 48), (15, 0, 79)], lost={0: 15}))
    node.play_until(16)
    node.restart()
    found = scrape(node.play_until(100))
    assert found.value("finding_lost_timestamp_seconds") == BEGAN + 15 * 60
    labels = found.labels("finding_lost_timestamp_seconds")
    assert labels["_xids"] == "48, 79"
    assert "PID 3001 (train.py)" in labels["_detail"]
