"""What a stack's outstanding bytes over time are taken to mean. All histories are simulated."""

import random

import pytest

from gpumem_exporter.analysis.native.growth import Staircase


def growth(calls_at, seconds=60):
    staircase = Staircase(0)
    for tenth in range(seconds * 10 + 1):
        calls = int(calls_at(tenth / 10))
        staircase.add(tenth / 10, calls, calls * 100)
    return staircase.growth(seconds)


@pytest.mark.parametrize(
    ("calls_at", "gained"),
    [
        (lambda now: 1 + now * 5, 300),
        (lambda now: 1 + now // 14, 4),
        (lambda now: 1 + now // 10 + 20 * (now % 10 > 8), 5),
        (lambda now: 1 + now + 50 * (now % 2 > 1), 59),
    ],
    ids=["steadily", "in stairs", "in stairs under temporaries", "under temporaries"],
)
def test_what_is_never_freed_grows_evenly(calls_at, gained):
    found = growth(calls_at)
    assert found.growing
    assert found.even_seconds >= 40
    assert found.even_rises >= 5
    assert (found.calls, found.bytes) == (pytest.approx(gained, abs=1), found.calls * 100)


def test_a_rise_just_before_the_exit_counts():
    found = growth(lambda now: 1 + now // 20 + 2 * (now % 20 < 0.3))
    assert (found.even_rises, found.calls) == (4, 2)


def pool_of_random_sizes():
    noise, sizes = random.Random(0), set()
    return lambda _: sizes.add(noise.randrange(150)) or len(sizes)


@pytest.mark.parametrize(
    "calls_at",
    [
        lambda now: min(now, 45),
        pool_of_random_sizes(),
        lambda now: min(now, 5) + max(0, now - 55),
        lambda now: 1 + now // 35,
    ],
    ids=["a pool that fills", "a pool that saturates", "two phases", "too few steps"],
)
def test_a_pool_grows_but_not_evenly(calls_at):
    found = growth(calls_at)
    assert found.bytes
    assert not found.even_seconds


@pytest.mark.parametrize("calls_at", [lambda _: 7, lambda now: now % 13], ids=["held", "a cycle"])
def test_what_is_held_or_given_back_does_not_grow(calls_at):
    assert not growth(calls_at).bytes
