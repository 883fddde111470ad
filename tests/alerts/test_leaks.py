"""Leaks over hours and days, under the conditions of a real fleet."""

import random

import pytest

from tests.alerts.timeline import Node, firing, spell

PID = {"pid": "1"}
OOM = 150
PAGE = ("GPUMemoryLeak", "1")
SLOW = ("GPUMemoryLeakSlow", "1")


def leak(minute):
    return 20 + 60 * minute / OOM if minute <= OOM else None


def pool(minute):
    return 77 - 50 * 0.5 ** (minute // 12)


def sawtooth(minute):
    return 20 + 55 * (minute % 20) / 20


def between(start, end, curve):
    return lambda minute: curve(minute) if start <= minute < end else None


def one_in_five(minute):
    return random.Random(int(minute * 4)).random() < 0.2


CONDITIONS = {
    "every-15s": {"scrape_seconds": 15},
    "every-30s": {"scrape_seconds": 30},
    "every-45s": {"scrape_seconds": 45},
    "every-60s": {},
    "missed-scrapes": {"scrape_fails": one_in_five},
    "down-before-the-page": {"scrape_fails": lambda minute: 50 <= minute < 62},
    "down-during-the-page": {"scrape_fails": lambda minute: 115 <= minute < 127},
    "with-target-labels": {"labels": {"node": "n", "cluster": "c", "pool": "p", "zone": "z"}},
}


def workers(labels, curve):
    return [
        ({"pid": str(n), "user": "ann", **labels(n)}, lambda minute, n=n: curve(n, minute))
        for n in range(1, 31)
    ]


def arriving(n, minute):
    return 2.6 if minute >= 5 * n else None


@pytest.fixture(scope="module")
def hours(tmp_path_factory):
    nodes = {
        f"{curve.__name__}-{name}": Node([(PID, curve)], **condition)
        for name, condition in CONDITIONS.items()
        for curve in (leak, pool, sawtooth)
    }
    nodes["named-late"] = Node(
        [
            ({"pid": "1", "user": "1000"}, between(0, 40, leak)),
            ({"pid": "1", "user": "ann", "pod": "p"}, between(40, 999, leak)),
        ]
    )
    nodes["overflow"] = Node([({"pid": "other"}, leak)])
    nodes["pile-up"] = Node(workers(lambda n: {"job_id": "7"}, arriving))
    nodes["tenants"] = Node(workers(lambda n: {"job_id": str(n)}, arriving))
    nodes["staggered-pools"] = Node(
        workers(lambda n: {"job_id": "7"}, lambda n, minute: 2.6 if minute >= 5 * n else 0.5)
    )
    nodes["replaced"] = Node(
        [
            (PID, between(0, 100, lambda minute: 5 + minute / 5)),
            ({"pid": "2"}, between(101, 999, lambda minute: 79)),
        ]
    )
    nodes["startup-peak"] = Node([(PID, lambda m: 9 if m < 1 else 78 if m < 12 else leak(m))])
    return firing(nodes, OOM + 10, tmp_path_factory.mktemp("hours"), step=15)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_leak_pages_once_and_in_time(hours, condition):
    alerts = hours[f"leak-{condition}"]
    assert list(alerts) == [PAGE]
    first, last = spell(alerts[PAGE])
    assert first <= OOM - 30
    assert OOM <= last <= OOM + 6


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("healthy", ["pool", "sawtooth"])
def test_no_condition_invents_a_leak(hours, healthy, condition):
    assert {name for name, _ in hours[f"{healthy}-{condition}"]} <= {"GPUMemoryHeadroomLow"}


@pytest.mark.parametrize("node", ["named-late", "startup-peak"])
def test_an_odd_beginning_does_not_hide_a_leak(hours, node):
    """Both cost some lead: a new label starts a new history."""
    assert spell(hours[node][PAGE])[0] <= OOM - 20


def test_workers_that_pile_up_are_one_growing_job(hours):
    assert list(hours["pile-up"]) == [("GPUMemoryLeakWorkers", None)]
    assert spell(hours["pile-up"]["GPUMemoryLeakWorkers", None])[0] <= OOM - 30


@pytest.mark.parametrize("node", ["overflow", "tenants", "staggered-pools", "replaced"])
def test_a_gpu_that_fills_for_another_reason_is_no_leak(hours, node):
    assert hours[node] == {}


SLOW_OOM = 27 * 60


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    def cycle(minute):
        return 60 + 0.4 * (minute % 840) / 840

    nodes = {
        "per-epoch": Node([(PID, lambda minute: 80 - 0.1 * (30 - minute // 54))]),
        "atop-preallocation": Node([(PID, lambda minute: 76 + 4 * minute / SLOW_OOM)]),
        "weeks-away": Node([(PID, lambda minute: 20 + minute / 600)]),
        # Only in its second cycle is the GPU full enough for that growth to look like a threat.
        "long-cycle": Node([(PID, cycle), ({"pid": "2"}, between(1260, 9999, lambda minute: 18))]),
    }
    return firing(nodes, SLOW_OOM, tmp_path_factory.mktemp("days"))


@pytest.mark.parametrize("node", ["per-epoch", "atop-preallocation"])
def test_a_leak_of_days_warns_early_and_pages_only_near_the_end(days, node):
    warned, warned_until = spell(days[node][SLOW])
    paged, paged_until = spell(days[node][PAGE])
    assert warned <= 9 * 60
    assert SLOW_OOM - 5 * 60 <= paged <= SLOW_OOM - 3 * 60
    assert warned_until == paged_until == SLOW_OOM


@pytest.mark.parametrize("node", ["weeks-away", "long-cycle"])
def test_slow_growth_that_threatens_nothing_is_quiet(days, node):
    assert days[node] == {}
