"""What a probe's figures, and a look every few seconds, add to the alerts."""

import pytest

from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.thresholds import load_thresholds
from gpumem_exporter.model.pools import Pool, Site
from tests.alerts.test_leaks import OOM, PAGE, between, line
from tests.alerts.timeline import GIB, Node, Program, Timeline

pytestmark = pytest.mark.long


def probe(live, reserved, limit=None):
    def pool(minute):
        size, site = round(live(minute) * GIB), Site("/app/train.py", 42, growing=True)
        sites = (site._replace(growth_bytes=size - round(live(0) * GIB)),) * (live(0) < live(1))
        sizes = {
            "reserved_bytes": round(reserved(minute) * GIB),
            "limit_bytes": limit and limit * GIB,
        }
        return Pool("torch", 0, "", size, size, sites=sites, **sizes)

    return pool


def flat(size):
    return lambda minute: size


@pytest.fixture(scope="module")
def probed():
    nodes = {
        "in-a-pool": Node([Program(flat(61), pool=probe(line(5, 58), flat(60), limit=60))]),
        "plain": Node([Program(line(11, 80), pool=probe(line(8, 77), line(10, 79)))]),
        "native": Node([Program(line(11, 80), pool=probe(flat(8), flat(10)))]),
        "cache": Node([Program(line(11, 80), pool=probe(flat(8), line(10, 79)))]),
        "alone": Node([Program(line(5, 40)), Program(flat(40), 2)]),
        "beside-a-liar": Node(
            [Program(line(5, 40)), Program(flat(40), 2, pool=probe(line(0, 400), flat(400)))]
        ),
    }
    return Timeline(nodes, OOM, [("GPUMemoryLeak", OOM - 30)])


@pytest.mark.parametrize(
    ("node", "on_the_page", "in_who"),
    [
        ("in-a-pool", "Where: train.py:42.", "at train.py:42"),
        ("plain", "Where: train.py:42.", "at train.py:42"),
        ("native", "Where: outside every pool", "a native library's"),
    ],
)
def test_the_page_and_who_say_where_it_leaks(probed, node, on_the_page, in_who):
    assert list(probed[node]) == [PAGE]
    assert probed.time_left[node][OOM - 30] == pytest.approx(30, abs=3)
    assert on_the_page in probed.page(node, OOM - 30)
    assert in_who in judge(probed.nodes[node].snapshots[60 * (OOM - 30)])[0].rows[0].detail


def test_a_cache_that_grows_over_flat_live_bytes_is_no_leak(probed):
    assert probed["cache"] == {}


def test_a_lying_probe_changes_nothing_for_its_neighbour(probed):
    assert probed["beside-a-liar"][PAGE] == probed["alone"][PAGE]


@pytest.fixture(scope="module")
def minutes():
    def in_ten_minutes(start, after=0):
        curve = line(start, 80, minutes=10)
        return between(0, after + 10, lambda minute: curve(max(0, minute - after)))

    def collector(minute):
        return 70 if minute < 30 else 30 + 40 * (minute % 10) / 10

    def node(*curves, **options):
        return Node([Program(*curves, **options)], scrape_seconds=5)

    nodes = {
        "from-the-start": node(in_ten_minutes(2)),
        "from-half-full": node(in_ten_minutes(40)),
        "late": node(in_ten_minutes(20, after=40)),
        "in-a-pool": node(between(0, 10, flat(61)), pool=probe(line(5, 58, 10), flat(60), 60)),
        "warm-up": node(line(2, 55, minutes=6)),
        "collector": node(collector),
        "loading": node(line(2, 76, 10), ram=lambda minute: 2 + 4 * (minute % 1), quiet_seconds=9),
    }
    return Timeline(nodes, 55)


@pytest.mark.parametrize(
    ("node", "full_at"),
    [("from-the-start", 10), ("from-half-full", 10), ("late", 50), ("in-a-pool", 10)],
)
def test_a_leak_that_fills_the_card_in_ten_minutes_pages_before_it_does(minutes, node, full_at):
    assert list(minutes[node]) == [PAGE]
    assert minutes[node][PAGE][0] <= full_at - 2


@pytest.mark.parametrize("node", ["warm-up", "collector", "loading"])
def test_other_fast_growth_is_not_even_called_growing(minutes, node):
    assert minutes[node] == {}
    assert minutes.time_left[node] == {}


def test_backtest_sees_a_fast_leak_in_a_log_that_is_fine_enough(minutes):
    (alert,) = replay(minutes.nodes["late"].moments(), load_thresholds(None, ()))
    assert alert.starts_at / 60 == pytest.approx(minutes["late"][PAGE][0], abs=1)
