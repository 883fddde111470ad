"""The shape of the rules: what keeps them readable, portable and fit for shards."""

import re
import subprocess
from collections import Counter

import pytest
import yaml

from gpumem_exporter.render import metrics
from tests.alerts.promtool import FILES, RULE_FILES, RULES, depth, groups, reads
from tests.support.stack import ALERTS, scaled
from tests.support.tools import ROOT, tool

GROUPS = groups()
# A page comes before its twin, which makes it a ticket.
ALERT_RULES = {rule["alert"]: rule for rule in reversed(RULES) if "alert" in rule}
MANUAL = (ROOT / "docs/alerts.md").read_text()
USERS_OWN = "owner:gpumem_setting:override"  # no shipped rule records it


def succeeds(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_promtool_finds_nothing_to_lint():
    succeeds(tool("promtool"), "check", "rules", "--lint=all", "--lint-fatal", *RULE_FILES)


def test_vmalert_accepts_the_rules():
    succeeds(tool("vmalert"), "-dryRun", *(f"-rule={file}" for file in RULE_FILES))


def test_alertmanager_accepts_the_example_receivers(tmp_path):
    folder = ALERTS / "alertmanager"
    config = yaml.safe_load((folder / "alertmanager.yaml").read_text())
    config |= yaml.safe_load((folder / "receivers.example.yaml").read_text())
    config["templates"] = [str(folder / name) for name in config["templates"]]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    succeeds(tool("amtool"), "check-config", tmp_path / "config.yaml")


def test_every_alert_has_a_runbook_and_a_line_in_the_manual():
    sections = re.findall(r"^## (\w+)$", (ROOT / "docs/runbooks.md").read_text(), re.M)
    assert sorted(sections) == sorted(ALERT_RULES)
    for name, rule in ALERT_RULES.items():
        assert rule["annotations"]["runbook"] == f"runbooks.md#{name.lower()}"
        assert {"summary", "description", "action", "dashboard"} <= set(rule["annotations"])
        assert rule["labels"]["origin"] == "gpumem"
        assert f"(runbooks.md#{name.lower()}) | {rule['labels']['severity']} |" in MANUAL


def test_every_threshold_and_every_series_that_others_read_is_in_the_manual():
    assert sorted(FILES) == [file.name.partition(".")[0] for file in RULE_FILES]
    thresholds = {rule["labels"]["name"] for rule in RULES if "name" in rule.get("labels", {})}
    recorded = {rule["record"] for rule in RULES if "record" in rule}
    read_by_no_rule = recorded - {name for rule in RULES for name in reads(rule)}
    assert [name for name in thresholds | read_by_no_rule if f"| `{name}` |" not in MANUAL] == []


def test_rules_and_manual_name_only_series_that_exist():
    exported = set(re.findall(r"`(gpumem_\w+)`", (ROOT / "docs/metrics.md").read_text()))
    recorded = {USERS_OWN, *(rule.get("record") for rule in RULES)}
    text = yaml.safe_dump(RULES, width=10**6) + MANUAL + (ROOT / "docs/runbooks.md").read_text()
    named = set(re.findall(r"(?:\b[a-z]+:)?gpumem_[\w:]*\w", text.replace("\\n", " ")))
    assert named - exported - recorded == {"gpumem_idle"}  # a label


def test_routes_name_only_alerts_that_exist():
    routes = (ALERTS / "alertmanager/alertmanager.yaml").read_text()
    patterns = {p for found in re.findall(r'alertname=~?"(.*?)"', routes) for p in found.split("|")}
    assert [p for p in patterns if not any(re.fullmatch(p, name) for name in ALERT_RULES)] == []


def test_a_rule_reads_only_what_is_recorded_before_it_and_so_never_its_own_past():
    for place, rule in enumerate(RULES):
        assert "ALERTS" not in f"{rule['expr']} {rule.get('annotations')}"
        assert reads(rule).isdisjoint(later.get("record") for later in RULES[place:]), rule


def test_no_chain_is_over_five_rules_deep_from_the_settings_to_an_alerts_text():
    assert max(1 + depth(name) for rule in RULES for name in reads(rule)) <= 5


def test_a_page_waits_for_no_other_group_than_the_thresholds():
    for group in GROUPS:
        if any("alert" in r and r["labels"]["severity"] == "critical" for r in group["rules"]):
            read = {name for rule in group["rules"] for name in reads(rule)}
            elsewhere = read - {rule.get("record") for rule in group["rules"]}
            assert all("_setting:" in name for name in elsewhere)


def test_every_group_fits_hosted_mimir():
    assert max(len(group["rules"]) for group in GROUPS) <= 20


@pytest.mark.parametrize("name", ALERT_RULES)
def test_an_alert_is_short_runs_at_most_one_query_and_builds_no_command_that_ends_anything(name):
    rule = ALERT_RULES[name]
    text = " ".join(rule["annotations"].values())
    assert len(rule["expr"].splitlines()) <= 8
    assert len(re.findall(r"\bquery\b", text)) <= 1
    assert not re.search(r"\b(kill|scancel|delete pod|docker stop) ", text)


def test_each_text_is_written_once():
    """A YAML alias is the same object as its anchor."""
    texts = {id(text): text for rule in RULES for text in rule.get("annotations", {}).values()}
    assert [text for text, n in Counter(texts.values()).items() if n > 1 and len(text) > 30] == []


def test_no_template_passes_on_a_label_that_may_be_missing():
    """vmalert makes it nil and not "". The template then fails, and the alert is never raised."""
    templates = " ".join(text for rule in RULES for text in rule.get("annotations", {}).values())
    calls = re.findall(r"printf .*?}}", templates, re.DOTALL)
    bare = r"(?<!or )\$labels\.(?:cluster|node|user|namespace|pod|workload|job_id)\b"
    assert calls
    assert [call for call in calls if re.search(bare, call)] == []


def test_no_rule_joins_or_sums_across_nodes_but_within_one_job_so_that_they_shard():
    # Thresholds are constants, which every shard records.
    for rule in (rule for rule in RULES if not rule.get("record", "").startswith("fleet:")):
        expr = re.sub(r"max\(fleet:|on \(\) fleet:", "", rule["expr"])
        for word, labels in re.findall(r"\b(on|by|ignoring|without) \((.*?)\)", expr):
            named = set(labels.split(", "))
            if word in ("on", "by"):
                jobs = ({"cluster", "_job"}, {"cluster", "namespace", "workload"})
                assert "instance" in named or any(job <= named for job in jobs), rule["expr"]
            else:
                assert "instance" not in named, rule["expr"]
        assert not re.search(r"\b(sum|min|max|avg|count|group|topk|quantile)\(", expr), expr


def test_every_released_name_is_still_there():
    released = yaml.safe_load((ROOT / "tests/alerts/released.yaml").read_text())
    for name, (severity, *annotations) in released["alerts"].items():
        assert ALERT_RULES[name]["labels"]["severity"] == severity
        assert set(annotations) <= ALERT_RULES[name]["annotations"].keys()
    assert set(released["series"]) <= {rule.get("record") for rule in RULES}
    assert set(released["settings"]) <= {rule.get("labels", {}).get("name") for rule in RULES}
    assert set(released["metrics"]) <= metrics.HELP.keys()


def test_speeding_the_rules_up_leaves_no_duration_behind():
    faster = yaml.safe_dump(scaled(GROUPS, 60))
    assert re.findall(r"(?:\[|offset |for: |interval: )\d+[dhms]\b", faster) == []
