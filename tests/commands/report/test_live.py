"""The real exporter, scraped each second by real Prometheus, and jobs that last seconds."""

import json
import time
from contextlib import contextmanager

import pytest

from tests.commands.backtest.backfill import prometheus
from tests.support.exporter import run, serving
from tests.support.tools import HTTP, eventually

pytestmark = pytest.mark.long
MIB = 2**20


@contextmanager
def scraping(exporter, folder):
    """Gives a function that runs `report`. The scrape adds no `node` label."""
    targets = [{"targets": [f"127.0.0.1:{exporter.port}"]}]
    scrape = {"job_name": "gpus", "scrape_interval": "1s", "static_configs": targets}

    def report(*arguments):
        done = run("report", *arguments, "--json", env={"GPUMEM_PROMETHEUS_URL": url})
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    with prometheus(folder, config=json.dumps({"scrape_configs": [scrape]})) as url:
        eventually(lambda: b"value" in HTTP.open(f"{url}/api/v1/query?query=up").read(), 90)
        yield report


def test_a_short_job_while_it_runs_and_after(driver, serve, puppet, tmp_path):
    def runs_that_are(state):
        return [job for job in report("--job", 41)["runs"] if job["state"] == state]

    with scraping(serve(), tmp_path) as report:
        job = puppet(env={"SLURM_JOB_ID": "41"})
        driver.charge(job.pid, 9000, percent=50)
        eventually(lambda: runs_that_are("running"), 90)
        driver.charge(job.pid, 1000, percent=50)
        driver.raise_xid(31, gpu=0)
        driver.raise_xid(79, gpu=1)
        time.sleep(3)
        [node] = report("--at", "now", "--node", "127.0.0.1")["nodes"]
        driver.free(job.pid)
        [ended] = eventually(lambda: runs_that_are("ended"), 90)
    assert [holder["pid"] for holder in node["gpus"][0]["holders"]] == [str(job.pid)]
    assert [gpu["peak_bytes"] for gpu in ended["gpus"]] == [9000 * MIB]
    assert [xid["xid"] for xid in ended["xids"]] == ["31"]
    assert (ended["gpus_used"], ended["growth"]["verdict"]) == (1, "too_short")
    assert "Xid 31 came in its last minutes" in ended["ending"]


def test_the_demos_job_with_unused_gpus(tmp_path):
    with (
        serving(tmp_path, "demo", "--incident=unused-gpus") as demo,
        scraping(demo, tmp_path) as report,
    ):
        time.sleep(4)
        result = report("--job", 4411)
    [job] = result["runs"]
    assert (job["state"], job["gpus_given"], job["gpus_used"]) == ("running", 4, 1)
    assert result["simulated"]
    assert "lacks the start of job 4411" in result["notes"][1]
