"""Leaks over hours and days, under the conditions of a real fleet."""

import random
from collections import defaultdict

import pytest

from gpumem_exporter.analysis.verdicts.holders import judge, judge_host_ram
from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.thresholds import load_thresholds
from gpumem_exporter.model.snapshot import GpuQuota
from tests.alerts.promtool import spell
from tests.alerts.timeline import GIB, Node, Program, Timeline

pytestmark = pytest.mark.long

OOM = 150
PAGE = ("GPUMemoryLeak", "1")
SLOW = ("GPUMemoryLeakSlow", "1")
HOST_PAGE = ("HostMemoryLeak", "1")
# Names that the rules use or once used, and that a pod's label can be given.
CLASHING = ("window", "role", "kind", "limited_by", "state", "name", "cluster")


def leak(minute):
    return 20 + 60 * minute / OOM if minute <= OOM else None


def pool(minute):
    return 77 - 50 * 0.5 ** (minute // 12)


def sawtooth(minute):
    """Much nearer the top, its first climb could not be told from a leak of twenty minutes."""
    return 20 + 50 * (minute % 20) / 20


def between(start, end, curve):
    return lambda minute: curve(minute) if start <= minute < end else None


def line(start, end, minutes=OOM):
    return lambda minute: start + (end - start) * min(minute, minutes) / minutes


def one_in_five(minute):
    return random.Random(int(minute * 4)).random() < 0.2


CONDITIONS = {
    "every-15s": {"scrape_seconds": 15},
    "every-30s": {"scrape_seconds": 30},
    "every-45s": {"scrape_seconds": 45},
    "every-60s": {},
    "missed-scrapes": {"scrape_fails": one_in_five},
    "down-before-the-page": {"scrape_fails": lambda minute: 50 <= minute < 62},
    "down-during-the-page": {"scrape_fails": lambda minute: 122 <= minute < 134},
    "with-target-labels": {"labels": {"node": "n", "cluster": "c", "pool": "p", "zone": "z"}},
}


def workers(job, curve):
    return [
        Program(lambda minute, n=n: curve(n, minute), n, {"user": "ann", "job_id": job(n)})
        for n in range(1, 31)
    ]


def arriving(n, minute):
    return 2.6 if minute >= 5 * n else None


def on_gpus():
    pod = {"user": "ann", "pod": "p"}
    return {
        "named-late": Node(
            [
                Program(between(0, 40, leak), 1, {"user": "1000"}),
                Program(between(40, 999, leak), 1, pod),
            ]
        ),
        "startup-peak": Node([Program(lambda m: 9 if m < 1 else 78 if m < 12 else leak(m))]),
        "pile-up": Node(workers(lambda n: "7", arriving)),
        "tenants": Node(workers(str, arriving)),
        "staggered-pools": Node(workers(lambda n: "7", lambda n, m: 2.6 if m >= 5 * n else 0.5)),
        "replaced": Node(
            [Program(between(0, 100, line(5, 35))), Program(between(101, 999, lambda m: 79), 2)]
        ),
        "jump-while-down": Node(
            [Program(lambda m: 20 if m < 90 else 78)], scrape_fails=lambda m: 60 <= m < 120
        ),
        "shared": Node(
            [
                Program(line(5, 37), 1, pod),
                Program(line(5, 37), 2, pod),
                Program(line(5, 6), 3, {"user": "bob"}),
            ]
        ),
        "beside-a-neighbour": Node(
            [
                Program(between(0, 52, lambda minute: (10000 + 1000 * minute) / 1024)),
                Program(lambda minute: 20000 / 1024, 2, {"user": "bob", "command": "server"}),
            ]
        ),
        "managed-memory": Node([Program(lambda minute: 5)], uncharged=line(15, 75)),
        "full-pool": Node([Program(pool)]),
        "roomy-pool": Node([Program(pool)], total=82),
        "preallocation": Node([Program(line(1, 79, minutes=6))]),
    }


def in_ram():
    def pod(pid, name, start, end, headroom=lambda minute: None):
        return Program(pid=pid, owner={"pod": name}, ram=line(start, end), headroom=headroom)

    return {
        "ram-limited": Node([pod(1, "p", 1, 10, line(9, 0))], available=line(500, 491)),
        "ram-unlimited": Node([pod(1, "p", 1, 10)], available=line(9, 0)),
        "ram-roomy": Node([pod(1, "p", 1, 10)], available=line(500, 491)),
        "ram-mapped": Node([pod(1, "p", 1, 10, lambda minute: 0.6)], available=lambda minute: 1.2),
        "ram-neighbours": Node(
            [pod(1, "fast", 1, 91), pod(2, "slow", 1, 10), pod(3, "limited", 1, 10, line(9, 0))],
            available=line(108, 0),
        ),
    }


@pytest.fixture(scope="module")
def hours():
    nodes = {
        f"{curve.__name__}-{name}": Node([Program(curve)], **condition)
        for name, condition in CONDITIONS.items()
        for curve in (leak, pool, sawtooth)
    }
    nodes |= on_gpus() | in_ram()
    nodes["unified"] = Node([Program(leak)], total=None, available=line(60, 0))
    for name, quota in {"quota": GpuQuota(bytes=16 * GIB), "share": GpuQuota(share=0.2)}.items():
        nodes[name] = Node([Program(between(0, 151, line(4, 16)), facts={"gpu_quota": quota})])
    for name in CLASHING:
        nodes[f"label-{name}"] = Node([Program(leak, owner={"extra": ((name, "x"),)})])
    for cluster, curve in {"east": leak, "west": line(10, 40)}.items():
        program = Program(curve, ram=curve, owner={"user": cluster})
        labels = {"instance": "node-1", "cluster": cluster}
        available = line(60, 0) if curve is leak else line(500, 470)
        nodes[cluster] = Node([program], labels=labels, available=available)
    return Timeline(nodes, OOM + 10, [("GPUMemoryLeak", at) for at in (30, OOM - 20)])


@pytest.mark.parametrize(
    "node", [*(f"leak-{name}" for name in CONDITIONS), *(f"label-{name}" for name in CLASHING)]
)
def test_a_leak_pages_once_and_in_time(hours, node):
    assert list(hours[node]) == [PAGE]
    first, last = spell(hours[node][PAGE])
    assert first <= OOM - 30
    assert OOM - 1 <= last <= OOM + 6


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("healthy", ["pool", "sawtooth"])
def test_no_condition_invents_a_leak(hours, healthy, condition):
    assert {name for name, _ in hours[f"{healthy}-{condition}"]} <= {"GPUMemoryHeadroomLow"}


@pytest.mark.parametrize("node", ["named-late", "startup-peak", "unified", "quota", "share"])
def test_an_odd_beginning_or_limit_does_not_hide_a_leak(hours, node):
    assert list(hours[node]) == [PAGE]
    assert spell(hours[node][PAGE])[0] <= OOM - (20 if node == "startup-peak" else 30)
    assert hours.time_left[node][OOM - 30] == pytest.approx(30, abs=3)


def test_workers_that_pile_up_are_one_growing_job(hours):
    assert list(hours["pile-up"]) == [("GPUMemoryLeakWorkers", None)]
    assert spell(hours["pile-up"]["GPUMemoryLeakWorkers", None])[0] <= OOM - 30
    assert (
        "Workers pile up: 25 processes" in judge(hours.nodes["pile-up"].snapshots[125 * 60])[0].note
    )


def test_memory_of_no_known_process_pages_without_a_pid(hours):
    assert list(hours["managed-memory"]) == [("GPUMemoryLeak", None)]
    text = hours.page("managed-memory", OOM - 20)
    assert "An unknown process is leaking" in text
    assert "kill" not in text


@pytest.mark.parametrize(
    "node",
    [
        *("tenants", "staggered-pools", "replaced", "jump-while-down", "roomy-pool"),
        *("preallocation", "ram-roomy", "ram-mapped", "west"),
    ],
)
def test_memory_that_fills_for_another_reason_is_no_leak(hours, node):
    assert hours[node] == {}


def test_a_pool_that_levels_off_near_the_top_gets_a_headroom_warning(hours):
    assert list(hours["full-pool"]) == [("GPUMemoryHeadroomLow", "1")]


def test_leaking_workers_share_what_is_free_and_a_slow_neighbour_is_not_paged(hours):
    assert sorted(hours["shared"]) == [PAGE, ("GPUMemoryLeak", "2")]
    assert hours.time_left["shared"][OOM - 30] == pytest.approx(30, abs=2)


def test_a_fast_leak_pages_by_minute_30_with_its_size_and_its_neighbour(hours):
    assert list(hours["beside-a-neighbour"]) == [PAGE]
    assert hours["beside-a-neighbour"][PAGE][0] <= 30
    text = hours.page("beside-a-neighbour", 30)
    assert "39.06GiB" in text
    assert "PID 2 (server), user bob" in text


@pytest.mark.parametrize("node", ["ram-limited", "ram-unlimited"])
def test_host_ram_pages_against_its_limit_or_the_nodes_and_who_lists_it(hours, node):
    assert list(hours[node]) == [HOST_PAGE]
    assert hours.time_left[node][OOM - 30] == pytest.approx(30, abs=2)
    rows = judge_host_ram(hours.nodes[node].snapshots[(OOM - 30) * 60])
    assert [(row.pid, row.verdict) for row in rows] == [("1", "growing")]


def test_a_slow_neighbour_is_not_paged_for_the_nodes_ram_but_for_a_limit_of_its_own(hours):
    assert sorted(hours["ram-neighbours"]) == [HOST_PAGE, ("HostMemoryLeak", "3")]


def test_two_clusters_with_equal_node_names_are_kept_apart(hours):
    assert sorted(hours["east"]) == [PAGE, HOST_PAGE]
    assert hours["east"][PAGE] == hours["leak-every-60s"][PAGE]
    text = hours.page("east", OOM - 20)
    assert "holds 72GiB and grows by 24GiB an hour" in text
    assert "west" not in text


SLOW_OOM = 27 * 60


@pytest.fixture(scope="module")
def days():
    def cycle(minute):
        return 60 + 0.4 * (minute % 840) / 840

    def four_hours(minute):
        return 20 + minute / 4 if minute <= 240 else None

    def with_peaks(minute):
        held = 20 + minute / 12 + 10 * (minute % 30 < 2)
        return held if minute <= 600 else None

    nodes = {
        "per-epoch": Node([Program(lambda minute: 79.5 - 0.1 * (30 - minute // 54))]),
        "atop-preallocation": Node([Program(line(76, 79.5, SLOW_OOM))]),
        # It fails with 477 MiB free.
        "h200": Node(
            [Program(lambda m: (143300 - 93 * (SLOW_OOM - m) / 60) / 1024)], 143777 / 1024
        ),
        "weeks-away": Node([Program(lambda minute: 20 + minute / 600)]),
        # Only in its second cycle is the GPU full enough for that growth to look like a threat.
        "long-cycle": Node([Program(cycle), Program(between(1260, 9999, lambda minute: 18), 2)]),
        "stairs": Node([Program(between(0, 700, lambda minute: 20 + 6 * (minute // 70)))]),
        "four-hours": Node([Program(four_hours)]),
        "after-a-peak": Node([Program(lambda m: 76 if 20 <= m < 30 else four_hours(m))]),
        "with-peaks": Node([Program(with_peaks)]),
    }
    return Timeline(nodes, SLOW_OOM)


@pytest.mark.parametrize("node", ["per-epoch", "atop-preallocation", "h200"])
def test_a_leak_of_days_warns_early_and_pages_only_near_the_end(days, node):
    warned, warned_until = spell(days[node][SLOW])
    paged, paged_until = spell(days[node][PAGE])
    assert warned <= 9 * 60
    assert SLOW_OOM - 5 * 60 <= paged <= SLOW_OOM - 3 * 60
    assert warned_until == paged_until == SLOW_OOM
    assert days.time_left[node][SLOW_OOM - 1] < 60


@pytest.mark.parametrize("node", ["weeks-away", "long-cycle"])
def test_slow_growth_that_threatens_nothing_is_quiet(days, node):
    assert days[node] == {}


def test_who_agrees_with_the_page_between_the_steps_of_a_staircase(days):
    first, last = spell(days["stairs"][PAGE])
    assert first <= 600 < 699 <= last
    for minute in range(first, 700):
        (row,) = judge(days.nodes["stairs"].snapshots[60 * minute])[0].rows
        assert row.verdict == "growing"
        assert row.seconds_left / 60 == pytest.approx(days.time_left["stairs"][minute])


def test_an_early_peak_changes_neither_the_page_nor_the_time_left(days):
    with_peak, without = (days[node][PAGE] for node in ("after-a-peak", "four-hours"))
    assert spell(with_peak) == pytest.approx(spell(without), abs=15)
    assert days.time_left["after-a-peak"][180] == pytest.approx(60, abs=5)


def test_time_left_counts_steadily_to_where_the_peaks_fail(days):
    for minute in range(days["with-peaks"][PAGE][0], 590):
        assert days.time_left["with-peaks"][minute] == pytest.approx(600 - minute, abs=25)


@pytest.mark.parametrize("period", ["hours", "days"])
def test_backtest_raises_the_same_alerts_as_the_rules(request, period):
    timeline = request.getfixturevalue(period)
    for name in timeline.nodes:
        alerts = replay(timeline.nodes[name].moments(), load_thresholds(None, ()))
        replayed = defaultdict(list)
        for alert in alerts:
            replayed[alert.alertname, dict(alert.labels).get("pid")].append(alert.starts_at / 60)
        live = {
            alert: pytest.approx([minute for minute in minutes if minute - 1 not in minutes], abs=2)
            for alert, minutes in timeline[name].items()
        }
        assert replayed == live, name
