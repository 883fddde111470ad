"""The sandbox's cluster, with a pod network, the image, a workload and the stand-in driver."""

import json
import os
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.chart.helm import CHART, TOOLS, helm
from tests.support import stack
from tests.support.exporter import Scrape
from tests.support.tools import ROOT, eventually

NAMESPACE, RELEASE = "gpumem", "gpumem-exporter"
IMAGE = "localhost/gpumem-exporter"
PATIENCE = 180
OPERATOR_KINDS = {
    "Alertmanager": "v1",
    "Prometheus": "v1",
    "PodMonitor": "v1",
    "ServiceMonitor": "v1",
    "PrometheusRule": "v1",
    "AlertmanagerConfig": "v1alpha1",
}


def shell(*command, stdin=None):
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def exporter_pid():
    """The exporter's PID, found by the process name that an operator would use on the node."""
    return int(shell("pgrep", "--exact", "gpumem-exporter"))


def process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}


def kubectl(*arguments, stdin=None):
    return shell("kubectl", f"--namespace={NAMESPACE}", *arguments, stdin=stdin)


def create(*manifests):
    shell("kubectl", "create", "--filename=-", stdin="\n".join(map(json.dumps, manifests)))


def prepare_node():
    """Give the node a pod network, accounts, the image, and a GPU node's label and taint."""
    sandbox = Path(os.environ["SANDBOX"])  # set by kubernetes.sh: never touch a real cluster
    # Pods get addresses of their own, so that a rollout changes the exporter's.
    # A bridge with no address of its own borrows a port's, and cuts pods off when that port goes.
    shell("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "type", "bridge")
    shell("ip", "address", "add", "203.0.113.1/24", "dev", "pods")
    ipam = {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = [{"type": "bridge", "bridge": "pods", "ipam": ipam}]
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}
    (sandbox / "cni/00-pods.conflist").write_text(json.dumps(network))

    passwd = sandbox / "passwd"
    passwd.write_text("root:x:0:0::/root:/bin/sh\nalice:x:4321:4321::/:/bin/sh\n")
    shell("mount", "--bind", passwd, "/etc/passwd")
    shell("ctr", "--namespace=k8s.io", "images", "import", ROOT / ".tools/image/image.tar")
    kubectl("label", "node", "node1", "nvidia.com/gpu.present=true")
    kubectl("taint", "node", "node1", "nvidia.com/gpu=present:NoSchedule")


def prepare_api():
    """Create the release's namespace, and the kinds of the Prometheus Operator and of Google's."""
    assert os.environ.get("SANDBOX")  # set by kubernetes.sh: never touch a real cluster
    kubectl("create", "namespace", NAMESPACE)
    kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=privileged")
    kubectl("label", "namespace", NAMESPACE, "resource.kubernetes.io/admin-access=true")
    coreos = [(kind, version, "coreos", "Namespaced") for kind, version in OPERATOR_KINDS.items()]
    google = [
        (kind, "v1", "googleapis", "Cluster") for kind in ("ClusterPodMonitoring", "ClusterRules")
    ]
    for definition in (*coreos, *google):
        kubectl("apply", "--filename=-", stdin=json.dumps(_bare_definition(*definition)))
    kubectl("wait", "--for=condition=Established", "crd", "--all", f"--timeout={PATIENCE}s")


def _bare_definition(kind, version_name, maker, scope):
    """A CustomResourceDefinition for one of an operator's kinds, which checks no field."""
    plural, group = f"{kind.lower().removesuffix('s')}s", f"monitoring.{maker}.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": version_name, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


@contextmanager
def prometheus(folder, scrape_configs):
    """Real Prometheus, which finds its targets through the API."""
    for job in scrape_configs:
        job["scrape_interval"] = "2s"
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = os.environ["KUBECONFIG"]
    (folder / "prometheus.yaml").write_text(json.dumps({"scrape_configs": scrape_configs}))
    server = stack.Stack(speed=1)
    command = [TOOLS / "prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    with stack._server(command, folder, "prometheus") as server.prometheus:
        yield server


def start_workload():
    """A Deployment's pod in namespace `research`. Returns its name and its process's PID."""
    container = {
        "name": "pytorch",
        "image": "localhost/busybox:local",
        "imagePullPolicy": "Never",
        "command": ["sleep", "86401"],
        "resources": {"limits": {"memory": "64Mi"}},
    }
    pod = {
        "containers": [container],
        "securityContext": {"runAsUser": 4321},
        "tolerations": [{"operator": "Exists"}],
    }
    labels = {"app": "trainer", "team": "vision"}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "trainer"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
    kubectl("create", "namespace", "research")
    kubectl("--namespace=research", "apply", "--filename=-", stdin=json.dumps(deployment))
    kubectl("--namespace=research", "rollout", "status", "deploy/trainer", f"--timeout={PATIENCE}s")
    name = kubectl(
        "--namespace=research", "get", "pods", "--output=jsonpath={.items[0].metadata.name}"
    )
    return name, int(shell("pgrep", "--full", "--exact", "sleep 86401"))


class Release:
    """The chart with its own defaults. Two mounts stand in for the NVIDIA runtime."""

    def __init__(self, driver):
        library, state = Path(driver.environment["LD_LIBRARY_PATH"]), driver.state
        folders = {"library": library, "state": state.parent}
        for folder in folders.values():
            folder.chmod(0o755)
        self._base = {
            "image": {"repository": IMAGE, "tag": "local", "pullPolicy": "Never"},
            "extraEnv": [
                {"name": "LD_LIBRARY_PATH", "value": "/library"},
                {"name": "STANDIN_NVML_STATE", "value": f"/state/{state.name}"},
            ],
            "extraVolumes": [{"name": n, "hostPath": {"path": str(f)}} for n, f in folders.items()],
            "extraVolumeMounts": [
                {"name": name, "mountPath": f"/{name}", "readOnly": True} for name in folders
            ],
        }

    def install(self, values=None, version=4, ready=True):
        """Install or upgrade the release, and return Helm's notes."""
        arguments = ["upgrade", "--install", RELEASE, CHART, f"--namespace={NAMESPACE}"]
        result = helm(*arguments, values=self._base | (values or {}), version=version)
        assert result.returncode == 0, result.stderr
        if ready:
            self.await_rollout()
        return result.stdout

    def uninstall(self):
        helm("uninstall", RELEASE, f"--namespace={NAMESPACE}")
        eventually(lambda: not self.pods(), PATIENCE, 1)

    def await_rollout(self):
        kubectl("rollout", "status", f"daemonset/{RELEASE}", f"--timeout={PATIENCE}s")

    def pods(self):
        selector = "--selector=app.kubernetes.io/component=exporter"
        return json.loads(kubectl("get", "pods", selector, "--output=json"))["items"]

    def pod(self):
        (pod,) = self.pods()
        return pod

    def restarts(self):
        return self.pod()["status"]["containerStatuses"][0]["restartCount"]

    def address(self):
        return f"{self.pod()['status']['podIP']}:19835"

    def scrape(self):
        with urllib.request.urlopen(f"http://{self.address()}/metrics", timeout=20) as response:
            return Scrape(response.read().decode())

    def until(self, condition):
        return eventually(lambda: condition(found := self.scrape()) and found, PATIENCE, 1)

    def test(self):
        """Whether `helm test` passed, and its pod's log."""
        result = helm("test", RELEASE, f"--namespace={NAMESPACE}", f"--timeout={PATIENCE}s")
        return result.returncode == 0, kubectl("logs", f"{RELEASE}-test")
