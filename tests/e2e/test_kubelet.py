"""Allocations from a real kubelet. The plugins and the driver's library are stand-ins."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from tests.e2e.gpu_plugins import DRIVER, device_plugin, dra_driver, dra_object
from tests.e2e.kubernetes_node import Cluster, daemon, kubectl, process_of, template
from tests.support.kubelet import GPU
from tests.support.tools import eventually
from tests.support.whole_job import Job, check_one_of_two_gpus

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")

BOTH = ["GPU-standin-0", "GPU-standin-1"]
PATIENCE = 90


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.allow_listing_pods()
    yield cluster
    kubectl("-n", cluster.name, "delete", "daemonsets,jobs,pods", "--all")


def pod(cluster, name, gpus=0, resource=GPU, claim=None, **metadata):
    manifest = template(f"{cluster.name}-{name}", name=name, **metadata)
    resources = manifest["spec"]["containers"][0]["resources"]
    if gpus:
        resources["limits"][resource] = gpus
    if claim:
        manifest["spec"]["resourceClaims"] = [{"name": "gpus", "resourceClaimName": claim}]
        resources["claims"] = [{"name": "gpus"}]
    return {"apiVersion": "v1", "kind": "Pod", **manifest}


def start(cluster, manifest):
    kubectl("-n", cluster.name, "create", "-f-", manifest=manifest)
    return process_of(f"{cluster.name}-{manifest['metadata']['name']}")


def daemon_set(manifest):
    labels = {"app": manifest["metadata"]["name"]}
    pods = {"metadata": {"labels": labels}, "spec": manifest["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": pods}
    return manifest | {"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": spec}


def parts(scrape):
    """(pod, GPU, its part), sorted."""
    found = scrape.find("device_allocation_gpus")
    return sorted((s.labels["pod"], int(s.labels["gpu"]), s.value) for s in found)


def allocated(scrape):
    return [scrape.value("device_allocated", gpu=gpu) for gpu in (0, 1)]


def restart_kubelet():
    old = daemon("kubelet")
    command, sandbox = old.cmdline(), Path(os.environ["SANDBOX"])
    old.kill()
    eventually(lambda: not old.is_running() or old.status() == psutil.STATUS_ZOMBIE)
    with (sandbox / "log/kubelet").open("a") as log:
        new = subprocess.Popen(command, stdout=log, stderr=log)
    (sandbox / "kubelet.pid").write_text(str(new.pid))


# This comes first: DRA serves a resource only on a node where no device plugin has offered it.
@pytest.mark.parametrize("asked_by", ["a limit", "a claim that no container names"])
def test_dra_leaves_the_other_gpu_free(asked_by, cluster, serve):
    cluster.allow("get", "resourceclaims")
    with dra_driver(["gpu-0", "gpu-1"]):
        if asked_by == "a limit":
            served = dra_object("DeviceClass", DRIVER, {"extendedResourceName": GPU})
            kubectl("apply", "-f-", manifest=served)
            manifest = pod(cluster, "train", gpus=1)
        else:
            requests = [{"name": "gpus", "exactly": {"deviceClassName": DRIVER}}]
            claim = dra_object("ResourceClaim", "spare", {"devices": {"requests": requests}})
            kubectl("-n", cluster.name, "create", "-f-", manifest=claim)
            manifest = pod(cluster, "train", claim="spare")
            del manifest["spec"]["containers"][0]["resources"]["claims"]
        start(cluster, manifest)
        (claim,) = json.loads(kubectl("-n", cluster.name, "get", "resourceclaims", "-ojson"))[
            "items"
        ]
        (result,) = claim["status"]["allocation"]["devices"]["results"]
        exporter = serve("--allocations", config=cluster.config())
        scrape = exporter.until(lambda s: sorted(allocated(s), key=str) == [0, 1], PATIENCE)
        assert parts(scrape) == [("train", int(result["device"][-1]), 1)]
        kubectl("-n", cluster.name, "delete", "pods", "--all")
        kubectl("delete", "deviceclass", DRIVER)


def test_a_pod_has_the_labels_of_its_processes_and_others_are_outside(cluster, driver, serve):
    with device_plugin(BOTH):
        manifest = pod(cluster, "train", gpus=1, labels={"team": "vision"})
        manifest["spec"]["securityContext"] = {"runAsUser": 4321}
        trainer = start(cluster, manifest)
        exporter = serve("--allocations", config=cluster.config(pod_labels={"team": "team"}))
        before = exporter.until(parts, PATIENCE)
        ((_, gpu, part),) = parts(before)
        assert (part, sorted(allocated(before))) == (1, [0, 1])
        truth = json.loads(kubectl("-n", cluster.name, "get", "pod", "train", "-ojson"))
        (started,) = before.find("allocation_start_time_seconds")
        assert started.value == datetime.fromisoformat(truth["status"]["startTime"]).timestamp()
        assert started.labels["pod_uid"] == truth["metadata"]["uid"]

        driver.charge(trainer, 100, device=gpu)
        driver.charge(start(cluster, daemon_set(pod(cluster, "monitor"))), 100, device=gpu)
        driver.charge(intruder := start(cluster, pod(cluster, "sees-all")), 100, device=gpu)
        scrape = exporter.until(lambda s: s.find("process_outside_allocation"), PATIENCE)
        assert scrape.labels("process_outside_allocation")["pid"] == str(intruder)
        of_the_process = {"pid": str(trainer), "command": "sh"}
        assert before.labels("device_allocation_info") | of_the_process == scrape.owner(trainer)

        kubectl("-n", cluster.name, "delete", "pod", "train", "--force")
        exporter.until(lambda s: allocated(s) == [0, 0], PATIENCE)
        start(cluster, pod(cluster, "train", gpus=2))
        again = exporter.until(lambda s: allocated(s) == [1, 1], PATIENCE)
        assert again.value("allocation_start_time_seconds") > started.value


def test_replicas_init_containers_and_a_pod_that_ends(cluster, serve):
    resource = "nvidia.com/gpu.shared"
    with device_plugin([f"{BOTH[0]}::{number}" for number in range(4)], resource):
        start(cluster, pod(cluster, "one", 1, resource))
        ends = pod(cluster, "two", 2, resource)
        ends["spec"]["restartPolicy"] = "Never"
        last = start(cluster, ends)
        exporter = serve("--allocations", config=cluster.config())
        scrape = exporter.until(lambda s: parts(s) == [("one", 0, 0.25), ("two", 0, 0.5)], PATIENCE)
        assert allocated(scrape) == [1, None]  # the second GPU is not the kubelet's to give
        psutil.Process(last).kill()
        exporter.until(lambda s: parts(s) == [("one", 0, 0.25)], PATIENCE)
        kubectl("-n", cluster.name, "delete", "pods", "--all")

    with device_plugin(BOTH):
        exporter.until(lambda s: allocated(s) == [0, 0], PATIENCE)
        manifest = pod(cluster, "prepares", gpus=1)
        (init,) = pod(cluster, "init", gpus=2)["spec"]["containers"]
        manifest["spec"]["initContainers"] = [init | {"name": "init", "command": ["true"]}]
        start(cluster, manifest)
        scrape = exporter.until(parts, PATIENCE)
        assert set(allocated(scrape)) == {1, None}
        assert scrape.value("source_success", source="allocations") == 1


def test_dra_with_a_shared_claim_and_a_monitor_that_watches_every_gpu(cluster, driver, serve):
    cluster.allow("get", "resourceclaims")
    kubectl("label", "namespace", cluster.name, "resource.kubernetes.io/admin-access=true")
    driver.devices[0].minor, driver.devices[1].minor = 1, 0
    driver.save()
    claims = {"shared": {}, "watching": {"allocationMode": "All", "adminAccess": True}}
    with dra_driver(["gpu-0", "gpu-1"]):
        for name, how in claims.items():
            requests = [{"name": "gpus", "exactly": {"deviceClassName": DRIVER, **how}}]
            claim = dra_object("ResourceClaim", name, {"devices": {"requests": requests}})
            kubectl("-n", cluster.name, "create", "-f-", manifest=claim)
        for name, claim in (("one", "shared"), ("two", "shared"), ("monitor", "watching")):
            start(cluster, pod(cluster, name, claim=claim))
        truth = json.loads(kubectl("-n", cluster.name, "get", "resourceclaim/shared", "-ojson"))
        (result,) = truth["status"]["allocation"]["devices"]["results"]
        gpu = {"gpu-1": 0, "gpu-0": 1}[result["device"]]
        exporter = serve("--allocations", config=cluster.config())
        scrape = exporter.until(lambda s: sorted(allocated(s), key=str) == [0, 1], PATIENCE)
        assert parts(scrape) == [("one", gpu, 0.5), ("two", gpu, 0.5)]
        kubectl("-n", cluster.name, "delete", "pods", "--all")
        exporter.until(lambda s: allocated(s) == [0, 0], PATIENCE)


def test_a_pod_that_uses_one_of_its_two_gpus(cluster, driver, serve, tmp_path):
    exporter = serve("--allocations", config=cluster.config(pod_labels={"owner": "user"}))

    def start_job():
        manifest = pod(cluster, "train", gpus=2, labels={"owner": "ada"})
        manifest["spec"]["restartPolicy"] = "Never"
        pid = start(cluster, manifest)

        def end():
            (sleep,) = psutil.Process(pid).children()
            sleep.kill()
            succeeded = "--for=jsonpath={.status.phase}=Succeeded"
            kubectl("-n", cluster.name, "wait", succeeded, "pod/train", f"--timeout={PATIENCE}s")

        labels = {"namespace": cluster.name, "pod": "train", "user": "ada"}
        return Job(pid, labels, [f"--pod={cluster.name}/train"], end)

    with device_plugin(BOTH):
        check_one_of_two_gpus(exporter, driver, start_job, tmp_path)


def test_a_kubelet_that_restarts_frees_no_gpu(cluster, serve):
    with device_plugin(BOTH):
        start(cluster, pod(cluster, "train", gpus=2))
        exporter = serve("--allocations", config=cluster.config())
        before = exporter.until(lambda s: allocated(s) == [1, 1], PATIENCE)
        restart_kubelet()

    def asked_again_and_answered():
        scrape = exporter.scrape()
        assert 0 not in allocated(scrape)
        metrics = subprocess.run(
            ["kubectl", "get", "--raw=/api/v1/nodes/node1/proxy/metrics"], capture_output=True
        )
        asked = b"\nkubelet_pod_resources_endpoint_requests_list{" in metrics.stdout
        return asked and parts(exporter.scrape()) == parts(before)

    eventually(asked_again_and_answered, PATIENCE, 1)
