"""An exit gets the cause that its container's status and the kernel's counts show."""

import pytest

from gpumem_exporter.analysis.verdicts.wording import describe_death
from gpumem_exporter.commands.demo.processes import TRAINING, in_job
from gpumem_exporter.render import node_json, node_page
from gpumem_exporter.sources.host.cgroup import parse_cgroup
from tests.support.ram_node import GIB, POD, RamNode, trainer
from tests.support.scripted import Script, ScriptedNode

END = 10
DELETED = {"deletionTimestamp": "2025-01-01T00:00:00Z"}
V1 = f"4:memory:/slurm/uid_{TRAINING}/job_7/step_batch/task_0"
V2 = in_job(TRAINING, 7, "train").cgroup


def fills_its_card(age):
    return 40000 if age < END - 0.07 else 81000


def after_its_exit(folder, container_pid=1):
    node = RamNode(folder, trainer(end=END, gpu_mib=fills_its_card, container_pid=container_pid))
    node.play_until(END - 1)
    node.snapshot_at(END - 0.05)
    assert not node.snapshot_at(END).deaths
    return node


@pytest.mark.parametrize(
    ("status", "more", "said"),
    [
        ((0, "Completed"), {}, None),
        ((0, "OOMKilled"), {}, None),
        ((143,), {}, None),
        ((137,), DELETED, None),
        ((0, "Completed", "DELETED"), {}, None),
        ((1,), {}, "probably ran out of memory on GPU 5"),
        ((137, "OOMKilled"), {}, ") ran out of host RAM."),
        ((137, "OOMKilled", "DELETED"), DELETED, ") ran out of host RAM."),
    ],
)
def test_an_exit_from_a_full_card_waits_for_its_status(tmp_path, status, more, said):
    node = after_its_exit(tmp_path)
    assert not node.snapshot_at(END + 3).deaths
    node.report(*status, **more)
    deaths = [describe_death(death) for death in node.play_until(END + 10).deaths]
    assert [said in text for text in deaths] == ([True] if said else []), deaths


def test_a_pod_that_is_deleted_after_it_failed_still_failed(tmp_path):
    node = after_its_exit(tmp_path)
    node.report(1)
    node.report(1, event="DELETED", **DELETED)
    assert len(node.snapshot_at(END + 1).deaths) == 1


@pytest.mark.parametrize(("container_pid", "minutes"), [(1, 5), (9, 1)])
def test_without_a_status_it_is_probable_in_the_end(tmp_path, container_pid, minutes):
    node = after_its_exit(tmp_path, container_pid)
    assert not node.snapshot_at(END + minutes - 0.1).deaths
    (death,) = node.snapshot_at(END + minutes + 0.1).deaths
    assert (death.card.gpu, death.certain) == (5, False)


def test_an_exit_is_judged_even_if_its_mig_instance_goes_with_it():
    """A DRA driver destroys an instance as soon as its pod has ended."""

    def as_instance(minute, reading):
        if reading.card.gpu != 5 or minute >= END:
            return reading
        card = reading.card._replace(uuid="MIG-gone", parent_uuid=reading.card.uuid)
        return reading._replace(card=card)

    node = ScriptedNode(Script([trainer(end=END, gpu_mib=fills_its_card)], edit=as_instance))
    node.play_until(END - 1)
    node.snapshot_at(END - 0.05)
    assert [death.card.uuid for death in node.play_until(END + 2).deaths] == ["MIG-gone"]


def in_a_job(folder, cgroup, held=2 * GIB):
    identity = in_job(TRAINING, 7, "train")._replace(cgroup=cgroup)
    larger = trainer(identity, end=END, pid=502, host_mib=lambda age: 9000)
    node = RamNode(folder, trainer(identity, end=END), larger)
    node.write(path := parse_cgroup(cgroup).memory_cgroup, held)
    node.play_until(END - 1)
    return node, path


@pytest.mark.parametrize("cgroup", [V1, V2])
def test_the_cgroups_count_makes_one_certain_kill_that_every_view_takes(tmp_path, cgroup):
    node, path = in_a_job(tmp_path, cgroup)
    node.write(path, kills=1)
    (death,) = (snapshot := node.snapshot_at(END)).deaths
    assert (death.card, death.certain, death.owner.pid) == (None, True, 502)
    assert "more RAM" in death.advice
    assert "GPU" not in death.advice
    assert node_json.parse(node_json.render(snapshot).encode()).deaths == (death,)
    assert "ran out of host RAM" in node_page.render(snapshot, "node")
    node.restart()
    assert node.snapshot_at(END + 1).deaths == (death,)


def test_on_v2_the_job_still_counts_the_kill_of_a_step_that_has_gone(tmp_path):
    node, path = in_a_job(tmp_path, V2)
    node.write(job := path.partition("/step_")[0])
    node.snapshot_at(END - 0.2)
    node.remove(path), node.write(job, kills=1)
    assert [death.certain for death in node.snapshot_at(END).deaths] == [True]


@pytest.mark.parametrize(
    ("held_gib", "node_kills", "certain"), [(47.5, 1, [False]), (47.5, 0, []), (2, 1, [])]
)
def test_where_the_cgroup_has_gone_the_nodes_count_only_adds_to_a_suspicion(
    tmp_path, held_gib, node_kills, certain
):
    node, path = in_a_job(tmp_path, V1, int(held_gib * GIB))
    node.remove(path)
    node.node_kills = node_kills
    assert [death.certain for death in node.snapshot_at(END).deaths] == certain


def test_a_kill_that_a_container_got_over_is_not_why_it_failed_later(tmp_path):
    node = RamNode(tmp_path, trainer(end=END))
    node.write(path := parse_cgroup(POD.cgroup).memory_cgroup)
    node.play_until(2)
    node.write(path, kills=1)
    node.play_until(END)
    node.report(1, "OOMKilled")
    assert not node.play_until(END + 10).deaths
