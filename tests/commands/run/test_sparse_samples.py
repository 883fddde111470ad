"""Verdicts on simulated pools whose few samples seldom find the floor between two steps."""

import random

from gpumem_exporter.analysis.account.history import RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import Record

MIB = 2**20


def verdicts(floor_at, activations_at, seconds):
    """Of ten runs. One sample in eleven finds no activations, and no retainer is known."""
    found = set()
    for seed in range(10):
        chance, history = random.Random(seed), RunHistory(0)
        history.started(1, "python")
        for now in (0.6 * count for count in range(1, int(seconds / 0.6))):
            live = int(floor_at(now) + activations_at(now) * chance.randrange(11) / 10) * MIB
            peak = int(floor_at(now) + activations_at(now)) * MIB
            figures = {"lowest_bytes": live, "peak_bytes": peak, "allocations": int(5000 * now)}
            history.add_record(1, Record(now, pools=(Pool("torch", 0, "", live, **figures),)))
        history.ended(1, seconds)
        found.add(judge(history, ["python"], 0, seconds, ()).processes[0].verdict)
    return found


def test_ever_larger_inputs_are_no_leak():
    assert "leak" not in verdicts(lambda _: 10_000, lambda now: 1000 + 8 * now, 300)


def test_a_leak_that_the_swing_half_hides_is_not_said_to_have_stopped():
    assert verdicts(lambda now: 10_000 + 2 * now, lambda _: 1000, 150) == {"leak", "growing"}


def test_a_leak_that_outgrows_the_swing_is_found():
    assert verdicts(lambda now: 10_000 + 8 * now, lambda _: 1000, 300) == {"leak"}


def test_a_leak_is_found_although_the_model_was_briefly_unloaded():
    def floor_at(now):
        return 8 * now + (0 if 250 < now < 251 else 10_000)

    assert verdicts(floor_at, lambda _: 0, 300) == {"leak"}
