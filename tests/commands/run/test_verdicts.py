"""Curves of live bytes, in MiB by the second, and the verdict that each must get."""

import math
import random

import pytest

from gpumem_exporter.analysis.account.history import Curve, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import Record

LEAKS = {
    "even": lambda t: 2000 + 10 * t,
    "slow": lambda t: 9000 + 3 * t,
    "each epoch": lambda t: 2000 + 100 * (t // 4),
    "after a large warm-up": lambda t: 6000 if t < 6 else 600 + 20 * t,
    "from half way": lambda t: 2000 + 30 * max(0, t - 20),
    "under a sawtooth": lambda t: 2000 + 20 * t + 100 * (t % 3),
    "at a halved pace": lambda t: 2000 + 20 * min(t, 20) + 10 * t,
    "torn down at the end": lambda t: 2000 + 20 * t if t < 36 else 0,
    "torn down slowly": lambda t: (2000 + 20 * min(t, 37)) * min(1, (40 - t) / 3),
    "idle for its last seconds": lambda t: 2000 + 20 * min(t, 37),
}
HEALTHY = {
    "flat": lambda t: 2000,
    "one step": lambda t: 2000 + 1000 * (t > 30),
    "a buffer that fills early": lambda t: 2000 + 50 * min(t, 12),
    "a buffer that fills late": lambda t: 2000 + 50 * min(t, 30),
    "a cache that saturates": lambda t: 2000 + 1500 * (1 - math.exp(-t / 8)),
    "requests that grow and end": lambda t: 2000 + 100 * (t % 5.1),
    "long requests": lambda t: 2000 + 100 * (t % 10.1),
    "epochs that gather and release": lambda t: 2000 + 60 * (t % 13.4),
    "grown, released, and on with the work": lambda t: 2000 + 50 * t * (t < 22),
    "a slow wave": lambda t: 2000 + 500 * math.sin(t / 3),
}


def verdict(mib_at, swing, seconds=40):
    history, noise = RunHistory(0), random.Random(1)
    history.started(1, "python")
    for quarter in range(4 * seconds):
        times = [(quarter + part / 6) / 4 for part in range(6)]
        samples = [(t, int((mib_at(t) + swing * noise.random() ** 2) * 2**20)) for t in times]
        pool = Pool("torch", 0, "", samples[-1][1], samples[-1][1], samples=tuple(samples))
        history.add_record(1, Record(times[-1], pools=(pool,)))
    history.ended(1, seconds)
    return judge(history, ["python"], 0, seconds).processes[0].verdict


@pytest.mark.parametrize("swing", [0, 400])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_shows_in_forty_seconds(name, swing):
    assert verdict(LEAKS[name], swing) == "leak"


@pytest.mark.parametrize("swing", [0, 400])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_growth_is_no_leak(name, swing):
    assert verdict(HEALTHY[name], swing) in ("steady", "levelled_off")


@pytest.mark.parametrize("swing", [0, 400])
def test_memory_that_rose_is_never_steady(swing):
    assert verdict(lambda t: 2000 + 500 * (t // 11), swing) == "growing"
    assert verdict(HEALTHY["one step"], swing) == "levelled_off"


def test_a_slow_leak_shows_in_an_hour():
    assert verdict(lambda t: 9000 + t / 20, 400, seconds=3600) == "leak"


def test_an_evaluation_that_gathers_results_at_the_end_of_an_hour_is_no_leak():
    assert verdict(lambda t: 9000 + 20 * max(0, t - 3570), 400, seconds=3600) == "steady"


def test_a_long_curve_is_bounded_and_keeps_its_floors_and_peak():
    curve = Curve()
    for index in range(200_000):
        curve.add(index, 1000 if index % 2 else index // 1000)
    assert (len(curve.points) < 8000, curve.peak) == (True, 1000)
    assert {value for at, value in curve.points if at < 190_000} == set(range(190))
