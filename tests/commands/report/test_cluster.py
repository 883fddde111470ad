"""--at without --node, against each kind of server with a made-up past."""

import csv
import io

import pytest

from tests.commands.report.past import CARD, GIB, Node

pytestmark = pytest.mark.long
ANA = {"user": "ana", "job_id": 1, "job_name": "train", "account": "ml"}
LLM = {"user": "=bo", "namespace": "web", "workload": "llm"}


def make_past(past):
    for number in range(3):
        node = Node(past, f"n{number}", until=200)
        node.rule("instance:gpumem_memory_bytes:by_state", GIB, state="free")
        node.gauge("device_memory_used_bytes", 31 * GIB, gpu=0)
        node.give(ANA, [0], (10, 200))
        node.run(ANA, 7, 0, (10, 200), 30 + number, info={"_program": "train.py"})
        pod = LLM | {"pod": f"llm-{number}"}
        process = node.run(pod, 8, 1, (10, 200), 5 + number)
        node.run({"user": "gone"}, 9, 1, (10, 119), 70)
    node.rule("process:gpumem_memory_bytes:by_state", 7 * GIB, (70, 200), **process, state="idle")
    for state, gib in (("idle", 4), ("stalled", 3)):
        node.rule("owner:gpumem_wasted_bytes:by_state", gib * GIB, (70, 200), **pod, state=state)
    Node(past, "silent", until=100).run({"user": "cy"}, 7, 0, (10, 100), 70)
    Node(past, "blind", until=200, gpus=1, blind=[0], cluster="no rules").run(
        LLM, 7, 0, (0, 200), 1
    )
    Node(past, "later", since=280)


def test_who_holds_memory_in_the_whole_cluster(report):
    data = report("--at", "02:01", "--json").data
    total = data["total"]
    assert (total["nodes"], total["gpus"], total["total_bytes"]) == (4, 7, 7 * CARD)
    assert (total["held_bytes"], total["nodes_gone_silent"], total["blind_gpus"]) == (
        112 * GIB,
        1,
        1,
    )
    ranked = {
        by: [(row["name"], row["used_bytes"] / GIB, row["wasted_bytes"] / GIB) for row in rows]
        for by, rows in data["by"].items()
    }
    assert ranked == {
        "user": [("ana", 93, 0), ("=bo", 19, 7)],
        "namespace": [(None, 93, 0), ("web", 19, 7)],
        "account": [("ml", 93, 0), (None, 19, 7)],
        "workload": [("ana/train", 93, 0), ("web/llm", 19, 7)],
    }
    holders = [(each["node"], each["program"], each["states"]) for each in data["holders"]]
    assert (len(holders), holders[0], holders[3]) == (
        7,
        ("n2", "train.py", []),
        ("n2", None, ["idle"]),
    )
    assert len(data["notes"]) == 3  # the silent node, the blind GPU, the node without rules


def test_as_text_csv_and_html(report):
    flags = ("--at", "02:01", "--by", "user", "--top", 1)
    text = report(*flags).text
    assert ("ana   93.0 GiB" in text, "=bo" in text) == (True, False)
    rows = csv.DictReader(io.StringIO(report(*flags, "--csv").text))
    assert [row["name"] for row in rows] == ["ana", "'=bo"]
    assert "web/llm-0" in report(*flags, "--html", "-").text


def test_idle_memory_is_unknown_without_the_rules(report):
    data = report("--at", "02:01", "--cluster", "no rules", "--json").data
    assert data["by"]["user"] == [{"name": "=bo", "used_bytes": GIB, "wasted_bytes": None}]


def test_long_lists_are_cut_and_the_totals_are_not(report, monkeypatch):
    monkeypatch.setattr("gpumem_exporter.commands.report.cluster.MAX_ROWS", 1)
    data = report("--at", "02:01", "--json").data
    assert [each["used_bytes"] for each in data["holders"] + data["by"]["user"]] == [
        32 * GIB,
        93 * GIB,
    ]
    assert data["total"]["held_bytes"] == 112 * GIB
    assert "stops at its largest" in data["notes"][-1]


@pytest.mark.parametrize(
    ("at", "said"), [("04:00", "a gap"), ("2025-06-01", "beyond its retention")]
)
def test_no_data_is_never_an_empty_cluster(report, at, said):
    result = report("--at", at)
    assert (result.status, said in result.text) == (1, True)
