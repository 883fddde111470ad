"""Verdicts from what a probe says of a program's variables, and from its host RAM."""

import itertools

import pytest

from gpumem_exporter.analysis.account.history import HostSample, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.retainers import REASONS, Retainer
from gpumem_exporter.render.account import text

MIB, SECONDS = 2**20, 40


def account(items_at, busy_until=SECONDS, expected=(), other=lambda t: 0, **facts):
    """A list has `items_at(t)` items of 50 MiB, and `other(t)` MiB are held elsewhere."""
    history = RunHistory(0)
    history.started(1, "python")
    times = [quarter / 4 for quarter in range(1, 4 * SECONDS + 1)]
    walks = [(t, int(items_at(t)), 50 * MIB * int(items_at(t))) for t in times[::4]]
    gains = [now[0] for before, now in itertools.pairwise(walks) if now[1] > before[1]]
    _, count, held = walks[-1]
    kept = Retainer("best[*]", "reference", "gpu", held, held, count, count, "accumulating")
    kept = kept._replace(gains=len(gains), first_gain_at=gains[0], last_gain_at=gains[-1])
    kept = kept._replace(**{"container": "list", "history": tuple(walks), **facts})
    for t in times:
        live = (1000 + 50 * int(items_at(t)) + int(other(t))) * MIB
        pool = Pool("torch", 0, "", live, live, live, allocations=int(100 * min(t, busy_until)))
        history.add_record(1, Record(t, pools=(pool,), retainers=(kept,) * (t == SECONDS)))
    history.ended(1, SECONDS)
    return judge(history, ["python"], 0, SECONDS, expected)


def steadily(t):
    return 2 * t


def until_half_time(t):
    return 2 * min(t, 20)


@pytest.mark.parametrize(
    ("verdict", "words", "items_at", "facts"),
    [
        ("leak", "best only gained items", lambda t: t // 9, {}),
        ("growing", "too few times", lambda t: t // 12, {}),
        ("leak", "the program had work", until_half_time, {"busy_until": 20}),
        ("levelled_off", "while the program worked on", until_half_time, {}),
        ("growing", "values got larger", steadily, {"trend": "enlarging"}),
        ("levelled_off", "released it by itself", steadily, {"trend": "released"}),
        ("levelled_off", "released it by itself", steadily, {"ended": True, "in_library": True}),
        ("leak", "only gained items", steadily, {"ended": True}),
        ("levelled_off", "released it by itself", lambda t: 4 * (t % 14), {}),
        ("growing", "fixed capacity", steadily, {"trend": "bounded", "capacity": 100}),
        ("growing", "ever more slowly", lambda t: 60 * (1 - 0.95**t), {}),
        ("growing", "marked as expected", steadily, {"expected": ["best"]}),
        ("leak", "only gained items", steadily, {"expected": ["bes"]}),
    ],
)
def test_the_verdict_follows_the_retainer(verdict, words, items_at, facts):
    [process] = account(items_at, **facts).processes
    assert process.verdict == verdict
    assert words in process.summary
    assert process.retainers[0].path == "best[*]"
    assert bool(process.steps) == (verdict != "levelled_off" and "expected" not in words)


@pytest.mark.parametrize(("goes_on", "verdict"), [(True, "leak"), (False, "levelled_off")])
def test_the_memory_decides_on_a_container_that_outgrew_the_walks(goes_on, verdict):
    def unseen(t):
        return goes_on * 100 * max(0, t - 20)

    [process] = account(until_half_time, other=unseen, partly_seen=True).processes
    assert (process.verdict, process.retainers[0].path) == (verdict, "best[*]")
    assert (process.grown_bytes > 3500 * MIB) == goes_on
    assert ("(at least 2.0 GiB)" in "".join(text.kept_by(process))) == goes_on


@pytest.mark.parametrize(("reason", "is_named"), [("autograd_graph", True), ("reference", False)])
def test_only_a_graph_is_blamed_if_it_outgrew_the_walks_at_once(reason, is_named):
    def unseen(t):
        return 100 * max(0, t - 4)

    facts = {"partly_seen": True, "reason": reason}
    [process] = account(lambda t: 2 * min(t, 4), other=unseen, **facts).processes
    assert (process.verdict, bool(process.retainers)) == ("leak", is_named)


def test_a_value_that_is_caught_while_it_is_copied_is_no_leak():
    def copy(t):
        return 0 if t % 3 == 2 else 50 * steadily(t)

    [process] = account(steadily, other=copy, trend="enlarging").processes
    assert process.verdict == "growing"


@pytest.mark.parametrize("excuse", [{"expected": ["best"]}, {"trend": "bounded", "capacity": 999}])
def test_growth_that_is_no_leak_does_not_excuse_a_leak_beside_it(excuse):
    [process] = account(steadily, other=lambda t: 100 * t, **excuse).processes
    assert (process.verdict, process.retainers) == ("leak", ())


def test_each_kind_of_retainer_has_advice_of_its_own():
    accounts = [account(lambda t: t // 9, reason=reason) for reason in REASONS]
    assert len({each.processes[0].advice for each in accounts}) == len(REASONS)
    assert "Kept by    best, a list of 4 items (200 MiB)" in text.render(accounts[0])


def with_a_worker(worker_mib, status=0, kills=0, expected=()):
    """The worker is gone for the last second, by when the kernel has counted `kills`."""
    history = RunHistory(0)
    history.started(1, "python")
    history.started(2, "python", parent=1)
    for quarter in range(1, 4 * SECONDS + 1):
        t, is_last = quarter / 4, quarter > 4 * SECONDS - 4
        pool = Pool("torch", 0, "", MIB, MIB, allocations=quarter)
        history.add_record(1, Record(t, pools=(pool,)))
        held = {1: 2000 * MIB} | ({} if is_last else {2: int(worker_mib(t) * MIB)})
        count = None if kills is None else kills * is_last
        history.add_host_sample(HostSample(t, held, held, count, 8192 * MIB))
    history.ended(1, SECONDS)
    return judge(history, ["python"], status, SECONDS, expected)


def test_host_ram_that_grows_in_a_worker_is_a_leak_unless_it_is_expected():
    [process] = with_a_worker(lambda t: 100 * t).processes
    assert (process.verdict, process.grew_in, process.out_of_memory) == ("leak", "host", None)
    assert "of its workers" in process.summary
    assert not with_a_worker(lambda t: 100 * t, expected=["host"]).leaked


def test_host_ram_that_grows_at_start_up_is_not_remarked_on():
    assert with_a_worker(lambda t: 300 * min(t, 8)).processes[0].verdict == "steady"


@pytest.mark.parametrize(
    ("worker_mib", "status", "kills", "found"),
    [
        (lambda t: 100 * t, 1, 1, ("leak", True)),
        (lambda t: 6000, 1, 1, ("does_not_fit", True)),
        (lambda t: 100 * t, -9, None, ("leak", False)),
        (lambda t: 100 * t, -9, 0, None),
        (lambda t: 100 * t, 0, 1, None),
    ],
)
def test_a_kill_is_put_down_to_the_kernel_only_on_evidence(worker_mib, status, kills, found):
    run = with_a_worker(worker_mib, status, kills)
    death = run.processes[0].out_of_memory
    assert (death and (death.cause, death.certain)) == found
    assert not death or "its worker, PID 2, when it held" in death.why
    assert any("killed PID 2" in note for note in run.notes) == (status == 0)
