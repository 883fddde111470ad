"""Real pods on a real kubelet, with the exporter beside them on the node."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from gpumem_exporter.analysis.verdicts.advice import advise
from gpumem_exporter.render import node_json
from tests.e2e.kubernetes_node import Cluster, daemon, kubectl, process_of, suspended, template
from tests.support.standin import MIB
from tests.support.tools import eventually

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_deployments_process_gets_its_labels(cluster, driver, serve):
    cluster.allow_listing_pods()
    allowed = {"pod_labels": {"team": "team"}, "pod_annotations": {"hub/user": "user", "n": "note"}}
    exporter = serve(config=cluster.config(**allowed))
    labels = {"team": "vision", "secret": "not-allowed"}
    pod = template(cluster.name, labels=labels, annotations={"hub/user": "student-7", "n": '"\n<'})
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
    driver.charge(pid := cluster.start({**kind, "metadata": {"name": "infer"}, "spec": spec}), 100)

    scrape = exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
    [truth] = json.loads(kubectl("-n", cluster.name, "get", "pods", "-ojson"))["items"]
    assert scrape.owner(pid) == {
        "gpu": "0",
        "gpu_uuid": "GPU-standin-0",
        "pid": str(pid),
        "command": "sh",
        "user": "student-7",
        "namespace": cluster.name,
        "pod": truth["metadata"]["name"],
        "container": "trainer",
        "workload": "infer",
        "team": "vision",
        "note": '"\ufffd<',
    }
    info = scrape.labels("process_info")
    assert info["pod_uid"] == truth["metadata"]["uid"]
    assert truth["status"]["containerStatuses"][0]["containerID"].endswith(info["container_id"])
    assert scrape.value("process_host_memory_limit_bytes") == 64 * MIB
    assert not scrape.find("process_orphaned")


def test_forbidden_is_said_once_and_names_are_filled_in_later(cluster, driver, serve):
    driver.charge(pid := cluster.start_pod(), 100)
    exporter = serve(config=cluster.config())
    eventually(lambda: exporter.scrape() and "HTTP 403" in exporter.log())
    scrape = exporter.scrape()
    assert scrape.value("source_success", source="kubernetes") == 0
    assert ("pod" in scrape.owner(pid), scrape.orphan_reason(pid)) == (False, None)
    cluster.allow_listing_pods()
    exporter.until(lambda scrape: scrape.owner(pid).get("pod") == "solo", timeout=60)
    assert exporter.log().count("needs `list` and `watch` on pods") == 1


def test_a_process_that_outlives_its_pod_keeps_its_labels(cluster, driver, serve):
    cluster.allow_listing_pods()
    driver.charge(pid := cluster.start_pod(), 100)
    exporter = serve(config=cluster.config())
    before = exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
    with suspended("kubelet"):
        kubectl("-n", cluster.name, "delete", "pod", "solo", "--force")
        after = exporter.until(lambda scrape: scrape.orphan_reason(pid))
    assert (after.orphan_reason(pid), after.owner(pid)) == ("pod_deleted", before.owner(pid))


def test_a_pod_that_is_recreated_under_its_name_is_never_the_advice(cluster, driver, serve):
    cluster.allow_listing_pods()
    pod = {"apiVersion": "v1", "kind": "Pod", **template(cluster.name, name="solo")}
    pod["spec"]["securityContext"] = {"runAsUser": 1}  # `daemon` on the node
    driver.charge(pid := cluster.start(pod), 100)
    exporter = serve(config=cluster.config().replace('"grace_seconds": 0', '"grace_seconds": 600'))
    scrape = exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
    advice = scrape.labels("process_advice_info")
    assert advice["free_command"] == f"kubectl -n {cluster.name} delete pod solo"
    assert (advice["user"], advice["container_pid"]) == ("1", "1")
    with suspended("kubelet"):
        kubectl("-n", cluster.name, "delete", "pod", "solo", "--force")
        kubectl("-n", cluster.name, "create", "-f-", manifest=pod)
        scrape = exporter.until(lambda s: s.find("process_advice_info", free_on_node="true"))
        command = scrape.labels("process_advice_info")["free_command"]
        assert command.startswith(f"kill -KILL {pid}")
        subprocess.run(["sh", "-c", command], check=True)
        eventually(lambda: not psutil.pid_exists(pid))


def test_the_exec_line_ends_the_process_and_spares_its_pod(cluster, driver, serve):
    cluster.allow_listing_pods()
    pod = {"apiVersion": "v1", "kind": "Pod", **template(cluster.name, name="solo")}
    pod["spec"]["containers"][0]["command"][2] = "(sleep 601 &); sleep 600; true"
    first = cluster.start(pod)
    driver.charge(pid := process_of("601"), 100)
    exporter = serve(config=cluster.config())
    scrape = exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
    inside = int(scrape.labels("process_advice_info")["container_pid"])
    assert 1 < inside < 20

    served = node_json.parse(exporter.get("/api/v1/node").encode())
    kernel = served.processes[pid]._replace(program="a.ipynb")
    words = shlex.split(advise(kernel, None, served.location).command)
    assert words[:7] == ["kubectl", "-n", cluster.name, "exec", "solo", "-c", "trainer"]
    holder = psutil.Process(pid)
    subprocess.run(words, check=True)
    eventually(lambda: not holder.is_running() or holder.status() == psutil.STATUS_ZOMBIE)
    assert psutil.pid_exists(first)


def test_from_the_charts_pod_a_kill_on_the_node_comes_through_kubectl(
    cluster, driver, serve, puppet
):
    driver.charge((holder := puppet()).pid, 100)
    holder.process.send_signal(signal.SIGSTOP)
    exporter = serve(env={"NODE_NAME": "node1", "GPUMEM_EXPORTER_POD": "monitoring/gpumem-x"})
    scrape = exporter.until(lambda scrape: scrape.value("process_stopped"))
    command = scrape.labels("process_advice_info")["free_command"]
    # The sandbox can pull no image.
    local = f"-n {cluster.name} --image=localhost/busybox:local --image-pull-policy=Never"
    subprocess.run(shlex.split(command.replace("--image=busybox", local)), check=True, timeout=90)
    assert holder.process.wait(30) == -signal.SIGTERM


def test_a_static_pod_is_named_through_its_mirror(cluster, driver, serve):
    cluster.allow_listing_pods()
    pod = {"apiVersion": "v1", "kind": "Pod", **template(cluster.name, name="fixed")}
    Path(os.environ["SANDBOX"], "static-pods/fixed.json").write_text(json.dumps(pod))
    driver.charge(pid := process_of(cluster.name), 100)
    scrape = serve(config=cluster.config()).until(lambda s: "pod" in s.owner(pid), timeout=90)
    assert (scrape.owner(pid)["pod"], scrape.owner(pid)["workload"]) == ("fixed-node1", "fixed")
    assert not scrape.find("process_orphaned")


def test_an_api_server_that_dies_costs_no_label_and_makes_no_orphan(cluster, driver, serve):
    """Last in this file: the cluster is gone after it."""
    cluster.allow_listing_pods()
    driver.charge(pid := cluster.start_pod(), 100)
    config = cluster.config()
    exporter = serve(config=config)
    before = exporter.until(lambda scrape: "container" in scrape.owner(pid), timeout=60)
    daemon("apiserver").kill()
    after = exporter.until(lambda scrape: scrape.value("source_success", source="kubernetes") == 0)
    assert after.owner(pid) == before.owner(pid)
    restarted = serve(config=config).scrape()
    assert restarted.owner(pid)
    assert not after.find("process_orphaned") + restarted.find("process_orphaned")
