"""The real host, read from /proc."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from gpumem_exporter.host.cgroup import Placement, parse_cgroup
from gpumem_exporter.host.facts import Credentials, GpuFiles, MemoryLimit, Stat
from gpumem_exporter.host.limits import CgroupLimits
from gpumem_exporter.host.patient import PatientReader
from gpumem_exporter.model import HostMemory

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
_PF_FORKNOEXEC, _PF_KTHREAD = 0x40, 0x200000
_BATCH_VARIABLE = re.compile(r"(?:^|\0)((?:SLURMD?|PBS|LSB)_\w+)=([^\0]*)")
_GPU_FILE = re.compile(r"/dev/nvidia(\d+)(?: \(deleted\))?$")
_MEMINFO = re.compile(r"^Mem(?:Total|Available): +(\d+) kB", re.MULTILINE)


def _exists(pid: int) -> bool:
    """Asks the kernel itself, since /proc can be mounted to hide other users' processes."""
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True


def parse_stat(text: str) -> Stat:
    # The name can hold spaces and brackets; the last bracket is the kernel's.
    head, _, tail = text.rpartition(")")
    fields = tail.split(maxsplit=22)
    flags = int(fields[6])
    return Stat(
        command=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        started=int(fields[19]) / _TICKS_PER_SECOND,
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
        threads=int(fields[17]),
        forked_only=bool(flags & _PF_FORKNOEXEC),
        kernel_thread=bool(flags & _PF_KTHREAD),
    )


class Procfs:
    def __init__(self, root: str = "/proc", cgroupfs: Path = Path("/sys/fs/cgroup")) -> None:
        self._root = root
        self._limits = CgroupLimits(cgroupfs)
        self.in_host_pid_namespace = os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
        # One reader a file, as a process whose memory map is locked blocks only some of them.
        self._stats = PatientReader(self._stat)
        self._credentials = PatientReader(self._read_credentials)
        self._environments = PatientReader(self._environment, patience=0.2)
        self._command_lines = PatientReader(self._command_line, patience=0.2)
        self._gpu_files = PatientReader(self._read_gpu_files, patience=0.2)

    def uptime(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def start_time(self, stat: Stat) -> float:
        # Whole seconds of boot time, as the kernel has it, give the same answer after a restart.
        return int(time.time() - self.uptime()) + stat.started

    def pids(self) -> dict[int, int]:
        with os.scandir(self._root) as entries:
            return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}

    def stats(self, pids: Iterable[int]) -> dict[int, Stat | None]:
        return self._stats.read(pids)

    def credentials(self, pids: Iterable[int]) -> dict[int, Credentials]:
        return self._credentials.read(pids)

    def environments(self, pids: Iterable[int]) -> dict[int, dict[str, str]]:
        return self._environments.read(pids)

    def command_lines(self, pids: Iterable[int]) -> dict[int, str]:
        return self._command_lines.read(pids)

    def gpu_files(self, pids: Iterable[int]) -> dict[int, GpuFiles]:
        return self._gpu_files.read(pids)

    def memory(self) -> HostMemory | None:
        try:
            total, available = _MEMINFO.findall(self._read_short("meminfo"))
        except (OSError, ValueError):  # hidden by ProcSubset=pid
            return None
        return HostMemory(int(total) * 1024, int(available) * 1024)

    def memory_limits(self, placements: Iterable[Placement]) -> dict[Placement, MemoryLimit]:
        return self._limits.read(placements)

    def problem(self) -> str:
        readers = (self._stats, self._credentials, self._environments, self._command_lines)
        stuck = sorted(pid for reader in (*readers, self._gpu_files) for pid in reader.stuck())
        return f"reading /proc/{stuck[0]} blocks; that process may be stuck" if stuck else ""

    def _read(self, path: str) -> str:
        with open(f"{self._root}/{path}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")

    def _read_short(self, path: str) -> str:
        """Three system calls in place of seven, for the files read on every scrape."""
        file = os.open(f"{self._root}/{path}", os.O_RDONLY)
        try:
            return os.read(file, 1024).decode(errors="replace")
        finally:
            os.close(file)

    def _stat(self, pid: int) -> Stat | None:
        try:
            stat = parse_stat(self._read_short(f"{pid}/stat"))
        except (OSError, IndexError) as error:
            if _exists(pid):
                raise PermissionError from error
            return None
        return None if stat.state == "X" else stat

    def _live_task(self, pid: int) -> str:
        """When the main thread has exited, only the others still show files and cgroups."""
        if parse_stat(self._read_short(f"{pid}/stat")).state == "Z":
            for task in os.listdir(f"{self._root}/{pid}/task"):
                if task != str(pid):
                    return f"{pid}/task/{task}"
        return str(pid)

    def _read_credentials(self, pid: int) -> Credentials:
        task = self._live_task(pid)
        uid = self._read(f"{task}/status").rpartition("\nUid:")[2].split()[0]
        try:
            cgroup = self._read(f"{task}/cgroup")
        except FileNotFoundError:
            if not _exists(pid):
                raise
            cgroup = ""  # a kernel without cgroups
        return Credentials(int(uid), parse_cgroup(cgroup))

    def _environment(self, pid: int) -> dict[str, str]:
        return dict(_BATCH_VARIABLE.findall(self._read(f"{self._live_task(pid)}/environ")))

    def _command_line(self, pid: int) -> str:
        return self._read(f"{pid}/cmdline").replace("\0", " ").strip()

    def _read_gpu_files(self, pid: int) -> GpuFiles:
        task = self._live_task(pid)
        minors = set()
        with os.scandir(f"{self._root}/{task}/fd") as files:
            for file in files:
                try:
                    if match := _GPU_FILE.search(os.readlink(file)):
                        minors.add(int(match[1]))
                except FileNotFoundError:
                    continue  # closed since the listing
        # A monitor opens the same devices as a CUDA process, but maps none of them.
        maps = self._read(f"{task}/maps") if minors else ""
        return GpuFiles(frozenset(minors), "libnvidia-ml" in maps and "/dev/nvidia" not in maps)
