"""The node page's content, for nodes that the demo does not play. A browser's view is in e2e."""

import html
import re
import time

import pytest

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.analysis.growth.history import Past
from gpumem_exporter.analysis.process_limit import limit_processes
from gpumem_exporter.model.growth import Outlook, Room
from gpumem_exporter.model.hardware import Card, Failure, Memory
from gpumem_exporter.model.snapshot import (
    Allocation,
    Death,
    Device,
    Holding,
    Location,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
    Workers,
)
from gpumem_exporter.render import node_page
from tests.support.fast_node import FastNode

GIB = 2**30
MEMORY = Memory(80 * GIB, 40 * GIB, 40 * GIB)
LEAK = Outlook(Finding("growing", GIB, 3600, GIB, GIB), GIB, (Room("GPU-0", GIB, 3600),))


def gpu(index, *holdings, **fields):
    return Device(Card(index, f"GPU-{index}"), memory=MEMORY, holdings=holdings)._replace(**fields)


def node(*devices, **owner):
    pids = {holding.pid for device in devices for holding in device.holdings or ()}
    processes = {pid: Process(Owner(pid, "python", **owner), ProcessInfo(1), 1) for pid in pids}
    return Snapshot(False, None, "1", devices, processes)


def render(snapshot, *past_of):
    markup = (
        node_page.render(snapshot, "node1", *past_of).partition("<main>")[2].partition("</main>")[0]
    )
    ids = re.findall(r' id="([^"]*)"', markup)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'href="#([^"]*)"', markup)) <= set(ids)
    return html.unescape(markup)


def attention(snapshot):
    section = render(snapshot).partition("</section>")[0]
    return re.findall(r'class="verdict \w+">([^<]*)', section)


def test_a_crowd_is_cut_short_and_hides_neither_the_urgent_nor_another_gpu():
    crowd = [Holding(pid, 2 * GIB) for pid in range(1, 2001)]
    snapshot = node(gpu(0, *crowd, Holding(3000, GIB, outlook=LEAK)), gpu(1, Holding(3001, 1)))
    asked = []
    markup = render(snapshot, lambda *holder: asked.append(holder) or Past([(0, GIB)], []))
    shown = re.findall(r'<details class="holder" id="([^"]*)"', markup)
    assert (len(shown), len(asked)) == (100, 100)
    assert (shown[0], shown[-1]) == ("gpu-0-pid-3000", "gpu-1-pid-3001")
    assert "There are 1902 more" in markup
    assert "past the exporter's limit" in render(limit_processes(snapshot, 50))


def test_workers_that_leak_together_take_one_line():
    leaking = [Holding(pid, GIB, outlook=LEAK) for pid in range(1, 301)]
    snapshot = node(gpu(0, *leaking))
    assert attention(snapshot) == ["growing 1.0 GiB/h, full in 1h00m"]
    assert "and 299 more like it" in render(snapshot)


def test_growth_that_is_no_one_process_has_a_graph_too():
    workers = (Workers(Owner(1, user="ada"), 9, LEAK),)
    device = gpu(0, Holding(1, GIB), workers=workers, uncharged=LEAK, much_unattributed=True)
    snapshot, asked = node(device), set()
    markup = render(snapshot, lambda kind, *_: asked.add(kind) or Past([(0, GIB)], []))
    assert asked == {"gpu", "workers", "device"}
    assert "9 workers" in markup
    assert markup.count('class="copy"') == 1


def test_a_long_slow_leak_is_drawn_whole_and_not_from_zero():
    slow = Outlook(Finding("growing", GIB, 2 * 86400), 40 * GIB)

    def past_of(kind, uuid, owner, seconds):
        return Past([(-seconds, 39 * GIB), (0, 40 * GIB)], [])

    markup = render(node(gpu(0, Holding(1, 40 * GIB, outlook=slow))), past_of)
    assert "The last 2d12h, not from zero" in markup
    assert ">39.25 GiB<" in markup


@pytest.mark.parametrize(
    ("device", "words"),
    [
        (gpu(0, up=False, memory=None, holdings=None), "lost"),
        (gpu(0, blind=True), "blind"),
        (gpu(0, holdings=None), "blind"),
        (gpu(0, much_unattributed=True, unattributed_bytes=3 * GIB), "3.0 GiB is charged to no"),
        (gpu(0, Holding(1, None, outside_allocation=True), memory=None), "outside its allocation"),
    ],
)
def test_what_cannot_be_seen_is_never_all_well(device, words):
    [line] = attention(node(device))
    assert line.count(words) == 1


def test_a_driver_that_never_answered_is_said_to_have_failed():
    markup = render(Snapshot(False, Failure("timeout", "it hangs"), "", (), {}))
    assert "can't be read:</b> it hangs." in markup
    assert "Nothing needs attention" not in markup


def test_mig_instances_are_told_apart():
    instances = [gpu(0, Holding(1, GIB), card=Card(0, f"MIG-{n}")) for n in range(2)]
    markup = render(node(gpu(0, partitioned=True, holdings=None), *instances))
    ids = re.findall(r'class="card memory" id="([^"]*)"', markup)
    assert ids == ["gpu-0", "gpu-0-instance-1", "gpu-0-instance-2"]
    assert "Nothing needs attention" in markup


@pytest.mark.parametrize(
    ("seconds", "lines"), [(60, []), (3600, ["unused for 1h00m: 2 of its 3 GPUs here"])]
)
def test_unused_gpus_need_attention_once_the_job_has_had_time_to_start(seconds, lines):
    given = Allocation(Owner(0, job_id="4411"))
    unused = given._replace(unused="unused", unused_seconds=seconds)
    devices = [gpu(0, Holding(1, GIB), allocations=(given,))]
    devices += [gpu(index, allocations=(unused,)) for index in (1, 2)]
    snapshot = node(*devices, job_id="4411")
    assert attention(snapshot) == lines
    assert ("Nothing needs attention" in render(snapshot)) == (not lines)
    assert render(snapshot).count("job 4411, unused") == 2


def test_many_small_processes_fill_the_bar_as_one_part():
    crowd = [Holding(pid, 900 * 2**20) for pid in range(1, 91)]
    markup = render(node(gpu(0, *crowd, memory=Memory(80 * GIB, 90 * 900 * 2**20, GIB))))
    assert re.findall(r'<svg class="part (\w+)" x="0.00%" width="([^"]*)"', markup) == [
        ("plain", "98.88%")
    ]
    assert "90 processes" in markup


def test_a_card_tells_of_its_own_recent_out_of_memory_exits():
    def death(gpu, pid, age):
        card, owner = Card(gpu, f"GPU-{gpu}"), Owner(pid, "python")
        return Death(time.time() - age, card, owner, GIB, "leak", "Why.", "Fix.", True, "train.py")

    snapshot = node(gpu(0), gpu(1))._replace(deaths=(death(0, 5, 7200), death(1, 6, 60)))
    first, second = re.findall(r'class="card memory".*?</section>', render(snapshot), re.DOTALL)
    assert "out of memory" not in first
    assert "PID 6 (train.py) ran out of memory on GPU 1. Why. Fix." in second


def test_small_idle_processes_of_one_job_need_attention_together():
    idle = [Holding(pid, GIB // 2, 0, 4000, still_seconds=4000) for pid in range(1, 9)]
    assert attention(node(gpu(0, *idle), user="ann")) == ["idle for 1h06m"]
    assert attention(node(gpu(0, idle[0]), user="ann")) == []


def test_a_command_for_a_cluster_is_not_said_to_need_the_node():
    snapshot = node(gpu(0, Holding(1, GIB)))._replace(location=Location("node1", "ns", "exporter"))
    assert "Type it wherever kubectl reaches" in render(snapshot)


def test_each_graph_is_of_its_own_holders_history(puppet):
    fast, small, large = FastNode(), puppet().pid, puppet().pid
    fast.held = {small: GIB, large: 5 * GIB}
    fast.wait(20)
    for pid, held in fast.held.items():
        points, gaps = fast._tracker.leaks.past("gpu", "GPU-fast", Owner(pid), 3600)
        assert ({size for _, size in points}, gaps) == ({held}, [])
        assert points[0][0] == pytest.approx(-19 * 60, abs=30)
    assert fast._tracker.leaks.past("gpu", "GPU-fast", Owner(0), 3600) == Past([], [])
