"""The tickets about GPUs that are given and not used, or used and not given."""

import pytest

from tests.alerts.cluster import ASLEEP, Gpu, Held, Played, given
from tests.alerts.promtool import groups, spell

pytestmark = pytest.mark.long

MINUTES = 200
JOB = {"user": "ann", "job_id": "4411"}
NOTEBOOK = {"namespace": "hub", "pod": "jupyter-bo"}
XORG = Held(9, {"user": "root", "command": "Xorg"}, gib=0.004, active=0.001)


def gpu(*held, owner=JOB, gpus=1, **more):
    return Gpu(list(held), [given(owner, gpus)], load=None, **more)


def one_of(count, *others, owner=JOB):
    """It works on the first GPU. The others hold these."""
    gpus = [gpu(Held(1, owner), owner=owner), *[gpu(*others, owner=owner)] * (count - 1)]
    return lambda minute: gpus


def unused(count, owner=JOB):
    return lambda minute: [gpu(owner=owner)] * count


def between(start, end, during, otherwise):
    return lambda minute: (during if start <= minute < end else otherwise)(minute)


def worker(name):
    return {"namespace": "ml", "pod": name, "workload": "llm"}


def time_sliced(minute):
    busy = NOTEBOOK | {"pod": "jupyter-cy"}
    return [Gpu([Held(1, busy)], [given(busy, 0.5), given(NOTEBOOK, 0.5)])]


ALLOWED = NOTEBOOK | {"extra": (("gpumem_idle", "allowed"),)}
SERVER = {"user": "ann", "job_id": "5", "command": "nvidia-cuda-mps"}
BOTH_WORK = one_of(2, Held(2, JOB))
# The nodes, and how the summary begins.
TICKETS = {
    "one-of-eight": ([one_of(8)], "Job 4411 of ann has used 1 of its 8 GPUs on n0 for 3h 1m"),
    "jax": ([one_of(4, Held(1, JOB, 0.5, 0.001))], "Job 4411 of ann has used 1 of its 4 GPUs"),
    "tensorflow": ([one_of(2, Held(1, JOB, 78, 0))], "Job 4411 of ann has used 1 of its 2 GPUs"),
    "a-desktop": ([one_of(2, XORG)], "Job 4411 of ann has used 1 of its 2 GPUs"),
    "three-nodes": (
        [BOTH_WORK, one_of(2), unused(2)],
        "Job 4411 of ann has used 3 of its 6 GPUs on 3 nodes for 3h 1m",
    ),
    "pods": (
        [one_of(2, owner=worker("a")), unused(2, worker("b"))],
        "Workload ml/llm has used 1 of its 4 GPUs on 2 nodes",
    ),
    "time-sliced": ([time_sliced], "Pod hub/jupyter-bo has not used its GPU on n0 for 3h 1m"),
    "mig": (
        [lambda minute: [gpu(Held(1, JOB, 5, None), mig_of=0), gpu(mig_of=0)]],
        "Job 4411 of ann has used 1 of its 2 GPUs",
    ),
    "a-gap": (
        [between(60, 100, lambda minute: None, one_of(2))],
        "Job 4411 of ann has used 1 of its 2 GPUs on n0 for 3h 1m",
    ),
    "its-user-is-named-late": (
        [between(0, 60, unused(1, NOTEBOOK), unused(1, NOTEBOOK | {"user": "bo"}))],
        "Pod hub/jupyter-bo of bo has not used its GPU on n0 for 3h 1m",
    ),
    "a-node-is-away": (
        [one_of(2), between(170, 190, lambda minute: None, BOTH_WORK)],
        "Job 4411 of ann has used 3 of its 4 GPUs on 2 nodes",
    ),
    "a-restart": ([between(150, 155, lambda minute: None, one_of(2))], "Job 4411 of ann"),
    "a-name-with-quotes": (
        [one_of(2, owner=JOB | {"user": 'a"\\{{.}}'})],
        'Job 4411 of a"\\{{.}} ',
    ),
}
NO_TICKET = {
    "all-work": [BOTH_WORK],
    "data-staging": [between(0, 110, unused(2), BOTH_WORK)],
    "used-now-and-then": [between(100, 102, BOTH_WORK, one_of(2))],
    "requeued": [between(100, 102, lambda minute: [Gpu(given=[])] * 2, one_of(2))],
    "light-work": [one_of(2, Held(2, JOB, active=0.001))],
    "mps": [one_of(2, Held(2, JOB, active=None))],
    "in-a-container-of-its-own": [one_of(2, Held(2, {"user": "root"}))],
    "a-batch-job-in-a-pod": [lambda minute: [gpu(Held(1, NOTEBOOK | JOB), owner=NOTEBOOK)]],
    "blind": [lambda minute: [gpu(blind=True)]],
    "allocations-unknown": [lambda minute: [Gpu(load=ASLEEP)]],
    "exempt-pod": [unused(1, ALLOWED)],
    "exempt-process": [lambda minute: [gpu(Held(1, SERVER | JOB)), gpu()]],
}
OTHER = JOB | {"user": "bo", "job_id": "9"}
OTHERS = {
    "idle-notebook": [lambda minute: [gpu(Held(1, NOTEBOOK, 30, 0), owner=NOTEBOOK)]],
    "idle-context": [lambda minute: [gpu(Held(1, NOTEBOOK, 0.5, 0), owner=NOTEBOOK)]],
    "ends": [between(0, 150, one_of(2), lambda minute: [Gpu(given=[])] * 2)],
    "outside": [lambda minute: [gpu(Held(1, JOB), Held(2, OTHER, 0.5, outside=True))]],
    "outside-with-nothing": [lambda minute: [gpu(Held(1, JOB), Held(2, OTHER, 0, outside=True))]],
}


@pytest.fixture(scope="module")
def played():
    cases = NO_TICKET | OTHERS | {name: nodes for name, (nodes, _) in TICKETS.items()}
    texts = [("GPUOutsideAllocation", 10), ("GPUAllocatedUnused", 181)]
    return Played(cases, MINUTES, texts)


@pytest.mark.parametrize("case", TICKETS)
def test_unused_gpus_raise_one_ticket_after_two_hours(played, case):
    assert list(played.alerts(case)) == ["GPUAllocatedUnused"]
    first, last = spell(played.alerts(case)["GPUAllocatedUnused"])
    assert 120 <= first <= 130
    assert last == MINUTES
    (summary,) = {
        each["summary"] for each in played.annotations("GPUAllocatedUnused", 181, cluster=case)
    }
    assert summary.startswith(TICKETS[case][1])


@pytest.mark.parametrize("case", NO_TICKET)
def test_start_up_and_the_unknown_raise_none(played, case):
    assert played.alerts(case) == {}


def test_each_node_names_its_own_unused_gpus(played):
    said = played.annotations("GPUAllocatedUnused", 181, cluster="three-nodes")
    assert [(each["gpus"], each["description"].partition(".")[0]) for each in said] == [
        ("1", "Unused on n1: GPU 1"),
        ("2", "Unused on n2: GPU 0, GPU 1"),
    ]


def test_an_idle_gpu_gets_one_of_the_two_tickets(played):
    assert list(played.alerts("idle-notebook")) == ["GPUIdleHolder"]
    assert list(played.alerts("idle-context")) == ["GPUAllocatedUnused"]


def test_a_missed_scrape_does_not_start_the_wait_again_in_any_order_of_the_groups():
    node = between(100, 101, lambda minute: None, OTHERS["idle-context"][0])
    played = Played({"gap": [node]}, 190, rule_groups=groups()[::-1])
    assert list(played.alerts("gap")) == ["GPUAllocatedUnused"]


def test_the_ticket_ends_with_the_job(played):
    assert spell(played.alerts("ends")["GPUAllocatedUnused"])[1] == 149


def test_a_process_on_another_jobs_gpu_is_named_with_that_job(played):
    assert played.alerts("outside") == {"GPUOutsideAllocation": list(range(10, MINUTES + 1))}
    (said,) = played.annotations("GPUOutsideAllocation", 10, cluster="outside")
    assert "job 4411 of ann" in said["description"]
    assert said["owner"] == "user bo, job 9"
    assert played.alerts("outside-with-nothing") == {}
