"""Pods that leak, are killed or complete on a real kubelet, through to notifications and Events."""

import json
import os
import re
import signal
import time

import psutil
import pytest

from tests.e2e.kubernetes_node import Cluster, kubectl, process_of, template
from tests.support.stack import stack
from tests.support.standin import MIB
from tests.support.tools import eventually

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")

FAIL, COMPLETE, OVERRUN = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
PROGRAM = (
    "trap 'exit 1' USR1; trap 'exit 0' USR2; trap 'exec dd if=/dev/zero of=/dev/null bs=200M' HUP;"
    "sleep 600 & wait"
)
LIFE_SECONDS, NEARLY_FULL_MIB = 35, 80000


def start(cluster, name, as_deployment=False):
    pod = template(f"{cluster.name}-{name}", labels={"app": name})
    pod["spec"]["containers"][0]["command"][2] = PROGRAM
    manifest = {"apiVersion": "v1", "kind": "Pod", "spec": pod["spec"] | {"restartPolicy": "Never"}}
    if as_deployment:
        spec = {"selector": {"matchLabels": {"app": name}}, "template": pod}
        manifest = {"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec}
    kubectl("-n", cluster.name, "create", "-f-", manifest=manifest | {"metadata": {"name": name}})


def listed(cluster, *what):
    return json.loads(kubectl("-n", cluster.name, "get", *what, "-ojson"))["items"]


def test_a_containers_ram_counts_its_shared_memory_and_not_its_cache(tmp_path, driver, serve):
    cluster = Cluster(tmp_path)
    pod = template(cluster.name, name="solo")
    fill = "for file in /cached /dev/shm/kept; do dd if=/dev/zero of=$file bs=1M count=20; done"
    pod["spec"]["containers"][0]["command"][2] = f"{fill}; sleep 600; true"
    driver.charge(cluster.start({"apiVersion": "v1", "kind": "Pod", **pod}), 100)
    exporter = serve(config="growth: {step_seconds: 0.5}")
    scrape = exporter.until(lambda s: (s.value("cgroup_memory_shared_bytes") or 0) > 19 * MIB)
    assert scrape.value("cgroup_memory_bytes") == pytest.approx(21 * MIB, abs=4 * MIB)
    assert scrape.value("cgroup_memory_headroom_bytes") == pytest.approx(42 * MIB, abs=5 * MIB)


def test_each_exit_gets_exactly_its_notifications_and_events(tmp_path, driver, serve):
    cluster = Cluster(tmp_path)
    cluster.allow_listing_pods(), cluster.allow("create", "events")
    config = json.loads(cluster.config(events=True)) | {"growth": {"step_seconds": 0.5}}
    exporter = serve(config=json.dumps(config))

    def appear(name, mib, device):
        driver.charge(pid := process_of(f"{cluster.name}-{name}"), mib, device=device, percent=50)
        exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
        return pid

    def end(pid, how):
        os.kill(pid, how)
        eventually(lambda: not psutil.pid_exists(pid))
        driver.free(pid)
        exporter.scrape()

    def events():
        ours = listed(cluster, "events", "--field-selector=source=gpumem-exporter")
        return sorted(ours, key=lambda event: (event["reason"], event["firstTimestamp"]))

    def notified():
        """The first notification of each alert, by its name and PID."""
        alerts = reversed(running.notified())
        return {(each["labels"]["alertname"], each["labels"].get("pid")): each for each in alerts}

    start(cluster, "completes"), start(cluster, "killed"), start(cluster, "leaks", True)
    with stack({"node1": f"127.0.0.1:{exporter.port}"}, tmp_path) as running:
        # Both of these end on a card that has just become full.
        killed, completes = appear("killed", 500, 1), appear("completes", 40000, 1)
        driver.charge(completes, NEARLY_FULL_MIB, device=1, percent=50)
        exporter.scrape()
        end(killed, OVERRUN), end(completes, COMPLETE)
        lives = []
        for _ in range(3):
            lives.append(pid := appear("leaks", 1000, 0))
            began, share = time.monotonic(), 0
            while share < 1:
                time.sleep(0.2)
                share = min(1, (time.monotonic() - began) / LIFE_SECONDS)
                driver.charge(pid, 1000 + share * (NEARLY_FULL_MIB - 1000), percent=50)
                exporter.scrape()
            end(pid, FAIL)
        expected = [("GPUMemoryLeak", str(pid)) for pid in lives]
        expected += [("GPUOutOfMemory", str(pid)) for pid in (killed, *lives)]
        eventually(
            lambda: expected[-1] in notified() and len(events()) >= 7, timeout=90, interval=1
        )
        alerts, written = notified(), events()

    # At this speed, ten slow seconds of a loaded machine are ten minutes of failed scrapes.
    assert alerts.keys() - {("GPUMemExporterDown", None)} == set(expected)
    assert [alerts[key]["receiver"] for key in expected] == 3 * ["gpumem-page"] + 4 * [
        "gpumem-ticket"
    ]
    assert [event["reason"] for event in written] == [name for name, _ in expected]
    uids = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in listed(cluster, "pods")}
    for key, event in zip(expected, written, strict=True):
        pod, alert = event["involvedObject"], alerts[key]
        assert (pod["name"], pod["uid"]) == (alert["labels"]["pod"], uids[pod["name"]])
        # The two read the time left at different moments.
        assert event["message"].startswith(re.sub(r" in \d.*", "", alert["annotations"]["summary"]))
    kill, third = alerts[expected[3]]["annotations"], alerts[expected[-1]]["annotations"]
    assert kill["summary"].endswith(f"(PID {killed}) ran out of host RAM on node1")
    assert "more RAM" in kill["action"]
    assert "This would be the third time" in alerts[expected[2]]["annotations"]["description"]
    for text in (third["description"], written[-1]["message"]):
        assert "It leaked" in text
        assert "this is the third time" in text
    kubectl("-n", cluster.name, "delete", "deployment", "leaks")
