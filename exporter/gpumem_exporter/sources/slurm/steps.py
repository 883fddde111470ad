"""Finds the Slurm jobs on this node from their step daemons, without asking the controller."""

import os
import re
import socket
import time
from typing import NamedTuple

from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.host.cgroup import Placement
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.host.table import Entry, ProcessTable

_TITLE = re.compile(r"slurmstepd: \[([0-9]+)(?:\+[0-9]+)?\.(\w+)")
_NODE_FLAG = re.compile(r" -N ?(\S+)")
_DAEMONS = ("slurmd", "slurmstepd")
WHOLE_JOB_STEPS = ("batch", "extern")


class Step(NamedTuple):
    """One step of a job, such as its batch script or an `srun`."""

    job_id: str
    name: str
    sluid: str  # the job's unique ID, which newer versions put in cgroup paths
    daemon: ProcessKey

    @property
    def started(self) -> float:
        return self.daemon[1]


class SlurmSteps:
    """Follows slurmd and the step daemons in the process table."""

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self.table = host, table
        self._steps: dict[ProcessKey, Step] = {}  # ended ones too, while a descendant lives
        self.running: dict[str, list[Step]] = {}
        self._trusted: dict[ProcessKey, Placement] = {}  # root's daemons
        self._new: set[ProcessKey] = set()
        self.all_known = False  # Slurm runs here, and each of its daemons could be read
        self.seconds = 0.0  # that the last refresh took
        self.node_names = {socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")}
        self.node_names |= {name.partition(".")[0] for name in self.node_names}
        self._asked_a_task = False
        # By process: whether its job has a step on this node for as long as it runs.
        self._always_has_a_step: dict[ProcessKey, bool] = {}

    def refresh(self) -> None:
        began, entries = time.monotonic(), self.table.entries.values()
        daemons = [entry for entry in entries if entry.stat.command in _DAEMONS]
        # A step daemon's fork has its name until it becomes the task.
        stats = self.table.reread(daemon.pid for daemon in daemons)
        daemons = [
            daemon
            for daemon in daemons
            if self.table.get(daemon.key)
            and daemon.stat.command in _DAEMONS
            and daemon.stat.state != "Z"
        ]
        complete = self._learn(daemons) and all(daemon.pid in stats for daemon in daemons)
        self.all_known = complete and bool(self._trusted)
        self._always_has_a_step = {
            key: known for key, known in self._always_has_a_step.items() if self.table.get(key)
        }
        self.running = {}
        for key in self._trusted.keys() & self._steps.keys():
            self.running.setdefault(self._steps[key].job_id, []).append(self._steps[key])
        if ended := self._steps.keys() - self._trusted.keys():
            for key in ended.difference(*(entry.lineage for entry in entries)):
                del self._steps[key]
        self.seconds = time.monotonic() - began

    def daemons_outside_pods(self) -> list[int]:
        """Return the daemons' PIDs. A Slurm in pods hands out only what the kubelet gave it."""
        return [pid for (pid, _), place in self._trusted.items() if not place.pod_uid]

    def slurmd_pid(self) -> int | None:
        entries = filter(None, map(self.table.get, self._trusted))
        return next((entry.pid for entry in entries if entry.stat.command == "slurmd"), None)

    def daemon_invocation(self) -> tuple[str, dict[str, str]]:
        """Return the command line and environment of slurmd, or else of a step daemon."""
        if not (pid := self.slurmd_pid() or next(iter(self.daemons_outside_pods()), None)):
            return "", {}
        command_line = self._host.command_lines([pid]).get(pid, "")
        return command_line, self._host.environments([pid]).get(pid, {})

    def job_above(self, entry: Entry) -> str:
        """Return the ID of the job whose step daemon is an ancestor of the process."""
        return next((self._steps[key].job_id for key in entry.lineage if key in self._steps), "")

    def job_of_sluid(self, sluid: str) -> str:
        return next((step.job_id for step in self._steps.values() if step.sluid == sluid), "")

    def is_running(self, job_ids: frozenset[str], sluid: str, entry: Entry) -> bool | None:
        """Whether the job that this process came from still runs, as far as this node shows."""
        steps = [step for job_id in job_ids for step in self.running.get(job_id, ())]
        lasts_all_job = any(step.name in WHOLE_JOB_STEPS for step in steps)
        if lasts_all_job:
            self._always_has_a_step[entry.key] = True
        above = filter(None, map(self.table.get, self._trusted.keys() & entry.lineage))
        if any(daemon.stat.command == "slurmstepd" for daemon in above):
            self._learn_node_name(entry)
            return True
        if sluid and any(place.sluid == sluid for place in self._trusted.values()):
            return True
        # A requeued job keeps its number, but its new run began after this process did.
        requeued = lasts_all_job and all(step.started > entry.stat.started for step in steps)
        if steps and not requeued:
            return True
        if not self.all_known:
            return None
        if entry.key not in self._always_has_a_step:
            self._always_has_a_step[entry.key] = not self._may_run_without_a_step(entry)
        return False if self._always_has_a_step[entry.key] else None

    def _may_run_without_a_step(self, entry: Entry) -> bool:
        """Whether the process came over ssh from another node, or may outlast a step."""
        credentials = self._host.credentials([entry.pid]).get(entry.pid)
        if credentials and credentials.placement.scheduler == "slurm":
            return False  # Slurm empties a step's cgroup when the step ends
        environment = self._environment(entry)
        began_on = environment.get("SLURMD_NODENAME")
        if began_on and began_on not in self.node_names:
            return True
        return "SLURM_STEP_ID" in environment and environment.get("SLURM_JOB_NUM_NODES", "1") != "1"

    def _learn_node_name(self, task: Entry) -> None:
        """Ask one task for Slurm's name of this node, which need not be the host's."""
        if not self._asked_a_task:
            self._asked_a_task = True
            self.node_names.add(self._environment(task).get("SLURMD_NODENAME", ""))

    def _environment(self, entry: Entry) -> dict[str, str]:
        return self._host.environments([entry.pid]).get(entry.pid, {})

    def _learn(self, daemons: list[Entry]) -> bool:
        """Identify the daemons. Return False if one could not be read."""
        # A new daemon sets its title and joins its cgroup at different times, so read it twice.
        settled = (self._trusted.keys() & self._steps.keys()) - self._new
        known = {key: self._trusted[key] for key in settled}
        before = set(self._steps)
        unread = [daemon.pid for daemon in daemons if daemon.key not in known]
        credentials, titles = self._host.credentials(unread), self._host.command_lines(unread)
        self._trusted = {}
        for daemon in daemons:
            if daemon.key in known:
                self._trusted[daemon.key] = known[daemon.key]
            # Anyone can call a process slurmstepd.
            elif (found := credentials.get(daemon.pid)) and found.uid == 0:
                self._trusted[daemon.key], sluid = found.placement, found.placement.sluid
                if title := _TITLE.match(titles.get(daemon.pid, "")):
                    self._steps[daemon.key] = Step(title[1], title[2], sluid, daemon.key)
                self.node_names.update(_NODE_FLAG.findall(titles.get(daemon.pid, "")))
        self._new = self._steps.keys() - before
        return all(pid in credentials and pid in titles for pid in unread)
