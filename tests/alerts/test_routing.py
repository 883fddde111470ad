"""The shipped routes, inhibitions and templates, in real Alertmanager."""

import json
import subprocess
import time
import urllib.request

import pytest
import yaml

from tests.alerts.recipes import with_a_teams_route
from tests.support.stack import ALERTS, _server, alertmanager
from tests.support.tools import HTTP, eventually, tool

pytestmark = pytest.mark.long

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
    ("GPUOrphanedProcess", "GPUOutsideAllocation"),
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


def render(template, alerts, folder):
    (folder / "data.json").write_text(json.dumps({"status": alerts[0]["status"], "alerts": alerts}))
    command = [tool("amtool"), "template", "render", f"--template.text={template}"]
    command += [f"--template.glob={ALERTS}/alertmanager/*.tmpl", "--template.data=data.json"]
    return subprocess.check_output(command, cwd=folder, text=True)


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
    hub = {"user": "1000", "namespace": "hub"}
    alerts += [alert("GPUMemoryLeak", "shared", pod=pod, **hub) for pod in ("ann", "bo")]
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


def test_two_notebook_pods_under_one_uid_are_two_pages(sent):
    groups = [each["groupLabels"] for each in sent.notifications]
    assert sorted(g["pod"] for g in groups if g.get("namespace") == "hub") == ["ann", "bo"]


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


def test_a_job_has_one_ticket_for_one_cause_whichever_shard_sees_it(tmp_path):
    llm = {"namespace": "ml", "workload": "llm"}
    alerts = [
        alert("GPUJobStalled", "a", job_id="1"),
        alert("GPUIdleHolder", "waits", job_id="1"),
        alert("GPUJobStalled", "b", pod="llm-0", **llm),
        alert("GPUIdleHolder", "waits-too", pod="llm-1", **llm),
        alert("GPUJobStalled", "bare"),
        alert("GPUIdleHolder", "a-stranger"),
        alert("GPUIdleHolder", "idle", job_id="2"),
        alert("GPUAllocatedUnused", "unused-too", job_id="2"),
        *(alert("GPUAllocatedUnused", name, namespace="hub", pod=name, user="x") for name in "cd"),
        *(
            alert("GPUAllocatedUnused", name, namespace="ml", workload="w", pod=name)
            for name in "ef"
        ),
    ]
    for each, gpus in zip(alerts[-2:], ("7", "16"), strict=True):
        each["annotations"]["gpus"] = gpus
    with alertmanager(tmp_path, 60) as running:
        post(running, alerts)
        eventually(lambda: len(running.notified()) >= 9 and len(running.messages) >= 8, timeout=60)
        time.sleep(1)  # for any that should not come
    nodes = [[it["labels"]["instance"] for it in each["alerts"]] for each in running.notifications]
    assert sorted(map(" ".join, nodes)) == ["a", "a-stranger", "b", "bare", "c", "d", "e f", "idle"]
    assert "summary text (23 GPUs unused in all)" in [each["title"] for each in running.messages]


def test_the_manuals_recipe_sends_a_teams_tickets_to_its_own_channel(tmp_path):
    vision = {"namespace": "vision", "workload": "llm"}
    alerts = [
        alert("GPUStoppedHolder", "a", **vision),
        alert("GPUXidApplicationFault", "b", **vision),
        *(alert("GPUJobStalled", name, pod=name, **vision) for name in "cd"),
        alert("GPUMemoryLeak", "page", **vision),
        alert("GPUStoppedHolder", "other", namespace="speech"),
    ]
    with alertmanager(tmp_path, 120, with_a_teams_route()) as running:
        post(running, alerts)
        eventually(lambda: len(running.notified()) >= len(alerts), timeout=60)
    assert sorted(
        (each["receiver"], *(it["labels"]["instance"] for it in each["alerts"]))
        for each in running.notifications
    ) == [
        ("gpumem-page", "page"),
        ("gpumem-ticket", "other"),
        *(("vision", "a"), ("vision", "b"), ("vision", "c", "d")),
    ]


@pytest.mark.parametrize("template", ["title", "text", "slack.title", "slack.text"])
def test_a_resolved_page_gives_no_time_left(template, tmp_path):
    def rendered(status):
        page = alert("GPUMemoryLeak", "a") | {"status": status}
        page["annotations"]["summary"] = "User ann: x is leaking on a:80: out of memory in 12s"
        return render(f'{{{{ template "gpumem.{template}" . }}}}', [page] * 2, tmp_path)

    assert "is leaking on a:80: out of memory in 12s" in rendered("firing")
    assert "is leaking on a:80" in rendered("resolved")
    assert "out of memory" not in rendered("resolved")


def test_a_name_stays_text_in_slack(sent):
    (message,) = [each for each in sent.messages if "channel" in each["title"]]
    for part in ("title", "fallback"):
        assert "<" not in message[part]
    assert "<" not in message["text"].partition("Runbook:")[0]
    assert "&lt;!channel&gt; &lt;http://127.0.0.1|x&gt; {{ .Status }}" in message["text"]
    assert "text" not in message["mrkdwn_in"]


@pytest.mark.parametrize(
    "summary", ["Xid 79 on a GPU 0: a hardware fault", "- a", "{a: b}", "a #b", "'{{ .Status }}'"]
)
@pytest.mark.parametrize("status", ["firing", "resolved"])
def test_pagerdutys_details_are_no_yaml_structure(summary, status, tmp_path):
    """Alertmanager 0.30 would send the structure, and run its strings as templates again."""
    fired = alert("GPUXidHardwareFault", "a") | {"status": status}
    fired["annotations"] |= {"summary": summary, "description": "On the GPU just before: PID 7"}
    examples = yaml.safe_load((ALERTS / "alertmanager/receivers.example.yaml").read_text())
    details = examples["receivers"][0]["pagerduty_configs"][0]["details"]["firing"]
    text = render(details, [fired], tmp_path)
    assert summary in text
    with pytest.raises(yaml.YAMLError):
        yaml.safe_load(text)


def test_the_webhook_example_gives_whole_links_to_our_alerts_alone(tmp_path):
    example = (ALERTS / "alertmanager/webhook.example.yaml").read_text()
    config, receivers = yaml.safe_load_all(example)
    routes = yaml.safe_load((ALERTS / "alertmanager/alertmanager.yaml").read_text())
    (tmp_path / "routes.yaml").write_text(json.dumps(routes | receivers | {"templates": []}))
    subprocess.run([tool("amtool"), "check-config", tmp_path / "routes.yaml"], check=True)

    ours = {"origin": "gpumem"}
    fired = {
        "GPUMemoryLeak": ours | {"gpu_uuid": "GPU-1", "pid": "7"},
        "GPUXidOther": ours | {"gpu_uuid": "GPU-1", "instance": "b:19835"},
        "GPUMemExporterBlind": ours,
        "GPUMemExporterDown": ours,
        "GPUJobStalled": ours | {"job_id": "77"},
        "GPUAllocatedUnused": ours | {"namespace": "hub", "pod": "bo"},
        "DiskFull": {"gpu_uuid": "GPU-1", "pid": "7"},
    }
    rules = [
        {"alert": name, "expr": "vector(1)", "labels": {"instance": "a:19835"} | labels}
        for name, labels in fired.items()
    ]
    group = {"name": "always", "interval": "200ms", "rules": rules}
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    with alertmanager(tmp_path, speed=600) as running:
        targets = [{"static_configs": [{"targets": [running.alertmanager]}]}]
        config["alerting"]["alertmanagers"], config["rule_files"] = targets, ["rules.yaml"]
        (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yaml", "--rules.alert.resend-delay=2s"]

        def received():
            labels = {each["labels"]["alertname"]: each["labels"] for each in running.notified()}
            return labels.keys() == fired.keys() and labels

        with _server([tool("prometheus"), *flags], tmp_path, "prometheus"):
            labels = eventually(received, timeout=60)
    assert labels.pop("DiskFull").keys() == {"alertname", "instance", "gpu_uuid", "pid"}
    grafana = "https://grafana.example.org/d/gpumem"
    assert {name: each["dashboard_url"] for name, each in labels.items()} == {
        "GPUMemoryLeak": f"{grafana}-process?var-instance=a:19835&var-pid=7",
        "GPUJobStalled": f"{grafana}-job?var-job_id=77",
        "GPUAllocatedUnused": f"{grafana}-job?var-namespace=hub&var-pod=bo",
        "GPUXidOther": f"{grafana}-gpu?var-instance=b:19835&var-gpu_uuid=GPU-1",
        "GPUMemExporterBlind": f"{grafana}-gpu?var-instance=a:19835",
        "GPUMemExporterDown": f"{grafana}-gpu?var-instance=a:19835",
    }
    docs = "https://wiki.example.org/gpumem/docs"
    assert labels["GPUXidOther"]["runbook_url"] == f"{docs}/runbooks.md#gpuxidother"
