"""How often the probe wakes, on a simulated clock, and the estimate of what that costs."""

import math
import random
import statistics

import pytest

from benchmarks.lost_time import loss_to
from gpumem_exporter.probe.agent import pace, pools
from gpumem_exporter.probe.agent.pace import CLUSTER_PACE, MIB, RUN_PACE, Sampling

POOL = ("torch", 0)


@pytest.fixture
def sample_times(monkeypatch):
    def simulate(peak_mib_at, seconds, cpu_seconds=0.001, at_pace=RUN_PACE, late=0):
        times = [1.0]
        monkeypatch.setattr(pace, "monotonic", lambda: times[-1])
        sampling = Sampling(at_pace)
        while times[-1] < seconds:
            sampling.follow(POOL, int(peak_mib_at(times[-1]) * MIB), floor_rises=False)
            sampling.sampled(times[-1], cpu_seconds)
            times.append(times[-1] + sampling.pause() + late)
        return times

    return simulate


@pytest.mark.parametrize("at_pace", [RUN_PACE, CLUSTER_PACE], ids=["run", "cluster"])
@pytest.mark.parametrize("cpu_seconds", [0.0002, 0.001, 0.02])
@pytest.mark.parametrize("leak", [0, 20], ids=["steady", "leaking"])
def test_an_hour_of_samples_takes_a_small_share_of_it(leak, cpu_seconds, at_pace, sample_times):
    times = sample_times(lambda now: 1000 + leak * now, 3600, cpu_seconds, at_pace)
    assert len(times) * (cpu_seconds + 0.001) < 0.0045 * 3600


def test_a_steep_rise_is_sampled_closely_however_late_it_comes(sample_times):
    times = sample_times(lambda now: 1000 + 400 * max(0, now - 600), 604)
    assert sum(596 < time < 600 for time in times) <= 8
    assert sum(time > 600 for time in times) > 40


def test_a_slow_rise_is_sampled_closely_for_a_while(sample_times):
    times = sample_times(lambda now: 50_000 + 8 * max(0, now - 100), 300)
    assert sum(100 < time < 140 for time in times) > 500
    assert sum(200 < time < 240 for time in times) <= 80


def test_a_program_that_holds_the_gil_is_woken_less_often(sample_times):
    usual, forced = (len(sample_times(lambda _: 1000, 600, late=late)) for late in (0.0003, 0.005))
    assert forced < usual / 2


def shares_recorded(leak, earlier_peak=0):
    """For 20 simulated runs, whose samples find 1,000 MiB of activations at a random stage."""
    chance = random.Random(2)
    for _ in range(20):
        trigger, start, wanted = pools.Trigger(RUN_PACE), pools.monotonic(), []
        for now in range(1, 300):
            live = int(leak * now + chance.uniform(0, 1000))
            peak = max(earlier_peak, leak * now + 1000)
            trigger.add(start + now, live * MIB, peak * MIB, 900 * MIB)
            wanted.append(trigger.until > start + now)
        yield statistics.mean(wanted)


def test_stacks_are_for_a_leak_not_for_a_steps_swing():
    assert max(shares_recorded(leak=0)) == 0
    assert min(shares_recorded(leak=10)) > 0.5
    assert min(shares_recorded(leak=10, earlier_peak=10_000)) > 0.1


def test_stacks_stay_on_through_a_slow_leak_that_is_sampled_seldom():
    trigger, start = pools.Trigger(RUN_PACE), pools.monotonic()
    for now in range(1, 200):
        trigger.add(start + now, now * MIB // 2, peak=0, swing=0)
        assert now < 50 or trigger.until > start + now


@pytest.mark.parametrize("stolen", [0, 0.002, 0.01])
def test_the_benchmark_finds_a_known_loss_amid_drift(stolen):
    """Simulated steps, whose length drifts by a third. Each wake holds up one of them."""
    chance, ends, wakes = random.Random(1), [0.0], [(0.0, 0.0)]
    while ends[-1] < 200:
        now, drift = ends[-1], 1 + math.sin(ends[-1]) / 3
        if is_woken := now > wakes[-1][0] + 0.5:
            wakes.append((now, now + stolen / 2))
        ends.append(now + 0.004 * drift * chance.uniform(0.8, 1.2) + stolen * is_woken)
    loss = loss_to(wakes, ends, tail=0.04)
    assert loss.share == pytest.approx(2 * stolen, rel=0.1, abs=0.0005)
    assert 0 < loss.error < 0.001


def test_the_benchmark_refuses_wakes_with_no_quiet_time_between():
    ends = [step / 100 for step in range(1000)]
    with pytest.raises(ValueError, match="quiet time"):
        loss_to([(end, end) for end in ends[::5]], ends, tail=0.04)
