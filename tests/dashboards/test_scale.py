"""8,000 GPUs, every node with all of the demo's incidents."""

import json
import re

from tests.dashboards import history
from tests.dashboards.fleets import SICK
from tests.dashboards.grafana import DASHBOARDS, View

NODES, MINUTE = 1000, 75
FLEET = DASHBOARDS["gpumem-fleet"]


def test_the_fleet_draws_no_more_for_a_thousand_nodes(histories, servers, tmp_path):
    read, now = set(re.findall(r"[\w:]+", json.dumps(FLEET))), history.epoch(MINUTE)
    history.store(
        tmp_path,
        {
            series.replace(SICK, f"node-{number}"): {now: samples[now]}
            for series, samples in histories["mixed"][1].items()
            if now in samples and series.partition("{")[0] in read
            for number in range(NODES)
        },
    )
    one = View(servers["mixed"], "gpumem-fleet", MINUTE, instance=SICK)
    with history.prometheus(tmp_path) as server:
        panels = View(server, "gpumem-fleet", MINUTE).panels()
    for title in ("Leaking", "Orphaned", "Stopped"):
        assert panels[title].value == NODES * one[title].value
    for title in ("Leaks, soonest out of memory first", "Holders to reclaim", "Xid errors"):
        assert len(panels[title]) == 50
        assert all(cell.value is not None for row in panels[title] for cell in row.values())
    assert len(panels["Where the GPU memory is"]) <= 7


def test_the_fleet_graphs_only_series_of_whole_nodes():
    graphs = [panel for panel in FLEET["panels"] if panel["type"] == "timeseries"]
    names = set(re.findall(r"[\w:]*gpumem_[\w:]+", json.dumps(graphs)))
    assert names == {"instance:gpumem_memory_bytes:by_state"}
