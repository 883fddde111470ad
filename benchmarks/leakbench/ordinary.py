"""Simulated leaks in workloads that change phase or once held more, and their healthy twins."""

import math
import random

from benchmarks.leakbench.cases import DAY, Curve, minutes_to_oom, ramp
from benchmarks.leakbench.harder import below_full, until_full


def _phases(r: random.Random, minutes: int) -> Curve:
    """The memory that a second phase adds, such as evaluation or a rollout, minute by minute."""
    height, length = r.uniform(0.08, 0.3), math.exp(r.uniform(math.log(8), math.log(90)))
    share, irregular = r.uniform(0.3, 0.7), r.choice((0, 0.4))
    noise, change_minutes = r.choice((0, 0.002)), r.choice((1, 1, 3))
    curve: Curve = []
    while len(curve) < minutes:
        low, high = (
            round(2 * length * part * (1 + r.uniform(-irregular, irregular)))
            for part in (1 - share, share)
        )
        top = height * (1 + r.uniform(-irregular, irregular) / 4)
        curve += [0.0] * low + [top * min(1, (t + 1) / change_minutes) for t in range(high)]
    return [value + r.uniform(0, noise) for value in curve[:minutes]]


def _earlier_level(r: random.Random) -> Curve:
    """A large first phase, reached in a few minutes, and perhaps a pause after it."""
    top = r.uniform(0.8, 0.96)
    pause = [0.01] * r.choice((0, 20))
    return ramp(0.05, top, r.randint(2, 10)) + [top] * r.randint(60, 480) + pause


def _ratchet(r: random.Random, top: float, steps: int) -> Curve:
    """Fits that each leave their data behind, up to `top`. They are started by a person."""
    size, gap = r.uniform(0.06, 0.12), r.randint(16, 60)
    curve: Curve = []
    for _ in range(steps + 1):
        curve = [top] * round(gap * r.uniform(0.8, 1.3)) + curve
        top -= size * r.uniform(0.9, 1.1)
    return curve


def under_two_phases(r: random.Random) -> list[Curve]:
    minutes = minutes_to_oom(r, 360)
    floor = ramp(r.uniform(0.4, 0.65), 0.85, minutes)
    return [until_full([a + b for a, b in zip(floor, _phases(r, minutes), strict=True)])]


def in_steps_under_two_phases(r: random.Random) -> list[Curve]:
    minutes, base, steps = minutes_to_oom(r, 360), r.uniform(0.4, 0.65), r.randint(15, 40)
    floor = [base + (0.85 - base) * (t * steps // minutes) / steps for t in range(minutes)]
    return [until_full([a + b for a, b in zip(floor, _phases(r, minutes), strict=True)])]


def under_a_wave(r: random.Random) -> list[Curve]:
    minutes, swing = minutes_to_oom(r, 480), r.uniform(0.03, 0.12)
    floor, period = ramp(r.uniform(0.4, 0.65), 0.85, minutes), r.uniform(20, minutes / 8)
    return [until_full([v + swing * math.sin(math.tau * t / period) for t, v in enumerate(floor)])]


def after_a_higher_level(r: random.Random) -> list[Curve]:
    noise = r.choice((0, 0.005))
    leak = ramp(r.uniform(0.1, 0.5), 1, r.randint(90, 600))
    return [_earlier_level(r) + [value - r.uniform(0, noise) for value in leak]]


def five_step_ratchet(r: random.Random) -> list[Curve]:
    """Four fits leave the card nearly full, and the fifth fails."""
    return [_ratchet(r, r.uniform(0.972, 0.995), 4)]


def two_phases(r: random.Random) -> list[Curve]:
    base = r.uniform(0.3, 0.7)
    return [below_full(r, [base + value for value in _phases(r, DAY)])]


def warm_up_under_two_phases(r: random.Random) -> list[Curve]:
    tau, gain = r.uniform(10, 150), r.uniform(0.1, 0.4)
    phases = enumerate(_phases(r, DAY))
    return [below_full(r, [0.7 - gain * math.exp(-t / tau) + value for t, value in phases])]


def growing_in_each_phase(r: random.Random) -> list[Curve]:
    """A buffer fills during one phase, and is given back at its end."""
    length, jump, buffer = r.randint(15, 100), r.uniform(0.1, 0.3), r.uniform(0.05, 0.2)
    cycle = [0.4] * length + ramp(0.4 + jump, 0.4 + jump + buffer, length)
    return [below_full(r, (cycle * DAY)[:DAY])]


def refills_after_a_flush(r: random.Random) -> list[Curve]:
    """A pool is emptied, and returns to its level ever more slowly."""
    before, low, tau = _earlier_level(r), r.uniform(0.1, 0.5), r.uniform(5, 90)
    return [before + [max(before) - (max(before) - low) * math.exp(-t / tau) for t in range(600)]]


def small_cache_after_a_higher_level(r: random.Random) -> list[Curve]:
    top = r.uniform(0.35, 0.55)
    return [_earlier_level(r) + ramp(0.2, top, r.randint(60, 400)) + [top] * 400]


def a_few_fits(r: random.Random) -> list[Curve]:
    fits = _ratchet(r, r.uniform(0.6, 0.95), r.randint(3, 4))
    return [fits + fits[-1:] * 400]


LEAKS = (
    under_two_phases,
    in_steps_under_two_phases,
    under_a_wave,
    after_a_higher_level,
    five_step_ratchet,
)
HEALTHY = (
    two_phases,
    warm_up_under_two_phases,
    growing_in_each_phase,
    refills_after_a_flush,
    small_cache_after_a_higher_level,
    a_few_fits,
)
