"""The shipped routes, inhibitions and templates, in real Alertmanager."""

import json
import time
import urllib.request

import pytest

from tests.support.stack import alertmanager
from tests.support.tools import HTTP, eventually

SPEED = 20
PAGES = {"GPUMemoryLeak", "GPUMemoryLeakWorkers", "HostMemoryLeak", "GPULost"}
PAGES |= {"GPUXidHardwareFault"}
HOSTILE = "<!channel> <http://127.0.0.1|x> {{ .Status }}"
ONE_CAUSE = [
    ("GPUMemoryLeak", "GPUMemoryLeakSlow"),
    ("GPUMemoryLeak", "GPUMemoryLeakWorkers"),
    ("GPUMemoryLeak", "GPUMemoryHeadroomLow"),
    ("GPUMemoryLeakWorkers", "GPUMemoryLeakWorkersSlow"),
    ("HostMemoryLeak", "HostMemoryLeakSlow"),
    ("GPUOrphanedProcess", "GPUIdleHolder"),
    ("GPUIdleHolder", "GPUIdleJob"),
    ("GPULost", "GPUXidHardwareFault"),
    ("GPUXidHardwareFault", "GPUXidApplicationFault"),
    ("GPUMemExporterDown", "GPUDriverUnreachable"),
    ("GPUMemExporterBlind", "GPUMemoryUnattributed"),
]


def alert(name, instance, text="text", **labels):
    labels = {"gpu": "0", "gpu_uuid": f"GPU-{instance}", "pid": "1", "user": instance, **labels}
    severity = "critical" if name in PAGES else "warning"
    fields = ("summary", "description", "owner", "action", "dashboard", "runbook")
    return {
        "labels": labels
        | {"alertname": name, "instance": instance, "severity": severity, "origin": "gpumem"},
        "annotations": {field: f"{field} {text}" for field in fields},
    }


def post(running, alerts):
    url = f"http://{running.alertmanager}/api/v2/alerts"
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(alerts).encode(), headers)
    HTTP.open(request).close()


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    alerts = [
        alert("GPUMemoryLeak", f"node{rank // 8}", "ranks", pid=str(rank), user="ann", job_id="7")
        for rank in range(64)
    ]
    alerts.append(alert("GPUMemoryLeak", "node0", pid="99", user="ann", job_id="8"))
    alerts.append(alert("GPUStoppedHolder", "hostile", HOSTILE))
    for cause, effect in ONE_CAUSE:
        alerts += [alert(cause, cause + effect), alert(effect, cause + effect)]
        alerts.append(alert(effect, f"elsewhere-{cause}{effect}"))
    alerts += [alert("GPUMemoryLeak", f"bare{n}", user="root") for n in range(2)]
    alerts.append(alert("GPUXidHardwareFault", "off-the-bus"))
    with alertmanager(tmp_path_factory.mktemp("routing"), SPEED) as running:
        post(running, alerts)
        time.sleep(3 * 60 / SPEED)
        post(running, [alert("GPULost", "off-the-bus")])
        eventually(lambda: len(running.notified()) >= len(alerts) - len(ONE_CAUSE), timeout=60)
        time.sleep(2)  # for any that should not come
        yield running


def test_a_job_of_64_ranks_is_one_page_and_another_job_is_another(sent):
    jobs = [each for each in sent.notifications if each["groupLabels"].get("user") == "ann"]
    assert sorted(len(each["alerts"]) for each in jobs) == [1, 64]
    (message,) = [each for each in sent.messages if "ranks" in each["title"]]
    assert "64" in message["title"]
    assert message["text"].count("action ranks") == 5
    for field in ("description", "owner", "dashboard", "runbook"):
        assert f"{field} ranks" in message["text"]


def test_one_users_leaks_on_two_bare_hosts_are_two_pages(sent):
    groups = [each["groupLabels"] for each in sent.notifications]
    assert sorted(g["instance"] for g in groups if g.get("user") == "root") == ["bare0", "bare1"]


def test_a_gpu_that_falls_off_the_bus_pages_once(sent):
    labels = [each["labels"] for each in sent.notified()]
    assert [it["alertname"] for it in labels if it["instance"] == "off-the-bus"] == ["GPULost"]


def test_only_critical_alerts_page(sent):
    routed = {(each["labels"]["severity"], each["receiver"]) for each in sent.notified()}
    assert routed == {("critical", "gpumem-page"), ("warning", "gpumem-ticket")}


@pytest.mark.parametrize(("cause", "effect"), ONE_CAUSE)
def test_one_cause_is_one_alert(sent, cause, effect):
    def names(instance):
        labels = [each["labels"] for each in sent.notified()]
        return [each["alertname"] for each in labels if each["instance"] == instance]

    assert names(cause + effect) == [cause]
    assert names(f"elsewhere-{cause}{effect}") == [effect]


def test_a_name_stays_text_in_slack(sent):
    (message,) = [each for each in sent.messages if "channel" in each["title"]]
    for part in ("title", "fallback"):
        assert "<" not in message[part]
    assert "<" not in message["text"].partition("Runbook:")[0]
    assert "&lt;!channel&gt; &lt;http://127.0.0.1|x&gt; {{ .Status }}" in message["text"]
    assert "text" not in message["mrkdwn_in"]
