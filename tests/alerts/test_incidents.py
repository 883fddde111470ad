"""The demo's incidents, each on a node of its own, through real Prometheus and Alertmanager."""

import re
import sys
import time
import urllib.request
from contextlib import ExitStack

import pytest

from tests.support.stack import stack
from tests.support.tools import eventually, free_port, running

pytestmark = pytest.mark.long

SPEED = 100
MINUTES = 165
PAGE, TICKET = "gpumem-page", "gpumem-ticket"
# Each notification: receiver, alert, and the GPU and PID of each alert in it.
EXPECTED = {
    "inference-leak": [
        (PAGE, "GPUMemoryLeak", [("0", "11001"), ("0", "11002")]),
        (PAGE, "HostMemoryLeak", [("", "11003")]),
        # Nobody acted on the pages.
        (TICKET, "GPUOutOfMemory", [("", "11003")]),
        (TICKET, "GPUOutOfMemory", [("0", "11001"), ("0", "11002")]),
    ],
    "illegal-access": [(TICKET, "GPUXidApplicationFault", [("2", "")])],
    "stopped-holder": [(TICKET, "GPUStoppedHolder", [("3", "33001")])],
    "pool-plateau": [],
    "refit-ratchet": [
        (PAGE, "GPUMemoryLeak", [("5", "55001")]),
        (TICKET, "GPUIdleHolder", [("5", "55001")]),
    ],
    "dead-owner": [(TICKET, "GPUOrphanedProcess", [("6", "66001")])],
}
# The leaking service starts again, and its early pages come at about the end of the test.
NEXT_RUN = {"11011", "11012", "11013"}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    nodes = {name: f"127.0.0.1:{free_port()}" for name in EXPECTED}
    with stack(nodes, tmp_path_factory.mktemp("stack"), SPEED) as servers, ExitStack() as demos:
        for name, address in nodes.items():
            options = [f"--web.listen-address={address}", f"--speed={SPEED}", f"--incident={name}"]
            demos.enter_context(
                running([sys.executable, "-m", "gpumem_exporter", "demo", *options])
            )
        eventually(lambda: len(servers.query("up == 1")) == len(nodes), timeout=120)
        time.sleep(MINUTES * 60 / SPEED)
        servers.wait_for("GPUIdleHolder", minutes=20)
        yield servers


def annotations(played, node, alertname):
    """The text of the first such alert: of the first about a GPU, if there is one."""
    alerts = [
        alert
        for alert in played.notified()
        if (alert["labels"]["node"], alert["labels"]["alertname"]) == (node, alertname)
    ]
    first = min(alerts, key=lambda alert: "gpu" not in alert["labels"])
    return " ".join(first["annotations"].values())


@pytest.mark.parametrize("incident", EXPECTED)
def test_it_gives_exactly_its_notifications(played, incident):
    found = []
    for notification in played.notifications:
        labels = [alert["labels"] for alert in notification["alerts"]]
        if notification["status"] == "firing" and labels[0]["node"] == incident:
            where = sorted((each.get("gpu", ""), each.get("pid", "")) for each in labels)
            if NEXT_RUN.isdisjoint(pid for _, pid in where):
                found.append((notification["receiver"], labels[0]["alertname"], where))
    assert sorted(found) == EXPECTED[incident]


@pytest.mark.parametrize(
    ("incident", "alertname", "facts"),
    [
        (
            "inference-leak",
            "GPUMemoryLeak",
            ["GPU 0", "api.py:88", "demo-serving", "-n serving delete pod"],
        ),
        ("inference-leak", "GPUOutOfMemory", [") ran out of memory", "leaked", "api.py:88"]),
        ("illegal-access", "GPUXidApplicationFault", ["Xid 31", "22002", "demo-training", "8100"]),
        ("stopped-holder", "GPUStoppedHolder", ["33001", "demo-research", "24.49GiB"]),
        ("stopped-holder", "GPUStoppedHolder", ["1h 12m ago"]),  # five days, at this speed
        ("refit-ratchet", "GPUIdleHolder", ["55001", "demo-notebook", "notebooks/boosted-trees"]),
        ("dead-owner", "GPUOrphanedProcess", ["`kill 66002 66003`"]),
    ],
)
def test_the_notification_names_the_facts(played, incident, alertname, facts):
    text = annotations(played, incident, alertname)
    assert [fact for fact in [f" {incident}", *facts] if fact not in text] == []


@pytest.mark.parametrize(
    ("alertname", "mib_a_minute", "full_at_gib"),
    [("GPUMemoryLeak", 151, 39.5), ("HostMemoryLeak", 126, 32)],
)
def test_a_page_gives_size_rate_and_time_left(played, alertname, mib_a_minute, full_at_gib):
    text = annotations(played, "inference-leak", alertname)
    rate = float(re.search(r"([\d.]+)GiB an hour", text)[1]) / SPEED
    assert rate == pytest.approx(mib_a_minute * 60 / 1024, rel=0.25)
    held = float(re.search(r"holds ([\d.]+)GiB", text)[1])
    minutes, seconds = re.search(r"out of memory in (?:(\d+)m|([\d.]+)s)", text).groups(0)
    left = (60 * int(minutes) + float(seconds)) * SPEED / 60
    assert 30 < left <= 105
    assert held + left * mib_a_minute / 1024 == pytest.approx(full_at_gib, abs=2)


def test_the_pool_grew_then_levelled_off_and_healthy_jobs_are_steady(played):
    verdicts = 'holder:gpumem_verdict:code{instance="pool-plateau", kind="gpu"}'
    highest, latest = (
        {labels["command"]: value for labels, value in played.query(f"{over}({verdicts}[4h])")}
        for over in ("max_over_time", "last_over_time")
    )
    assert highest == {"solver": 1}
    assert latest["solver"] == 1


def test_no_rule_failed_and_no_template_broke(played):
    with urllib.request.urlopen(f"http://{played.prometheus}/metrics") as response:
        metrics = response.read().decode()
    failures = r"^prometheus_(?:rule_evaluation|template_text_expansion)_failures_total\S* (.*)"
    assert set(re.findall(failures, metrics, re.M)) == {"0"}
