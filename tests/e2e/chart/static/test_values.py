"""What the chart makes of its values, and which ones it refuses."""

import json
import re
import shutil
import tarfile

import pytest
import yaml
from msgspec.structs import asdict

from gpumem_exporter import __version__
from gpumem_exporter.config import Config, load_config
from gpumem_exporter.model.snapshot import Owner
from tests.e2e.chart.helm import CHART, HELM, example, helm, pod_spec, render
from tests.support.tools import ROOT

EXAMPLES = sorted(path.stem for path in CHART.glob("examples/*.yaml"))
HASH = "$2y$04$" + "." * 53


@pytest.mark.parametrize("name", EXAMPLES)
def test_helm_3_and_4_accept_each_example_and_agree(name):
    for version in HELM:
        result = helm("lint", "--strict", CHART, values=example(name), version=version)
        assert result.returncode == 0, result.stdout
    assert render(example(name), version=3) == render(example(name), version=4)


def test_the_pod_requests_no_gpu_and_runs_the_packages_version():
    (container,) = pod_spec()["containers"]
    assert container["image"] == f"gpumem-exporter:{__version__}"
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert set().union(*container["resources"].values()) == {"cpu", "memory"}


def test_the_nri_annotation_names_the_container():
    (key,) = example("gpu-operator-nri")["podAnnotations"]
    assert key.rpartition("/container.")[2] == pod_spec()["containers"][0]["name"]


def test_a_node_selector_replaces_the_guess_at_gpu_nodes():
    assert "nvidia.com/gpu.present" in json.dumps(pod_spec()["affinity"])
    assert "affinity" not in pod_spec({"nodeSelector": {"pool": "gpu"}})


@pytest.mark.parametrize("device", ["10de", "0302_10de", "0300_10de"])
def test_nodes_labelled_by_node_feature_discovery_get_a_pod(device):
    label = f"feature.node.kubernetes.io/pci-{device}.present"
    (required,) = pod_spec()["affinity"]["nodeAffinity"].values()
    term = {"matchExpressions": [{"key": label, "operator": "In", "values": ["true"]}]}
    assert term in required["nodeSelectorTerms"]


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        (example("gpu-operator-nri"), "120"),
        ({"restartWithoutLibrarySeconds": 0}, "0"),
        ({"config": {"processes": None}}, "120"),
        ({"config": {"processes": {"watch": ["serve"]}}}, "0"),
        ({"config": {"processes": {"watch": ["serve"]}}, "restartWithoutLibrarySeconds": 9}, "9"),
    ],
)
def test_the_exporter_restarts_for_a_late_toolkit_unless_it_watches_host_ram(values, seconds):
    variable = {"name": "GPUMEM_EXIT_WITHOUT_LIBRARY_SECONDS", "value": seconds}
    assert variable in pod_spec(values)["containers"][0]["env"]


def test_under_dra_the_exporter_alone_claims_every_gpu_for_watching():
    manifests = render(example("gpu-operator-dra"))
    template, spec = manifests.one("ResourceClaimTemplate"), pod_spec(example("gpu-operator-dra"))
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert (request["exactly"]["allocationMode"], request["exactly"]["adminAccess"]) == (
        "All",
        True,
    )
    (claim,) = spec["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == template["metadata"]["name"]
    assert spec["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
    assert "claims" not in spec["initContainers"][0]["resources"]


def test_confirm_holders_leaves_apparmor_where_kubernetes_has_the_field():
    def context(version):
        spec = pod_spec({"confirmHolders": True}, f"--kube-version={version}")
        return spec["containers"][0]["securityContext"]

    assert context("1.30.2-gke.1")["appArmorProfile"] == {"type": "Unconfined"}
    assert "appArmorProfile" not in context("1.29.0")


def test_without_host_accounts_and_cgroups_nothing_of_the_node_is_mounted():
    spec = json.dumps(pod_spec({"hostPasswd": "", "hostCgroups": ""}))
    assert "hostPath" not in spec
    assert "passwd" not in spec


def test_events_need_only_the_right_to_create_them():
    off, on = render(), render({"events": True, "config": {"kubernetes": {"node_name": "n"}}})
    create = {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}
    assert on.one("ClusterRole")["rules"] == [*off.one("ClusterRole")["rules"], create]
    assert "events" not in off.one("ConfigMap")["data"]["config.yaml"]
    config = yaml.safe_load(on.one("ConfigMap")["data"]["config.yaml"])
    assert config == {"kubernetes": {"node_name": "n", "events": True}}


def test_allocations_need_root_one_read_only_folder_and_the_right_to_get_claims():
    folder = "/var/lib/k0s/kubelet/pod-resources"
    values = {"allocations": True, "hostPodResources": folder}
    off, on = pod_spec(values | {"allocations": False}), pod_spec(values)
    (before,), (after,) = off["containers"], on["containers"]
    assert after["args"] == [*before["args"], "--allocations"]
    as_root = {"runAsUser": 0, "runAsNonRoot": False}
    assert after["securityContext"] == before["securityContext"] | as_root
    *mounts, mount = after["volumeMounts"]
    assert (mounts, mount["readOnly"]) == (before["volumeMounts"], True)
    assert mount["mountPath"] == str(Config().allocations.kubelet_socket.parent)
    volume = {"name": mount["name"], "hostPath": {"path": folder, "type": "Directory"}}
    assert on["volumes"] == [*off["volumes"], volume]
    claims = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]}
    usual = render().one("ClusterRole")["rules"]
    assert render(values).one("ClusterRole")["rules"] == [*usual, claims]


def state_volume(spec):
    (volume,) = (each for each in spec["volumes"] if each["name"] == "gpumem-state")
    return volume.get("hostPath", {}).get("path")


def test_each_release_has_a_state_folder_of_its_own():
    assert [
        state_volume(pod_spec()),
        state_volume(pod_spec({}, "--namespace=other")),
        state_volume(pod_spec({"fullnameOverride": "mig"})),
        state_volume(pod_spec({"hostState": "/data/", "hostPasswd": "", "hostCgroups": ""})),
    ] == [
        "/run/gpumem-exporter/gpumem/gpumem-exporter",
        "/run/gpumem-exporter/other/gpumem-exporter",
        "/run/gpumem-exporter/gpumem/mig",
        "/data/gpumem/gpumem-exporter",
    ]


def test_the_root_init_container_has_only_chown_and_comes_only_with_host_state():
    (init,) = pod_spec({"privileged": True, "mig": True})["initContainers"]
    context = init["securityContext"]
    assert context["capabilities"] == {"drop": ["ALL"], "add": ["CHOWN"]}
    assert not context.get("privileged")
    assert not context["allowPrivilegeEscalation"]
    assert [mount["name"] for mount in init["volumeMounts"]] == ["gpumem-state"]
    without = pod_spec({"hostState": ""})
    assert "initContainers" not in without
    assert state_volume(without) is None


def test_the_exporter_reads_the_config_as_given(tmp_path):
    config = {
        "processes": {"limit": 100000, "watch": ["^python .*: #train$", "no"]},
        "kubernetes": {"pod_labels": {"example.org/team": "team"}},
    }
    file = tmp_path / "config.yaml"
    file.write_text(render({"config": config}).one("ConfigMap")["data"]["config.yaml"])
    loaded = load_config(file)
    assert loaded.processes.limit == 100000
    assert [pattern.pattern for pattern in loaded.processes.watch] == config["processes"]["watch"]
    assert loaded.kubernetes.pod_labels == (("example.org/team", "team"),)


def test_the_schema_has_the_exporters_config_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())
    sections = schema["properties"]["config"]["properties"]
    assert {name: set(each["propertyNames"]["enum"]) for name, each in sections.items()} == {
        name: set(section.__struct_fields__) for name, section in asdict(Config()).items()
    }


def receiver_with_title(title):
    values = example("kube-prometheus-stack")
    values["alertmanagerConfig"]["receivers"][1]["slackConfigs"][0]["title"] = title
    return values


def rule_values(**values):
    return {"prometheusRule": {"enabled": True, **values}}


def overrides(*matches, **thresholds):
    thresholds = thresholds or {"idle_bytes": 1}
    return rule_values(overrides=[{"match": each, "thresholds": thresholds} for each in matches])


def routes(*given):
    values = example("kube-prometheus-stack")
    values["alertmanagerConfig"]["routes"] = list(given)
    return values


@pytest.mark.parametrize("version", HELM)
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"podmonitor": {"enabled": True}}, "podmonitor"),
        ({"podMonitor": {"enable": True}}, "enable"),
        ({"podMonitor": {"enabled": "false"}}, "podMonitor.enabled"),
        ({"podMonitor": {"interval": "5m"}}, "interval"),
        ({"podMonitor": {"relabelings": [{"target_label": "a"}]}}, "target_label"),
        ({"podMonitor": {"enabled": True}, "serviceMonitor": {"enabled": True}}, "not both"),
        ({"podMonitor": {"enabled": True}, **example("google-managed-prometheus")}, "not both"),
        ({"restartWithoutLibrarySeconds": "2m"}, "restartWithoutLibrarySeconds"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"image": {"repository": "registry:5000/gpumem:0.1"}}, "repository"),
        ({"hostState": "var/lib"}, "hostState"),
        ({"allocations": {"enabled": True}}, "allocations"),
        ({"config": {"allocations": {"enabled": True}}}, "set `allocations: true`"),
        ({"allocations": True, "config": {"kubernetes": {"enabled": False}}}, "can't be false"),
        ({"hostPodResources": "/var/lib/kubelet/pod-resources/kubelet.sock"}, "socket's folder"),
        ({"config": {"orphans": {"grace": 5}}}, "grace"),
        ({"web": {"tls": {"secretName": "a"}}}, "serverName is needed"),
        ({"web": {"tls": {"clientSecretName": "a"}}}, "secretName is needed"),
        ({"web": {"basicAuth": {"users": {"a": HASH}}}}, "needs both"),
        ({"web": {"basicAuth": {"users": {"a": "hunter2"}, "secretName": "b"}}}, "not a bcrypt"),
        ({"image": {"digest": "0123abcd"}}, "digest"),
        ({"imagePullSecrets": [{"name": "a", "namespace": "b"}]}, "namespace"),
        ({"securityContext": {"runAsuser": 1000}}, "runAsuser"),
        ({"podSecurityContext": {"seccompProfile": {"typ": "Localhost"}}}, "typ"),
        ({"podSecurityContext": {"runAsNonRoot": True}, "allocations": True}, "need root"),
        ({"securityContext": {"runAsUser": 1000}, "confirmHolders": True}, "need root"),
        ({"securityContext": {"privileged": False}, "privileged": True}, "contradict"),
        ({"serviceAccount": {"create": False}}, "set serviceAccount.name"),
        ({"resources": {"limits": {"memroy": "1Gi"}}}, "memroy"),
        ({"affinity": {"nodeAffinity": {"required": {}}}}, "required"),
        ({"extraEnv": [{"name": "A", "valeu": "b"}]}, "valeu"),
        ({"extraVolumes": [{"name": "a", "hostpath": {}}]}, "hostpath"),
        ({"extraVolumeMounts": [{"name": "a", "readonly": True}]}, "readonly"),
        ({"networkPolicy": {"from": [{"podSelector": {"matchLabel": {}}}]}}, "matchLabel"),
        ({"alertmanagerConfig": {"receivers": [{"name": "a", "slack_configs": []}]}}, "slack_c"),
        (receiver_with_title('{{ template "gpumem.titel" . }}'), 'no template "gpumem.titel"'),
        ({"networkPolicy": {"enabled": True}, "hostNetwork": True}, "does not protect"),
        ({"alertmanagerConfig": {"enabled": True}}, "needs one named gpumem-"),
        (rule_values(alerts={"GpuIdleHolder": False}), 'no "GpuIdleHolder".*GPUIdleHolder'),
        (rule_values(thresholds={"idle": 5}), 'no "idle".*idle_bytes'),
        (rule_values(thresholds={"idle_bytes": "2Gi"}), "give a number"),
        (overrides({"team": "a"}), '"team".*pod_labels'),
        (overrides({}), "overrides"),
        (overrides({"namespace": "nb-*"}), "not a glob"),
        (overrides({"partition": "debug|gpu*"}), "not a glob"),
        (overrides({"namespace": "*"}), "not a glob"),
        (overrides({"account": "a)|(b"}), "not a valid regular expression"),
        (overrides({"namespace": "a", "account": "b"}), "never matches"),
        (overrides({"account": "a"}, {"account": "a"}), "idle_bytes twice"),
        (overrides({"account": "a"}, gpu_hour_price=2), 'no "gpu_hour_price"'),
        (overrides({"account": "a"}, idle_bytes="2Gi"), r"overrides.*idle_bytes.*give a number"),
        (routes({"receiver": "vison"}), 'no receiver "vison"'),
        (routes({"matchers": ['namespace="vision"']}), "matchers"),
        (rule_values(idleExemptions=[{}]), "idleExemptions"),
        (rule_values(idleExemptions=[{"namespce": "serving"}]), '"namespce".* namespace,'),
        (rule_values(idleExemptions=[{"pod": "llm-*"}]), "not a glob"),
        (rule_values(idleExemptions=[{"namespace": "a, b"}]), "Join several with"),
        (rule_values(idleExemptions=[{"command": "/usr/bin/tritonserver"}]), "no path"),
        (rule_values(idleExemptions=[{"pid": "1", "account": "a"}]), "never matches"),
        (rule_values(**{"for": {"GPUIdle": "7h"}}), 'no "GPUIdle"'),
        (rule_values(idleExemptions=[{"pod": "("}]), "not a valid regular expression"),
        (rule_values(alertLabels={"severity": "info"}), "severity"),
        (rule_values(runbookBaseUrl="wiki.example.org"), "runbookBaseUrl"),
    ],
)
def test_a_mistake_is_refused_by_name(values, message, version):
    result = helm("template", CHART, values=values, version=version)
    assert result.returncode != 0
    assert re.search(message, result.stderr.partition("Error:")[2], re.DOTALL), result.stderr
    assert "hunter2" not in result.stderr


def test_an_exemption_may_use_any_label_that_the_release_gives_a_series():
    labels = ["team", "owner", "rack", "region"]
    values = rule_values(
        idleExemptions=[{label: "A b"} for label in labels] + [{"pod": "(?i)LLM-.*|web-.*"}],
        extraSeriesLabels=["region"],
    )
    values["config"] = {
        "kubernetes": {"pod_labels": {"a/team": "team"}, "pod_annotations": {"a/owner": "owner"}}
    }
    values["podMonitor"] = {"relabelings": [{"targetLabel": "rack", "replacement": "A b"}]}
    rules = json.dumps(render(values).one("PrometheusRule"))
    assert [label for label in labels if f"{{{label}=~" in rules] == labels


def test_an_exemption_may_use_each_owner_label():
    labels = Owner.__annotations__.keys() - {"extra"}
    manifests = render(rule_values(idleExemptions=[{label: "7"} for label in labels]))
    rules = json.dumps(manifests.one("PrometheusRule"))
    assert {label for label in labels if f'{{{label}=~\\"7' in rules} == labels


def test_every_object_in_the_schema_limits_its_keys_unless_users_name_them():
    def open_objects(schema, name):
        if isinstance(schema, dict):
            is_object = "object" in schema.get("type", ())
            limited = "propertyNames" in schema or schema.get("additionalProperties") is False
            if is_object and not limited:
                yield name
            for key, child in schema.items():
                yield from open_objects(child, key)

    schema = json.loads((CHART / "values.schema.json").read_text())
    checked_by_templates = {"alerts", "for", "thresholds"}
    assert set(open_objects(schema, "")) == {"global", "strings", *checked_by_templates}


def test_the_package_stands_alone_and_leaves_development_files_out(tmp_path):
    assert helm("package", CHART, f"--destination={tmp_path}").returncode == 0
    (package,) = tmp_path.glob("*.tgz")
    values = example("kube-prometheus-stack")
    assert render(values, chart=package) == render(values)
    with tarfile.open(package) as archive:
        linked = [name for name in archive.getnames() if re.search("/files/.+/", name)]
    assert linked
    assert not [name for name in linked if re.search(r"\.pyc?$|/tests/", name)]


def test_a_checkout_without_links_is_refused(tmp_path):
    """Git on Windows writes a link as a small text file."""
    copy = shutil.copytree(CHART, tmp_path / "chart", symlinks=True)
    for name in ("alerts", "dashboards"):
        (copy / "files" / name).unlink()
        (copy / "files" / name).write_text(f"../../../{name}")
    for switch in ("prometheusRule", "dashboards", "alertmanagerConfig"):
        assert "whole checkout" in helm("template", copy, f"--set={switch}.enabled=true").stderr


def test_the_reference_names_every_value():
    def paths(values, prefix=""):
        for key, value in values.items():
            if isinstance(value, dict) and value and key not in ("resources", "labels"):
                yield from paths(value, f"{prefix}{key}.")
            else:
                yield prefix + key

    reference = (ROOT / "docs/kubernetes.md").read_text().partition("\n## Values\n")[2]
    documented = set()
    for cell in re.findall(r"^\| (`.*?`) \|", reference, re.MULTILINE):
        first, *others = re.findall("`(.+?)`", cell)
        section = first.rpartition(".")[0]
        documented |= {first, *(section + n if n.startswith(".") else n for n in others)}
    assert documented == set(paths(yaml.safe_load((CHART / "values.yaml").read_text())))
