"""Every incident through every view: `who`, the node page, `backtest`, the rules, `report` and the
dashboards' queries. No two may disagree."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from gpumem_exporter.commands.demo import INCIDENTS
from gpumem_exporter.commands.demo.simulation import Simulation
from gpumem_exporter.render import metrics
from tests.agreement.incidents import SCRIPT
from tests.agreement.views import RAM, VIEWS
from tests.alerts import promtool
from tests.dashboards import history
from tests.dashboards.history import FIRST_MINUTE, epoch
from tests.support.exporter import run
from tests.support.scripted import ScriptedNode
from tests.support.tools import ROOT

pytestmark = pytest.mark.long

# At these minutes every alert has had its wait. Views list an event for 15 to 60 minutes, so none
# is of an age in between.
MINUTES = (30, 87, 110, 168)
# All that the views must say between them, less names and times left.
EXPECTED = {
    "demo": {
        # The service starts again as 11011 to 11013, and pages early.
        "leak": {"0 11001", "0 11002", "RAM 11003", "5 55001", "0 11011", "0 11012", "RAM 11013"},
        "out of memory": {"0 11001", "0 11002", "RAM 11003"},
        "xid": {"2 31"},
        "stopped": {"3 33001"},
        "idle": {"5 55001"},
        "orphaned": {"6 66001", "6 77001"},
        "unused": {"9", "10", "11", "12"},
        "stalled": {"13 99001", "14 99002"},
    },
    "scripted": {
        "spare": {"1 3001", "2 3001"},
        "unused": {"1", "2"},
        "leak": {"4 4001", "9 6001", "10 8001"},
        "xid": {"11 48", "12 79"},
        "lost": {"12"},
        "stalled": {"13 7201", "14 7202"},
    },
}


@dataclass
class Node:
    name: str
    snapshots: dict  # by minute
    folder: object = None
    server: object = None
    backtest: list = ()

    def scrape(self, minute):
        target = {"job": "any", "instance": self.name}
        yield "up", target, 1
        for family in metrics.families(self.snapshots[minute]):
            yield from ((each.name, each.labels | target, each.value) for each in family.samples)

    def date(self, minute):
        return datetime.fromtimestamp(epoch(minute), UTC).isoformat()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder, minutes = tmp_path_factory.mktemp("agreement"), range(FIRST_MINUTE, MINUTES[-1] + 1)
    played = {"demo": Simulation(INCIDENTS, epoch(0)), "scripted": ScriptedNode(SCRIPT, epoch(0))}
    nodes = {
        name: Node(name, {minute: each.snapshot_at(minute) for minute in minutes}, folder)
        for name, each in played.items()
    }
    scrapes = [node.scrape for node in nodes.values()]
    # Each file after those that it reads, so that no figure is a minute old.
    rules = [ROOT / f"alerts/{name}.rules.yaml" for name in promtool.FILES]
    history.store(folder, history.replay(folder, scrapes, minutes[-1], rules, MINUTES))
    with history.prometheus(folder) as server:
        for name, node in nodes.items():
            span = (f"--since={node.date(minutes[0])}", f"--until={node.date(minutes[-1])}")
            source = (f"--prometheus=http://{server.address}", f'--selector=instance="{name}"')
            done = run("backtest", *source, *span, "--json")
            assert done.returncode == 0, done.stderr
            node.server, node.backtest = server, json.loads(done.stdout)["alerts"]
        yield nodes


def claims(view, node, minute):
    read, kinds = VIEWS[view]
    found = {claim for claim in read(node, minute) if claim.kind in kinds}
    # A rank that waits in a stalled job is idle too, which not every view goes on to say.
    return found - {each._replace(kind="idle") for each in found if each.kind == "stalled"}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_incident_is_found_and_nothing_else(nodes, name):
    found = {}
    for minute in MINUTES:
        for kind, *subject in claims("who_json", nodes[name], minute):
            found.setdefault(kind, set()).add(" ".join(filter(None, subject)))
    assert found.pop("name")
    assert found.pop("time left")
    assert found == EXPECTED[name]


@pytest.mark.parametrize("minute", MINUTES)
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("view", [name for name in VIEWS if name != "who_json"])
def test_a_view_says_what_whos_json_does(nodes, view, name, minute):
    kinds = VIEWS[view][1]
    expected = {each for each in claims("who_json", nodes[name], minute) if each.kind in kinds}
    said = claims(view, nodes[name], minute)
    if view == "report":  # of a moment, it lists only the GPUs and the exits
        expected = {it for it in expected if it.gpu != RAM or it.kind in ("out of memory", "name")}
    # A view need name only the processes that it has something to say of. A stall's ticket
    # is about a whole job.
    about = {(each.gpu, each.pid) for each in said if each.kind not in ("time left", "stalled")}
    unsaid = {
        each for each in expected if each.kind == "name" and (each.gpu, each.pid) not in about
    }
    expected -= unsaid
    assert (sorted(said - expected), sorted(expected - said)) == ([], []), "(only here, missing)"


@pytest.mark.parametrize("name", EXPECTED)
def test_backtest_raises_each_alert_in_the_same_minute_as_the_rules(nodes, name):
    node = nodes[name]
    query = f'ALERTS{{instance="{name}", alertname=~".*Leak.*", alertstate="firing"}}'
    rows = node.server.get("query_range", query=query, start=0, end=epoch(MINUTES[-1]), step=60)

    def key(alertname, labels):
        return alertname, labels.get("gpu"), labels["pid"]

    live = {
        key(row["metric"]["alertname"], row["metric"]): row["values"][0][0]
        for row in rows["result"]
    }
    replayed = {
        key(it["alertname"], it["labels"]): it["starts_at"] for it in reversed(node.backtest)
    }
    # The history begins in the middle of the workers' earlier life, which `backtest` so takes for
    # a shorter one. That makes it a little quicker to call the next a repeat.
    repeats = {key("GPUMemoryLeak", {"gpu": "0", "pid": pid}) for pid in ("11001", "11002")}
    assert replayed == {
        alert: pytest.approx(time, abs=180 if alert in repeats else 60)
        for alert, time in live.items()
    }


@pytest.mark.parametrize(
    ("name", "job_id"), [("demo", "4411"), *(("scripted", job) for job in ("300", "500", "600"))]
)
def test_a_jobs_report_has_the_same_unused_gpus_and_leaks(nodes, name, job_id):
    node, minute = nodes[name], MINUTES[-1]
    span = (f"--since={node.date(FIRST_MINUTE)}", f"--until={node.date(minute)}")
    source = f"--prometheus=http://{node.server.address}"
    (found,) = json.loads(run("report", source, f"--job={job_id}", *span, "--json").stdout)["runs"]
    gpus = {gpu["gpu"]: gpu["state"] for gpu in found["gpus"]}
    said = {(each.kind, each.gpu) for each in claims("who_json", node, minute)}
    assert gpus == {gpu: "unused" if ("unused", gpu) in said else "used" for gpu in gpus}
    assert (found["growth"]["verdict"] == "leak") == any(("leak", gpu) in said for gpu in gpus)
