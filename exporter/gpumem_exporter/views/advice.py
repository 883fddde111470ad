"""The command that would free a process's memory. It is only ever shown, never run."""

import shlex

from gpumem_exporter.driver.readings import Card
from gpumem_exporter.model import OTHER_PID, Process

_CANCEL = {"slurm": "scancel", "pbs": "qdel", "lsf": "bkill"}


def find_openers(card: Card) -> str:
    return f"sudo fuser -v /dev/nvidia{'*' if card.minor is None else card.minor}"


def free_command(process: Process, card: Card) -> str:
    pid = process.owner.pid
    if process.holder_pids:
        return shlex.join(["kill", *map(str, process.holder_pids)])
    if process.orphan_reason == "owner_dead":
        return find_openers(card)
    if process.orphan_reason == "zombie":
        return f"kill -KILL {pid}"  # reaches the threads that outlived the main one
    if pid == OTHER_PID or process.info.uid is None:
        return ""  # a PID that we can't see may be another process's on this side
    if not process.orphan_reason and (command := _through_owner(process)):
        return shlex.join(command)
    # A suspended process acts on the signal only once it runs again.
    return f"kill {pid} && kill -CONT {pid}" if process.stopped else f"kill {pid}"


def _through_owner(process: Process) -> list[str]:
    owner, info = process.owner, process.info
    # Unverified, the ID is the process's own word, and could be someone else's job.
    if info.job_verified and info.scheduler in _CANCEL:
        return [_CANCEL[info.scheduler], owner.job_id]
    if owner.pod:
        return ["kubectl", "-n", owner.namespace, "delete", "pod", owner.pod]
    rootless = info.runtime == "podman" and info.uid != 0
    if (
        info.container_id
        and info.runtime in ("docker", "podman")
        and not (info.pod_uid or rootless)
    ):
        return [info.runtime, "stop", info.container_id[:12]]
    # Only for the unit's main process: cron.service has more to it than its children.
    if info.systemd_unit.endswith(".service") and process.parent_pid == 1:
        return ["systemctl", "stop", info.systemd_unit]
    return []
