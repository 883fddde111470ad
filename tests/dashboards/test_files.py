"""What the JSON must be, whatever the data."""

import re
from itertools import combinations
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from dashboards.generator import events, render
from tests.dashboards.grafana import DASHBOARDS
from tests.dashboards.history import RULE_FILES
from tests.support.tools import ROOT

RULES = [
    (group, rule)
    for file in RULE_FILES
    for group in yaml.safe_load(file.read_text())["groups"]
    for rule in group["rules"]
]
each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def everything_in(value):
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from everything_in(child)


def test_the_json_is_what_the_generator_writes():
    committed = {file.name: file.read_text() for file in ROOT.glob("dashboards/*.json")}
    assert committed == render(), "run .venv/bin/python -m dashboards.generator"


def test_the_uids_stay():
    assert set(DASHBOARDS) == {"gpumem-fleet", "gpumem-gpu", "gpumem-process", "gpumem-waste"}


@each_dashboard
def test_panels_are_described_and_do_not_overlap(dashboard):
    def squares(panel):
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        assert x + w <= 24
        return {(across, down) for across in range(x, x + w) for down in range(y, y + h)}

    assert all(panel["description"] for panel in dashboard["panels"])
    for one, other in combinations(dashboard["panels"], 2):
        assert one["id"] != other["id"]
        assert not squares(one) & squares(other)


@each_dashboard
def test_every_query_goes_to_the_chosen_data_source(dashboard):
    queries = [
        each
        for each in everything_in(dashboard)
        if isinstance(each, dict) and ("expr" in each or each.get("type") == "query")
    ]
    assert {each["datasource"]["uid"] for each in queries} == {"${datasource}"}
    first = dashboard["templating"]["list"][0]
    assert (first["name"], first["type"], first["query"]) == (
        "datasource",
        "datasource",
        "prometheus",
    )


@each_dashboard
def test_queries_name_only_series_that_exist(dashboard):
    """A misspelt one behind `or` or `unless` would fail no query."""
    known = {rule.get("record") for _, rule in RULES}
    known |= set(re.findall(r"`(gpumem_\w+)`", (ROOT / "docs/metrics.md").read_text()))
    text = " ".join(each for each in everything_in(dashboard) if isinstance(each, str))
    assert set(re.findall(r"[\w:]*gpumem_[\w:]+", text)) <= known


def test_a_word_has_one_colour_everywhere():
    colours = {}
    for each in everything_in(DASHBOARDS):
        if isinstance(each, dict) and each.keys() == {"text", "color"}:
            assert colours.setdefault(each["text"], each["color"]) == each["color"], each["text"]
    assert len({colours[word] for word in ("Leaking", "Levelled off", "None", "No data")}) == 4


def test_alerts_link_to_dashboards_and_variables_that_exist():
    links = [rule["annotations"]["dashboard"] for _, rule in RULES if "alert" in rule]
    assert links
    for link in map(urlsplit, links):
        variables = DASHBOARDS[link.path.removeprefix("d/")]["templating"]["list"]
        assert parse_qs(link.query).keys() <= {f"var-{each['name']}" for each in variables}


@pytest.mark.parametrize(
    ("cause", "alert"),
    [("application", "GPUXidApplicationFault"), ("hardware", "GPUXidHardwareFault")],
)
def test_xid_causes_are_those_of_the_alerts(cause, alert):
    (expr,) = (rule["expr"] for _, rule in RULES if rule.get("alert") == alert)
    assert f'xid=~"{events.CAUSES[cause]}"' in expr


def test_the_series_behind_gib_hours_are_recorded_once_a_minute():
    summed = ("owner:gpumem_idle_bytes:sum", "instance:gpumem_memory_bytes:by_state")
    assert {group["interval"] for group, rule in RULES if rule.get("record") in summed} == {"1m"}
