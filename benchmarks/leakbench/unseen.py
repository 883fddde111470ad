"""Simulated families that were written after the rules' constants were chosen.

They model mechanisms, where the others draw shapes. Don't tune the rules on them.
"""

import math
import random

from benchmarks.leakbench.cases import DAY, Curve, minutes_to_oom, ramp
from benchmarks.leakbench.harder import below_full, until_full


def _caching_allocator(r: random.Random, minutes: int, leak_per_minute: float) -> Curve:
    """Reserved memory: a batch that does not fit adds a block, and no block is given back."""
    spread, batches = r.uniform(0.1, 0.5), r.choice((1, 5, 30))
    reserved, curve = 2.0, []
    for minute in range(minutes):
        batch = max(r.lognormvariate(0, spread) for _ in range(batches))
        needed = 2 + batch + leak_per_minute * minute
        if needed > reserved:
            reserved = needed + batch * r.uniform(0, 0.3)
        curve.append(reserved)
    return curve


def leak_behind_an_allocator(r: random.Random) -> list[Curve]:
    minutes = minutes_to_oom(r, 180)
    return [until_full(_caching_allocator(r, minutes, r.uniform(4, 10) / minutes))]


def leak_partly_collected(r: random.Random) -> list[Curve]:
    period, kept = r.randint(10, 45), r.uniform(0.3, 0.7)
    minutes = minutes_to_oom(r, 300)
    base = minutes * r.uniform(0.1, 0.6)
    return [until_full([base + t // period * period * kept + t % period for t in range(minutes)])]


def leak_after_a_warm_up(r: random.Random) -> list[Curve]:
    tau, minutes = r.uniform(5, 40), minutes_to_oom(r, 240)
    floor = ramp(r.uniform(0.4, 0.7), 1, minutes)
    return [until_full([v - 0.35 * math.exp(-t / tau) for t, v in enumerate(floor)])]


def leak_after_a_larger_phase(r: random.Random) -> list[Curve]:
    phase = [0.2] * 20 + [r.uniform(0.5, 0.85)] * r.randint(20, 120)
    return [phase + ramp(r.uniform(0.2, 0.4), 1, min(minutes_to_oom(r, 180), DAY - len(phase)))]


def leak_on_failed_requests(r: random.Random) -> list[Curve]:
    minutes = minutes_to_oom(r, 180)
    chance, curve = r.uniform(25, 120) / minutes, [r.uniform(10, 80)]
    for _ in range(minutes - 1):
        curve.append(curve[-1] + (r.random() < chance) * r.expovariate(1))
    return [until_full(curve)]


def creep_turns_fast(r: random.Random) -> list[Curve]:
    base = r.uniform(0.2, 0.5)
    knee = base + r.uniform(0.05, 0.2)
    return [ramp(base, knee, r.randint(400, 1000)) + ramp(knee, 1, r.randint(60, 300))]


def allocator_without_a_leak(r: random.Random) -> list[Curve]:
    return [below_full(r, _caching_allocator(r, DAY, 0))]


def least_recently_used(r: random.Random) -> list[Curve]:
    sizes = [r.lognormvariate(0, 0.6) for _ in range(200)]
    popularity = [1 / rank for rank in range(1, 201)]
    capacity, pace, base = r.randint(6, 40), r.uniform(0.05, 1), r.uniform(10, 60)
    cached: list[int] = []
    peak, curve = 0.0, []
    for _ in range(DAY):
        if r.random() < pace:
            (key,) = r.choices(range(200), popularity)
            cached = [*(other for other in cached if other != key), key][-capacity:]
        peak = max(peak, sum(sizes[key] for key in cached))
        curve.append(base + peak)
    return [below_full(r, curve)]


def shapes_compiled_on_demand(r: random.Random) -> list[Curve]:
    pace, base = r.uniform(0.1, 2), r.uniform(10, 60)
    first_seen = [r.expovariate(pace / rank**1.5) for rank in range(1, r.randint(10, 60))]
    return [below_full(r, [base + sum(at <= t for at in first_seen) for t in range(DAY)])]


def progressive_resizing(r: random.Random) -> list[Curve]:
    stages, length = r.randint(3, 5), r.randint(20, 240)
    return [below_full(r, [(2 + min(t // length, stages - 1)) ** 2 for t in range(DAY)])]


def sweep_in_one_process(r: random.Random) -> list[Curve]:
    curve: Curve = []
    while len(curve) < DAY:
        size = r.uniform(0.3, 1)
        curve += ramp(0.1, size, r.randint(2, 8)) + [size] * r.randint(10, 60)
    return [below_full(r, curve[:DAY])]


def wandering(r: random.Random) -> list[Curve]:
    pull, level, curve = r.uniform(0.005, 0.05), 0.0, []
    for _ in range(DAY):
        level += r.gauss(0, 0.01) - pull * level
        curve.append(1 + level)
    return [below_full(r, curve)]


LEAKS = (
    leak_behind_an_allocator,
    leak_partly_collected,
    leak_after_a_warm_up,
    leak_after_a_larger_phase,
    leak_on_failed_requests,
    creep_turns_fast,
)
HEALTHY = (
    allocator_without_a_leak,
    least_recently_used,
    shapes_compiled_on_demand,
    progressive_resizing,
    sweep_in_one_process,
    wandering,
)
