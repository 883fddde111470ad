import pytest

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.analysis.oom.causes import Circumstances, Neighbour, died_of_memory, explain
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.probe_record import FailedAllocation, Record

GIB = 2**30
HOG = [Neighbour(7, "ann's python", 60 * GIB), Neighbour(8, "bo's python", GIB)]
LEAK = Finding("growing", seen_bytes=10 * GIB, seconds=100)


def death(asked, live, reserved, free, limit=None, **more):
    """In GiB, on a card of 80."""
    sizes = [None if n is None else int(n * GIB) for n in (asked, live, reserved, limit, free)]
    site = Site("/src/train.py", 41, "step", GIB, more.pop("at_site", GIB), growing=True)
    pool = Pool("torch", 0, "", sizes[1], sizes[1], sites=(site,))
    record = Record(1, "out_of_memory", (pool,), FailedAllocation(1, "torch", 0, "", *sizes))
    return explain(Circumstances(record, total_bytes=80 * GIB, **more))


@pytest.mark.parametrize(
    ("explanation", "cause", "words"),
    [
        (death(1, 78, 79, 0.5, growth=LEAK), "leak", "10.0 GiB, 1.0 GiB of it at train.py:41"),
        (death(1, 17, 18, 0.5, growth=LEAK, neighbours=HOG), "leak", "the card was full"),
        (death(1, 2, 2, 0, growth=LEAK, grew_outside_pools=True), "leak", "outside every pool"),
        (death(200, 20, 20, 59, growth=LEAK), "large_request", "200.0 GiB in one piece"),
        (death(50, 40, 40, 39), "large_request", "the card's 80.0 GiB"),
        (death(4, 50, 78, 1), "fragmentation", "28.0 GiB unused"),
        (death(2, 4, 9, 9, limit=10, neighbours=HOG), "fragmentation", "5.0 GiB unused"),
        (death(2, 17, 18, 0.5, neighbours=HOG), "neighbour", "ann's python (PID 7) held 60.0"),
        (death(50, 1, 1, 17, neighbours=HOG), "neighbour", "ann's python"),
        (death(2, 17, 18, 0.5), "neighbour", "can't be seen from here"),
        (death(2, 17, 18, 0.5, limit=60, neighbours=HOG), "neighbour", "ann's python"),
        (death(2, 9, 9, 9, limit=10, neighbours=HOG), "does_not_fit", "its limit of 10.0 GiB"),
        (death(0.02, 77, 78, 0.01, neighbours=HOG[1:]), "does_not_fit", "the card's 80.0"),
        (
            death(1, 78, 78, 0.5, growth=Finding("growing", GIB / 4, 9), at_site=GIB // 4),
            "does_not_fit",
            "78.0 GiB",
        ),
        (death(None, 2, 2, 70), "unknown", "does not say why"),
    ],
)
def test_the_cause_and_its_sentence(explanation, cause, words):
    assert (explanation.cause, explanation.certain) == (cause, True)
    assert words in explanation.why


def test_a_model_that_was_still_loading_did_not_leak():
    pool = Pool("torch", 0, "", 78 * GIB, 78 * GIB, loaded_at=99.5)
    failure = FailedAllocation(100, "torch", 0, "", GIB, 78 * GIB, 78 * GIB, None, 0)
    facts = Circumstances(
        Record(100, "out_of_memory", (pool,), failure), LEAK, total_bytes=80 * GIB
    )
    assert explain(facts).cause == "does_not_fit"


def test_without_a_probe_it_is_only_probable():
    card = {"total_bytes": 80 * GIB, "free_bytes": GIB // 2}
    crowded = explain(Circumstances(used_bytes=18 * GIB, neighbours=HOG, **card))
    leaked = explain(Circumstances(growth=LEAK, used_bytes=18 * GIB, neighbours=HOG, **card))
    assert [(each.cause, each.certain) for each in (crowded, leaked)] == [
        ("neighbour", False),
        ("leak", False),
    ]
    assert explain(Circumstances()).cause == "unknown"


@pytest.mark.parametrize(
    ("ending", "later", "failure", "status", "died"),
    [
        ("out_of_memory", 60, {}, 1, True),
        ("exited", 1, {}, 1, True),  # caught it, and gave up
        ("exited", 1, {}, None, True),
        ("exited", 1, {}, 0, False),  # a test of that very error
        ("exited", 4, {"worked_seconds": 1}, 1, True),  # saved a checkpoint first
        ("running", 0, {}, None, True),  # left through os._exit
        ("error", 0.1, {}, 1, True),  # cuDNN found no engine
        ("exited", 1, {"worked_seconds": 0.5}, 0, False),  # fell back on less
        ("exited", 1, {"recoveries": 4}, 0, False),  # skipped its last batch, as others before
        ("error", 9, {"worked_seconds": 8}, 1, False),  # died of something else
        ("running", 9, {"worked_seconds": 9}, -9, False),
        ("exited", 600, {}, 1, False),
    ],
)
def test_a_failure_is_not_always_a_death(ending, later, failure, status, died):
    record = Record(100 + later, ending, failure=FailedAllocation(100, **failure))
    assert died_of_memory(record, status) is died
    assert not died_of_memory(record._replace(failure=None), status)
