"""A team's thresholds, through the exporter, the rules and `backtest`."""

import json

import pytest
import yaml

from gpumem_exporter.commands.demo.processes import SERVING, SimulatedProcess, in_pod
from tests.agreement.incidents import MIB, grows
from tests.agreement.test_views_agree import Node
from tests.alerts import promtool
from tests.alerts.test_policy import override, with_settings
from tests.dashboards import history
from tests.dashboards.history import FIRST_MINUTE, epoch
from tests.support.exporter import run
from tests.support.scripted import Script, ScriptedNode, job
from tests.support.tools import ROOT

pytestmark = pytest.mark.long
LAST_MINUTE = 30


def with_managed_memory(minute, reading):
    """On GPUs 2 and 3, memory grows that is charged to no process."""
    size = int(minute - FIRST_MINUTE) * 200 * MIB * (reading.card.gpu in (2, 3))
    used, free = reading.memory.used + size, reading.memory.free - size
    return reading._replace(memory=reading.memory._replace(used=used, free=free))


def pod(pid, namespace, **fields):
    return SimulatedProcess(
        pid, "python", in_pod(SERVING, namespace, "app"), FIRST_MINUTE, **fields
    )


SCRIPT = Script(
    processes=[
        *job(400, grows(0, 2048, 200), start=FIRST_MINUTE),
        pod(8001, "serving", **grows(1, 2048, 200)),
        pod(8002, "notebooks", **grows(2, 900, 0)),
        pod(8003, "vision", **grows(3, 900, 0)),
    ],
    edit=with_managed_memory,
)
OVERRIDES = [
    override("leak_pages", (0, {"partition": "gpu"})),
    override("leak_pages", (0, {"namespace": "notebooks"}), (0, {"namespace": "srving"})),
]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The alerts that fire at the end, and the result of `backtest`."""
    folder, scripted = tmp_path_factory.mktemp("teams"), ScriptedNode(SCRIPT, epoch(0))
    minutes = range(FIRST_MINUTE, LAST_MINUTE + 1)
    node = Node("node", {minute: scripted.snapshot_at(minute) for minute in minutes})
    settings = folder / "settings.rules.yaml"
    settings.write_text(yaml.safe_dump({"groups": with_settings(*OVERRIDES)[:1]}))
    rules = [settings, *(ROOT / f"alerts/{name}.rules.yaml" for name in promtool.FILES[1:])]
    history.store(folder, history.replay(folder, [node.scrape], LAST_MINUTE, rules, [LAST_MINUTE]))
    with history.prometheus(folder) as server:
        span = (f"--since={node.date(FIRST_MINUTE)}", f"--until={node.date(LAST_MINUTE)}")
        source = f"--prometheus=http://{server.address}"
        done = run("backtest", source, *span, f"--settings={settings}", "--json")
    assert done.returncode == 0, done.stderr
    return list(history.fired(folder, LAST_MINUTE)), json.loads(done.stdout)


def test_each_leak_is_a_page_or_a_ticket_as_its_team_chose(played):
    def by_gpu(alerts):
        return {
            labels["gpu"]: (labels["severity"], labels.get("namespace") or labels["partition"])
            for labels in alerts
            if labels["alertname"] == "GPUMemoryLeak"
        }

    live, backtest = played
    expected = {
        "0": ("warning", "gpu"),
        "1": ("critical", "serving"),
        "2": ("warning", "notebooks"),
        "3": ("critical", "vision"),
    }
    assert by_gpu(labels for labels, _ in live) == expected
    assert by_gpu(alert["labels"] | alert for alert in backtest["alerts"]) == expected


def test_alerts_about_memory_of_no_process_lead_with_the_workload_that_has_the_gpu(played):
    texts = {labels["alertname"]: text for labels, text in played[0] if labels.get("gpu") == "3"}
    for name in ("GPUMemoryLeak", "GPUMemoryUnattributed"):
        assert texts[name]["summary"].startswith("Workload vision/app")
        assert "pod vision/app" in texts[name]["owner"]


def test_backtest_names_an_override_that_matches_nobody(played):
    notes = [note for note in played[1]["notes"] if "override" in note]
    assert notes == ["The override of leak_pages for namespace srving matches no owner."]
