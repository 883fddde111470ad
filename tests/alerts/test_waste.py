"""GPU-hours and GiB-hours against histories whose true totals are known.

The totals are in minutes here. Idleness begins after an hour, and a stall after ten minutes.
"""

import random

import pytest

from tests.alerts.cluster import (
    ASLEEP,
    GIB,
    TRANSFORMER,
    WAITING_KERNEL,
    Gpu,
    Held,
    Played,
    given,
    rank,
)

pytestmark = pytest.mark.long

MINUTES = 120  # from minute 0 to 119
ANN, BO, CY = ({"user": user, "job_id": str(n)} for n, user in enumerate(("ann", "bo", "cy"), 1))
POD = {"namespace": "slurm", "pod": "worker-0"}
STOPPED, ENDED = {"stopped": True}, {"orphan_reason": "job_ended"}
XORG = Held(9, {"user": "root", "command": "Xorg"}, gib=0.004, active=0)


def stopped(pid, owner, gib=30, active=0):
    return Held(pid, owner, gib, active, STOPPED)


def always(*gpus):
    return [lambda minute: list(gpus)]


def with_gaps(minute):
    if not (20 <= minute < 23 or 50 <= minute < 90):
        return [Gpu([], [given(ANN)]), Gpu([stopped(1, BO)], [given(BO)])]


def unreadable(minute):
    return [Gpu([], None if 30 <= minute < 50 else [given(ANN)])]


def left_behind(next_job):
    def node(minute):
        if minute < 30:
            return [Gpu([Held(1, ANN)], [given(ANN, account="physics")])]
        return [Gpu([Held(1, ANN, facts=ENDED if minute >= 35 else {})], next_job)]

    return [node]


def stalls(allocations):
    def node(minute):
        loads = [TRANSFORMER] * 3 if minute < 40 else [WAITING_KERNEL, WAITING_KERNEL, ASLEEP]
        return [rank(pid, ANN, load, given=allocations) for pid, load in enumerate(loads, 1)]

    return [node]


def mig(held, allocations, gib):
    return Gpu(held, allocations, mig_of=0, gib=gib)


# The nodes, and the GPU-minutes by user and state.
CASES = {
    "one-of-four": (
        always(Gpu([Held(1, ANN)], [given(ANN)]), *[Gpu([], [given(ANN)])] * 3),
        {("ann", "unused"): 360},
    ),
    "side-context": (
        always(Gpu([Held(1, ANN)], [given(ANN)]), Gpu([Held(1, ANN, 0.5, 0)], [given(ANN)])),
        {("ann", "unused"): 117},  # once it has worked for some three minutes
    ),
    "idle": (always(Gpu([Held(1, ANN, active=0)], [given(ANN)])), {("ann", "idle"): 60}),
    "idle-workers-of-a-busy-job": (
        always(
            Gpu([Held(1, ANN), Held(2, ANN, 1, 0)], [given(ANN)]),
            Gpu([Held(3, BO), Held(4, BO, 1, 0)]),
        ),
        {},
    ),
    "two-states-on-a-gpu": (
        always(Gpu([stopped(1, ANN), Held(2, ANN, 1, 0, ENDED)], [given(ANN)])),
        {("ann", "stopped"): 120},
    ),
    "a-batch-job-in-a-pod": (
        always(Gpu([stopped(1, ANN | POD)], [given(POD | {"user": "ann"})])),
        {("ann", "stopped"): 120},
    ),
    "gaps": ([with_gaps], {("ann", "unused"): 77, ("bo", "stopped"): 77}),
    "unreadable": ([unreadable], {("ann", "unused"): 100}),
    "time-sliced": (
        always(Gpu([Held(1, ANN), stopped(2, BO)], [given(it, 0.25) for it in (ANN, BO, CY)])),
        {("bo", "stopped"): 30, ("cy", "unused"): 30},
    ),
    "mig": (
        always(
            mig([Held(1, ANN, 5, None)], [given(ANN, 3 / 7)], 40),
            mig([stopped(2, BO, 5, None)], [given(BO, 3 / 7)], 30),
            mig([], [given(CY, 1 / 7)], 10),
        ),
        {("bo", "stopped"): 120 * 3 / 7, ("cy", "unused"): 120 / 7},
    ),
    "orphan-on-a-free-gpu": (left_behind([]), {("ann", "orphaned"): 85}),
    "orphan-on-the-next-jobs-gpu": (left_behind([given(BO)]), {("bo", "unused"): 90}),
    "stalled": (stalls([given(ANN, account="physics")]), {("ann", "stalled"): 3 * 70}),
    "stalled-without-allocations": (stalls(None), {("ann", "stalled"): 3 * 70}),
    "shared-without-allocations": (
        always(Gpu([Held(1, ANN, 30), stopped(2, BO, 10), Held(3, CY, 40, 0)])),
        {("bo", "stopped"): 15, ("cy", "idle"): 30},
    ),
    "mig-without-allocations": (
        always(mig([stopped(1, ANN, 5, None)], None, 20), mig([], None, 60)),
        {("ann", "stopped"): 30},
    ),
    "a-desktop": (always(Gpu([XORG]), Gpu([XORG, stopped(1, ANN)])), {("ann", "stopped"): 120}),
}


def muddle(seed):
    """One card, on which three jobs and a stranger change what they do every 20 minutes."""

    def node(minute):
        draw = random.Random(f"{seed} {minute // 20}")
        held = [
            Held(pid, owner, draw.randint(1, 9), draw.choice([0, 0, 0, 60, None]), facts)
            for pid, owner in enumerate([ANN, ANN, BO, BO, CY, {"user": "di"}], 1)
            for facts in [draw.choice([{}, STOPPED, STOPPED, ENDED])]
            if draw.random() < 0.6
        ]
        owners = draw.sample([ANN, BO, CY], draw.randint(0, 3))
        allocations = draw.choice([None, [given(owner, 1 / len(owners)) for owner in owners]])
        return [Gpu(held, allocations, draw.choice([TRANSFORMER, WAITING_KERNEL]))]

    return node


@pytest.fixture(scope="module")
def played():
    cases = {name: nodes for name, (nodes, _) in CASES.items()}
    cases["muddle"] = [muddle(seed) for seed in range(12)]
    return Played(cases, MINUTES - 1)


@pytest.mark.parametrize("case", CASES)
def test_the_gpu_minutes_are_the_true_ones(played, case):
    found = played.total(case, "owner:gpumem_gpus:by_state", "user", "state")
    assert found == pytest.approx(CASES[case][1])


def test_no_card_ever_counts_for_more_than_one(played):
    sums = {}
    for minute, labels, value in played.samples("owner:gpumem_gpus:by_state", cluster="muddle"):
        sums[minute, labels["instance"]] = sums.get((minute, labels["instance"]), 0) + value
    assert max(sums.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("case", "state", "gpu_minutes"),
    [("orphan-on-a-free-gpu", "orphaned", 85), ("stalled", "stalled", 210)],
)
def test_gpus_and_bytes_are_charged_to_the_jobs_account(played, case, state, gpu_minutes):
    gpus, held = (
        played.total(case, f"owner:gpumem_{what}:by_state", "account", "state")
        for what in ("gpus", "wasted_bytes")
    )
    assert gpus == {("physics", state): gpu_minutes}
    assert held == {("physics", state): gpu_minutes * 30 * GIB}
