"""The alerts about the GPU, the driver and the exporter itself."""

import pytest

from tests.alerts.findings import GPU, Node, between, evaluate
from tests.alerts.promtool import Evaluated, groups, spell

MINUTES = 75


def xid(name, number, kind):
    labels = GPU | {"xid": number, "_class": kind, "_detail": "PID 7 was there."}
    return Node(name).add("finding_xid_timestamp_seconds", between(5, 8, 290), **labels)


def device(name, is_up):
    return Node(name).add("device_up", is_up, **GPU)


def no_driver(name, *reasons, **options):
    """The reasons take turns, five minutes each."""
    node = Node(name, **options).add("up", 0)
    for turn, reason in enumerate(reasons):

        def value(minute, turn=turn):
            return 1 if minute // 5 % len(reasons) == turn else None

        node.add("driver_failure_info", value, reason=reason)
    return node


def source(name, which, success=0):
    return Node(name).add("source_success", success, source=which)


LOST = GPU | {"_xids": "79", "_detail": "PID 7 was there."}
BACKING_OFF = [minute for minute in range(MINUTES) if minute % 8 > 1]  # a kubelet restarts its pod
# Each node, and the first and last minute of each of its alerts.
CASES = [
    (xid("application", "31", "application"), {"GPUXidApplicationFault": (5, 34)}),
    (xid("hardware", "48", "hardware"), {"GPUXidHardwareFault": (5, 64)}),
    (xid("other", "109", "other"), {"GPUXidOther": (5, 34)}),
    (
        device("lost", lambda minute: minute < 5).add(
            "finding_lost_timestamp_seconds", between(5, 99, 300), **LOST
        ),
        {"GPULost": (8, MINUTES)},
    ),
    (device("lost-unexplained", lambda minute: minute < 5), {"GPULost": (8, MINUTES)}),
    (device("one-odd-reading", lambda minute: minute != 5), {}),
    (device("seen-once", between(5, 6, 0)), {}),
    (no_driver("no-driver", "timeout", "crashed"), {"GPUDriverUnreachable": (10, MINUTES)}),
    (
        no_driver("restarts", "no_library", away=BACKING_OFF),
        {"GPUDriverUnreachable": (10, MINUTES)},
    ),
    (no_driver("released", "released"), {}),
    (Node("down", away=range(1, 99)), {"GPUMemExporterDown": (11, MINUTES)}),
    (Node("old").add("findings_version", None), {"GPUMemExporterOutdated": (5, MINUTES)}),
    (
        source("blind", "driver_processes").add("finding_blind_devices", 2),
        {"GPUMemExporterBlind": (15, MINUTES)},
    ),
    (source("unlisted", "driver_processes"), {"GPUMemExporterBlind": (15, MINUTES)}),
    (source("wsl", "process_memory"), {"GPUMemExporterBlind": (15, MINUTES)}),
    (source("unreadable", "allocations"), {"GPUAllocationsUnreadable": (25, MINUTES)}),
    (source("kubelet-restarts", "allocations", lambda minute: minute % 21 == 0), {}),
    (source("another-source", "users"), {}),
]


@pytest.fixture(scope="module")
def played():
    nodes = [node for node, _ in CASES]
    who = {"who_command": "kubectl exec x -- gpumem-exporter who"}
    next(node for node in nodes if node.name == "restarts").add("who_info", **who)
    texts = [(name, 25) for _, expected in CASES for name in expected]
    return evaluate(nodes, MINUTES, kept="instance:gpumem_watched:info", texts=sorted(set(texts)))


@pytest.mark.parametrize(("node", "expected"), CASES, ids=[node.name for node, _ in CASES])
def test_each_fault_is_one_alert(played, node, expected):
    fired = played.fired(instance=node.name)
    assert {name: spell(minutes) for name, minutes in fired.items()} == expected
    identities = {str(labels) for _, labels, _ in played.samples("ALERTS", instance=node.name)}
    assert len(identities) == len(expected)


def test_a_lost_gpus_page_names_its_xid_and_who_was_there(played):
    (said,) = played.annotations("GPULost", 25, instance="lost")
    assert said["summary"] == "GPU 0 of lost is lost after Xid 79"
    assert LOST["_detail"] in said["description"]


def test_who_is_run_through_kubectl_where_the_exporter_is_in_a_pod(played):
    host, pod = played.annotations("GPUDriverUnreachable", 25)
    assert "`gpumem-exporter who` on no-driver" in host["action"]
    assert "`kubectl exec x -- gpumem-exporter who`" in pod["action"]
    assert "no_library" in pod["description"]


def test_a_node_that_can_report_no_finding_is_not_called_watched(played):
    samples = played.samples("instance:gpumem_watched:info")
    watched = {labels["instance"] for minute, labels, _ in samples if minute == MINUTES}
    assert "another-source" in watched
    assert watched.isdisjoint({"no-driver", "down", "old", "blind", "wsl"})


def test_only_our_targets_are_reported_down():
    series = {
        'up{job="pods", instance="a"}': "1 0x12",
        'gpumem_up{job="pods", instance="a"}': "1 stale",
        'up{job="pods", instance="not-ours"}': "1 0x12",
        'up{job="node", instance="a"}': "1 0x12",
        'up{job="monitoring/gpumem-exporter", instance="never-up"}': "0x12",
    }
    rows = [{"series": name, "values": values} for name, values in series.items()]
    fired = Evaluated(rows, 12, groups("health")).fired(("job", "instance"))
    assert set(fired) == {("pods", "a"), ("monitoring/gpumem-exporter", "never-up")}
