"""Gives each process its owner labels. They never change, but a late name is filled in."""

import logging
from collections.abc import Collection

from gpumem_exporter.model.programs import command_name, safe_saved_names
from gpumem_exporter.model.snapshot import GpuQuota, Owner, ProcessInfo, SourceStatus
from gpumem_exporter.model.text import label_value
from gpumem_exporter.sources.batch import BatchJob, find_job
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.facts import Credentials, Host, MemoryLimit
from gpumem_exporter.sources.host.mps import parse_limits
from gpumem_exporter.sources.host.table import Entry, ProcessTable
from gpumem_exporter.sources.kubernetes.pods import Pod, Pods, is_static, pod_owner
from gpumem_exporter.sources.slurm.steps import SlurmSteps

from .state import FirstLabels

log = logging.getLogger(__name__)

_ANCESTORS_TO_ASK = 4


class Identity:
    """Who owns one process: its user, pod and batch job."""

    def __init__(
        self, entry: Entry, credentials: Credentials, job: BatchJob, title: str, mps: dict[str, int]
    ) -> None:
        self.placement = place = credentials.placement
        self.entry, self.job, self.mps_limits = entry, job, mps
        # A rootless container's uid is a subordinate one, and a job's may be root's through sudo.
        delegated = place.container_id or place.scheduler
        self.uid = place.uid if delegated and place.uid is not None else credentials.uid
        self.real_uid, self.container_pid = credentials.uid, credentials.container_pid
        self.owner = Owner(
            entry.pid,
            command_name(entry.stat.command, title),
            user=str(self.uid),
            job_id=label_value(job.job_id),
            job_name=label_value(job.name),
        )
        self.info = ProcessInfo(
            self.uid,
            place.pod_uid,
            place.container_id,
            f"rootless-{place.runtime}" if place.runtime and place.uid else place.runtime,
            label_value(place.systemd_unit),
            job.scheduler,
            job.array_job_id,
            job.array_task_id,
            job.verified,
        )
        self.needs_a_slurm_step = job.scheduler == "slurm" and bool(job.step_job_ids or place.sluid)
        self.user_is_named = self.pod_is_gone = self.pod_is_listed = False
        self.container_limit: MemoryLimit | None = None
        self.gpu_quota: GpuQuota | None = None

    def restore_labels(self, saved: FirstLabels) -> None:
        """A process that has changed its name or title since a restart stays the same series."""
        command, job_name = safe_saved_names(
            saved.command, saved.job_name, self.entry.stat.command, self.job.scheduler
        )
        self.owner = self.owner._replace(
            command=command or self.owner.command,
            job_id=saved.job_id or self.owner.job_id,
            job_name=job_name or self.owner.job_name,
        )

    def name_user(self, name: str) -> None:
        if name and not self.user_is_named:
            self.owner, self.user_is_named = self.owner._replace(user=label_value(name)), True

    def name_pod(self, pod: Pod) -> None:
        if not self.owner.pod:
            self.name_user(pod.labels.get("user", ""))
            named = pod_owner(pod)
            self.owner = self.owner._replace(
                namespace=named.namespace, pod=named.pod, workload=named.workload, extra=named.extra
            )
        # The kubelet reports a container's ID a moment after it starts.
        if container := pod.containers.get(self.placement.container_id):
            limit = container.memory_limit
            self.container_limit = MemoryLimit(limit, None) if limit else None
            self.gpu_quota = container.gpu_quota
            if not self.owner.container:
                self.owner = self.owner._replace(container=label_value(container.name))


class Resolver:
    """Works out identities from /proc, the user database, the pods and Slurm's daemons."""

    def __init__(
        self, host: Host, table: ProcessTable, accounts: Accounts, pods: Pods, pods_name_users: bool
    ) -> None:
        self._host, self._table, self._accounts, self._pods = host, table, accounts, pods
        self._pods_name_users = pods_name_users
        self.steps = SlurmSteps(host, table)
        self._said_names_are_hidden = False

    def identify(self, entries: Collection[Entry]) -> dict[int, Identity]:
        """Return identities by PID, leaving out the processes that can't be read."""
        credentials = self._host.credentials(entry.pid for entry in entries)
        environments = self._host.environments(credentials)
        titles = self._host.command_lines(credentials)
        identities = {}
        for entry in entries:
            if found := credentials.get(entry.pid):
                environment, title = environments.get(entry.pid), titles.get(entry.pid, "")
                job, mps = self._job(entry, found, environment), parse_limits(environment or {})
                identities[entry.pid] = Identity(entry, found, job, title, mps)
        return identities

    def fill_in(self, identities: Collection[Identity]) -> None:
        """Add the names that have arrived since, and note the pods and PBS jobs that ended."""
        self._follow_pbs_groups([each for each in identities if each.placement.scheduler == "pbs"])
        nameless = []
        for identity in identities:
            place = identity.placement
            if place.pod_uid:
                self._follow_pod(identity)
            if place.sluid and not identity.owner.job_id:
                job_id = self.steps.job_of_sluid(place.sluid)
                identity.owner = identity.owner._replace(job_id=job_id)
            awaits_pod = self._pods_name_users and place.pod_uid and not identity.owner.pod
            # A pod's uid 1000 is its image's, and nothing to do with the node's uid 1000.
            is_pods_uid = place.pod_uid and identity.uid != 0
            if not (identity.user_is_named or awaits_pod or is_pods_uid):
                nameless.append(identity)
        names = self._accounts.names({identity.uid for identity in nameless})
        for identity in nameless:
            identity.name_user(names.get(identity.uid, ""))

    def job_is_running(self, identity: Identity) -> bool | None:
        job, place = identity.job, identity.placement
        if identity.needs_a_slurm_step:
            return self.steps.is_running(job.step_job_ids, place.sluid, identity.entry)
        return not place.job_ended if job.verified else None

    def statuses(self, identities: Collection[Identity]) -> list[SourceStatus]:
        found = [SourceStatus("users", self._accounts.seconds, self._accounts.problem())]
        if pods := self._pods.status(any(each.placement.pod_uid for each in identities)):
            found.append(pods)
        if self.steps.all_known:
            found.append(SourceStatus("slurm", self.steps.seconds))
        elif any(each.needs_a_slurm_step for each in identities):
            problem = "no slurmd or slurmstepd can be read, so ended jobs go unnoticed"
            found.append(SourceStatus("slurm", self.steps.seconds, problem))
        return found

    def _follow_pbs_groups(self, identities: list[Identity]) -> None:
        alive = {each.entry.pid: each for each in identities if self._table.get(each.entry.key)}
        for pid, found in self._host.credentials(alive).items():
            if found.placement.job_ended:
                alive[pid].placement = found.placement

    def _follow_pod(self, identity: Identity) -> None:
        place = identity.placement
        current = self._pods.is_current()  # asked first: a list may land between the two calls
        pod = self._pods.get(place.pod_uid)
        identity.pod_is_listed = current and pod is not None
        if pod:
            identity.name_pod(pod)
            identity.pod_is_gone = False
        elif identity.owner.pod:  # once seen to be deleted, it stays so while the API is down
            identity.pod_is_gone |= current and not is_static(place.pod_uid)
        else:
            identity.pod_is_gone = current and not (is_static(place.pod_uid) or place.pod_is_nested)

    def _job(
        self, entry: Entry, found: Credentials, environment: dict[str, str] | None
    ) -> BatchJob:
        place = found.placement
        daemon_job_id = place.sluid and self.steps.job_of_sluid(place.sluid)
        daemon_job_id = daemon_job_id or self.steps.job_above(entry)
        job = find_job(place, daemon_job_id, environment or {})
        if not job.verified or job.name:
            return job
        if environment is None and not self._said_names_are_hidden:
            self._said_names_are_hidden = True
            log.warning("job names need CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH; IDs do not")
        # Setting a process title wipes the environment, but its parent's is still whole.
        above = [parent.pid for parent in self._table.ancestors(entry)[:_ANCESTORS_TO_ASK]]
        inherited = self._host.environments(above).values()
        jobs = (find_job(place, daemon_job_id, each) for each in inherited)
        return next((named for named in jobs if named.name), job)
