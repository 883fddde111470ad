"""Values that users stored with chart 0.2.0 still render whole.

stored/ has that chart's defaults, a user's values, and the manifests that it made of them, less the
rules, routes, dashboards and test pod.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.e2e.chart.helm import CHART, HELM, render

STORED = Path(__file__).parent / "stored"
VALUES = yaml.safe_load((STORED / "values.yaml").read_text())
# The chart's own version, and the source of its init container.
CHANGING_KEYS = {"helm.sh/chart", "app.kubernetes.io/version", "command"}


def lost(old, new, path=""):
    """The paths of whatever `old` has and `new` does not."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = old.keys() - CHANGING_KEYS
        return [each for key in keys for each in lost(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{path}: {item}" for item in old if all(lost(item, each) for each in new)]
    return [] if old == new else [path]


@pytest.fixture(params=["--values", "--reuse-values"])
def chart(request, tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in place of the new ones."""
    if request.param == "--values":
        return CHART
    copy = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(STORED / "defaults.yaml", copy / "values.yaml")
    return copy


@pytest.mark.parametrize("version", HELM)
def test_every_stored_value_keeps_its_effect(chart, version):
    manifests = render(VALUES, chart=chart, version=version)
    assert lost(list(yaml.safe_load_all((STORED / "manifests.yaml").read_text())), manifests) == []

    groups = manifests.one("PrometheusRule")["spec"]["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    alerts = {rule["alert"]: rule for rule in rules if "alert" in rule}
    assert "GPUIdleJob" not in alerts
    idle = alerts["GPUIdleHolder"]
    assert (idle["for"], idle["labels"]["squad"]) == ("7h", "gpu")
    assert idle["annotations"]["runbook_url"].startswith("https://wiki.example.org/gpumem/")
    assert idle["annotations"]["dashboard_url"].startswith("https://grafana.example.org/")
    expressions = "\n".join(rule["expr"] for rule in rules)
    for given in ("7201", "8 * 1024^3", '"serving"', '"tritonserver|vllm"', '"Vision"'):
        assert given in expressions
    receivers = manifests.one("AlertmanagerConfig")["spec"]["receivers"]
    assert receivers == VALUES["alertmanagerConfig"]["receivers"]
    assert "grafana" in {each["metadata"]["namespace"] for each in manifests.all("ConfigMap")}


@pytest.mark.parametrize("version", HELM)
def test_defaults_reused_from_chart_0_1_0_give_todays_release(version, tmp_path):
    defaults = yaml.safe_load((STORED / "defaults.yaml").read_text())
    added = ("hostState", "dra", "restartWithoutLibrarySeconds", "googleManagedPrometheus")
    for key in (*added, "allocations", "hostPodResources"):
        del defaults[key]
    copy = shutil.copytree(CHART, tmp_path / "chart")
    (copy / "values.yaml").write_text(json.dumps(defaults))
    for allocations in ({}, {"allocations": True}):
        # The old default, false, can't be told from a user's choice.
        values = allocations | {"networkPolicy": {"enabled": "auto"}}
        assert render(values, chart=copy, version=version) == render(values, version=version)
