"""The snapshot: everything that is known about one node at one moment, as immutable records.

Throughout, None means unknown, and an empty string or tuple means that there is none. Many field
names are also keys of the JSON report and of the state file, so a rename must keep those keys.
"""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from gpumem_exporter.model.growth import Outlook, Recurrence

from .hardware import Card, Failure, Instance, Memory, Xid
from .jobs import Job
from .pools import Pool, Site
from .retainers import Retainer

OrphanReason = Literal[
    "owner_dead",  # the process has exited, but a child that it forked keeps its GPU memory
    "zombie",  # it has exited, and has not been reaped
    "pod_deleted",
    "job_ended",
    "container_gone",
    "parent_died",
]

# What can leak: a process on a GPU, a process's RAM, the processes of one job on a GPU added up,
# what a GPU has in use beside its known processes, or the RAM of a whole job or container.
HolderKind = Literal["gpu", "host", "workers", "device", "cgroup"]
CgroupPart = Literal["shared_memory", "gpu_processes", "other_processes"]
FaultKind = Literal["application", "hardware", "other"]
# "suspect" is waste only if the job has stalled. The rules decide that, from all its nodes.
WasteState = Literal["unused", "orphaned", "stopped", "idle", "suspect"]

OTHER_PID = 0  # the PID of the row that sums the processes beyond `processes.limit`

# A PID that advice may pass to `kill`, where 0 and negative numbers mean whole groups of processes.
Pid = Annotated[int, msgspec.Meta(ge=1)]
# A PID and the process's start time in seconds since boot. Unlike a PID, it is never reused.
ProcessKey = tuple[int, float]


class Owner(NamedTuple):
    """Who a process belongs to. These are the labels of its series."""

    pid: Annotated[int, msgspec.Meta(ge=OTHER_PID)]
    command: str = ""  # the kernel's short name for the process, when it was first seen
    user: str = ""
    namespace: str = ""
    pod: str = ""
    container: str = ""
    workload: str = ""  # the Deployment, Job or other controller that made the pod
    job_id: str = ""  # in a batch scheduler
    job_name: str = ""
    extra: tuple[tuple[str, str], ...] = ()  # (label, value) from the pod's labels and annotations

    @property
    def job(self) -> Job:
        """The pod or batch job, which a process has in common with its allocation."""
        return Job.of(self.namespace, self.pod, self.job_id)

    @property
    def worker_group(self) -> tuple[str, ...]:
        """Every label but the PID and the command. Processes that share these are added up.

        The state file stores these values in this order.
        """
        pod = (self.namespace, self.pod, self.container, self.workload)
        return sum(self.extra, (self.user, *pod, self.job_id, self.job_name))


class Allocation(NamedTuple):
    """A device, or a part of one, that a scheduler gave to a job or pod."""

    owner: Owner  # its `pid` and `command` are not used
    gpus: float = 1  # the fraction of a whole GPU that it counts for
    start_time: float | None = None  # Unix time at which this run of the job began on this node
    account: str = ""  # these four are Slurm's
    partition: str = ""
    array_job_id: str = ""
    array_task_id: str = ""
    pod_uid: str = ""
    # "unused" if the job has no process there, or only a spare context; "idle" if all are idle.
    unused: Literal["unused", "idle"] | None = None
    unused_seconds: float | None = None  # for how long it has been either

    def is_for(self, owner: Owner) -> bool:
        """Return whether a process of this owner is of the job, even if it runs in a pod."""
        given_to = self.owner
        return owner.job == given_to.job or owner.job_id == given_to.job_id != ""


def short_container_id(container_id: str) -> str:
    """Return the start of a container's ID, as Docker and Podman print it."""
    return container_id[:12]


class ProcessInfo(NamedTuple):
    """Further identifiers of a process, which are not labels of every series."""

    uid: int | None = None
    pod_uid: str = ""
    container_id: str = ""
    runtime: str = ""  # the container runtime, such as "docker"
    systemd_unit: str = ""
    scheduler: str = ""  # the batch scheduler, such as "slurm"
    array_job_id: str = ""
    array_task_id: str = ""
    job_verified: bool = False  # more than the process's own environment confirms its job


class GpuQuota(NamedTuple):
    """What a container may take of each of its GPUs, where a scheduler such as HAMi shares them."""

    bytes: int = 0  # 0 if the quota is a share
    share: float = 0  # of the device's memory
    is_per_process: bool = False  # as under MPS: the container's other processes do not count


class Ties(NamedTuple):
    """What else a command that ends a process must include, or must spare."""

    fork_pids: tuple[Pid, ...] = ()  # forked children that would keep its memory if it alone ended
    container_fork_pids: tuple[Pid, ...] = ()  # their PIDs inside the container
    fork_is_stopped: bool = False  # one of them, or of `Process.keeper_pids`, is suspended
    shares_container: bool = False  # another user or a batch scheduler runs in its container
    # Deleting the pod by name could hit a newer pod, or only the API's mirror of a static pod.
    pod_name_is_unsafe: bool = False
    has_other_programs: bool = False  # its pod or container does other work, which should go on


class Process(NamedTuple):
    """A process that holds GPU memory or matches `processes.watch`. See `Holding` for its GPUs."""

    owner: Owner
    info: ProcessInfo = ProcessInfo()
    parent_pid: int | None = None
    start_time: float | None = None  # Unix time
    age_seconds: float | None = None
    stopped: bool | None = None  # suspended, as by Ctrl-Z or a debugger
    orphan_reason: OrphanReason | None = None  # set once a reason has outlasted the grace time
    keeper_pids: tuple[Pid, ...] = ()  # if it has exited, the live forks that keep its GPU memory
    host_memory_bytes: int | None = None  # its resident RAM
    host_limit_bytes: int | None = None  # the memory limit of its cgroup
    host_headroom_bytes: int | None = None  # what is left below that limit
    job_running: bool | None = None  # changes at once, whereas "job_ended" waits for the grace time
    host_outlook: Outlook | None = None  # the growth of its RAM; None while that is steady
    gpu_quota: GpuQuota | None = None
    abandoned: bool = False  # with "parent_died": we saw the parent die, and it was not a shell
    program: str = ""  # its script, module, notebook or current title
    container_pid: Pid | None = None  # its PID inside its container
    ties: Ties = Ties()
    # Its workload ran out of memory lately, and this process has not yet outlived that pattern.
    ran_out_of_gpu: Recurrence | None = None
    ran_out_of_ram: Recurrence | None = None

    @property
    def name(self) -> str:
        """What every view and alert calls it, such as "train.py"."""
        command = self.owner.command
        # Code that is run with `python -c` has no file, but may have named its process.
        has_named_itself = self.program == "python -c" and not command.startswith("python")
        return command if has_named_itself else self.program or command

    @property
    def is_certain_orphan(self) -> bool:
        """A dead parent alone proves nothing: a job under nohup loses its parent too."""
        return self.orphan_reason not in (None, "parent_died")

    def gpu_quota_bytes(self, total: int | None) -> int | None:
        """Return its quota on a device with `total` bytes, or None if it has none."""
        quota = self.gpu_quota or GpuQuota()
        return quota.bytes or round(quota.share * (total or 0)) or None


class Tenant(NamedTuple):
    """A process as a finding remembers it, which may be long after the process has ended."""

    owner: Owner
    program: str  # `Process.name`
    container_id: str
    used_bytes: int | None

    @classmethod
    def of(cls, process: Process, used_bytes: int | None) -> "Tenant":
        return cls(process.owner, process.name, process.info.container_id, used_bytes)


class Spin(NamedTuple):
    """For ten minutes, a process has kept its GPU at a fixed utilisation with little traffic."""

    power_ratio: float  # the GPU's highest power in that time, as a share of its limit
    power_fell: bool = False  # it is at 100%, on under half the power that its own work drew
    is_long: bool = False  # it has been at 100% for about an hour


class Holding(NamedTuple):
    """One process's memory and activity on one device."""

    pid: int
    used_bytes: int | None  # what the driver charges to it
    active_seconds: float | None = None  # a running total of its GPU work
    quiet_seconds: float | None = None  # how long it has been watched without doing GPU work
    seen_active: bool = False  # it has done GPU work while it was watched
    outlook: Outlook | None = None  # its growth and time left; None while it is steady
    peak_bytes: int | None = None  # in the last two minutes
    pools: tuple[Pool, ...] = ()  # from its probe, if it has one
    grows_outside_pools: bool = False  # it grows and its pools don't, as with a native library
    still_seconds: float | None = None  # how long without work, a memory change or a busy thread
    barely_used: bool = False  # it is not idle, but worked under three minutes in the last hour
    outside_allocation: bool = False  # its job or pod is known not to have been given this device
    active_seconds_1h: float | None = None  # its GPU work in the last hour
    active_seconds_10m: float | None = None  # None until it has been watched for that long
    state_seconds: float | None = None  # how long it has been in its state, such as stopped
    spin: Spin | None = None
    retainers: tuple[Retainer, ...] = ()  # from its probe: those that grew, most growth first
    native_sites: tuple[Site, ...] = ()  # from its native trace: those that still grow

    @property
    def leaking_sites(self) -> list[Site]:
        """The lines of code behind its growth, most growth first."""
        if not (self.outlook and self.outlook.is_growing):
            return []
        if self.grows_outside_pools or not self.pools:
            return self._native_sites_behind(int(self.outlook.finding.seen_bytes))
        sites = [site for pool in self.pools for site in pool.sites]
        return sorted(sites, key=lambda site: -site.growth_bytes)

    def _native_sites_behind(self, grown_bytes: int) -> list[Site]:
        """Return the sites that explain the growth, or else blame a handle, which has no size."""
        sized = [site for site in self.native_sites if site.growth_bytes >= grown_bytes / 10]
        handles = [site for site in self.native_sites if not site.bytes]
        return sized or [site._replace(growth_bytes=grown_bytes) for site in handles[:1]]

    @property
    def leaking_retainers(self) -> list[Retainer]:
        """The variables behind its growth. Outside the pools, only those of unknown size count."""
        if not (self.outlook and self.outlook.is_growing):
            return []
        least = self.outlook.finding.seen_bytes / 10
        if self.pools and not self.grows_outside_pools:
            return [each for each in self.retainers if each.growth_bytes >= least]
        return [each for each in self.retainers if each.memory == "unknown"]


class Workers(NamedTuple):
    """Two or more processes of one `Owner.worker_group` on one device, added up."""

    owner: Owner  # of any one of them
    processes: int  # how many there are
    outlook: Outlook  # the growth of their sum


class Cgroup(NamedTuple):
    """The host RAM of a whole batch job or container that uses a GPU."""

    id: str  # unique on the node
    owner: Owner  # of its oldest GPU process. Outside a pod, `container` is the start of its ID.
    pids: tuple[int, ...]  # its processes that are in the snapshot
    held_bytes: int  # without what the kernel can reclaim
    shared_bytes: int  # of that, in shared memory and tmpfs
    outlook: Outlook | None = None  # None while it is steady, or if those processes explain it
    grows_in: CgroupPart | None = None


class Leak(NamedTuple):
    """Growth that was lately confirmed to lead to an OOM. See analysis/findings/leaks.py."""

    kind: HolderKind
    card: Card | None  # None for host RAM
    tenant: Tenant  # for workers, any one of them with their total size; for a device, nobody
    bytes_per_second: float  # these two are the last known, while the growth pauses
    seconds_left: float
    site: str = ""  # the line that leaks most, as "file:line"
    is_outside_pools: bool = False
    # The least time left at which it was confirmed, at each pace. At least one is known.
    fast_seconds_left: float | None = None
    slow_seconds_left: float | None = None
    retainer: str = ""  # the variable that keeps most of it
    fix: str = ""  # what to change about that variable
    # If only this pace is known, it is a leak only if its workload has run out on another node.
    suspect_seconds_left: float | None = None
    is_at_limit: bool = False  # it is out of memory, and `seconds_left` is 0
    spike_bytes: float = 0  # the spike that the time left allows for, if that matters
    recurrence: Recurrence | None = None  # its workload's OOMs, with this one if at its limit
    grows_in: CgroupPart | None = None

    @property
    def is_confirmed(self) -> bool:
        return self.fast_seconds_left is not None or self.slow_seconds_left is not None


class Relapse(NamedTuple):
    """A Kubernetes workload that has lately run out of memory on this node."""

    memory: Literal["gpu", "host"]
    namespace: str
    workload: str
    recurrence: Recurrence


class Waste(NamedTuple):
    """A share of a card that one owner keeps from others, and does no work on."""

    owner: Owner  # its `pid` and `command` are not used
    state: WasteState
    gpus: float
    largest: Owner | None = None  # of the owner's largest process there, if it has one


class Fault(NamedTuple):
    """An Xid error of the last hour."""

    xid: Xid
    kind: FaultKind
    tenants: tuple[Tenant, ...]  # the largest processes on the GPU just before
    owner: Owner | None  # whose program caused an application fault, if only one can have


class Loss(NamedTuple):
    """How a GPU was lost."""

    time: float  # Unix time
    xids: tuple[int, ...]  # those of the half hour before
    tenants: tuple[Tenant, ...]  # the largest processes on it just before


class Device(NamedTuple):
    """A GPU or a MIG instance, with the processes that hold its memory."""

    card: Card
    up: bool = True  # false if the driver has lost it
    partitioned: bool = False  # it is split by MIG, and its instances report its memory
    blind: bool = False  # some of its processes can't be seen from the exporter's PID namespace
    memory: Memory | None = None
    holdings: tuple[Holding, ...] | None = None
    unattributed_bytes: int | None = None  # in use, but charged to no process
    much_unattributed: bool = False  # more is unattributed than the driver's usual overhead
    suspect_pids: tuple[Pid, ...] = ()  # they have the device open, and may keep that memory
    utilization: float | None = None  # the fraction of time in which a kernel ran
    power_watts: float | None = None
    power_limit_watts: float | None = None
    peak_bytes: int | None = None  # the most in use in the last two minutes
    workers: tuple[Workers, ...] = ()
    uncharged: Outlook | None = None  # the growth of memory that no known process holds, if it grew
    memory_utilization: float | None = None  # the fraction of time in which memory was accessed
    instance: Instance | None = None  # None for a whole GPU
    allocations: tuple[Allocation, ...] | None = None  # empty if it is known to be free
    waste: tuple[Waste, ...] = ()
    mean_free_share: float | None = None  # over ten minutes
    least_unattributed_bytes: int | None = None  # in five minutes
    loss: Loss | None = None  # set while it is not `up`

    @property
    def has_unseen_holders(self) -> bool:
        return self.blind or (self.holdings is None and not self.partitioned)

    @property
    def unattributed_owner(self) -> Owner:
        """Whose the memory of no known process is: the job's, if only one was given the device."""
        given = self.allocations or ()
        return given[0].owner._replace(pid=OTHER_PID) if len(given) == 1 else Owner(OTHER_PID)


class Death(NamedTuple):
    """An out-of-memory exit: a process that ended because it ran out of GPU memory or host RAM."""

    time: float  # Unix time
    card: Card | None  # None for host RAM
    owner: Owner
    used_bytes: int | None  # what it held at the end
    cause: str  # a fixed word, such as "leak"
    why: str  # the evidence, as a sentence
    advice: str  # what to change
    certain: bool  # an allocation was seen to fail, or the kernel to kill; else it is inferred
    program: str = ""  # `Process.name`
    container_id: str = ""
    split: str = ""  # what filled its pool, as a list of parts
    age_seconds: float = 0  # 0 if unknown
    recurrence: Recurrence | None = None  # its workload's OOMs, including this one

    @property
    def name(self) -> str:
        return self.program or self.owner.command

    @property
    def memory(self) -> str:
        return "memory" if self.card else "host RAM"


class SourceStatus(NamedTuple):
    """How the latest read of one source of data went, such as the driver or Kubernetes."""

    name: str
    seconds: float  # how long the read took
    problem: str = ""  # a sentence for people; empty if all is well


class StateStatus(NamedTuple):
    """How loading and saving the state file went."""

    loaded: str  # "restored", or a fixed word for why not
    saving: SourceStatus


class HostMemory(NamedTuple):
    """The node's RAM, in bytes."""

    total: int
    available: int


class Location(NamedTuple):
    """Where a snapshot was taken, which decides how a command can reach its processes."""

    node: str = ""
    namespace: str = ""  # of the exporter's own pod, if it runs in one
    pod: str = ""
    is_remote: bool = False  # the person who reads the snapshot is on another machine


class Snapshot(NamedTuple):
    """One node at one moment. The metrics, the JSON, the node page and `who` all render this."""

    simulated: bool  # it comes from the demo
    failure: Failure | None  # None if the driver answered
    driver_version: str
    devices: tuple[Device, ...]
    processes: dict[int, Process]  # by PID
    xids: tuple[Xid, ...] = ()  # since the exporter started
    host_memory: HostMemory | None = None
    sources: tuple[SourceStatus, ...] = ()
    omitted: int = 0  # how many processes are summed under OTHER_PID
    deaths: tuple[Death, ...] = ()  # the out-of-memory exits of the last day, oldest first
    # The number of such exits since the exporter started, by device, cause and certainty.
    death_counts: tuple[tuple[tuple[Card | None, str, bool], int], ...] = ()
    probes_denied: int = 0  # GPU processes whose probe, if any, the exporter may not read
    followed_holders: int = 0  # how many series the leak detector follows
    state: StateStatus | None = None  # None without a state file
    dropped_histories: int = 0  # processes in the state file that had ended by the restart
    location: Location = Location()
    speed: float = 1  # how many of the demo's seconds pass in a real one
    reading_age_seconds: float | None = None  # how long ago the driver gave these figures
    time: float = 0  # the Unix time at which it was taken
    leaks: tuple[Leak, ...] = ()  # they are kept while the driver does not answer
    faults: tuple[Fault, ...] = ()  # oldest first
    relapses: tuple[Relapse, ...] = ()
    cgroups: tuple[Cgroup, ...] = ()
    # Slurm's account and partition by job ID, also for a job that has ended and left something.
    accounts: Mapping[str, tuple[str, str]] = MappingProxyType({})

    def owners(self) -> Iterator[Owner]:
        """Yield the owner of every process, allocation and finding."""
        yield from (process.owner for process in self.processes.values())
        yield from (given.owner for device in self.devices for given in device.allocations or ())
        yield from (death.owner for death in self.deaths)
        yield from (leak.tenant.owner for leak in self.leaks)
        yield from (fault.owner for fault in self.faults if fault.owner)


_Record = TypeVar("_Record", bound=NamedTuple)


def record_from(kind: type[_Record], fields: Mapping[str, Any], /, **overrides: Any) -> _Record:
    """Build a record from a JSON object whose keys are its field names, and check every type.

    Other keys are ignored, and a missing key gets the field's default. Raises KeyError if a
    required key is missing, and msgspec.ValidationError for a value of the wrong type.
    """
    values = {**kind._field_defaults, **fields, **overrides}
    return msgspec.convert([values[name] for name in kind._fields], kind)
