"""What the JSON must be, whatever the data."""

import json
import re
from itertools import combinations

import pytest

from dashboards.generator import render
from tests.dashboards.grafana import DASHBOARDS
from tests.dashboards.history import RULE_GROUPS
from tests.support.tools import ROOT

RULES = [(group, rule) for group in RULE_GROUPS for rule in group["rules"]]
RELEASED = {
    "fleet": ("instance", "namespace", "user"),
    "gpu": ("instance", "gpu_uuid"),
    "process": ("namespace", "user", "workload", "job_id", "instance", "pid"),
    "waste": ("instance", "namespace", "user"),
}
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
    assert set(DASHBOARDS) == {f"gpumem-{name}" for name in (*RELEASED, "job")}


@pytest.mark.parametrize("name", RELEASED)
def test_released_links_keep_their_variables(name):
    variables = DASHBOARDS[f"gpumem-{name}"]["templating"]["list"]
    assert {each["name"] for each in variables} >= {"datasource", *RELEASED[name]}


@each_dashboard
def test_a_refresh_does_not_swap_what_a_link_chose(dashboard):
    """Reading a variable's choices again replaces a value that is no longer among them."""
    on_load, hidden = 1, 2
    for each in dashboard["templating"]["list"][1:]:
        assert each["refresh"] == on_load or each.get("hide") == hidden, each["name"]


@each_dashboard
def test_columns_are_hidden_in_old_and_new_grafana_alike(dashboard):
    for each in everything_in(dashboard):
        if isinstance(each, dict) and "properties" in each:
            names = {setting["id"] for setting in each["properties"]}
            assert ("custom.hidden" in names) == ("custom.hideFrom.viz" in names)


@pytest.mark.parametrize("file", sorted(ROOT.glob("dashboards/*.json")), ids=lambda file: file.name)
def test_it_fits_in_the_annotation_that_kubectl_apply_writes(file):
    assert len(json.dumps(file.read_text())) < 256 * 1024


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


def queries(dashboard):
    for each in everything_in(dashboard):
        if isinstance(each, dict) and ("expr" in each or each.get("type") == "query"):
            yield each.get("expr") or each["query"]


@each_dashboard
def test_every_query_is_short_enough_to_read_in_the_editor(dashboard):
    longest = max(queries(dashboard), key=len)
    assert len(longest) <= 1000, longest


@each_dashboard
def test_every_selector_names_its_metric(dashboard):
    """Google's managed Prometheus refuses a match on `__name__`, and a selector without a name."""
    for query in queries(dashboard):
        assert not re.search(r"__name__|(?<![\w:])\{", query), query


def test_the_series_behind_the_hours_are_recorded_once_a_minute():
    summed = set(re.findall(r"sum_over_time\(([\w:]+)", json.dumps(DASHBOARDS)))
    assert {group["interval"] for group, rule in RULES if rule.get("record") in summed} == {"1m"}


def test_a_cloud_nodes_name_fits_every_node_column():
    name = "gke-prod-us-central1-a100-pool-7f3c2a1b-x9k2"
    pixels_a_letter, padding = 7.3, 13  # as Grafana's table draws this name
    columns = [
        {setting["id"]: setting["value"] for setting in each["properties"]}
        for each in everything_in(DASHBOARDS)
        if isinstance(each, dict) and "properties" in each
    ]
    widths = [each["custom.width"] for each in columns if each.get("displayName") == "Node"]
    assert min(widths) >= pixels_a_letter * len(name) + padding
