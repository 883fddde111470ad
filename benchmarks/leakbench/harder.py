"""More simulated families, aimed at the ways in which a floor-watching detector can be fooled."""

import math
import random

from benchmarks.leakbench.cases import DAY, Curve, minutes_to_oom, ramp


def until_full(curve: Curve) -> Curve:
    """Scale a leak so that its highest point fills the card, and end it there."""
    peak = max(curve)
    return [value / peak for value in curve[: curve.index(peak) + 1]]


def below_full(r: random.Random, curve: Curve) -> Curve:
    scale = r.uniform(0.6, 0.95) / max(curve)
    return [value * scale for value in curve]


def _stairs(base: float, steps: list[tuple[int, float]], minutes: int) -> Curve:
    return [base + sum(size for at, size in steps if at <= t) for t in range(minutes)]


def accelerating(r: random.Random) -> list[Curve]:
    n, base = minutes_to_oom(r, 120), r.uniform(0.1, 0.6)
    return [[base + (1 - base) * (t / (n - 1)) ** 2 for t in range(n)]]


def slowing_but_fatal(r: random.Random) -> list[Curve]:
    n, base = minutes_to_oom(r, 180), r.uniform(0.1, 0.6)
    return [[base + (1 - base) * (t / (n - 1)) ** 0.7 for t in range(n)]]


def noisy(r: random.Random) -> list[Curve]:
    noise = r.uniform(0.01, 0.06)
    floor = ramp(r.uniform(0.2, 0.5), 1, minutes_to_oom(r, 150))
    return [until_full([value + abs(r.gauss(0, noise)) for value in floor])]


def uneven_steps(r: random.Random) -> list[Curve]:
    n, count = minutes_to_oom(r, 180), r.randint(12, 40)
    steps = [(r.randrange(n), r.uniform(0.3, 1.7) / count) for _ in range(count)]
    return [until_full(_stairs(r.uniform(0.3, 1.5), steps, n))]


def coarse_stairs(r: random.Random) -> list[Curve]:
    n, base, epochs = minutes_to_oom(r, 240), r.uniform(0.2, 0.6), r.randint(7, 10)
    return [[base + (1 - base) * (t * epochs // n) / epochs for t in range(n)]]


def under_evaluation_peaks(r: random.Random) -> list[Curve]:
    period, length, height = r.randint(20, 60), r.randint(2, 8), r.uniform(0.1, 0.3)
    floor = ramp(r.uniform(0.1, 0.4), 1, minutes_to_oom(r, 240))
    return [until_full([v + height * (t % period < length) for t, v in enumerate(floor)])]


def after_startup_peak(r: random.Random) -> list[Curve]:
    peak = [r.uniform(0.7, 0.95)] * r.randint(2, 12)
    return [peak + ramp(r.uniform(0.2, 0.5), 1, minutes_to_oom(r, 120))[: DAY - 12]]


def beside_busy_neighbour(r: random.Random) -> list[Curve]:
    size, tau = r.uniform(0.2, 0.4), r.randint(20, 200)
    neighbour = [size * (1 - 0.3 * math.exp(-t / tau) - r.uniform(0, 0.03)) for t in range(DAY)]
    n = minutes_to_oom(r, 120)
    return [ramp(0.1, 1 - neighbour[n - 1], n), neighbour]


def in_bursts(r: random.Random) -> list[Curve]:
    on, off, grown = r.randint(10, 40), r.randint(10, 40), [0.0]
    for t in range(minutes_to_oom(r, 300)):
        grown.append(grown[-1] + (t % (on + off) < on))
    base = r.uniform(0.2, 0.6)
    return [until_full([base + (1 - base) * value / grown[-1] for value in grown])]


def smooth_warm_up(r: random.Random) -> list[Curve]:
    tau, share = math.exp(r.uniform(math.log(8), math.log(240))), r.uniform(0.3, 0.9)
    return [below_full(r, [1 - share * math.exp(-t / tau) for t in range(DAY)])]


def logarithmic_warm_up(r: random.Random) -> list[Curve]:
    base, knee = r.uniform(0.5, 4), r.uniform(2, 40)
    return [below_full(r, [base + math.log1p(t / knee) for t in range(DAY)])]


def s_shaped_warm_up(r: random.Random) -> list[Curve]:
    width, base = r.uniform(4, 40), r.uniform(0.3, 1.5)
    return [below_full(r, [base + 0.5 + math.tanh((t / width - 4) / 2) / 2 for t in range(900)])]


def pool_in_a_few_steps(r: random.Random) -> list[Curve]:
    gap, at, steps = r.randint(8, 120), 0, []
    for _ in range(r.randint(3, 5)):
        at += int(gap * r.uniform(0.6, 1.4))
        steps.append((at, r.uniform(0.5, 1.5)))
    jitter = r.choice((0, 0.03))
    pool = _stairs(r.uniform(1, 5), steps, 1000)
    return [below_full(r, [value + r.uniform(0, jitter) for value in pool])]


def pool_in_equal_steps(r: random.Random) -> list[Curve]:
    gap, steps, base = r.randint(5, 120), r.randint(3, 6), r.uniform(1, 6)
    return [below_full(r, [base + min(t // gap, steps) for t in range(1000)])]


def doubling_pool(r: random.Random) -> list[Curve]:
    gap, doublings = r.randint(5, 90), r.randint(3, 6)
    return [below_full(r, [2 ** min(t // gap, doublings) for t in range(900)])]


def cache_with_falling_misses(r: random.Random) -> list[Curve]:
    slots, pace, cached = r.randint(8, 40), r.uniform(0.1, 0.6), set()
    base, curve = slots * r.uniform(0.5, 2), []
    for _ in range(DAY):
        if r.random() < pace:
            cached.add(r.randrange(slots))
        curve.append(base + len(cached))
    return [below_full(r, curve)]


def noise_on_a_full_card(r: random.Random) -> list[Curve]:
    top, noise, memory = r.uniform(0.95, 0.995), r.uniform(0.003, 0.04), r.choice((0, 0.8, 0.95))
    level, curve = 0.0, []
    for _ in range(DAY):
        level = memory * level + math.sqrt(1 - memory**2) * r.gauss(0, noise)
        curve.append(level)
    peak = max(curve)
    return [[top - peak + value for value in curve]]


def slow_collector(r: random.Random) -> list[Curve]:
    period, low = r.randint(25, 110), r.uniform(0.3, 0.7)
    curve = [low + (1 - low) * (t % period) / period for t in range(DAY)]
    return [[value * 0.9 for value in below_full(r, curve)]]


def follows_load(r: random.Random) -> list[Curve]:
    period, swing, phase = r.uniform(60, DAY), r.uniform(0.05, 0.2), r.uniform(0, math.tau)
    wave = [1 + swing * math.sin(phase + math.tau * t / period) for t in range(DAY)]
    return [below_full(r, [value + r.uniform(0, 0.02) for value in wave])]


def models_come_and_go(r: random.Random) -> list[Curve]:
    curve: Curve = []
    while len(curve) < DAY:
        curve += [r.uniform(0.2, 1)] * r.randint(5, 90)
    return [below_full(r, curve[:DAY])]


LEAKS = (
    accelerating,
    slowing_but_fatal,
    noisy,
    uneven_steps,
    coarse_stairs,
    under_evaluation_peaks,
    after_startup_peak,
    beside_busy_neighbour,
    in_bursts,
)
HEALTHY = (
    smooth_warm_up,
    logarithmic_warm_up,
    s_shaped_warm_up,
    pool_in_a_few_steps,
    pool_in_equal_steps,
    doubling_pool,
    cache_with_falling_misses,
    noise_on_a_full_card,
    slow_collector,
    follows_load,
    models_come_and_go,
)
