"""Finds the batch job that a process belongs to.

The cgroup and the process tree outrank the environment, which users can forge. The environment
may add a name to a job that they establish, or stand in when they show no job.
"""

import re
from typing import NamedTuple

from gpumem_exporter.model.jobs import SCHEDULERS
from gpumem_exporter.model.programs import job_name

from .host.cgroup import Placement

_JOB_ID = re.compile(r"[0-9]{1,20}(?:\[[0-9]*\])?(?:\.[A-Za-z0-9_.-]{1,200})?")
_NUMBER = re.compile(r"[0-9]{1,20}")


class BatchJob(NamedTuple):
    """What a process shows about its batch job. The job's identity is model.jobs.Job."""

    scheduler: str = ""
    job_id: str = ""
    name: str = ""
    array_job_id: str = ""
    array_task_id: str = ""
    verified: bool = False  # by its cgroup or a step daemon, not only by its environment
    # The numbers that its step daemons on this node may carry. Empty if it need have none here.
    step_job_ids: frozenset[str] = frozenset()


def find_job(placement: Placement, daemon_job_id: str, environment: dict[str, str]) -> BatchJob:
    """Return the process's job. `daemon_job_id` is the job of the step daemon above it, if any."""
    if job_id := placement.job_id or daemon_job_id:
        scheduler = placement.scheduler if placement.job_id else "slurm"
        claimed, components = _claimed(scheduler, environment), _components(environment)
        agrees = _number(job_id) in {_number(claimed.job_id), *components}
        return (claimed if agrees else BatchJob(scheduler))._replace(
            job_id=job_id, verified=True, step_job_ids=frozenset([job_id])
        )
    if _is_from_a_node_script(environment):
        return BatchJob("slurm")
    for scheduler in SCHEDULERS:
        job = _claimed(scheduler, environment)
        if job.job_id and placement.scheduler in ("", scheduler):
            # salloc's shell has the job's ID too, on a host where no step runs.
            ran_here = "SLURMD_NODENAME" in environment
            step_job_ids = {job.job_id, *_components(environment)} if ran_here else set()
            return job._replace(step_job_ids=frozenset(step_job_ids))
    return BatchJob(placement.scheduler)


def _is_from_a_node_script(environment: dict[str, str]) -> bool:
    """Whether a Prolog, an Epilog or a health check started the process, as with MPS or Xorg.

    Such a process is the node's own, even if it has a job's ID. A health check has none.
    """
    if environment.get("SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd"):
        return True
    return "SLURMD_NODENAME" in environment and "SLURM_JOB_ID" not in environment


def _claimed(scheduler: str, environment: dict[str, str]) -> BatchJob:
    variables = SCHEDULERS[scheduler]
    job_id = environment.get(variables.id_variable, "")
    name = job_name(scheduler, environment.get(variables.name_variable, ""))
    array = environment.get(variables.array_id_variable, "")
    task = environment.get(variables.array_index_variable, "")
    if not _JOB_ID.fullmatch(job_id):
        return BatchJob(scheduler)
    if scheduler == "lsf":  # index 0 means that it is no array; a task's own ID is ID[index]
        array, task = ("", "") if task in ("", "0") else (job_id, task)
        job_id += f"[{task}]" if _NUMBER.fullmatch(task) else ""
    if not (_JOB_ID.fullmatch(array) and _NUMBER.fullmatch(task)):
        array = task = ""
    return BatchJob(scheduler, job_id, name, array, task)


def _components(environment: dict[str, str]) -> set[str]:
    """Return the IDs of a heterogeneous Slurm job's parts. SLURM_JOB_ID is only the leader's."""
    return {
        job_id
        for key, job_id in environment.items()
        if key.startswith("SLURM_JOB_ID_HET_GROUP_") and _NUMBER.fullmatch(job_id)
    }


def _number(job_id: str) -> str:
    return re.split(r"[.\[]", job_id)[0]
