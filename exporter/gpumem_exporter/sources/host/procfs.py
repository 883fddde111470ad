"""The real host, through psutil. What psutil lacks is read from /proc, with a note on why."""

import os
import re
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from gpumem_exporter.model.programs import KERNEL, notebook_name, program_name
from gpumem_exporter.model.snapshot import HostMemory
from gpumem_exporter.sources.native.reader import open_trace
from gpumem_exporter.sources.probe.reader import open_record

from .blocking import TimeLimitedReader
from .cgroup import parse_cgroup
from .facts import CpuUse, Credentials, GpuFiles, Stat, Thread
from .limits import CgroupLimits, count_kernel_kills

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
_PF_EXITING, _PF_FORKNOEXEC, _PF_KTHREAD = 0x4, 0x40, 0x200000
_SCHEDULER_CLOCK = 2  # the kernel's CPUCLOCK_SCHED
_MAX_THREADS = 1024
_KEPT_VARIABLES = ("SLURM_", "SLURMD_", "PBS_", "LSB_", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_")
_CONTAINER_PID = re.compile(r"^NSpid:\t\d+\t(\d+)", re.MULTILINE)
# Wake-ups are read from `status`. The count in `schedstat` includes pre-emptions, which on a busy
# node would make one long piece of work look like many short timer wake-ups.
_NAME_AND_WAKE_UPS = re.compile(r"Name:\t([^\n]*)\n.*\nvoluntary_ctxt_switches:\t(\d+)", re.DOTALL)
_GPU_FILE = re.compile(r"/dev/nvidia(\d+)(?: \(deleted\))?$")


def _exists(pid: int) -> bool:
    """Return whether a PID exists. /proc can't say, as it may hide other users' processes."""
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True


def _live_thread(pid: int) -> psutil.Process:
    """Return a live thread of a process. A main thread that exited shows no files or cgroup."""
    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_ZOMBIE:
        for thread in process.threads():
            if thread.id != pid:
                return psutil.Process(thread.id)
    return process


def _read(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")


def _read_short(pid: int, name: str, size: int = 1024) -> str:
    """Read a small file in three system calls, not seven. Each scrape does so for each process."""
    file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(file, size).decode(errors="replace")
    finally:
        os.close(file)


def _parse_stat(text: str) -> Stat:
    """Parse /proc/PID/stat.

    psutil lacks the flags, the group, the session, and a start time that is immune to clock steps.
    The other fields come from the same read, so that none is of a later process with that PID.
    """
    # The name can hold spaces and brackets; the last bracket is the kernel's.
    head, _, tail = text.rpartition(")")
    fields = tail.split(maxsplit=31)
    flags = int(fields[6])
    return Stat(
        command=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        started=int(fields[19]) / _TICKS_PER_SECOND,
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
        forked_only=bool(flags & _PF_FORKNOEXEC),
        kernel_thread=bool(flags & _PF_KTHREAD),
        ignores_hangup=bool(int(fields[30]) & 1),  # the lowest bit is SIGHUP's
    )


def _stat(pid: int) -> Stat | None:
    try:
        stat = _parse_stat(_read_short(pid, "stat"))
    except (OSError, IndexError) as error:
        if _exists(pid):
            raise PermissionError from error
        return None
    return None if stat.state == "X" else stat


def _credentials(pid: int) -> Credentials:
    thread = _live_thread(pid)
    uid = thread.uids().real
    try:
        cgroup = _read(thread.pid, "cgroup")  # psutil knows nothing of cgroups
    except FileNotFoundError:
        if not thread.is_running():
            raise
        cgroup = ""  # a kernel without cgroups
    inside = _CONTAINER_PID.search(_read(pid, "status"))  # psutil lacks NSpid
    return Credentials(uid, parse_cgroup(cgroup), int(inside[1]) if inside else None)


def _environment(pid: int) -> dict[str, str]:
    # psutil keeps undecodable bytes as lone surrogates, which are not text.
    return {
        name: os.fsencode(value).decode(errors="replace")
        for name, value in _live_thread(pid).environ().items()
        if name.startswith(_KEPT_VARIABLES)
    }


def _command_line(pid: int) -> str:
    return " ".join(_live_thread(pid).cmdline()).strip()


def _program(pid: int) -> str:
    # psutil splits a title at its spaces only if the padding after it happens to allow that.
    name = program_name(_read(pid, "cmdline").split("\0"))
    if name == KERNEL:
        with suppress(psutil.AccessDenied):
            session = psutil.Process(pid).environ().get("JPY_SESSION_NAME", "")
            return notebook_name(session)
    return name


def _gpu_files(pid: int) -> GpuFiles:
    """Find the GPU device files that a process has open.

    psutil's open_files() leaves devices out, and its memory_maps() walks every page.
    """
    thread = _live_thread(pid).pid
    minors = set()
    with os.scandir(f"/proc/{thread}/fd") as files:
        for file in files:
            try:
                if match := _GPU_FILE.search(os.readlink(file)):
                    minors.add(int(match[1]))
            except FileNotFoundError:
                continue  # closed since the listing
    # A monitor opens the same devices as a CUDA process, but maps none of them.
    maps = _read(thread, "maps") if minors else ""
    return GpuFiles(frozenset(minors), "libnvidia-ml" in maps and "/dev/nvidia" not in maps)


def cpu_use(pid: int, thread_ids: Collection[int] | None) -> CpuUse | None:
    """Return a process's CPU time and its threads'. Any user may read this, and it never blocks.

    psutil gives CPU time in ticks of 10 ms, which is longer than a small model takes for a request.
    """
    threads = {}
    try:
        if thread_ids is None:
            thread_ids = list(map(int, os.listdir(f"/proc/{pid}/task")))[:_MAX_THREADS]
        for tid in thread_ids:
            with suppress(OSError):  # it has ended, or the kernel keeps no such figures
                nanoseconds = int(_read_short(pid, f"task/{tid}/schedstat").split()[0])
                status = _read_short(pid, f"task/{tid}/status", size=65536)
                if match := _NAME_AND_WAKE_UPS.match(status):
                    threads[tid] = Thread(match[1], nanoseconds / 1e9, int(match[2]))
        # The clock that clock_getcpuclockid(3) gives, which Python lacks.
        return CpuUse(time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK), threads)
    except OSError:
        return None


def is_exiting(pid: int) -> bool:
    """Return whether SIGKILL is pending or all threads are exiting, which can take minutes."""
    try:
        if int(_status_field(pid, "ShdPnd"), 16) >> (signal.SIGKILL - 1) & 1:
            return True
        stats = (_read(pid, f"task/{tid}/stat") for tid in os.listdir(f"/proc/{pid}/task"))
        return all(int(stat.rpartition(")")[2].split()[6]) & _PF_EXITING for stat in stats)
    except (FileNotFoundError, ProcessLookupError):
        return True


def is_traced(pid: int) -> bool:
    """Return whether a debugger is attached."""
    try:
        return _status_field(pid, "TracerPid") != "0"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _status_field(pid: int, name: str) -> str:
    """psutil reports neither pending signals, nor the tracer, nor a thread's flags."""
    return _read(pid, "status").partition(f"\n{name}:")[2].partition("\n")[0].strip() or "0"


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # hidden by ProcSubset=pid
        return f"booted in minute {(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)) // 60}"


class Procfs:
    """The `Host` of a real node. A read that blocks leaves only that process unknown."""

    cpu_use = staticmethod(cpu_use)

    def __init__(self, cgroupfs: Path = Path("/sys/fs/cgroup")) -> None:
        self.in_host_pid_namespace = os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
        self.boot_id = _boot_id()
        # Each file has its own reader, since a process with a locked memory map blocks only some.
        self.stats = TimeLimitedReader(_stat, timeout=0.4)
        self.credentials = TimeLimitedReader(_credentials, timeout=0.4)
        self.environments = TimeLimitedReader(_environment)
        self.command_lines = TimeLimitedReader(_command_line)
        self.programs = TimeLimitedReader(_program)
        self.gpu_files = TimeLimitedReader(_gpu_files)
        self.probes = TimeLimitedReader(open_record)
        self.traces = TimeLimitedReader(open_trace)
        self._cgroups = CgroupLimits(cgroupfs)
        self.memory_limits, self.cgroup_use = self._cgroups.read, self._cgroups.use

    def uptime(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def wall_time(self, uptime: float) -> float:
        # Whole seconds of boot time, as the kernel has it, give the same answer after a restart.
        # psutil.boot_time() needs /proc/stat, which ProcSubset=pid hides.
        return int(time.time() - self.uptime()) + uptime

    def pids(self) -> dict[int, int]:
        # psutil.pids() lacks the inode, which shows a reused PID without opening a file.
        with os.scandir("/proc") as entries:
            return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}

    def memory(self) -> HostMemory | None:
        try:
            memory = psutil.virtual_memory()
        except OSError:  # hidden by ProcSubset=pid
            return None
        return HostMemory(memory.total, memory.available)

    def oom_kills(self, cgroup: str | None) -> int | None:
        return count_kernel_kills() if cgroup is None else self._cgroups.oom_kills(cgroup)

    def problem(self) -> str:
        readers = (self.stats, self.credentials, self.environments, self.command_lines)
        stuck = sorted(pid for reader in (*readers, self.gpu_files) for pid in reader.stuck())
        return f"reading /proc/{stuck[0]} blocks; that process may be stuck" if stuck else ""
