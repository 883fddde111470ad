"""Who may connect to the exporters, and the values that a security review asks for."""

import pytest

from tests.e2e.chart.helm import pod_spec, render
from tests.e2e.chart.network_policy import PROMETHEUS, admits

GOOGLE_COLLECTOR = {"app.kubernetes.io/name": "collector"}
DIGEST = "sha256:" + "ab" * 32
OPENSHIFT = "--api-versions=security.openshift.io/v1"


def pod_specs(manifests):
    """The specs of the exporter's pods and of both `helm test` pods."""
    exporter = manifests.one("DaemonSet")["spec"]["template"]
    return [pod["spec"] for pod in (exporter, *manifests.all("Pod"))]


def containers(manifests):
    return [
        container
        for spec in pod_specs(manifests)
        for container in (*spec.get("initContainers", []), *spec["containers"])
    ]


def helm_test_labels(manifests):
    labels = {pod["metadata"]["name"]: pod["metadata"]["labels"] for pod in manifests.all("Pod")}
    return labels["gpumem-exporter-test"], labels["gpumem-exporter-test-unadmitted"]


def test_the_default_policy_admits_the_usual_scrapers_and_no_tenant_whatever_its_labels():
    manifests = render()
    policy = manifests.one("NetworkPolicy")
    scraping_test, unadmitted_test = helm_test_labels(manifests)
    assert policy["spec"]["podSelector"] == manifests.one("DaemonSet")["spec"]["selector"]
    for namespace in ("monitoring", "kube-prometheus-stack", "gpumem"):
        assert admits(policy, namespace, PROMETHEUS)
    for namespace in ("gmp-system", "gke-gmp-system"):
        assert admits(policy, namespace, GOOGLE_COLLECTOR)
    assert admits(policy, "gpumem", scraping_test)
    assert not admits(policy, "gpumem", unadmitted_test)
    for labels in ({}, PROMETHEUS, GOOGLE_COLLECTOR, scraping_test):
        assert not admits(policy, "research", labels)
        assert not admits(policy, "default", labels)


def test_given_peers_replace_the_default_ones_and_helm_test_stays():
    peer = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "metrics"}}}
    manifests = render({"networkPolicy": {"from": [peer]}, "port": 20000})
    policy = manifests.one("NetworkPolicy")
    assert policy["spec"]["ingress"][0]["ports"] == [{"port": 20000, "protocol": "TCP"}]
    assert admits(policy, "metrics", {})
    assert admits(policy, "gpumem", helm_test_labels(manifests)[0])
    assert not admits(policy, "monitoring", PROMETHEUS)


@pytest.mark.parametrize("values", [{"hostNetwork": True}, {"networkPolicy": {"enabled": False}}])
def test_there_is_no_policy_on_the_host_network_or_when_turned_off(values):
    assert not render(values).all("NetworkPolicy")


@pytest.mark.parametrize(("tag", "name"), [("", "gpumem-exporter"), ("v1", "gpumem-exporter:v1")])
def test_a_digest_pins_every_container(tag, name):
    manifests = render({"image": {"tag": tag, "digest": DIGEST}})
    assert [each["image"] for each in containers(manifests)] == [f"{name}@{DIGEST}"] * 4


def test_by_default_only_the_init_container_runs_as_root():
    as_root = [each for each in containers(render()) if not each["securityContext"]["runAsUser"]]
    assert [each["name"] for each in as_root] == ["hand-over-state"]


@pytest.mark.parametrize("key", ["securityContext", "podSecurityContext"])
def test_run_as_non_root_leaves_no_root_container(key):
    manifests = render({key: {"runAsNonRoot": True, "runAsUser": 1000}})
    assert [each["securityContext"]["runAsUser"] for each in containers(manifests)] == [1000] * 3


def test_a_security_context_overrides_only_its_own_fields():
    (default,) = pod_spec()["containers"]
    given = {"runAsUser": 1000680000, "seccompProfile": {"type": "Unconfined"}}
    spec = pod_spec({"securityContext": given, "podSecurityContext": {"fsGroup": 7}})
    assert spec["containers"][0]["securityContext"] == default["securityContext"] | given
    assert spec["securityContext"] == {"fsGroup": 7}
    assert spec["initContainers"][0]["command"][-1] == "1000680000"  # the state folder's new owner


def test_an_existing_service_account_runs_every_pod_and_gets_the_role():
    manifests = render({"serviceAccount": {"create": False, "name": "reviewed"}})
    assert not manifests.all("ServiceAccount")
    assert {spec["serviceAccountName"] for spec in pod_specs(manifests)} == {"reviewed"}
    assert manifests.one("ClusterRoleBinding")["subjects"][0]["name"] == "reviewed"


def test_the_service_account_takes_annotations_and_the_role_can_be_left_out():
    manifests = render({"serviceAccount": {"annotations": {"a": "b"}}, "rbac": {"create": False}})
    assert manifests.one("ServiceAccount")["metadata"]["annotations"] == {"a": "b"}
    assert not manifests.all("ClusterRole") + manifests.all("ClusterRoleBinding")


def test_only_on_openshift_the_account_may_use_the_constraint_that_allows_host_pid():
    assert not render().all("Role")
    manifests = render({}, OPENSHIFT)
    role, binding = manifests.one("Role"), manifests.one("RoleBinding")
    assert role["rules"] == [
        {
            "apiGroups": ["security.openshift.io"],
            "resources": ["securitycontextconstraints"],
            "resourceNames": ["privileged"],
            "verbs": ["use"],
        }
    ]
    spec = pod_specs(manifests)[0]
    assert binding["roleRef"]["name"] == role["metadata"]["name"]
    assert binding["subjects"][0]["name"] == spec["serviceAccountName"]
    assert spec["securityContext"] == {"seLinuxOptions": {"type": "spc_t"}}
    assert not spec["containers"][0]["securityContext"]["privileged"]
