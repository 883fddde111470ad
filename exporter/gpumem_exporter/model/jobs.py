"""The one definition of a job, and the batch schedulers that the exporter knows.

A job is the unit that a scheduler gives GPUs to: a Kubernetes pod, or else a batch job.

To add a batch scheduler:
1. Add it to SCHEDULERS, which gives its processes job labels and a command to cancel the job.
2. If it puts jobs in cgroups, match their paths in `_job` of sources/host/cgroup.py. That verifies
   the job, and shows when it has ended.
3. To report the GPUs that it gave out, write an AllocationSource (model/ledger.py) under sources/,
   and add it in `follow_allocations` of node/wiring.py.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Job(NamedTuple):
    """Identifies a job. Its processes and allocations, on any node, have equal values."""

    namespace: str = ""
    pod: str = ""
    job_id: str = ""

    @classmethod
    def of(cls, namespace: str, pod: str, job_id: str) -> "Job":
        """A batch job that runs inside a pod counts as that pod, which is what was given GPUs."""
        return cls(namespace, pod) if pod else cls(job_id=job_id)

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> "Job":
        """Return the job that a series belongs to."""
        return cls.of(labels.get("namespace", ""), labels.get("pod", ""), labels.get("job_id", ""))

    @property
    def exists(self) -> bool:
        """False for a process that no scheduler started."""
        return bool(self.pod or self.job_id)

    def describe(self, job_name: str = "") -> str:
        """Return "pod ml/train", "job 41 (pretrain)", or "" if there is no job."""
        if self.pod:
            return f"pod {self.namespace}/{self.pod}"
        if not self.job_id:
            return ""
        return f"job {self.job_id} ({job_name})" if job_name else f"job {self.job_id}"


class Scheduler(NamedTuple):
    """A batch scheduler: its command to cancel a job, and the variables that it sets in a job."""

    cancel_command: str
    id_variable: str
    name_variable: str
    array_id_variable: str
    array_index_variable: str


SCHEDULERS = {
    "slurm": Scheduler(
        "scancel", "SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"
    ),
    "pbs": Scheduler("qdel", "PBS_JOBID", "PBS_JOBNAME", "PBS_ARRAY_ID", "PBS_ARRAY_INDEX"),
    "lsf": Scheduler("bkill", "LSB_JOBID", "LSB_JOBNAME", "", "LSB_JOBINDEX"),
}


def array_task_name(array_job_id: str, array_task_id: str) -> str:
    """Return the name by which Slurm's commands know one task of a job array."""
    return f"{array_job_id}_{array_task_id}"


def is_same_job_id(one: str, other: str) -> bool:
    """Compare two batch job IDs. PBS appends its server's name in some places and not in others."""
    return bool(one) and one.partition(".")[0] == other.partition(".")[0]


JobState = Literal["running", "ending", "ended", "unknown"]


class ControllerAnswer(NamedTuple):
    """What a scheduler's controller says about one process."""

    own_job: JobState = "unknown"  # the state of the job that the process names
    # The jobs of the process's user on this node that started before it did. None if unknown.
    users_jobs: frozenset[str] | None = None
    problem: str = ""  # why the controller did not answer
