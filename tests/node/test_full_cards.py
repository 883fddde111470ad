"""Services that fill their GPU, on the real tracker and a simulated node."""

import pytest

from gpumem_exporter.analysis.verdicts.attention import find_issues, find_spaces
from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.analysis.verdicts.wording import describe_death
from gpumem_exporter.commands.demo.processes import SERVING, SimulatedProcess, in_pod
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.render import metrics, node_json
from tests.support.exporter import Scrape
from tests.support.scripted import Script, ScriptedNode

MIB = 2**20
FULL_MIB = ScriptedNode(Script()).snapshot_at(0).devices[0].memory.free // MIB - 300


def server(pid, mib, start=0, **fields):
    pod = in_pod(SERVING, "serving", "ranker")
    return SimulatedProcess(pid, "tritonserver", pod, start, gpus=(0,), gpu_mib=mib, **fields)


def leak(minutes):
    return lambda age: min(FULL_MIB, 20000 + (FULL_MIB - 20000) * age / minutes)


def scrape(snapshot):
    return Scrape(metrics.render(snapshot))


def row(snapshot):
    """Judge the snapshot as `who` does, from its JSON."""
    (found,) = judge(node_json.parse(node_json.render(snapshot).encode()))[0].rows
    return found


def test_a_server_that_leaks_to_its_limit_stays_out_of_memory_until_it_frees_it():
    node = ScriptedNode(Script([server(501, lambda age: leak(90)(age) if age < 1700 else 20000)]))
    node.play_until(130)
    for minute in range(135, 1700, 15):  # for longer than a plateau is remembered
        snapshot = node.snapshot_at(minute)
        assert [each.is_at_limit for each in snapshot.leaks] == [True]
        if minute == 300:
            assert scrape(snapshot).value("growth_trend", pid=501) is None
            assert scrape(snapshot).value("headroom_ratio") is None
            node.restart()
    assert scrape(snapshot).value("leak_least_time_left_seconds", _pace="fast") == 0
    assert "reached its limit" in scrape(snapshot).labels("leak_time_left_seconds")["_detail"]
    assert row(snapshot).detail.startswith("leak: out of memory")
    assert not node.play_until(1701).leaks[0].is_at_limit
    assert node.play_until(1711).leaks == ()


def test_so_does_one_at_its_frameworks_limit_until_its_tensors_are_freed():
    def pool(age):
        live = int(min(500 + 40 * age, 3980) if age < 200 else 500) * MIB
        return Pool("torch", 0, "", live, live, reserved_bytes=4000 * MIB, limit_bytes=4000 * MIB)

    node = ScriptedNode(Script([server(501, lambda age: 4500)], pools={501: pool}))
    assert row(node.play_until(199)).detail.startswith("leak: out of memory")
    assert not any(each.is_at_limit for each in node.play_until(201).leaks)


def test_a_workload_that_fills_its_card_again_is_told_so_and_pages_sooner():
    lives = [server(500 + n, leak(118), 121 * n, end=121 * n + 120) for n in range(4)]
    node, paged_at = ScriptedNode(Script(lives)), {}
    for minute in range(365):
        snapshot = node.snapshot_at(minute)
        for each in snapshot.leaks:
            if each.fast_seconds_left is not None:
                paged_at.setdefault(each.tenant.owner.pid, minute % 121)
        if minute > 121 and snapshot.devices[0].holdings:
            issues = find_issues(snapshot, find_spaces(snapshot, snapshot.time), snapshot.time)
            assert {"leak", "ran_out_before"} & {issue.concern for issue in issues}
        if minute == 250:
            node.restart()
        if minute == 300:
            detail = scrape(snapshot).labels("leak_time_left_seconds")["_detail"]
            assert "twice in 4 hours" in detail
            assert row(snapshot).detail.endswith("for the third time")
    assert paged_at[500] > 50
    assert max(paged_at[501], paged_at[502]) <= 30
    assert row(snapshot).detail.startswith("its workload ran out of memory 3 times in 6 hours")
    assert "the third time in 6 hours, about every" in describe_death(snapshot.deaths[-1])
    assert scrape(snapshot).value("workload_out_of_memory_times", workload="ranker") == 3
    assert scrape(snapshot).value("process_earlier_out_of_memory_times", pid=503) == 3


def test_the_next_life_of_a_process_that_did_not_leak_may_warm_up():
    first = server(501, lambda age: 20000 if age < 118.4 else FULL_MIB, end=118.5)
    second = server(502, lambda age: 20000 + 250 * min(age, 40), start=120)
    node = ScriptedNode(Script([first, second]))
    snapshots = [
        node.snapshot_at(minute) for minute in (*range(119), 118.45, 118.52, *range(119, 170))
    ]
    assert row(snapshots[-1]).process.ran_out_of_gpu.times == 1
    assert not any(leak.is_confirmed for snapshot in snapshots for leak in snapshot.leaks)


def jumps(age):
    return 5000 if age < 20 else FULL_MIB


def test_a_busy_process_that_fills_the_card_and_stops_is_reported_once_within_15_minutes():
    node = ScriptedNode(Script([server(501, jumps, busy=lambda age: age <= 20)]))
    (death,) = node.play_until(32).deaths
    assert (death.cause, death.certain) == ("stuck", False)
    assert "restart it, and limit" in death.advice
    node.restart()
    assert len(node.play_until(60).deaths) == 1


@pytest.mark.parametrize(
    ("mib", "busy"),
    [
        (lambda age: FULL_MIB, lambda age: age < 3),  # it preallocates, and waits
        (jumps, lambda age: age == 20),  # the same, long after its start
        (lambda age: FULL_MIB if age > 15 else 2000 * age, lambda age: age < 17),  # it loads first
        (jumps, lambda age: age < 26),  # it went on working
        (lambda age: jumps(age) * 0.9, lambda age: age <= 20),  # there is room
    ],
)
def test_a_server_that_waits_on_a_full_card_is_not(mib, busy):
    snapshot = ScriptedNode(Script([server(501, mib, busy=busy)])).play_until(50)
    assert (snapshot.deaths, snapshot.leaks) == ((), ())
