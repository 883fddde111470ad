"""The host RAM of a whole job or container is followed, and is one finding with its processes'."""

import pytest

from gpumem_exporter.analysis.findings.leaks import would_page
from gpumem_exporter.commands.backtest.records import Moment
from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.thresholds import Thresholds
from gpumem_exporter.render import metrics, node_json, node_page, who_table
from gpumem_exporter.sources.host.cgroup import parse_cgroup, whole_cgroup
from tests.support.exporter import Scrape
from tests.support.ram_node import GIB, MIB, POD, RamNode, trainer

PATH, ID = parse_cgroup(POD.cgroup).memory_cgroup, "a" * 64
RATE, MINUTES = 420 * MIB, 90  # it reaches its limit in 102


def play(folder, own=0.0, shared=0.0, cache=0.0):
    """The arguments are shares of the growth. The rest is in loader workers."""
    node = RamNode(folder, trainer(host_mib=lambda age: 2000 + own * RATE / MIB * age))
    snapshots = []
    for minute in range(MINUTES):
        parts = (round(share * RATE * minute) for share in (1 - cache, cache, shared))
        node.write(PATH, 6 * GIB + next(parts), *parts)
        snapshots.append(node.snapshot_at(minute))
    return node, snapshots


def backtest(snapshots):
    def moment(snapshot):
        (cgroup,), process = snapshot.cgroups, snapshot.processes[501]
        whole, own = (("pod", "p"),), (("pid", "501"), ("pod", "p"))
        held = {whole: cgroup.held_bytes, own: process.host_memory_bytes}
        headroom = dict.fromkeys(held, process.host_headroom_bytes)
        return Moment(snapshot.time, "host", (), *snapshot.host_memory, held, headroom)

    return replay(map(moment, snapshots), Thresholds(4 * 3600, 7 * 86400, 1, 0.05))


@pytest.mark.parametrize(
    ("shares", "pages"),
    [
        ({}, [("cgroup", "other_processes")]),
        ({"shared": 1}, [("cgroup", "shared_memory")]),
        ({"own": 0.55}, [("cgroup", "gpu_processes")]),
        ({"own": 1}, [("host", None)]),
        ({"cache": 1}, []),
    ],
    ids=["loader workers", "shared memory", "partly its own", "all its own", "cache"],
)
def test_one_page_names_what_grows_on_the_node_and_in_backtest(tmp_path, shares, pages):
    _, snapshots = play(tmp_path, **shares)
    leaks = [leak for each in snapshots for leak in each.leaks if would_page(leak)]
    assert list({(leak.kind, leak.grows_in) for leak in leaks}) == pages
    alerts = [(alert.alertname, alert.kind) for alert in backtest(snapshots)]
    assert alerts == [("HostMemoryLeak", kind) for kind, _ in pages]


def test_every_view_shows_it_and_it_outlasts_a_restart(tmp_path):
    node, _ = play(tmp_path, shared=1)
    node.restart()
    snapshot = node.snapshot_at(MINUTES)
    who = who_table.render(node_json.parse(node_json.render(snapshot).encode()))
    assert "whole container" in who
    for text in (who, node_page.render(snapshot, "node", node.tracker.leaks.past)):
        assert "in shared memory, such as /dev/shm; limit 48.0 GiB" in text
    scrape = Scrape(metrics.render(snapshot))
    leak = scrape.labels("leak_time_left_seconds", kind="cgroup")
    assert "pid" not in leak
    assert "It grows in shared memory" in leak["_detail"]
    assert f"kubectl -n ml delete pod {leak['pod']}" in leak["_action"]
    assert scrape.value("leak_time_left_seconds") == pytest.approx(13 * 60, rel=0.2)
    assert scrape.value("cgroup_memory_shared_bytes") == RATE * (MINUTES - 1)
    assert scrape.value("growth_trend", kind="cgroup") == 2


def test_it_is_read_twice_a_minute_and_forgotten_after_its_job(tmp_path):
    node = RamNode(tmp_path, trainer(end=2))
    node.write(PATH)
    node.snapshot_at(0)
    in_one_round, node.reads = node.reads, 0
    for second in range(1, 65):
        node.snapshot_at(second / 60)
    assert node.reads == 2 * in_one_round
    assert "cgroup" in dict(node.tracker.leaks.holders.detectors.keys())
    node.play_until(14)
    assert not {"cgroup", "shared"} & dict(node.tracker.leaks.holders.detectors.keys()).keys()


@pytest.mark.parametrize(("held_gib", "left_gib"), [(2, 46), (30, 17)])
def test_headroom_is_read_for_every_snapshot_only_near_the_limit(tmp_path, held_gib, left_gib):
    node = RamNode(tmp_path, trainer())
    for minute, more in ((0, 0), (0.1, 1)):
        node.write(PATH, (held_gib + more) * GIB)
        process = node.snapshot_at(minute).processes[501]
    assert process.host_headroom_bytes == left_gib * GIB
    assert node.snapshot_at(0.6).processes[501].host_headroom_bytes == (47 - held_gib) * GIB


@pytest.mark.parametrize(
    ("line", "whole"),
    [
        ("4:memory:/slurm/uid_1/job_7/step_0/task_1", "memory/slurm/uid_1/job_7"),
        ("0::/slurmstepd.scope/job_7/step_0/user/task_0", "./slurmstepd.scope/job_7"),
        (f"0::/system.slice/docker-{ID}.scope/init.scope", f"./system.slice/docker-{ID}.scope"),
        (f"0::/../../{ID}", f"./../../{ID}"),
        ("4:memory:/user.slice\n3:freezer:/slurm/uid_1/job_7/step_0", ""),
        ("0::/user.slice/user-1000.slice/session-3.scope", ""),
    ],
)
def test_the_whole_is_the_job_or_the_container(line, whole):
    assert whole_cgroup(parse_cgroup(line)) == whole
