"""The command that would free a process's memory. It is only ever shown, never run."""

import shlex
from itertools import chain
from typing import NamedTuple

from gpumem_exporter.analysis.findings.stalls import find_stalls, find_waiting_ranks
from gpumem_exporter.analysis.findings.states import ProcessStanding
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.jobs import SCHEDULERS, array_task_name
from gpumem_exporter.model.programs import is_notebook
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Location,
    Process,
    Snapshot,
    short_container_id,
)

# Processes that others depend on, by name. The kernel cuts a name at 15 characters.
_SERVES_OTHERS = {
    "nvidia-cuda-mps": "It serves every MPS client. End those, and it holds almost nothing.",
    "Xorg": "It is the display server: ending it ends every desktop session on it.",
}


class Advice(NamedTuple):
    command: str = ""
    on_node: bool = False  # it must be typed on the node; anywhere else it hits other processes
    hint: str = ""  # what to look at, where no command is known to free the memory


FOR_A_WAITING_RANK = Advice(
    hint="Ending one rank breaks its job. Ask the owner whether the job still makes progress."
)
_FOR_A_STALLED_RANK = Advice(
    hint="Ask the owner whether its log still moves. If not, take each rank's stack with "
    "`py-spy dump --pid PID`, then restart the whole job from its checkpoint. "
    "Ending one rank does not help."
)
_FOR_A_WORKER_ELSEWHERE = Advice(
    hint="It works on another GPU, so ending it ends that work too. Ask the owner to free this "
    "memory, which it may keep for a client that has gone, or to hide this GPU from it."
)


def find_openers(card: Card | None) -> str:
    return f"sudo fuser -v /dev/nvidia{'*' if not card or card.minor is None else card.minor}"


def who_command(location: Location) -> str:
    """Return the command that runs `who` in the exporter's pod, or "" if it is in no pod."""
    if not location.pod:
        return ""
    pod = ["kubectl", "-n", location.namespace, "exec", location.pod]
    return shlex.join([*pod, "--", "gpumem-exporter", "who"])


class Adviser:
    """Advises on a snapshot's processes, and gives no command that would break other work."""

    def __init__(self, snapshot: Snapshot, standings: list[list[ProcessStanding]]) -> None:
        everyone = list(chain.from_iterable(standings))
        self.stalls = find_stalls(everyone, snapshot)
        self._location = snapshot.location
        self._waiting = find_waiting_ranks(everyone)
        # An orphan or a stopped process may be ended alone, even in a stalled job.
        self._stalled = {
            each.holding.pid
            for each in everyone
            if each.seat in self.stalls and each.state not in ("orphaned", "stopped")
        }

    def advise(self, process: Process, card: Card | None, works_elsewhere: bool) -> Advice:
        if process.owner.pid in self._stalled:
            return _FOR_A_STALLED_RANK
        if works_elsewhere:
            return _FOR_A_WORKER_ELSEWHERE
        if process.owner.pid in self._waiting:
            return FOR_A_WAITING_RANK
        return advise(process, card, self._location)


def advice_by_pid(snapshot: Snapshot, standings: list[list[ProcessStanding]]) -> dict[int, Advice]:
    """Return the advice for each process, whichever GPUs it uses."""
    adviser, everyone = Adviser(snapshot, standings), list(chain.from_iterable(standings))
    cards = {each.holding.pid: each.device.card for each in everyone}
    elsewhere = {each.holding.pid for each in everyone if each.works_elsewhere}
    return {
        pid: adviser.advise(process, cards.get(pid), pid in elsewhere)
        for pid, process in snapshot.processes.items()
        if pid != OTHER_PID
    }


def advise(process: Process, card: Card | None, location: Location) -> Advice:
    """Return the narrowest command that frees the memory and ends no other owner's process."""
    if hint := _why_no_command(process):
        return Advice(hint=hint)
    if process.orphan_reason == "owner_dead" and not process.keeper_pids:
        hint = "What keeps its memory can't be seen. Look at who has the GPU open."
        if location.pod:
            return Advice(hint=f"{hint} The chart's confirmHolders lets the exporter do that.")
        return _on_node(find_openers(card), location)._replace(hint=hint)
    if command := _cancel_job(process) or _through_pod(process):
        # A job ID is unique only in its cluster, and a remote reader may be in another cluster.
        is_job = command[0] != "kubectl"
        if is_job and location.is_remote and not location.pod:
            return _on_node(shlex.join(command), location)
        return Advice(shlex.join(command))
    return _on_node(_stop_container(process) or _kill_on_node(process), location)


def advise_for_cgroup(process: Process, location: Location) -> Advice:
    """Return the command that ends the whole job or container of this process, if there is one."""
    deletes_pod = _through_pod(process)[3:5] == ["delete", "pod"]
    if _cancel_job(process) or _stop_container(process) or deletes_pod:
        return advise(process, None, location)
    return Advice(hint="Find the process that grows with `top` in it, and restart that.")


def _why_no_command(process: Process) -> str:
    is_seen = process.parent_pid is not None and process.info.uid is not None
    if process.owner.pid <= OTHER_PID:
        return "These are past the exporter's limit. `who` lists each of them."
    if process.orphan_reason == "owner_dead":
        return ""
    if not is_seen and not process.keeper_pids:  # its PID may have been reused
        return "It is exiting, or can't be seen from here. Run `who` on its node, as root."
    if process.container_pid == 1 and process.ties.shares_container:
        return "Ending it ends its container, where others work too. Ask them first."
    command = process.owner.command
    return next((why for name, why in _SERVES_OTHERS.items() if command.startswith(name)), "")


def _cancel_job(process: Process) -> list[str]:
    job_id, info = process.owner.job_id, process.info
    # An unverified ID may be forged, and the ID of a job that ended may have been reused.
    if process.orphan_reason or not info.job_verified or process.job_running is False:
        return []
    if info.scheduler == "slurm":
        # One task of an array has the array's own ID, and `scancel` on that ends them all.
        if not process.owner.job_name:
            return []  # its environment is hidden, so it may be that task
        if info.array_job_id == job_id:
            job_id = array_task_name(job_id, info.array_task_id)
    scheduler = SCHEDULERS.get(info.scheduler)
    return [scheduler.cancel_command, job_id] if scheduler else []


def _is_all_of_its_container(process: Process) -> bool:
    """Return whether ending its container ends no other user, batch job, program or notebook."""
    return not (
        process.orphan_reason
        or process.ties.shares_container
        or process.ties.has_other_programs
        or process.info.scheduler
        or process.owner.job_id
        or is_notebook(process.program)
    )


def _through_pod(process: Process) -> list[str]:
    owner, ties = process.owner, process.ties
    if not owner.pod or ties.pod_name_is_unsafe or process.orphan_reason == "pod_deleted":
        return []
    kubectl = ["kubectl", "-n", owner.namespace]
    if _is_all_of_its_container(process):
        return [*kubectl, "delete", "pod", owner.pod]
    # From inside, no signal ends a container's PID 1, and `exec` may run as another user.
    inside = process.container_pid
    if not (owner.container and inside) or inside == 1 or ties.shares_container:
        return []
    if process.is_certain_orphan:
        return []
    kill = _kill((inside, *ties.container_fork_pids), process)
    # Through a shell, since slim images have no `kill` but its built-in one.
    return [*kubectl, "exec", owner.pod, "-c", owner.container, "--", "sh", "-c", kill]


def _stop_container(process: Process) -> str:
    """Stop a container, but never a systemd unit: JupyterHub's has many users' processes."""
    info = process.info
    can_stop = info.container_id and info.runtime in ("docker", "podman") and not info.pod_uid
    if can_stop and _is_all_of_its_container(process):
        return shlex.join([info.runtime, "stop", short_container_id(info.container_id)])
    return ""


def _kill_on_node(process: Process) -> str:
    if process.orphan_reason == "owner_dead":
        return _kill(process.keeper_pids, process)
    pids = (process.owner.pid, *(process.keeper_pids or process.ties.fork_pids))
    # A zombie's signal reaches the threads that live on. A container's PID 1 ignores SIGTERM.
    if process.orphan_reason == "zombie" or process.container_pid == 1:
        return shlex.join(["kill", "-KILL", *map(str, pids)])
    return _kill(pids, process)


def _kill(pids: tuple[int, ...], process: Process) -> str:
    listed = " ".join(map(str, pids))
    # A suspended process acts on the signal only once it runs again.
    is_stopped = process.stopped or process.ties.fork_is_stopped
    return f"kill {listed} && kill -CONT {listed}" if is_stopped else f"kill {listed}"


def _on_node(command: str, location: Location) -> Advice:
    """Wrap a command that must run on the node, if the reader has no shell there."""
    if location.pod and location.node:
        if command.startswith("kill "):
            debug = ["kubectl", "debug", f"node/{location.node}", "-it", "--profile=sysadmin"]
            return Advice(shlex.join([*debug, "--image=busybox", "--", "sh", "-c", command]))
    elif not location.is_remote:
        return Advice(command, on_node=True)
    if not location.node:
        return Advice(hint="Which node this is can't be told. Run `who` on it.")
    return Advice(shlex.join(["ssh", location.node, command]))
