"""What the host can say about processes. In every answer, a PID that is left out is unknown."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.snapshot import HostMemory
from gpumem_exporter.sources.native.reader import TraceReader

from .cgroup import Placement


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that are used."""

    command: str
    state: str
    parent: int
    group: int
    session: int
    started: float  # seconds after boot
    resident_bytes: int
    forked_only: bool = False  # it never called exec, so it has all its parent's open files
    kernel_thread: bool = False
    ignores_hangup: bool = False  # as under nohup


class Thread(NamedTuple):
    """How much one thread has run since it started."""

    name: str
    seconds: float  # of CPU
    runs: int  # voluntary context switches: how often it slept and was woken


class CpuUse(NamedTuple):
    """The CPU time of a process, and of its threads by ID."""

    seconds: float  # of all the process's threads, the ended ones too
    threads: dict[int, Thread]


class Credentials(NamedTuple):
    """Who runs a process, and in which cgroup."""

    uid: int
    placement: Placement
    container_pid: int | None = None  # its PID inside its container, if it has another there


class GpuFiles(NamedTuple):
    """The GPU device files that a process has open."""

    minors: frozenset[int]  # each N of /dev/nvidiaN
    is_monitor: bool  # it uses NVML only, as nvidia-smi does, and so holds no memory


class MemoryLimit(NamedTuple):
    """A cgroup's limit on host RAM, and the bytes that are left below it."""

    limit: int
    headroom: int | None


class CgroupUse(NamedTuple):
    """The host RAM that is charged to a cgroup, and that the kernel can't reclaim."""

    held_bytes: int
    shared_bytes: int


class Probe(Protocol):
    """An open handle on the record that the probe in a process publishes."""

    def read(self) -> Record | None: ...

    def close(self) -> None: ...


class Host(Protocol):
    """A source of facts about processes: /proc, or the demo's simulation."""

    in_host_pid_namespace: bool
    boot_id: str  # `uptime` and start times can be compared only within one boot

    def uptime(self) -> float:
        """Return the seconds since boot. All durations use this clock, which is never stepped."""

    def wall_time(self, uptime: float) -> float:
        """Convert seconds since boot to Unix time."""

    def pids(self) -> dict[int, int]:
        """Return every visible PID, with a number that changes when the PID is reused."""

    def stats(self, pids: Iterable[int], /) -> dict[int, Stat | None]:
        """Return each process's state, or None for one that certainly does not exist."""

    def credentials(self, pids: Iterable[int], /) -> dict[int, Credentials]: ...

    def environments(self, pids: Iterable[int], /) -> dict[int, dict[str, str]]:
        """Return the variables of batch schedulers and of MPS, and no others."""

    def command_lines(self, pids: Iterable[int], /) -> dict[int, str]: ...

    def cpu_use(self, pid: int, thread_ids: Collection[int] | None) -> CpuUse | None:
        """Return a process's CPU time, with that of these threads, or of all if none is named."""

    def programs(self, pids: Iterable[int], /) -> dict[int, str]:
        """Return the name of each process's script, module or notebook, without arguments."""

    def gpu_files(self, pids: Iterable[int], /) -> dict[int, GpuFiles]: ...

    def probes(self, pids: Iterable[int], /) -> Mapping[int, Probe | None]:
        """Open each process's probe record, or give None if it has none. The caller closes them."""

    def traces(self, pids: Iterable[int], /) -> Mapping[int, TraceReader | None]:
        """Open each process's native trace, or give None if it has none. The caller closes them."""

    def memory(self) -> HostMemory | None: ...

    def memory_limits(self, placements: Iterable[Placement]) -> dict[Placement, MemoryLimit]: ...

    def cgroup_use(self, cgroup: str, /) -> CgroupUse | None:
        """`cgroup` is a path like `Placement.memory_cgroup`."""

    def oom_kills(self, cgroup: str | None) -> int | None:
        """Return how often the kernel has killed for memory in a cgroup, or with None, anywhere."""

    def problem(self) -> str: ...
