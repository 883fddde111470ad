"""Asks Slurm's controller about a process that `check` is about to report as a leftover.

The node alone can't see a job whose ranks came over ssh, or one that is between two steps there.
"""

import math
import os
import subprocess
from typing import NamedTuple

from gpumem_exporter.model.jobs import ControllerAnswer, JobState
from gpumem_exporter.model.snapshot import Process

_STATES = "RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING"
_CLOCK_SKEW_SECONDS = 60


class _QueuedJob(NamedTuple):
    job_id: str
    uid: int
    state: str
    started: float


class Controller:
    """Runs `squeue`, once for each question, however long `check` waits."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._node = os.environ.get("SLURMD_NODENAME") or "localhost"  # squeue looks that up
        self._answers: dict[tuple[str, ...], list[_QueuedJob] | None] = {}
        self._problem = ""

    def ask(self, process: Process) -> ControllerAnswer:
        return ControllerAnswer(self._own_job(process), self._users_jobs(process), self._problem)

    def _own_job(self, process: Process) -> JobState:
        job_id = process.owner.job_id
        names_a_job = process.info.scheduler == "slurm" and job_id.isdecimal()
        if not names_a_job or (jobs := self._squeue(f"--jobs={job_id}")) is None:
            return "unknown"
        states = {
            job.state
            for job in jobs
            # An array's ID lists all its tasks, and a requeued job keeps its number.
            if (job.job_id == job_id or not process.info.array_job_id)
            and job.started <= (process.start_time or math.inf) + _CLOCK_SKEW_SECONDS
        }
        if states:
            return "ending" if states == {"COMPLETING"} else "running"
        return "ended" if os.geteuid() == 0 else "unknown"  # PrivateData hides jobs from others

    def _users_jobs(self, process: Process) -> frozenset[str] | None:
        uid, began = process.info.uid, process.start_time
        if uid is None or began is None:
            return None
        if (jobs := self._squeue(f"--user={uid}", f"--nodelist={self._node}")) is None:
            return None
        # squeue drops a filter for a uid with no account. Our start times can be a second early.
        return frozenset(job.job_id for job in jobs if job.uid == uid and job.started <= began + 1)

    def _squeue(self, *filters: str) -> list[_QueuedJob] | None:
        if filters not in self._answers and not self._problem:
            self._answers[filters] = self._run(filters)
        return self._answers.get(filters)

    def _run(self, filters: tuple[str, ...]) -> list[_QueuedJob] | None:
        command = ["squeue", "--noheader", "--all", f"--states={_STATES}", "--format=%A %U %T %S"]
        settings = {k: text for k, text in os.environ.items() if not k.startswith("SQUEUE_")}
        try:
            result = subprocess.run(
                [*command, *filters],
                env=settings | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=self._timeout,
            )
        except FileNotFoundError:
            return None
        except subprocess.TimeoutExpired:
            self._problem = f"Slurm's controller did not answer within {self._timeout:g} s"
            return None
        if result.returncode and "Invalid job id" not in result.stderr:
            # Other errors, such as a missing slurm.conf, mean that there is no controller to ask.
            if "slurm_load" in result.stderr:
                self._problem = f"squeue failed ({result.stderr.strip()})"
            return None
        return [
            _QueuedJob(job_id, int(uid), state, int(started) if started.isdecimal() else 0)
            for job_id, uid, state, started in map(str.split, result.stdout.splitlines())
        ]
