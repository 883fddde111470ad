"""8,000 GPUs, every node with all of the demo's incidents."""

import json
import re

import pytest

from tests.dashboards import history
from tests.dashboards.fleets import BUSY, SICK, copies
from tests.dashboards.grafana import DASHBOARDS, View

NODES = 500  # of 16 GPUs
MOST_LINES = 16 * 16  # each GPU of 16 nodes
# VictoriaMetrics refuses a longer query.
LONGEST_QUERY = 16 * 1024


@pytest.fixture(scope="module")
def large(histories, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    history.store(folder, copies(histories("mixed")[1], NODES, minutes=1))
    with history.prometheus(folder) as server:
        yield server


@pytest.mark.long
@pytest.mark.parametrize("uid", DASHBOARDS)
def test_with_every_filter_open_what_is_drawn_stays_small(large, uid):
    view = View(large, uid, BUSY, hours=0.1)
    for title, panel in view.panels().items():
        assert len(panel) <= (MOST_LINES if isinstance(panel, dict) else 50), title
    for panel in view.dashboard["panels"]:
        for target in panel["targets"]:
            assert len(view.expr(target["expr"])) < LONGEST_QUERY, panel["title"]


@pytest.mark.long
def test_the_counts_are_of_the_whole_fleet(large, servers):
    one = View(servers("mixed"), "gpumem-fleet", BUSY, instance=SICK)
    fleet = View(large, "gpumem-fleet", BUSY)
    for title in ("Leaking", "To reclaim", "Unused GPUs"):
        assert fleet[title].value == NODES * one[title].value
    assert {row["Alert"].text for row in fleet["What is wrong"]} == {"Page"}


def test_the_fleet_graphs_only_series_of_whole_nodes():
    graphs = [each for each in DASHBOARDS["gpumem-fleet"]["panels"] if each["type"] == "timeseries"]
    names = set(re.findall(r"[\w:]*gpumem_[\w:]+", json.dumps(graphs)))
    assert names == {"instance:gpumem_memory_bytes:by_state"}
