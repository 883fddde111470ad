"""Stalled and healthy jobs, with the utilisation and power that were measured on an H100."""

import pytest

from tests.alerts.cluster import (
    ASLEEP,
    SMALL_PROGRAMS,
    TRANSFORMER,
    WAITING_KERNEL,
    WIDE_WAITING_KERNEL,
    Gpu,
    Held,
    Load,
    Played,
    rank,
)
from tests.alerts.promtool import spell

pytestmark = pytest.mark.long

MINUTES, ONSET = 150, 40
JOB = {"user": "ann", "job_id": "77"}
BARE = {"user": "ann"}


def pod(name, workload="llm"):
    return {"user": "1000", "namespace": "ml", "pod": name, "workload": workload}


def node(*phases, owner=JOB, **more):
    """Each phase is its first minute, then the load of each rank's GPU, or None for no scrape."""

    def at(minute):
        loads = [loads for start, *loads in phases if start <= minute][-1]
        if loads != [None]:
            return [rank(pid, owner, load, **more) for pid, load in enumerate(loads, 1)]

    return at


def falls(*loads, then=(), **more):
    return node((0, *[TRANSFORMER] * len(loads)), (ONSET, *loads), *then, **more)


def after_another_job(minute):
    if minute < ONSET:
        return [rank(1, JOB, TRANSFORMER)]
    return [rank(2, JOB | {"job_id": "78"}, WAITING_KERNEL)]


def two_jobs_on_a_gpu(minute):
    held = [Held(1, JOB), Held(2, JOB | {"job_id": "78"})]
    return [Gpu(held, load=TRANSFORMER if minute < ONSET else WAITING_KERNEL)]


def beside_a_graph(*held):
    return lambda minute: [
        rank(1, JOB, SMALL_PROGRAMS["graph-of-tiny-kernels"]),
        Gpu(list(held), load=ASLEEP),
    ]


HEALTHY = {
    **{f"{name}-alone": [node((0, load))] for name, load in SMALL_PROGRAMS.items()},
    **{f"{name}-on-two": [node((0, load, load))] for name, load in SMALL_PROGRAMS.items()},
    **{f"{name}-after-training": [falls(load, load)] for name, load in SMALL_PROGRAMS.items()},
    "transformer": [node((0, TRANSFORMER, TRANSFORMER))],
    "one-long-small-kernel": [node((0, WAITING_KERNEL))],
    "rank-0-evaluates": [falls(TRANSFORMER, WAITING_KERNEL, WAITING_KERNEL)],
    "rank-0-evaluates-elsewhere": [falls(TRANSFORMER), falls(WAITING_KERNEL, WAITING_KERNEL)],
    "a-checkpoint": [falls(ASLEEP, WAITING_KERNEL, then=[(ONSET + 18, *[TRANSFORMER] * 2)])],
    "memory-bound-phase": [falls(Load((100, 100), 60, 200), Load((100, 100), 60, 200))],
    "after-another-job": [after_another_job],
    "two-jobs-on-a-gpu": [two_jobs_on_a_gpu],
    "its-own-side-context": [beside_a_graph(Held(1, JOB, active=0))],
    "a-small-helper": [beside_a_graph(Held(2, JOB, gib=0.5, active=0))],
    "a-rank-that-loads-data": [beside_a_graph(Held(2, JOB, active=0.001))],
    "exempt": [falls(WAITING_KERNEL, owner=pod("a") | {"extra": (("gpumem_idle", "allowed"),)})],
}
V100 = {"limit_watts": 250}
CERTAIN = {
    "one-block": [falls(WAITING_KERNEL)],
    "32-blocks": [falls(WIDE_WAITING_KERNEL, owner=BARE)],
    "pods": [falls(*[Load((100, 100), 0, 100)] * 2, owner=pod(name)) for name in "ab"],
    "v100": [node((0, Load((90, 99), 30, 200)), (ONSET, Load((100, 100), 0, 47)), **V100)],
    "one-waits": [falls(WAITING_KERNEL, WAITING_KERNEL, ASLEEP)],
    "one-waits-elsewhere": [falls(WAITING_KERNEL, WAITING_KERNEL), falls(ASLEEP)],
    "a-pod-label-named-role": [
        falls(WAITING_KERNEL, ASLEEP, owner=pod("a") | {"extra": (("role", "worker"),)})
    ],
    "exporter-restarts-at-once": [
        falls(WAITING_KERNEL, then=[(ONSET + 2, None), (ONSET + 3, WAITING_KERNEL)])
    ],
    "exporter-restarts": [falls(WAITING_KERNEL, then=[(90, None), (93, WAITING_KERNEL)])],
}
# The nodes, and the minute by which the ticket must come.
UNCERTAIN = {
    "no-past": ([node((0, *[Load((100, 100), 0, 100)] * 2), owner=BARE)], 75),
    "no-past-and-one-waits": ([node((0, *[WAITING_KERNEL] * 3, ASLEEP))], 25),
    "one-replica": (
        [falls(WAITING_KERNEL, owner=pod("a")), falls(TRANSFORMER, owner=pod("b"))],
        ONSET + 75,
    ),
}
OTHERS = {
    "recovers": [falls(WAITING_KERNEL, then=[(100, TRANSFORMER)])],
    "long-gap": [falls(WAITING_KERNEL, then=[(70, None), (110, WAITING_KERNEL)])],
}


@pytest.fixture(scope="module")
def played():
    cases = HEALTHY | CERTAIN | OTHERS | {name: nodes for name, (nodes, _) in UNCERTAIN.items()}
    texts = [("GPUJobStalled", minute) for minute in (135, MINUTES)]
    return Played(cases, MINUTES, texts)


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_job_is_never_called_stalled(played, case):
    assert "GPUJobStalled" not in played.alerts(case)
    if case not in ("exempt", "a-checkpoint"):  # those two count as waste, with no ticket
        assert played.samples("process:gpumem_stalled:seen", cluster=case) == []


@pytest.mark.parametrize("case", CERTAIN)
def test_a_trainer_that_falls_into_a_waiting_kernel_has_one_ticket_to_the_end(played, case):
    assert list(played.alerts(case)) == ["GPUJobStalled"]
    first, last = spell(played.alerts(case)["GPUJobStalled"])
    assert ONSET + 15 < first <= ONSET + 25
    assert last == MINUTES
    for said in played.annotations("GPUJobStalled", MINUTES, cluster=case):
        assert said["summary"].endswith(" has stalled")


@pytest.mark.parametrize("case", UNCERTAIN)
def test_weaker_signs_say_less(played, case):
    assert list(played.alerts(case)) == ["GPUJobStalled"]
    first, last = spell(played.alerts(case)["GPUJobStalled"])
    assert first <= UNCERTAIN[case][1]
    assert last == MINUTES
    (said,) = played.annotations("GPUJobStalled", MINUTES, cluster=case)
    assert said["summary"].endswith(" may have stalled")
    assert "can look the same" in said["description"]


def test_every_node_of_the_job_names_the_rank_that_waits(played):
    said = played.annotations("GPUJobStalled", MINUTES, cluster="one-waits-elsewhere")
    assert [each["gpus"] for each in said] == ["2", "1"]
    for each in said:
        assert each["summary"] == "Job 77 of ann has stalled"
        assert each["description"].endswith("Look first at what does not spin: PID 1 on n1 GPU 0.")
        assert each["dashboard"] == "d/gpumem-job?var-cluster=one-waits-elsewhere&var-job_id=77"


def test_the_ticket_ends_when_the_job_goes_on(played):
    assert spell(played.alerts("recovers")["GPUJobStalled"])[1] == 99


def test_a_stall_is_as_certain_after_a_gap_that_hides_its_past(played):
    assert 135 in played.alerts("long-gap")["GPUJobStalled"]
    (said,) = played.annotations("GPUJobStalled", 135, cluster="long-gap")
    assert said["summary"] == "Job 77 of ann has stalled"


def test_a_long_spin_alone_is_not_charged_as_waste(played):
    assert played.samples("owner:gpumem_gpus:by_state", cluster="no-past") == []
