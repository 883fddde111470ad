"""--since, against each kind of server with a made-up past whose totals are known."""

import csv
import io

import pytest

from tests.commands.report.past import GIB, Node

pytestmark = pytest.mark.long
ANA = {"user": "ana", "job_id": 1, "job_name": "train", "account": "ml"}
BO = {"user": "=bo", "namespace": "web", "pod": "serve-1", "workload": "serve"}


def recorded(past, name, cluster, counted=(-1, 300), **options):
    node = Node(past, name, gpus=0, cluster=cluster, **options)
    node.rule("instance:gpumem_waste:counted", 1, counted)
    node.rule("instance:gpumem_memory_bytes:by_state", GIB, (-1, 300), state="free")
    return node


def waste(node, owner, state, during, gpus, gib=0):
    node.rule("owner:gpumem_gpus:by_state", gpus, during, **owner, state=state)
    if gib:
        node.rule("owner:gpumem_wasted_bytes:by_state", gib * GIB, during, **owner, state=state)


def make_past(past):
    first, second = (recorded(past, name, "new", gaps=[(60, 121)]) for name in ("n1", "n2"))
    first.rule("fleet:gpumem_setting:value", 2.5, name="gpu_hour_price")
    for node in (first, second):
        waste(node, ANA, "unused", (0, 180), 3)  # an hour of it is in the gap
    waste(first, ANA, "stalled", (180, 210), 1, 40)
    waste(second, BO, "idle", (180, 300), 0.25, 10)
    recorded(past, "n3", "no waste rules", (0, 0), allocations=False, simulated=True)
    waste(recorded(past, "n4", "upgraded", (120, 300)), BO, "idle", (120, 300), 1, 1)
    recorded(past, "n5", "upgraded", (120, 300), until=150)
    recorded(past, "n7", "tidy")
    Node(past, "n6", cluster="no rules")


def test_the_totals_and_who_leads(report):
    data = report("--since", "5h", "--cluster", "new", "--json").data
    expected = {"gpu_hours": 13, "unused_gpu_hours": 12, "stalled_gpu_hours": 0.5}
    expected |= {"idle_gpu_hours": 0.5, "stopped_gpu_hours": 0, "gib_hours": 40, "cost": 32.5}
    assert {key: data["total"][key] for key in expected} == pytest.approx(expected)
    ranked = {
        by: [(entry["name"], entry["gpu_hours"]) for entry in ranking]
        for by, ranking in data["by"].items()
    }
    assert ranked == {
        "user": [("ana", 12.5), ("=bo", 0.5)],
        "namespace": [(None, 12.5), ("web", 0.5)],
        "account": [("ml", 12.5), (None, 0.5)],
        "workload": [("ana/train", 12.5), ("web/serve", 0.5)],
    }
    [gap] = data["gaps"]
    assert gap["end"] - gap["start"] == pytest.approx(3600, abs=120)
    assert [note[:11] for note in data["notes"]] == ["NO DATA for"]


def test_as_text_and_csv(report):
    flags = ("--since", "2h", "--cluster", "new", "--by", "user", "--price", 4)
    assert report(*flags, "--top", 1).text.splitlines() == [
        "Waste from 2026-01-01 03:00 to 05:00 UTC",
        "  GPU-hours 1.0: 0.50 idle, 0.50 stalled.",
        "  GiB-hours 40.0: 20.0 idle, 20.0 stalled.",
        "  Cost      4.00, at 4 a GPU-hour.",
        "",
        "By user",
        "  user  GPU-hours  unused  idle  stopped  orphaned  stalled  GiB-hours  cost",
        "  =bo        0.50       0  0.50        0         0        0       20.0  2.00",
        "  and 1 more, which --json, --csv and --html have",
    ]
    rows = csv.DictReader(io.StringIO(report(*flags, "--csv").text))
    assert [(row["name"], row["cost"]) for row in rows] == [("'=bo", "2"), ("ana", "2")]


def test_waste_is_unknown_where_its_rules_never_ran(report):
    result = report("--since", "5h", "--cluster", "no waste rules", "--json")
    assert set(result.data["total"].values()) == {None}
    assert (result.status, result.data["simulated"]) == (1, True)


def test_time_without_data_or_without_the_rules_is_noted(report):
    data = report("--since", "5h", "--cluster", "upgraded", "--json").data
    assert (data["total"]["gib_hours"], data["total"]["gpu_hours"]) == (pytest.approx(3), 3)
    assert "data covers 75% of their time" in data["notes"][0]
    assert "waste.rules.yaml ran for 47% of" in data["notes"][1]


def test_a_node_without_the_waste_rules_is_noted(report):
    assert "waste.rules.yaml ran for 80% of" in report("--since", "2h").text


def test_no_data_is_not_no_waste(report):
    assert "beyond its retention" in report("--since", "7d", "--cluster", "upgraded").text
    for flags, said in (
        (("--since", "7d", "--until", "6d"), "beyond its retention"),
        (("--since", "1h", "--cluster", "no rules"), "has not loaded the rules"),
        (("--since", "1h", "--cluster", "no waste rules"), "has not loaded the rules"),
    ):
        result = report(*flags, "--json")
        assert (result.status, result.data["total"]["gpu_hours"]) == (1, None)
        assert said in result.errors


def test_no_waste_is_zero_where_the_rules_ran(report):
    result = report("--since", "4h", "--cluster", "tidy", "--json")
    total = result.data["total"]
    assert (result.status, result.errors) == (0, "")
    assert (total["gpu_hours"], total["unused_gpu_hours"], total["gib_hours"]) == (0, 0, 0)
