"""A pair of replicas that scrape seven seconds apart, as real ones do."""

import pytest

from tests.commands.report.past import GIB, Node, Past
from tests.commands.report.servers import replicas

pytestmark = pytest.mark.long
JOB = {"job_id": 1, "user": "ana"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    node = Node(past := Past(), "n1")
    node.rule("instance:gpumem_waste:counted", 1)
    node.give(JOB, [0, 1], (10, 130))
    node.waste(JOB, [1], (10, 130))
    node.run(JOB, 7, 0, (10, 60), 30)
    node.run(JOB, 8, 0, (60, 130), 31)  # for seven seconds, each replica has another of the two
    node.xid(0, 31, 65)
    with replicas(tmp_path_factory.mktemp("pair"), past.series(), 7 / 60) as address:
        yield address


def test_a_job_is_counted_once(report):
    [run] = report("--job", 1, "--json").data["runs"]
    assert (run["wasted_gpu_hours"], len(run["xids"]), run["gaps"]) == ({"unused": 2}, 1, [])
    assert [(gpu["state"], gpu["peak_bytes"]) for gpu in run["gpus"]] == [
        ("used", 31 * GIB),
        ("unused", None),
    ]
    assert report("--since", "5h", "--json").data["total"]["gpu_hours"] == 2


def test_a_moment_lists_each_thing_once(report):
    at = ("--at", "01:00:50", "--json")
    [node] = report(*at, "--node", "n1").data["nodes"]
    assert ([holder["pid"] for holder in node["gpus"][0]["holders"]], len(node["xids"])) == (
        ["8"],
        1,
    )
    assert report(*at).data["total"]["held_bytes"] == 31 * GIB
