"""Learns which GPUs Slurm granted to each job, from the Prolog's record or the tasks' environment.

Nothing else on the node tells: the devices cgroup shows no denials under v1 and is a BPF program
under v2, and slurmd's spool holds no GPUs. Users can alter a task's environment, so the job and the
user never come from it, and the first reading is kept.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.batch import BatchJob, find_job
from gpumem_exporter.sources.host.cgroup import Placement
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.host.table import Entry, ProcessTable

from .steps import WHOLE_JOB_STEPS, Step

_MAX_RECORD_BYTES = 16 * 1024
_MAX_GPUS = 256
_WRITABLE_BY_OTHERS = 0o022
_DESCENDANTS_TO_ASK = 8
_REMEMBERED_STARTS = 1000
_EXEC_SECONDS = 5


class Grant(NamedTuple):
    """The GPUs that Slurm gave to one job on this node."""

    job: BatchJob
    uid: int
    gpus: Mapping[str, str]  # Slurm's numbers, each with the UUID that it gave, if any
    is_whole: bool  # these are all the job's GPUs on this node, and not just one step's
    account: str = ""
    partition: str = ""
    shards: int = 0
    mps_percent: int = 0
    gpu_count: int = 0
    restarts: int = 0
    start_time: float | None = None

    def joined_with(self, later: "Grant") -> "Grant":
        """Combine two readings. The first whole list of GPUs wins; until then, steps add up."""
        if not self.is_whole and later.is_whole:
            return later.joined_with(self)
        return self._replace(
            gpus=self.gpus if self.is_whole else {**later.gpus, **self.gpus},
            job=self.job if self.job.name else later.job,
            account=self.account or later.account,
            partition=self.partition or later.partition,
            gpu_count=max(self.gpu_count, later.gpu_count),
            shards=self.shards or later.shards,
            mps_percent=self.mps_percent or later.mps_percent,
        )

    def on_a_node_of(self, gpus: int) -> "Grant":
        """Complete a grant whose count covers all `gpus` of the node.

        Tasks that are bound to one GPU each may all be told the same number, but the true count.
        """
        if self.is_whole or self.shards or not self.gpus or self.gpu_count != gpus:
            return self
        return self._replace(gpus={str(n): "" for n in range(gpus)}, is_whole=True)


def parse_grant(job_id: str, step: str, uid: int, variables: Mapping[str, str]) -> Grant | None:
    """Read a grant from Slurm's variables. `step` is a step's name, or "prolog"."""
    if "SLURM_JOB_ID" not in variables:  # wiped, as by setting a process title
        return None

    def number(name: str) -> int:
        text = variables.get(name, "")
        return int(text) if text.isdecimal() and len(text) < 12 else 0

    # Any other step inherits SLURM_JOB_GPUS from the batch script, which may be on another node.
    speaks_for_job = step in ("prolog", "batch", "interactive")
    listed = variables.get("SLURM_JOB_GPUS" if speaks_for_job else "SLURM_STEP_GPUS", "")
    numbers = listed.split(",")[:_MAX_GPUS] if listed else []
    visible = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
    uuids = {n: name for n, name in zip(numbers, visible, strict=False) if "-" in name}
    has_none = step in ("prolog", "batch") and not number("SLURM_GPUS_ON_NODE")
    return Grant(
        find_job(Placement(), job_id, dict(variables)),
        uid,
        {n: uuids.get(n, "") for n in numbers},
        is_whole=speaks_for_job if numbers else has_none,
        account=variables.get("SLURM_JOB_ACCOUNT", ""),
        partition=variables.get("SLURM_JOB_PARTITION", ""),
        shards=number("SLURM_SHARDS_ON_NODE"),
        mps_percent=number("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
        gpu_count=number("SLURM_GPUS_ON_NODE"),
        restarts=number("SLURM_RESTART_COUNT"),
        start_time=number("SLURM_JOB_START_TIME") or None,
    )


def read_records(folder: Path) -> dict[str, Grant] | None:
    """Read the records of deploy/slurm/gpumem-record, by job ID. Raises OSError.

    Return None if that script is not in use.
    """
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError(f"{folder} is not believed, since others than root can write to it")
    records = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # the job has just ended
            if file.name.isdecimal():
                records[file.name] = _read_record(file)
    return records


def _read_record(file: Path) -> Grant:
    with file.open("rb") as stream:
        text = stream.read(_MAX_RECORD_BYTES).decode(errors="replace")
        written = os.fstat(stream.fileno()).st_mtime
    variables = dict(entry.partition("=")[::2] for entry in text.split("\0"))
    uid = variables.get("SLURM_JOB_UID", "")
    grant = uid.isdecimal() and parse_grant(file.name, "prolog", int(uid[:10]), variables)
    if not grant:
        raise OSError(f"{file} is not a job's record")
    return grant._replace(start_time=int(written))


@dataclass
class _Run:
    """One run of a job on this node. A requeued job starts another."""

    daemons: set[ProcessKey] = field(default_factory=set)
    asked: set[ProcessKey] = field(default_factory=set)
    grant: Grant | None = None
    start_time: float | None = None


class SlurmTasks:
    """Reads each running job's grant from its tasks."""

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self._table = host, table
        self._runs: dict[str, _Run] = {}
        self._starts: dict[tuple[str, int, int], float] = {}  # by job, user and restart count
        self.denied: set[str] = set()  # jobs none of whose tasks could be read

    def grants(self, running: Mapping[str, Sequence[Step]]) -> dict[str, Grant | None]:
        """Return each job's grant, or None for a job whose tasks have shown none yet."""
        earlier, self._runs, self.denied = self._runs, {}, set()
        for job_id, steps in running.items():
            daemons, run = {step.daemon for step in steps}, earlier.get(job_id, _Run())
            # With none of its daemons left, it may have been requeued onto other GPUs.
            run = self._runs[job_id] = run if run.daemons & daemons else _Run()
            run.daemons = daemons
        below = self._descendants()
        for job_id, run in self._runs.items():
            for step in sorted(running[job_id], key=lambda step: step.started):
                if step.name != "extern" and not (run.grant and run.grant.is_whole):
                    self._ask(run, step, below.get(step.daemon, []))
            if run.grant and run.start_time is None:
                run.start_time = self._start_time(run.grant, running[job_id])
        return {
            job_id: run.grant and run.grant._replace(start_time=run.start_time)
            for job_id, run in self._runs.items()
        }

    def _descendants(self) -> dict[ProcessKey, list[Entry]]:
        """Return the processes below each daemon of a job not fully known, oldest first."""
        open_runs = [run for run in self._runs.values() if not (run.grant and run.grant.is_whole)]
        found: dict[ProcessKey, list[Entry]] = {key: [] for run in open_runs for key in run.daemons}
        for entry in self._table.entries.values() if found else ():
            # Until its exec, a task has its daemon's name and environment.
            if entry.stat.command != "slurmstepd" and entry.stat.state != "Z":
                for key in found.keys() & entry.lineage:
                    found[key].append(entry)
        for run in open_runs:
            run.asked = {key for key in run.asked if self._table.get(key)}
        for entries in found.values():
            entries.sort(key=lambda entry: (entry.stat.started, entry.pid))
        return found

    def _ask(self, run: _Run, step: Step, below: list[Entry]) -> None:
        """Read the environment of each task, since each may be bound to GPUs of its own.

        A few descendants are read too, in case a task has wiped its environment.
        """
        tasks = {entry for entry in below if entry.lineage[0] == step.daemon}
        children = [entry for entry in below if entry not in tasks][:_DESCENDANTS_TO_ASK]
        wanted = {*tasks, *children}
        new = [entry for entry in below if entry in wanted and entry.key not in run.asked]
        credentials = self._host.credentials(entry.pid for entry in new)
        environments = self._host.environments(credentials)
        if credentials and not (environments or run.asked):
            self.denied.add(step.job_id)
        for entry in (entry for entry in new if entry.pid in environments):
            # In the middle of an exec, an environment reads as empty.
            if environments[entry.pid] or self._host.uptime() - entry.stat.started > _EXEC_SECONDS:
                run.asked.add(entry.key)
            found = credentials[entry.pid]
            place = found.placement
            uid = place.uid if place.scheduler and place.uid is not None else found.uid
            grant = parse_grant(step.job_id, step.name, uid, environments[entry.pid])
            # A child may have been left some of the variables, so its silence proves nothing.
            if grant and (grant.gpus or entry in tasks):
                run.grant = run.grant.joined_with(grant) if run.grant else grant

    def _start_time(self, grant: Grant, steps: Sequence[Step]) -> float:
        began = int(self._host.wall_time(min(step.started for step in steps)))
        if any(step.name in WHOLE_JOB_STEPS for step in steps):
            return began
        # Such a job leaves the node between its steps. From 23.02 on, Slurm says when it began.
        key = (grant.job.job_id, grant.uid, grant.restarts)
        first = self._starts.setdefault(key, min(began, grant.start_time or began))
        if len(self._starts) > _REMEMBERED_STARTS:
            del self._starts[next(iter(self._starts))]
        return first
