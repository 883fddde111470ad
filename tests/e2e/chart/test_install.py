"""What the chart does with a real API server and scheduler. Run through ../kubernetes.sh.

No container starts, so these tests need no image. The Prometheus and Alertmanager resources have
the selectors that kube-prometheus-stack gives them; no operator acts on them.
"""

import json
import subprocess

import pytest

from tests.e2e.chart import cluster
from tests.e2e.chart.cluster import NAMESPACE, PATIENCE, RELEASE, create, kubectl
from tests.e2e.chart.helm import CHART, example, helm
from tests.e2e.chart.network_policy import PROMETHEUS, admits
from tests.support.tools import eventually

STACK_NAMESPACE = "platform"  # not one of the usual names that the chart knows
DRA = "resource.k8s.io/v1"


def resource(api, kind, name, namespace=None, **fields):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def install(values):
    return helm("upgrade", "--install", RELEASE, CHART, f"--namespace={NAMESPACE}", values=values)


def missing(values):
    """Install the chart, and return what its notes list as missing."""
    result = install(values)
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if line.startswith("MISSING")]


def set_matcher_strategy(strategy):
    patch = json.dumps({"spec": {"alertmanagerConfigMatcherStrategy": {"type": strategy}}})
    target = [f"--namespace={STACK_NAMESPACE}", "alertmanager", "main"]
    kubectl("patch", *target, "--type=merge", f"--patch={patch}")


@pytest.fixture(scope="module", autouse=True)
def _monitoring_stack():
    """The cluster's Prometheus and Alertmanager, and a tenant's own Prometheus in `research`."""
    cluster.prepare_api()
    prometheus = {"serviceAccountName": "prometheus"}
    for field in ("podMonitor", "rule"):
        prometheus[f"{field}Selector"] = {"matchLabels": {"release": "kube-prometheus-stack"}}
        prometheus[f"{field}NamespaceSelector"] = {}
    alertmanager = {"alertmanagerConfigSelector": {}, "alertmanagerConfigNamespaceSelector": {}}
    api = "monitoring.coreos.com/v1"
    for namespace in (STACK_NAMESPACE, "research"):
        kubectl("create", "namespace", namespace)
        create(resource(api, "Prometheus", "main", namespace, spec=prometheus))
    create(resource(api, "Alertmanager", "main", STACK_NAMESPACE, spec=alertmanager))
    kubectl("create", "clusterrole", "discovery", "--verb=list,watch", "--resource=pods")
    account = f"--serviceaccount={STACK_NAMESPACE}:prometheus"
    kubectl("create", "clusterrolebinding", "discovery", "--clusterrole=discovery", account)


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    helm("uninstall", RELEASE, f"--namespace={NAMESPACE}")


def test_the_policy_admits_the_clusters_prometheus_in_any_namespace_but_not_a_tenants():
    assert missing({}) == []
    policy = get("networkpolicy", RELEASE)
    assert admits(policy, STACK_NAMESPACE, PROMETHEUS)
    assert not admits(policy, STACK_NAMESPACE, {})
    assert not admits(policy, "research", PROMETHEUS)
    assert not admits(policy, "monitoring", PROMETHEUS)  # a tenant could still take that name


def test_the_install_names_each_thing_that_the_example_lacks_until_a_page_can_be_delivered():
    values = example("kube-prometheus-stack")
    refused = install(values)
    assert refused.returncode != 0
    assert "alertmanagerConfigMatcherStrategy.type=" in refused.stderr
    assert f"alertmanagerConfig.namespace={STACK_NAMESPACE}" in refused.stderr

    set_matcher_strategy("OnNamespaceExceptForAlertmanagerNamespace")
    assert install(values).returncode != 0  # the routes are not yet in Alertmanager's namespace
    values["alertmanagerConfig"]["namespace"] = STACK_NAMESPACE
    keys = ["pagerduty-routing-key", "slack-webhook-url"]
    for line, name in zip(
        missing(values), ["grafanaBaseUrl", "runbookBaseUrl", *keys], strict=True
    ):
        assert name in line

    secret = dict.fromkeys(keys, "made-up")
    create(resource("v1", "Secret", "gpumem-receivers", STACK_NAMESPACE, stringData=secret))
    values["prometheusRule"] |= {
        "grafanaBaseUrl": "https://grafana.test",
        "runbookBaseUrl": "https://docs.test",
    }
    assert missing(values) == []

    (line,) = missing(values | {"podMonitor": {"enabled": True, "labels": {"release": "other"}}})
    assert "podMonitor.labels" in line

    # Routes that already exist do not stop an upgrade.
    set_matcher_strategy("OnNamespace")
    (line,) = missing(values)
    assert "alertmanagerConfigMatcherStrategy" in line


def device(name, kind, has_uuid=True):
    """A device with the attributes that NVIDIA's DRA driver publishes."""
    attributes = {"type": {"string": kind}} | ({"uuid": {"string": name}} if has_uuid else {})
    return {"name": name, "attributes": attributes}


def add_node(name, devices):
    """A node with no kubelet, which is enough for the scheduler."""
    node = resource("v1", "Node", name, status={"capacity": {"cpu": 4, "memory": "4Gi", "pods": 9}})
    node["metadata"]["labels"] = {"nvidia.com/gpu.present": "true"}
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    offer = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
    create(node, resource(DRA, "ResourceSlice", name, spec=offer))


def test_under_dra_the_claim_is_met_on_whole_gpus_on_mig_and_on_both():
    gpu, mig = device("gpu-0", "gpu"), device("gpu-1-mig-0", "mig")
    never_claimed = [device("gpu-0-mig-0", "mig", has_uuid=False), device("gpu-vfio-0", "vfio")]
    add_node("whole", [gpu, *never_claimed])
    add_node("all-mig", [mig])
    add_node("mixed", [gpu, mig])
    add_node("too-many", [device(f"mig-{index}", "mig") for index in range(33)])
    (line,) = missing(example("gpu-operator-dra"))
    assert "too-many has 33" in line

    def claimed():
        allocations = (
            claim["status"].get("allocation") for claim in get("resourceclaims")["items"]
        )
        return {
            (result["pool"], result["device"])
            for allocation in filter(None, allocations)
            for result in allocation["devices"]["results"]
        }

    expected = {
        ("whole", "gpu-0"),
        ("all-mig", "gpu-1-mig-0"),
        ("mixed", "gpu-0"),
        ("mixed", "gpu-1-mig-0"),
    }
    eventually(lambda: claimed() == expected, PATIENCE, 1)


def test_a_tenant_can_claim_any_device_class_but_the_exporters():
    def accepted(device_class, form):
        wanted = {"deviceClassName": device_class}
        forms = {"exactly": wanted, "firstAvailable": [wanted | {"name": "first"}]}
        spec = {"devices": {"requests": [{"name": "gpu", form: forms[form]}]}}
        claim = json.dumps(resource(DRA, "ResourceClaim", "gpu", "research", spec=spec))
        command = ["kubectl", "create", "--dry-run=server", "--filename=-"]
        result = subprocess.run(command, input=claim, capture_output=True, text=True)
        assert result.returncode == 0 or "only for claims with admin access" in result.stderr
        return result.returncode == 0

    missing(example("gpu-operator-dra"))
    for form in ("exactly", "firstAvailable"):
        eventually(lambda form=form: not accepted(f"{RELEASE}-{NAMESPACE}", form), PATIENCE, 1)
        assert accepted("gpu.nvidia.com", form)
