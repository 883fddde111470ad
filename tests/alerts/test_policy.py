"""Each threshold from both sides: as shipped, by default, and for one team."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gpumem_exporter.commands.backtest.thresholds import load_thresholds
from tests.alerts.findings import GIB, HOUR, Node, evaluate
from tests.alerts.promtool import FILES, groups

MINUTES = 35
STORED = Path(__file__).parent / "stored"
# For each threshold: its alert, its default, how to make its finding, and which side alerts.
BELOW, ABOVE = 0.9, 1.1
THRESHOLDS = {
    "leak_page_seconds": ("GPUMemoryLeak", 4 * HOUR, Node.leak, BELOW),
    "leak_warning_seconds": (
        "GPUMemoryLeakSlow",
        168 * HOUR,
        lambda n, v: n.leak(v, "slow"),
        BELOW,
    ),
    "headroom_ratio": ("GPUMemoryHeadroomLow", 0.05, Node.headroom, BELOW),
    "idle_bytes": ("GPUIdleHolder", 2 * GIB, lambda n, v: n.holder("idle", v), ABOVE),
    "stopped_bytes": ("GPUStoppedHolder", GIB / 4, lambda n, v: n.holder("stopped", v), ABOVE),
    "outside_bytes": ("GPUOutsideAllocation", GIB / 16, lambda n, v: n.holder("outside", v), ABOVE),
    "unattributed_bytes": ("GPUMemoryUnattributed", GIB, Node.unattributed, ABOVE),
    "unused_seconds": ("GPUAllocatedUnused", 2 * HOUR, Node.unused, ABOVE),
    "stall_power_ratio": ("GPUJobStalled", 0.3, Node.spinning, BELOW),
}


def override(name, *lines):
    """A rule as the settings file shows it. Each line is a value and the labels that it is for."""
    selectors = (
        (value, ", ".join(f'{label}="{text}"' for label, text in labels.items()))
        for value, labels in lines
    )
    return {
        "record": "owner:gpumem_setting:override",
        "labels": {"name": name, "match": ",".join(lines[0][1])},
        "expr": "\nor ".join(
            f"{value} * present_over_time(gpumem_owner_info{{{labels}}}[1h])"
            for value, labels in selectors
        ),
    }


def with_settings(*added, keep=lambda rule: True):
    (settings,) = groups("settings")
    rules = [*filter(keep, settings["rules"]), *added]
    return [settings | {"rules": rules}, *groups(*FILES[1:])]


def either_side(scale=1, **team):
    """Two nodes for each threshold at `scale` times its default, and the alerts that they raise."""
    nodes, expected = [], set()
    for name, (alert, default, make, side) in THRESHOLDS.items():
        for factor in (BELOW, ABOVE):
            instance = "-".join([name, str(factor), *team.values()])
            nodes.append(make(Node(instance, **team), default * scale * factor))
            expected |= {(alert, instance)} if factor == side else set()
    return nodes, expected


def test_a_threshold_that_is_not_set_has_its_default():
    nodes, expected = either_side()
    fired = evaluate(nodes, MINUTES, groups(*FILES[1:])).fired(("alertname", "instance"))
    assert fired.keys() == expected


def test_the_shipped_settings_are_the_defaults():
    values, defaults = (
        {r["labels"]["name"]: r["expr"] for r in groups(file)[0]["rules"] if "labels" in r}
        for file in ("settings", "policy")
    )
    assert values == defaults
    assert values.keys() == {*THRESHOLDS, "leak_pages", "gpu_hour_price"}


def test_every_threshold_can_be_raised_or_lowered_for_one_team():
    rules = [
        override(name, (2 * default, {"namespace": "up"}), (default / 2, {"namespace": "down"}))
        for name, (_, default, _, _) in THRESHOLDS.items()
    ]
    cases = [either_side(k, namespace=team) for team, k in {"up": 2, "down": 0.5, "x": 1}.items()]
    nodes = [node for each, _ in cases for node in each]
    fired = evaluate(nodes, MINUTES, with_settings(*rules)).fired(("alertname", "instance"))
    assert fired.keys() == set().union(*(expected for _, expected in cases))


def test_the_most_specific_override_wins_in_the_rules_and_in_backtest(tmp_path):
    given = [
        (1, {"partition": "p"}),
        (4, {"namespace": "n"}),
        (2, {"account": "a"}),
        (5, {"account": "a", "partition": "q"}),
        (3, {"team": "t"}),
        (0, {"namespace": "n", "team": "u"}),
        (6, {"workload": "w"}),
    ]
    owners = {
        1: {"account": "b", "partition": "p"},
        2: {"account": "a", "partition": "p"},
        5: {"account": "a", "partition": "q"},
        4: {"namespace": "n", "team": "v"},
        3: {"namespace": "n", "team": "t"},
        0: {"namespace": "n", "team": "u"},
        6: {"team": "t", "workload": "w"},  # a tie
    }
    rules = with_settings(*(override("leak_page_seconds", line) for line in given))
    nodes = [Node(str(value), **labels) for value, labels in owners.items()]
    name = "owner:gpumem_setting:value"
    recorded = evaluate(nodes, 0, rules, kept=name).samples(name)
    assert {labels["instance"]: value for _, labels, value in recorded} == {
        str(value): value for value in owners
    }
    (tmp_path / "settings.yaml").write_text(json.dumps({"groups": rules[:1]}))
    thresholds = load_thresholds(tmp_path / "settings.yaml", ())
    assert [thresholds.for_owner(it).leak_page_seconds for it in owners.values()] == list(owners)


@pytest.mark.parametrize("fleet", [0, 1])
@pytest.mark.parametrize("order", [list, reversed])
def test_a_team_chooses_page_or_ticket_and_a_gap_in_the_data_does_not_undo_it(fleet, order):
    """Prometheus evaluates groups in no fixed order."""
    choice = override("leak_pages", (1 - fleet, {"account": "other"}))
    setting = {"record": "fleet:gpumem_setting:value", "labels": {"name": "leak_pages"}}
    rules = with_settings(
        choice, setting | {"expr": f"vector({fleet})"}, keep=lambda r: "leak_pages" not in str(r)
    )
    nodes = [
        Node(f"{account}-{kind}", away=range(10, 25), account=account).leak(HOUR, kind=kind)
        for account in ("usual", "other")
        for kind in ("gpu", "workers", "host", "cgroup")
    ]
    fired = evaluate(nodes, 30, list(order(rules))).fired(("instance", "severity"), user="ann")
    assert set(fired) == {
        (node.name, "critical" if node.name.startswith("usual") == fleet else "warning")
        for node in nodes
    }
    assert all(minutes[-25:] == list(range(6, 31)) for minutes in fired.values())


def test_the_example_in_the_settings_file_works():
    text = (STORED.parents[2] / "alerts/settings.rules.yaml").read_text()
    uncommented = re.sub(r"# (?=- record|  labels|  expr)", "", text)
    rules = [*yaml.safe_load(uncommented)["groups"], *groups(*FILES[1:])]
    nodes = [Node(name, namespace=name).holder("idle", 4 * GIB) for name in ("notebooks", "ml")]
    assert list(evaluate(nodes, 10, rules).fired("instance")) == ["ml"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_settings_file_that_was_edited_under_an_earlier_release_still_works(release):
    stored = yaml.safe_load((STORED / f"settings-{release}.yaml").read_text())["groups"]
    nodes = [
        Node("idle").holder("idle", 9 * GIB),
        Node("idle-under-their-threshold").holder("idle", 7 * GIB),
        Node("exempt-process").holder("idle", 9 * GIB, command="tritonserver"),
        Node("leak").leak(0.5 * HOUR),
        Node("leak-over-their-threshold").leak(2 * HOUR),
        Node("unused", job_id="1").unused(3 * HOUR),
        Node("exempt-pod", pod="p", gpumem_idle="Allowed").unused(3 * HOUR),
        Node("exempt-partition", job_id="2", partition="interactive").unused(3 * HOUR),
    ]
    fired = evaluate(nodes, 10, [*stored, *groups(*FILES[1:])]).fired(("instance", "severity"))
    assert set(fired) == {
        ("idle", "warning"),
        ("leak", "critical"),
        ("unused", "warning"),
        *([("exempt-partition", "warning")] if release == "0.1.0" else []),  # it had no such rule
    }


def test_rules_without_their_thresholds_say_so():
    rules = groups(*(name for name in FILES if name != "policy"))
    assert list(evaluate([Node("a").leak(60)], 15, rules).fired()) == ["GPUMemRulesIncomplete"]


def test_a_misspelt_threshold_gets_a_ticket_that_names_it():
    rules = with_settings(override("leak_page", (0, {"namespace": "ml"})))
    played = evaluate([Node("a", namespace="ml")], 10, rules)
    assert list(played.fired(("alertname", "name"))) == [("GPUMemThresholdUnknown", "leak_page")]
