"""The verdicts, metrics and JSON of the demo's node."""

import json
import subprocess

import pytest

from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.analysis.verdicts.leftovers import CheckScope, Outcome, find_leftovers
from gpumem_exporter.cli import INCIDENTS
from gpumem_exporter.commands.demo import scenario
from gpumem_exporter.commands.demo.simulation import Simulation
from gpumem_exporter.render import metrics
from gpumem_exporter.render import node_json as report
from tests.support.exporter import Scrape, serving
from tests.support.tools import tool


@pytest.mark.long
def test_the_demos_pool_levels_off_and_its_stopped_holder_is_a_leftover(simulation):
    def verdicts(minute):
        return [{row.verdict for row in gpu.rows} for gpu in judge(simulation[minute])]

    assert list(scenario.INCIDENTS) == list(INCIDENTS)
    assert verdicts(0)[4] == {"levelled_off"}
    assert all(verdicts(minute)[4] != {"growing"} for minute in range(170))
    assert find_leftovers(simulation[0], CheckScope(["3"]))[0].outcome == Outcome.LEFTOVERS
    assert find_leftovers(simulation[0], CheckScope(["0", "1", "7"]))[0].outcome == Outcome.CLEAN


def test_a_fast_demo_judges_in_its_own_time_and_serves_real_seconds():
    fast = Simulation([], began=1e9, speed=120)
    *_, last = (fast.snapshot_at(minute)._replace(speed=120) for minute in range(71))
    (trainer,) = judge(last)[6].rows
    assert trainer.verdict == "active"
    served = Scrape(metrics.render(last)).value("process_active_seconds_total", pid=trainer.pid)
    assert served == pytest.approx(70 * 60 / 120)


def test_time_left_counts_every_leaking_worker(simulation):
    first_run = {row.pid for row in judge(simulation[0])[0].rows}
    end = next(
        n for n, each in enumerate(simulation) if judge(each)[0].rows[0].pid not in first_run
    )
    assert judge(simulation[0])[0].rows[0].seconds_left == pytest.approx(end * 60, rel=0.1)


@pytest.mark.long
def test_the_demo_is_marked_in_every_view_and_passes_promtool(tmp_path):
    with serving(tmp_path, "demo") as demo:
        scrape = demo.scrape()
        assert scrape.value("simulated") == 1
        assert "SIMULATED" in demo.get("/")
        assert json.loads(demo.get("/api/v1/node"))["simulated"] is True
    subprocess.run([tool("promtool"), "check", "metrics"], input=scrape.text, text=True, check=True)


def test_the_report_survives_the_round_trip(simulation):
    text = report.render(simulation[0])
    assert json.loads(report.render(report.parse(text.encode()))) == json.loads(text)
    for bad in ("[]", "<html>", text.replace('"holder_pids": []', '"holder_pids": ["; reboot"]')):
        with pytest.raises(ValueError, match="not a gpumem-exporter"):
            report.parse(bad.encode())
