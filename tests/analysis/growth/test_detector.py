import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_exporter.analysis.growth import Detector
from gpumem_exporter.analysis.growth.climb import rising_curve

GIB = 2**30
seeded = settings(derandomize=True, database=None, deadline=None)


def findings(curve, minutes, every=60, detector=None):
    """`curve` gives GiB by the minute."""
    detector = detector or Detector()
    for second in range(0, 60 * minutes + 1, every):
        detector.add(second, curve(second / 60) * GIB)
        yield detector.finding()


def with_dips(curve):
    r = random.Random(1)
    return lambda minute: curve(minute) - (r.random() < 0.35) * r.uniform(0, 15)


def leak(minute):
    return 20 + minute / 10


@pytest.mark.parametrize("every", [1, 15, 47, 60, 300, 900])
def test_a_leak_has_the_same_figures_at_any_pace(every):
    *_, found = findings(leak, 330, every)
    assert found.trend == "growing"
    assert found.bytes_per_second == pytest.approx(GIB / 600, rel=0.07)
    assert found.peak_bytes == pytest.approx(53 * GIB, rel=0.04)
    assert found.seen_bytes / 2 < found.expected_bytes < found.seen_bytes <= 33 * GIB


def test_dips_neither_hide_a_leak_nor_make_one():
    *_, found = findings(with_dips(leak), 330)
    assert found.bytes_per_second == pytest.approx(GIB / 600, rel=0.2)
    assert {found.trend for found in findings(with_dips(lambda minute: 40), 1440)} <= {"steady"}


def test_a_pool_levels_off_and_after_a_day_is_steady():
    trends = [
        found.trend for found in findings(lambda minute: 70 - 50 * 0.5 ** (minute // 15), 1700)
    ]
    assert "growing" not in trends
    assert (trends[20], trends[200], trends[-1]) == ("steady", "levelled_off", "steady")


def test_growth_that_stops_or_is_given_back_is_no_longer_growing():
    stopped = [found.trend for found in findings(lambda minute: leak(min(minute, 300)), 380)]
    assert (stopped[300], stopped[-1]) == ("growing", "levelled_off")
    freed = [found.trend for found in findings(lambda minute: leak(minute % 300), 310)]
    assert (freed[299], freed[-1]) == ("growing", "steady")


def test_its_memory_is_bounded():
    detector = Detector()
    sizes = [len(detector.dump()) for _ in findings(leak, 10, every=1, detector=detector)]
    for day in range(1, 40):
        for minute in range(0, 1440, 30):
            detector.add(86400 * day + 60 * minute, GIB)
        sizes.append(len(detector.dump()))
    for n in range(10_000):
        detector.add(86400 * 40, n)
    assert max(*sizes, len(detector.dump())) < 1250


@seeded
@given(st.lists(st.tuples(st.floats(0, 2e5), st.integers(0, 2**40)), max_size=60))
def test_any_samples_give_sane_figures(samples):
    detector, now = Detector(step_seconds=600), 0
    for gap, size in samples:
        detector.add(now := now + gap, size)
        assert all(math.isfinite(figure) and figure >= 0 for figure in detector.finding()[1:])


@pytest.mark.parametrize("cut", [0, 1, 27, 100, 333])
def test_a_detector_that_is_dumped_and_loaded_goes_on_alike(cut):
    curve = with_dips(leak)
    samples = [(60 * minute, curve(minute) * GIB) for minute in range(420)]
    whole, resumed = Detector(), Detector()
    for sample in samples[:cut]:
        whole.add(*sample)
    resumed.load(whole.dump())
    assert resumed.finding().trend == whole.finding().trend
    for sample in samples[cut:]:
        whole.add(*sample)
        resumed.add(*sample)
    assert resumed.finding() == whole.finding()
    assert whole.finding().trend == "growing"


@seeded
@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_no_curve_that_never_falls_is_closer(values):
    least = [0] * 5  # the error of the best curve so far that ends at each height or lower
    for value in values:
        errors = [error + abs(value - height) for height, error in enumerate(least)]
        least = [min(errors[: height + 1]) for height in range(5)]
    curve = rising_curve(values)
    assert curve == sorted(curve)
    assert sum(abs(a - b) for a, b in zip(values, curve, strict=True)) == least[-1]
