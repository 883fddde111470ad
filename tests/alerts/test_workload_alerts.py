"""When a finding's alert begins and ends, and what it carries."""

import pytest

from tests.alerts.findings import GIB, GPU, HOUR, PROCESS, TEXT, Node, between, evaluate
from tests.alerts.promtool import groups, spell

MINUTES = 80
TEAM = {"job_id": "77", "job_name": "llm", "account": "physics", "partition": "a100", "team": "x"}
JOB = {"user": "ann"} | TEAM


def with_new_advice(node):
    """The advice changes at minute 20, in a store that keeps the old series for a while."""
    node.leak(HOUR)
    holder = PROCESS | node.team | TEXT | {"kind": "gpu"}
    node.add("leak_time_left_seconds", between(0, 25, HOUR), **holder)
    return node.add("leak_time_left_seconds", between(20, 99, HOUR), **holder | {"_action": "New."})


def small_workers(node, *sizes):
    for pid, size in enumerate(sizes):
        node.holder("idle", size * GIB, pid=str(pid))
    return node


def without_its_shell(name, abandoned=None, **labels):
    node = Node(name).holder("orphaned", GIB, reason="parent_died", **labels)
    return node.add("process_abandoned", abandoned, **PROCESS)


def split():
    node = Node("split").add("node_memory_held_bytes", 63).add("node_memory_free_bytes", 64)
    for power, state in enumerate(("idle", "stopped", "orphaned", "barely_used", "unknown"), 1):
        node.holder(state, 2**power, pid=state)
    return node.add("node_memory_unattributed_bytes", 128)


def of_a_team():
    def node(name):
        return Node(f"team-{name}", **TEAM)

    text = {"_subject": "Job 77 of ann: train.py (PID 7) is leaking", "_detail": "At a:1."}
    death = PROCESS | JOB | {"certain": "true", "why": "It leaked.", "advice": "Fix it."}
    xid = GPU | JOB | {"xid": "31", "_class": "application", "_detail": "PID 7 was there."}
    return [
        *(
            node(kind + pace).leak(HOUR, pace, kind, **text)
            for kind in ("gpu", "host", "workers")
            for pace in ("fast", "slow")
        ),
        *(
            node(state).holder(state, 3 * GIB)
            for state in ("idle", "stopped", "outside", "orphaned")
        ),
        small_workers(node("workers"), 1.5, 1.5),
        node("headroom").headroom(0.01),
        node("unattributed").unattributed(2 * GIB),
        node("unused").unused(3 * HOUR),
        node("stalled").spinning(0.2),
        node("died").add("out_of_memory_timestamp_seconds", 0, **death),
        node("xid").add("finding_xid_timestamp_seconds", 0, **xid),
    ]


# Each node, and the first and last minute of each of its alerts.
CASES = [
    (Node("ends").leak(between(0, 20, HOUR)), {"GPUMemoryLeak": (2, 19)}),
    (Node("ended", away=[30, 31]).leak(between(0, 20, HOUR)), {"GPUMemoryLeak": (2, 19)}),
    (Node("away", away=range(20, 29)).leak(HOUR), {"GPUMemoryLeak": (2, MINUTES)}),
    (
        Node("gone", away=range(10, 99)).leak(HOUR),
        {"GPUMemoryLeak": (2, 69), "GPUMemExporterDown": (20, MINUTES)},
    ),
    (
        Node("driver-away")
        .leak(lambda minute: None if 20 <= minute < 25 else HOUR)
        .add("up", lambda minute: not 20 <= minute < 25),
        {"GPUMemoryLeak": (2, MINUTES)},
    ),
    (
        Node("no-gpu").leak(between(0, 20, 60), kind="host").add("up", 0),
        {"HostMemoryLeak": (2, 19)},
    ),
    (with_new_advice(Node("new-advice")), {"GPUMemoryLeak": (2, MINUTES)}),
    (Node("full").leak(0), {"GPUMemoryLeak": (2, MINUTES)}),
    (Node("idle", away=[5, 30, 31]).holder("idle", 3 * GIB), {"GPUIdleHolder": (10, MINUTES)}),
    (Node("stopped").holder("stopped", between(0, 30, GIB)), {"GPUStoppedHolder": (15, 29)}),
    (Node("paused").holder("stopped", between(0, 14, GIB)), {}),
    (Node("barely-used").holder("barely_used", 9 * GIB).holder("unknown", 9 * GIB, "8"), {}),
    (small_workers(Node("small"), 1.1, 1.1), {"GPUIdleJob": (10, MINUTES)}),
    (small_workers(Node("too-small"), 0.9, 0.9), {}),
    (small_workers(Node("small-and-large"), 1.1, 1.1, 3), {"GPUIdleHolder": (10, MINUTES)}),
    (small_workers(Node("exempt", gpumem_idle="Allowed"), 1.1, 1.1, 3), {}),
    (without_its_shell("forgotten"), {"GPUOrphanedProcess": (10, MINUTES)}),
    (without_its_shell("daemon", gpumem_idle="allowed"), {}),
    (without_its_shell("left", 1, gpumem_idle="allowed"), {"GPUOrphanedProcess": (10, MINUTES)}),
    (Node("brief").unattributed(between(0, 25, 2 * GIB)), {}),
]


@pytest.fixture(scope="module")
def played():
    nodes = [*(node for node, _ in CASES), split(), *of_a_team()]
    for node in nodes:
        figures = {"gpu_uuid": "GPU-0", "pid": "7", "kind": "gpu", "user": "ann", "job_id": "77"}
        if node.name == "team-gpufast":
            node.add("leak_figure_bytes", 40 * GIB, **figures, figure="held")
            node.add("leak_figure_bytes", 18 * GIB, **figures, figure="hourly")
    names = {rule["alert"] for g in groups("workloads") for rule in g["rules"] if "alert" in rule}
    texts = [(name, 25) for name in names] + [("GPUMemoryUnattributed", 30)]
    kept = "instance:gpumem_memory_bytes:by_state|owner:gpumem_idle_bytes:sum"
    return evaluate(nodes, MINUTES, kept=kept, texts=texts)


@pytest.mark.parametrize(("node", "expected"), CASES, ids=[node.name for node, _ in CASES])
def test_an_alert_lasts_as_long_as_its_finding(played, node, expected):
    fired = played.fired(instance=node.name)
    assert {name: spell(minutes) for name, minutes in fired.items()} == expected


def test_new_advice_is_not_a_new_alert(played):
    alerts = played.samples("ALERTS", instance="new-advice")
    assert len({tuple(labels.items()) for _, labels, _ in alerts}) == 1
    assert played.annotations("GPUMemoryLeak", 25, instance="new-advice")[0]["action"] == "New."


def test_every_alert_about_a_workload_has_its_owners_labels_and_no_text_label(played):
    names = {rule["alert"] for g in groups("workloads") for rule in g["rules"] if "alert" in rule}
    assert played.fired(**JOB).keys() == names
    labels = {label for _, labels, _ in played.samples("ALERTS") for label in labels}
    assert [label for label in labels if label.startswith("_")] == []


def test_a_nodes_split_counts_each_byte_once(played):
    states = played.samples("instance:gpumem_memory_bytes:by_state", instance="split")
    assert {labels["state"]: value for _, labels, value in states} == {
        **{"active": 1, "idle": 2, "stopped": 4, "orphaned": 8, "barely_used": 16, "unknown": 32},
        **{"free": 64, "unattributed": 128},
    }
    assert played.samples("owner:gpumem_idle_bytes:sum", instance="split")[0][2] == 14


def test_the_text_of_a_page(played):
    assert played.annotations("GPUMemoryLeak", 25, instance="team-gpufast") == [
        {
            "summary": "Job 77 of ann: train.py (PID 7) is leaking on team-gpufast GPU 0: "
            "out of memory in 1h 0m",
            "description": "As of 00:25 UTC, it holds 40GiB and grows by 18GiB an hour. At a:1.",
            "owner": "user ann, job 77 (llm), account physics",
            "action": "Run `kill 7` on team-gpufast.",
            "dashboard": "d/gpumem-process?var-instance=team-gpufast&var-pid=7",
            "runbook": "runbooks.md#gpumemoryleak",
        }
    ]


def test_a_page_gives_no_figure_as_current_that_is_not(played):
    (full,) = played.annotations("GPUMemoryLeak", 25, instance="full")
    assert full["summary"].endswith("out of memory now")
    (away,) = played.annotations("GPUMemoryLeak", 25, instance="away")
    assert "does not answer" in away["description"]


def test_the_text_of_a_ticket(played):
    (said,) = played.annotations("GPUIdleHolder", 25, instance="idle")
    assert said["summary"] == "User ann: train.py (PID 7) is idle and holds 3GiB on idle GPU 0"
    (said,) = played.annotations("GPUIdleJob", 25, instance="small")
    assert said["summary"] == "User ann: small idle processes hold 2.2GiB together on small"
