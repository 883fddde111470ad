"""`run` and the node judge an exit without a probe alike, and name one leaked amount."""

import pytest

from gpumem_exporter.analysis.account.history import DeviceSample, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.analysis.growth.extent import whole_growth
from gpumem_exporter.analysis.oom.causes import Neighbour, leaked_bytes
from gpumem_exporter.analysis.oom.exits import Departure, Sighting, explain_exit
from gpumem_exporter.commands.demo.processes import RESEARCH, SimulatedProcess, in_session
from gpumem_exporter.model.growth import Finding
from gpumem_exporter.model.hardware import Memory, MemorySample
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.snapshot import Holding, Owner, Process
from tests.support.scripted import Script, ScriptedNode
from tests.support.snapshots import CARD

GIB = 2**30
TOTAL, END = 80 * GIB, 100


@pytest.mark.parametrize(
    ("own", "neighbours", "cause"),
    [
        (lambda second: 78.4, lambda second: 0, None),
        (lambda second: 40 if second < END - 2 else 78.4, lambda second: 0, "does_not_fit"),
        (lambda second: 9, lambda second: 20 if second < END - 20 else 70, "neighbour"),
        (lambda second: 9, lambda second: 70, None),
        (lambda second: 1 + 0.78 * second, lambda second: 0, "leak"),
    ],
    ids=["preallocated", "took more", "squeezed", "long beside another", "leaked"],
)
def test_run_and_the_node_give_an_exit_the_same_cause(own, neighbours, cause):
    history, samples = RunHistory(0), []
    history.started(7, "server")
    for second in range(1, END + 1):
        sizes = {7: round(own(second) * GIB), 8: round(neighbours(second) * GIB)}
        memory = Memory(TOTAL, sum(sizes.values()), TOTAL - sum(sizes.values()))
        holders = tuple(Neighbour(pid, "python", size) for pid, size in sizes.items() if size)
        history.add_samples([DeviceSample(second, CARD, memory, holders)])
        samples.append(MemorySample(second, memory, sizes))
    history.ended(7, END + 0.5)
    by_run = judge(history, ["server"], 1, END + 0.6).processes[0].out_of_memory
    seen = Sighting(CARD, Process(Owner(7), age_seconds=END), Holding(7, sizes[7]))
    by_node = explain_exit(Departure(seen, END + 0.5, samples, {}), None)
    assert [each and each.cause for each in (by_run, by_node)] == [cause, cause]


def test_the_node_reports_all_of_a_leak_and_not_the_model_that_was_loaded_first():
    def held(age):
        return 4500 * min(1, age / 2) + 95 * max(0, age - 30)

    process = SimulatedProcess(501, "python", in_session(RESEARCH), 0, 231, gpus=(5,), gpu_mib=held)
    (death,) = ScriptedNode(Script([process])).play_until(232).deaths
    assert float(death.why.split()[2]) == pytest.approx(95 * 200 / 1024, rel=0.05)


def test_growth_is_followed_back_only_to_where_it_began():
    points = [(second, 10 * GIB + max(0, second - 400) * 2**20) for second in range(1001)]
    whole = whole_growth(Finding("growing", 200 * 2**20, 200), points)
    assert whole.seen_bytes == pytest.approx(600 * 2**20, rel=0.02)
    assert whole.bytes_per_second == pytest.approx(2**20)


@pytest.mark.parametrize(
    ("fitted", "at_the_line", "limit", "reported"),
    [(36, 29, 30, 30), (32, 29, 30, 29), (20, 29, 30, 29), (100, 10, None, 100)],
)
def test_a_leak_is_what_its_lines_count_and_fits_its_limit(fitted, at_the_line, limit, reported):
    site = Site("a.py", 1, growth_bytes=at_the_line, growing=True)
    assert leaked_bytes(fitted, [], [site], limit) == reported
