"""Leaks that reach their limit, or come again on another node, through the shipped rules."""

import pytest

from tests.alerts.promtool import spell
from tests.alerts.timeline import Node, Program, Timeline

PAGE = ("GPUMemoryLeak", "1")
MINUTES, MOVED_AT = 260, 200


def pod(workload):
    return {"namespace": "serving", "workload": workload, "pod": f"{workload}-0"}


def moved(minute):
    return 20 + (minute - MOVED_AT) / 5 if minute >= MOVED_AT else None


@pytest.fixture(scope="module")
def played():
    survivor = Program(
        lambda minute: min(20 + minute / 2, 79.8), owner=pod("llm"), facts={"age_seconds": 7200}
    )
    nodes = {
        "full": Node([survivor]),
        "moved": Node([Program(moved, owner=pod("llm"))]),
        "first-time": Node([Program(moved, owner=pod("other"))]),
        "ratchet": Node([Program(lambda minute: 47 + 8 * min(4, minute // 15))]),
    }
    texts = [("GPUMemoryLeak", MINUTES), ("GPUMemoryHeadroomLow", 55)]
    return Timeline(nodes, MINUTES, texts)


def test_a_page_stays_on_at_the_limit_and_says_so(played):
    assert list(played["full"]) == [PAGE]
    assert spell(played["full"][PAGE])[1] == MINUTES
    said = played.page("full", MINUTES)
    assert "out of memory now" in said
    assert "It has reached its limit" in said
    assert "other nodes" not in said


def test_the_workloads_next_pod_pages_early_on_another_node(played):
    assert spell(played["moved"][PAGE])[0] <= MOVED_AT + 32
    assert "On other nodes, its workload has lately run out of memory once." in played.page(
        "moved", MINUTES
    )
    assert played["first-time"] == {}


def test_a_ratchet_gets_a_ticket_before_its_last_step_and_then_a_page(played):
    assert 45 < spell(played["ratchet"]["GPUMemoryHeadroomLow", "1"])[0] < 50
    (said,) = played.annotations("GPUMemoryHeadroomLow", 55, case="ratchet")
    assert "one more would fill it" in said["summary"]
    first, last = spell(played["ratchet"][PAGE])
    assert (60 < first < 65, last) == (True, MINUTES)
