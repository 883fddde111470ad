"""The simulated processes of the demo. Times are in minutes after the demo began."""

import hashlib
import math
import uuid
from collections.abc import Callable
from typing import NamedTuple

from gpumem_exporter.model.pools import Site
from gpumem_exporter.sources.kubernetes.pods import Container, Pod

PERIOD, DAY = 240, 1440
SERVING, TRAINING, RESEARCH, SOLVER, NOTEBOOK = range(2001, 2006)

Curve = Callable[[float], float]  # MiB, by the process's age in minutes


class SimulatedOwner(NamedTuple):
    """Whose a process is: its user, and its session, job or pod."""

    uid: int
    cgroup: str
    environment: tuple[tuple[str, str], ...] = ()
    pod: Pod | None = None
    limit_mib: int | None = None


class SimulatedProcess(NamedTuple):
    pid: int
    command: str
    identity: SimulatedOwner
    start: float
    end: float = math.inf
    parent: int = 1
    session: int = 0  # 0 if the process leads its own session
    gpus: tuple[int, ...] = ()
    gpu_mib: Curve = lambda age: 0
    host_mib: Curve = lambda age: 1500
    busy: Callable[[float], bool] = lambda age: True
    state: str = "S"
    title: str = ""
    program: str = ""
    container_pid: int | None = None
    forked_only: bool = False
    charged_until: float | None = None  # when the driver frees its memory, if after `end`
    xid: int | None = None  # the Xid that the driver reports when the process ends
    leaking_site: Site | None = None  # the line that its probe names; None for no probe
    given: tuple[int, ...] = ()  # the GPUs allocated to its job or pod, if more than `gpus`
    spins: Callable[[float], bool] = lambda age: False  # busy, in a kernel that only waits


def pid_of_run(base: int, run: int) -> int:
    """Return a PID for one repetition of an incident, which the next 89 do not reuse."""
    return base + 10 * (run % 90)


def in_session(uid: int) -> SimulatedOwner:
    return SimulatedOwner(uid, f"0::/user.slice/user-{uid}.slice/session-{uid % 100}.scope")


def in_job(uid: int, job_id: int, name: str) -> SimulatedOwner:
    cgroup = f"0::/system.slice/slurmstepd.scope/job_{job_id}/step_batch/user/task_0"
    return SimulatedOwner(uid, cgroup, (("SLURM_JOB_ID", str(job_id)), ("SLURM_JOB_NAME", name)))


def in_pod(uid: int, namespace: str, workload: str, limit_mib: int | None = None) -> SimulatedOwner:
    container_id = hashlib.sha256(workload.encode()).hexdigest()
    name = f"{workload}-{container_id[:5]}"
    pod = Pod(namespace, name, workload, {container_id: Container("main")}, {})
    cgroup = f"0::/kubepods/pod{uuid.UUID(container_id[:32])}/{container_id}"
    return SimulatedOwner(uid, cgroup, pod=pod, limit_mib=limit_mib)


def step_daemon(pid: int, job_id: int, start: float, end: float = math.inf) -> SimulatedProcess:
    identity = SimulatedOwner(0, f"0::/system.slice/slurmstepd.scope/job_{job_id}/step_batch/slurm")
    return SimulatedProcess(
        pid, "slurmstepd", identity, start, end, title=f"slurmstepd: [{job_id}.batch]"
    )


def slurm_job(
    pid: int, uid: int, job_id: int, name: str, start: float, end: float = math.inf
) -> tuple[SimulatedProcess, SimulatedProcess]:
    """Return a job's step daemon, and the Python process that it starts, which has the next PID."""
    owner = in_job(uid, job_id, name)
    task = SimulatedProcess(pid + 1, "python", owner, start, end, parent=pid, session=pid)
    return step_daemon(pid, job_id, start, end), task
