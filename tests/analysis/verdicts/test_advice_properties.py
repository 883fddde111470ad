"""Random nodes through the real tracker. The advice is then carried out on a model of the node."""

import shlex
from dataclasses import dataclass, field

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.commands.demo.processes import (
    SimulatedOwner,
    SimulatedProcess,
    in_job,
    in_pod,
    in_session,
    step_daemon,
)
from gpumem_exporter.commands.demo.sources import (
    SimulatedDriver,
    SimulatedHost,
    SimulatedNode,
    SimulatedPods,
)
from gpumem_exporter.config import Config, OrphansConfig
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.facts import GpuFiles

UIDS = (2001, 2002, 2003, 2004)
HOMES = ("shell", "job", "pod", "docker", "job_in_pod", "shared_pod", "shared_docker")
FATES = ("lives", "stopped", "dies", "dies_and_pid_is_reused", "pod_is_recreated", "no_gpu")
tenants = st.tuples(
    st.sampled_from(HOMES),
    st.sampled_from(FATES),
    st.lists(st.integers(0, 3), max_size=4),  # for each fork, which earlier member forked it
    st.booleans(),  # its forks are stopped
)


def place_of(home, uid):
    job = in_job(uid, uid, "job")
    shared_pod = in_pod(uid, "team", "slurmd" if home == "job_in_pod" else "shared")
    return {
        "shell": in_session(uid),
        "job": job,
        "pod": in_pod(uid, "team", f"own-{uid}"),
        "docker": SimulatedOwner(uid, f"0::/docker/{str(uid) * 16}"),
        "job_in_pod": job._replace(cgroup=shared_pod.cgroup + job.cgroup[3:], pod=shared_pod.pod),
        "shared_pod": shared_pod,
        "shared_docker": SimulatedOwner(uid, f"0::/docker/{'a' * 64}"),
    }[home]


@dataclass
class World:
    processes: list = field(default_factory=list)
    keepers: dict = field(default_factory=dict)  # by charged PID, all who have its GPU files
    recreated: set = field(default_factory=set)

    def add(self, uid, home, fate, forks, forks_are_stopped):
        place, base = place_of(home, uid), uid * 100
        top = SimulatedProcess(base, "bash", place, -200)
        if "job" in home:
            top = step_daemon(base, uid, -200)
        owner = SimulatedProcess(
            base + 1, "python", place, -100, parent=base, session=base, gpus=(0,)
        )
        owner = owner._replace(gpu_mib=lambda age: 1000, container_pid=place.pod and uid)
        family = [owner]
        for parent in forks:
            family.append(
                owner._replace(
                    pid=base + 1 + len(family),
                    parent=family[parent % len(family)].pid,
                    start=-99 + len(family),
                    gpus=(),
                    forked_only=True,
                    state="T" if forks_are_stopped else "S",
                    container_pid=place.pod and uid + 10 * len(family),
                )
            )
        if fate == "no_gpu":
            family[0] = owner._replace(gpus=())
        else:
            self.keepers[owner.pid] = {member.pid for member in family}
        if fate == "stopped":
            family[0] = owner._replace(state="T")
        if fate.startswith("dies") and forks:
            family[0] = owner._replace(end=1.5, charged_until=99)
            self.keepers[owner.pid].remove(owner.pid)
            if fate == "dies_and_pid_is_reused":
                family.append(SimulatedProcess(owner.pid, "postgres", in_session(999), 1.7))
        if fate == "pod_is_recreated" and home == "pod":
            self.recreated.add(place.pod.name)
        self.processes += [top, *family]

    def ended_by(self, command, machine):
        alive = machine.alive
        words = shlex.split(command)
        if words[0] == "kill":
            signalled, _, resumed = command.partition("&&")
            pids = {int(word) for word in signalled.split() if word.isdigit()}
            return {pid for pid in pids if alive[pid].state != "T" or str(pid) in resumed.split()}
        marks = {"scancel": f"/job_{words[-1]}/", "docker": f"/docker/{words[-1]}"}
        if words[0] in marks:
            return {
                pid for pid, process in alive.items() if marks[words[0]] in process.identity.cgroup
            }
        assert (words[0], words[3:5]) == ("kubectl", ["delete", "pod"]), command
        assert words[5] not in self.recreated or machine.minute <= 1
        return {
            p
            for p, each in alive.items()
            if each.identity.pod and each.identity.pod.name == words[5]
        }


class RandomNode(SimulatedNode):
    def __init__(self, world):
        super().__init__((), 1e9, 1)
        self.world = world
        self.everyone = [
            SimulatedProcess(1, "systemd", SimulatedOwner(0, "0::/init.scope"), -999, parent=0)
        ]
        self.everyone += world.processes

    def move_to(self, minute):
        self.minute = minute
        self.processes = {process.pid: process for process in reversed(self.everyone)}
        self.alive = {each.pid: each for each in self.everyone if each.start <= minute < each.end}


class Host(SimulatedHost):
    is_root = False

    def gpu_files(self, pids):
        keepers = set().union(*self._node.world.keepers.values())
        return {
            pid: GpuFiles(frozenset([0] * (pid in keepers)), False)
            for pid in pids
            if self.is_root and pid in self._node.alive
        }

    def _stat(self, process):
        stat, parent = super()._stat(process), self._node.alive.get(process.parent)
        return stat._replace(parent=1) if parent and parent.start > process.start else stat


class Pods(SimulatedPods):
    def get(self, uid):
        pod = super().get(uid)
        is_gone = pod and pod.name in self._node.world.recreated and self._node.minute > 1
        return None if is_gone else pod


@settings(max_examples=150, phases=[Phase.generate])
@given(st.lists(tenants, min_size=1, max_size=4), st.booleans(), st.sampled_from([0, 120]))
def test_advice_frees_the_memory_and_touches_no_other_owner(drawn, is_root, grace):
    world = World()
    for uid, tenant in zip(UIDS, drawn, strict=False):
        world.add(uid, *tenant)
    machine, minute = RandomNode(world), 0
    host = Host(machine)
    host.is_root = is_root
    config = Config(orphans=OrphansConfig(grace_seconds=grace))
    driver = SimulatedDriver(machine, lambda: minute)
    tracker = Tracker(driver, host, Accounts(str), Pods(machine), config)
    for minute in range(7):
        rows = judge(tracker.snapshot())[0].rows
        assert {row.holding.pid for row in rows} == world.keepers.keys()
        for row in rows:
            pid = row.holding.pid
            if not row.free_command:
                assert row.advice.hint
                assert 1 < minute < 6, "only a death that is not yet certain has no answer"
                continue
            ended = world.ended_by(row.free_command, machine)
            assert world.keepers[pid] <= ended, row.free_command
            assert {machine.alive[each].identity.uid for each in ended} <= {0, pid // 100}
