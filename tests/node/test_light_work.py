"""The second witness: a process that the driver shows quiet is idle only if nothing else stirs."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpumem_exporter.analysis.activity import ActivityHistory, judge_activity
from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.node.cpu_activity import ThreadWatch
from gpumem_exporter.render import metrics
from gpumem_exporter.render import node_json as report
from gpumem_exporter.sources.host.facts import CpuUse, Thread
from gpumem_exporter.sources.host.procfs import cpu_use
from tests.support.exporter import Scrape
from tests.support.fast_node import GIB, FastNode
from tests.support.probed import with_probe
from tests.support.tools import eventually

PROGRAM = """
def request():
    until = time.thread_time() + 0.002
    while time.thread_time() < until:
        pass

def in_a_thread():
    thread = threading.Thread(target=request)
    thread.start()
    thread.join()

def poll(name):
    rename(name)
    while True:
        time.sleep(0.002)
"""


@pytest.fixture
def node():
    return FastNode()


@pytest.fixture
def holder(puppet, node):
    child = puppet()
    child.do(f"exec({PROGRAM!r}, globals())")
    node.held[child.pid] = 70 * GIB
    return child


@pytest.mark.parametrize("how", ["request()", "in_a_thread()"])
def test_a_server_that_the_driver_misses_is_barely_used(how, holder, node):
    counts = []
    for _ in range(65):
        holder.do(how)
        row = node.wait(1)[holder.pid]
        counts.append(Scrape(metrics.render(node.snapshot)).value("process_active_seconds_total"))
    assert (row.verdict, row.detail[:20]) == ("barely_used", "barely used: it runs")
    assert counts[2:] == sorted(set(counts[2:]))  # no rule finds the counter flat
    assert counts[-1] < 0.1
    served = report.parse(report.render(node.snapshot).encode())
    assert judge(served)[0].rows[0].verdict == "barely_used"


@pytest.mark.parametrize("witness", ["driver", "threads", "memory"])
@pytest.mark.parametrize("period", [50, 62])
def test_memory_that_is_touched_about_hourly_is_barely_used(witness, period, holder, node):
    node.wait(5)
    verdicts = []
    for minute in range(period + 70):
        touched = minute % period == 0
        node.busy = {holder.pid} if touched and witness == "driver" else set()
        node.held[holder.pid] = 70 * GIB + 2**21 * (touched and witness == "memory")
        if touched and witness == "threads":
            holder.do("request()")
        verdicts.append(node.wait(1)[holder.pid].verdict)
    assert set(verdicts[56:]) == {"barely_used"}


@pytest.mark.long
def test_cudas_own_polling_is_no_sign_of_life_and_costs_few_reads(holder, node):
    holder.do("threading.Thread(target=poll, args=(b'cuda-EvtHandlr',)).start()")
    holder.do("[threading.Thread(target=time.sleep, args=(99,)).start() for _ in range(20)]")
    time.sleep(0.3)
    node.busy = {holder.pid}
    assert node.wait(20)[holder.pid].verdict == "active"
    assert node.host.looks == []
    node.busy = set()
    for minute in range(60):
        time.sleep(0.2 if minute < 3 else 0.01)  # it must wake while the threads are surveyed
        node.wait(1)
    assert [node.wait(1)[holder.pid].verdict for _ in range(10)] == ["idle"] * 10
    assert [ids for _, ids in node.host.looks].count(None) == 2
    assert len(node.host.looks[-1][1]) == 1


def test_what_can_not_be_read_is_not_idle(holder, node):
    node.host.cpu_use = lambda pid, thread_ids: None
    assert node.wait(70)[holder.pid].verdict == "barely_used"


def test_a_process_that_has_ended_has_no_figures(holder):
    assert cpu_use(holder.pid, None).threads[holder.pid].seconds > 0
    holder.kill()
    assert cpu_use(holder.pid, None) is cpu_use(holder.pid, [holder.pid]) is None


@pytest.mark.parametrize(
    ("name", "runs", "milliseconds", "ran"),
    [
        ("python", 60, 6, False),  # a timer, each second
        ("python", 63, 6 + 9, True),  # the same, with three requests
        ("python", 3, 9, True),
        ("python", 6, 2.0, False),  # these four were measured in a Jupyter kernel left alone
        ("python", 60, 6.1, False),
        ("python", 60, 6.5, False),
        ("ZMQbg/IO/0", 120, 12.2, False),
        ("python", 600, 30, True),  # an event loop that ticks could hide any request
        ("cuda-EvtHandlr", 600, 80, False),
        ("cuda00001400006", 60, 80, False),
        ("cuda-server", 60, 80, True),
    ],
)
def test_a_threads_cpu_time_is_work_unless_timers_or_polling_explain_it(
    name, runs, milliseconds, ran
):
    def use(minute):
        seconds = minute * milliseconds / 1000
        return CpuUse(seconds, {1: Thread(name, seconds, minute * runs)})

    looks = map(use, range(9))
    watch = ThreadWatch(SimpleNamespace(cpu_use=lambda *_: next(looks)), 1, now=0)
    found = [watch.ran(now) for now in range(15, 241, 15)]
    assert found == [False] * 4 + [False, False, False, ran] * 3


@pytest.mark.parametrize(("each_minute", "verdict"), [(3, "active"), (0, "idle")])
def test_a_probes_allocations_are_work(each_minute, verdict):
    history = ActivityHistory()
    for minute in range(70):
        pool = Pool("torch", 0, "", GIB, GIB, allocations=500 + minute * each_minute)
        # A record can be unreadable for a moment, and its old count is then no news.
        holding = history.record(1, GIB, {}, minute * 60, () if minute == 30 else (pool,))
    assert judge_activity([holding])[0] == verdict


@pytest.mark.long
def test_a_real_probe_counts_work_and_names_its_own_thread(puppet, node):
    child = puppet(env=with_probe())
    child.do("(pool := __import__('counted_pool').CountedPool()).allocate(1)")
    node.held[child.pid] = GIB
    eventually(lambda: node.wait(1)[child.pid].holding.pools)
    assert "gpumem-probe" in {thread.name for thread in cpu_use(child.pid, None).threads.values()}
    assert node.wait(3)[child.pid].verdict == "quiet"
    child.do("pool.allocate(1)")
    eventually(lambda: node.wait(1)[child.pid].verdict == "active")


def test_a_driver_that_gives_no_sizes_is_reported(driver, serve, puppet):
    driver.charge(pid := puppet().pid, None)
    exporter = serve()
    assert exporter.scrape().value("source_success", source="process_memory") == 0
    assert "does not say how much each process holds" in exporter.get("/")
    driver.charge(pid, 100)
    exporter.until(lambda scrape: not scrape.find("source_success", source="process_memory"))


# A minute of each program of tests/gpu/test_light_work.py: its CPU seconds, and its woken threads.
RECORDED = json.loads(Path(__file__).with_name("light_work_on_h100.json").read_text())
AT_REST = ("asleep", "wakes each second", "probed, asleep", "Jupyter kernel")


@pytest.mark.parametrize("name", RECORDED)
def test_threads_recorded_on_a_real_gpu_tell_light_work_from_rest(name):
    seconds, threads = RECORDED[name]
    looks = [
        CpuUse(0, {tid: Thread(thread[0], 0, 0) for tid, thread in enumerate(threads)}),
        CpuUse(seconds, {tid: Thread(*thread) for tid, thread in enumerate(threads)}),
    ]
    watch = ThreadWatch(SimpleNamespace(cpu_use=lambda *_: looks.pop(0)), 1, now=0)
    assert (watch.ran(60), watch.ran(120)) == (False, name.partition(";")[0] not in AT_REST)
