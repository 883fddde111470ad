"""The chart's rules, dashboards and routes are the repository's, changed only as the values say."""

import json
import re
import subprocess

import yaml

from gpumem_exporter.commands.backtest.thresholds import load_thresholds
from tests.alerts.findings import GIB, Node, evaluate
from tests.alerts.promtool import RULE_FILES
from tests.alerts.recipes import recipe, with_a_teams_route
from tests.e2e.chart import operator_model
from tests.e2e.chart.helm import example, render
from tests.support.tools import ROOT, tool

ALERTS = ROOT / "alerts"
SHIPPED = [group for file in RULE_FILES for group in yaml.safe_load(file.read_text())["groups"]]


def groups(**values):
    manifests = render({"prometheusRule": {"enabled": True, **values}})
    return manifests.one("PrometheusRule")["spec"]["groups"]


def rules(groups, kind):
    return [rule for group in groups for rule in group["rules"] if kind in rule]


def succeed(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_rules_are_the_shipped_ones():
    assert groups() == SHIPPED


def test_the_most_specific_override_decides_each_teams_alerts(tmp_path):
    overrides = [
        ({"namespace": "nb-.*"}, {"leak_pages": 0, "idle_bytes": "8 * 1024^3"}),
        ({"namespace": "nb-prod"}, {"leak_pages": 1}),
        ({"team": "vision"}, {"idle_bytes": 2**30}),
        ({"partition": "debug", "account": 'a"b'}, {"leak_pages": 0}),
        ({"namespace": "^lab-.{2}$"}, {"leak_pages": 0}),
        ({"user": r"CORP\kim+ml"}, {"leak_pages": 0}),
    ]
    values = {
        "config": {"kubernetes": {"pod_labels": {"example.org/team": "team"}}},
        "prometheusRule": {
            "enabled": True,
            "overrides": [{"match": match, "thresholds": given} for match, given in overrides],
        },
    }
    rendered = render(values).one("PrometheusRule")
    assert rendered == render(values, version=3).one("PrometheusRule")
    owners = {
        "notebook": {"namespace": "nb-ann"},
        "production": {"namespace": "nb-prod"},
        "vision": {"namespace": "nb-bo", "team": "vision"},
        "debug": {"partition": "debug", "account": 'a"b'},
        "lab": {"namespace": "lab-01"},
        "kim": {"user": r"CORP\kim+ml"},
        "other": {"partition": "debug", "account": "c"},
    }
    nodes = [Node(name, **it).leak(600).holder("idle", 4 * GIB) for name, it in owners.items()]
    played = evaluate(nodes, 15, rendered["spec"]["groups"])
    pages = played.fired("instance", severity="critical").keys()
    assert pages == {"production", "other"}
    assert played.fired("instance", alertname="GPUMemoryLeak").keys() == owners.keys()
    idle = played.fired("instance", alertname="GPUIdleHolder").keys()
    assert idle == {"vision", "debug", "lab", "kim", "other"}

    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rendered))
    backtests = load_thresholds(tmp_path / "rules.yaml", ())
    assert {name for name, it in owners.items() if backtests.for_owner(it).leak_pages} == pages


def test_each_alert_has_a_switch():
    names = [rule["alert"] for rule in rules(SHIPPED, "alert")]
    mixed = groups(alerts={name: name == "GPUIdleHolder" for name in names})
    assert [rule["alert"] for rule in rules(mixed, "alert")] == ["GPUIdleHolder"]
    assert rules(mixed, "record") == rules(SHIPPED, "record")
    assert all(group["rules"] for group in mixed)


def test_an_alert_can_be_made_to_wait_longer():
    changed = rules(groups(**{"for": {"GPUIdleHolder": "7h"}}), "alert")
    (different,) = [rule for rule in changed if rule not in rules(SHIPPED, "alert")]
    assert (different["alert"], different["for"]) == ("GPUIdleHolder", "7h")


def test_thresholds_and_exemptions_change_what_prometheus_records(tmp_path):
    changed = groups(
        thresholds={
            "idle_bytes": 8 * 2**30,
            "leak_page_seconds": "2 * 3600",
            "stopped_bytes": 0,
            "gpu_hour_price": 2.5,
        },
        idleExemptions=[{"namespace": "serving", "pod": r"llm-\d+"}, {"command": 'say "hi"'}],
    )
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": changed}))
    holders = {
        1: 'namespace="serving", pod="llm-7"',
        2: 'namespace="serving", pod="llm-x"',
        3: 'namespace="research", pod="llm-7"',
        4: r'command="say \"hi\""',
        5: 'command="Xorg"',
    }
    expected = {
        'max(fleet:gpumem_setting:value{name="idle_bytes"})': [("{}", 8 * 2**30)],
        'max(fleet:gpumem_setting:value{name="leak_page_seconds"})': [("{}", 7200)],
        'max(fleet:gpumem_setting:value{name="stopped_bytes"})': [("{}", 0)],
        'max(fleet:gpumem_setting:value{name="gpu_hour_price"})': [("{}", 2.5)],
        "count by (namespace, pod) (allocation:gpumem_idle_exempt:selected)": [
            ('{namespace="serving", pod="llm-7"}', 1)
        ],
        "max by (pid) (process:gpumem_idle_exempt_bytes:selected)": [
            (f'{{pid="{pid}"}}', 9) for pid in (1, 4, 5)
        ],
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'gpumem_process_memory_used_bytes{{pid="{pid}", {labels}}}', "values": "9"}
            for pid, labels in holders.items()
        ]
        + [
            {"series": f"gpumem_device_allocation_info{{{holders[pid]}}}", "values": "1"}
            for pid in (1, 2, 3)
        ],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": "2m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples],
            }
            for expression, samples in expected.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [test]}))
    succeed(tool("promtool"), "test", "rules", "test.yaml", cwd=tmp_path)


def test_every_alert_gets_the_extra_labels_and_absolute_links():
    changed = groups(
        alertLabels={"squad": "gpu"},
        runbookBaseUrl="https://docs.example.org/gpumem/",
        grafanaBaseUrl="https://grafana.example.org",
    )
    assert rules(changed, "record") == rules(SHIPPED, "record")
    for new, old in zip(rules(changed, "alert"), rules(SHIPPED, "alert"), strict=True):
        assert new["labels"] == old["labels"] | {"squad": "gpu"}
        assert new["annotations"] == old["annotations"] | {
            "runbook_url": "https://docs.example.org/gpumem/" + old["annotations"]["runbook"],
            "dashboard_url": "https://grafana.example.org/" + old["annotations"]["dashboard"],
        }


def test_the_dashboards_are_the_shipped_ones():
    values = {"enabled": True, "namespace": "grafana", "annotations": {"grafana_folder": "GPU"}}
    found = {}
    for each in render({"dashboards": values}).all("ConfigMap"):
        if each["metadata"]["labels"].get("grafana_dashboard") == "1":
            assert each["metadata"]["namespace"] == "grafana"
            assert each["metadata"]["annotations"] == values["annotations"]
            # `kubectl apply` keeps a copy in an annotation, which may hold 256 KiB.
            assert len(json.dumps(each)) < 256 * 1024
            found |= each["data"]
    assert found
    assert found == {file.name: file.read_text() for file in ROOT.glob("dashboards/*.json")}


def alertmanager_config(**rule_values):
    values = example("kube-prometheus-stack") | {"prometheusRule": rule_values}
    return render(values).one("AlertmanagerConfig")["spec"]


def test_the_routes_and_inhibitions_are_the_shipped_ones():
    spec = alertmanager_config()
    shipped = yaml.safe_load((ALERTS / "alertmanager/alertmanager.yaml").read_text())
    assert [operator_model.route(spec["route"])] == shipped["route"]["routes"]
    assert list(map(operator_model.inhibit_rule, spec["inhibitRules"])) == shipped["inhibit_rules"]
    # The operator drops a resource that has a field it does not know, or no receiver at the top.
    fields = {"matchers", "receiver", "groupBy", "groupWait", "groupInterval", "repeatInterval"}
    assert spec["route"]["receiver"]
    for route in (spec["route"], *spec["route"]["routes"]):
        assert set(route) <= fields | {"routes", "continue"}


def test_the_manuals_route_for_a_team_is_the_same_in_the_chart_as_in_alertmanager():
    values = example("kube-prometheus-stack")
    given = recipe("alertmanagerConfig")
    values["alertmanagerConfig"]["routes"] = given["routes"]
    values["alertmanagerConfig"]["receivers"] += given["receivers"]
    route = render(values).one("AlertmanagerConfig")["spec"]["route"]
    assert [operator_model.route(route)] == with_a_teams_route()["route"]["routes"]


def test_receivers_need_no_template_file_and_give_absolute_links(tmp_path):
    def notification(text, file):
        annotations = {"summary": "A <leak>", "dashboard": "d/x", "runbook": "runbooks.md#x"}
        alert = {"status": "firing", "labels": {}, "annotations": annotations}
        (tmp_path / "data.json").write_text(json.dumps({"status": "firing", "alerts": [alert]}))
        flags = [f"--template.glob={file}", f"--template.text={text}", "--template.data=data.json"]
        return succeed(tool("amtool"), "template", "render", *flags, cwd=tmp_path)

    def texts(receivers):
        page, ticket = receivers
        (pagerduty,), (slack,) = page["pagerdutyConfigs"], ticket["slackConfigs"]
        details = pagerduty["details"][0]["value"]
        return [pagerduty["description"], details, slack["title"], slack["text"]]

    nothing = tmp_path / "nothing.tmpl"
    nothing.touch()
    given = texts(example("kube-prometheus-stack")["alertmanagerConfig"]["receivers"])
    for inlined, call in zip(texts(alertmanager_config()["receivers"]), given, strict=True):
        expected = notification(call, ALERTS / "alertmanager/gpumem.tmpl")
        assert "leak" in expected or "Runbook" in expected
        assert notification(inlined, nothing) == expected

    # As the example stands, every link is absolute.
    values = example("kube-prometheus-stack")
    _, details, _, slack = texts(render(values).one("AlertmanagerConfig")["spec"]["receivers"])
    for text in (details, slack):
        assert re.findall(r"(?:Dashboard|Runbook): (\S+)", notification(text, nothing)) == [
            values["prometheusRule"]["grafanaBaseUrl"] + "/d/x",
            values["prometheusRule"]["runbookBaseUrl"] + "/runbooks.md#x",
        ]

    urls = {"runbookBaseUrl": "https://d.example.org", "grafanaBaseUrl": "https://g.example.org/"}
    linked = notification(texts(alertmanager_config(**urls)["receivers"])[1], nothing)
    assert "https://d.example.org/runbooks.md#x" in linked
    assert "https://g.example.org/d/x" in linked


def test_googles_prometheus_keeps_the_workloads_labels_and_gets_rules_that_it_accepts():
    manifests = render(example("google-managed-prometheus"))
    scrape, pods = manifests.one("ClusterPodMonitoring")["spec"], manifests.one("DaemonSet")["spec"]
    assert scrape["targetLabels"] == {"metadata": ["node"]}
    assert scrape["selector"] == pods["selector"]
    (port,) = pods["template"]["spec"]["containers"][0]["ports"]
    assert scrape["endpoints"] == [{"port": port["name"], "interval": "15s"}]

    assert not manifests.all("PrometheusRule")
    assert manifests.one("ClusterRules")["spec"]["groups"] == SHIPPED
    # Its operator knows these fields alone, and refuses a rule that sets or selects its labels.
    googles = ("project_id", "location", "cluster")
    for group in SHIPPED:
        assert group.keys() == {"name", "interval", "rules"}
        for rule in group["rules"]:
            assert rule.keys() <= {"record", "alert", "expr", "for", "labels", "annotations"}
            assert not rule.get("labels", {}).keys() & googles
            assert not re.search(rf"\b({'|'.join(googles)})(=|!=|!~)", rule["expr"])


def test_googles_prometheus_follows_tls_and_passwords():
    web = {
        "tls": {"secretName": "tls", "serverName": "gpumem", "clientSecretName": "client"},
        "basicAuth": {"users": {"scraper": "$2y$04$" + "." * 53}, "secretName": "login"},
    }
    manifests = render(example("google-managed-prometheus") | {"web": web})
    (endpoint,) = manifests.one("ClusterPodMonitoring")["spec"]["endpoints"]

    def secret(name, key):
        return {"secret": {"namespace": "gpumem", "name": name, "key": key}}

    assert endpoint["scheme"] == "https"
    assert endpoint["basicAuth"] == {"username": "scraper", "password": secret("login", "password")}
    assert endpoint["tls"] == {
        "serverName": "gpumem",
        "ca": secret("tls", "ca.crt"),
        "cert": secret("client", "tls.crt"),
        "key": secret("client", "tls.key"),
    }
