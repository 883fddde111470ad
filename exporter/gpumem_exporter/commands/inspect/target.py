"""The process to inspect: whether it is the right one, and whether it may be entered."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import duration

_CLOCK_SLACK_SECONDS = 30  # the clock may have been set since an alert took its figure
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_BY_YAMA = {
    "1": "Yama (kernel.yama.ptrace_scope=1) lets only root debug a process that is not its child",
    "2": "Yama (kernel.yama.ptrace_scope=2) lets only root debug a process",
}


class Region(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str


class InspectedProcess:
    """Holds the process's /proc folder open, so that it never reads a successor with its PID."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            self._folder = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        except PermissionError as error:
            raise self.denied() from error
        except OSError as error:
            raise UsageError(
                f"there is no PID {pid}. It has ended, is hidden from you, or is numbered "
                "otherwise here: an alert gives the node's PID, not the container's."
            ) from error
        self.folder = f"/proc/self/fd/{self._folder}"
        self._memory: int | None = None

    def close(self) -> None:
        os.close(self._folder)
        if self._memory is not None:
            os.close(self._memory)

    def read(self, name: str) -> str:
        return os.fsdecode(Path(self.folder, name).read_bytes())

    def status(self, thread: int | None = None) -> dict[str, str]:
        lines = self.read(f"task/{thread}/status" if thread else "status").split("\n")
        return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}

    def threads(self) -> list[int]:
        return sorted(map(int, os.listdir(f"{self.folder}/task")))

    def mappings(self) -> list[Region]:
        found = re.findall(r"^(\w+)-(\w+) (\S+) (\w+) \S+ \d+ *(.*)$", self.read("maps"), re.M)
        return [Region(int(a, 16), int(b, 16), p, int(o, 16), f) for a, b, p, o, f in found]

    def memory(self, address: int, length: int) -> bytes:
        """Read its memory. Once it has replaced its program by `exec`, that gives no bytes."""
        if self._memory is None:
            self._memory = os.open(f"{self.folder}/mem", os.O_RDONLY)
        return os.pread(self._memory, length, address)

    def is_alive(self) -> bool:
        with suppress(OSError):
            status = self.status()
            return status["State"][0] not in "ZX" or status["Threads"] != "1"
        return False

    def age(self) -> float:
        started = int(self.read("stat").rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return max(0, time.clock_gettime(time.CLOCK_BOOTTIME) - started)

    def describe(self) -> str:
        return f"{printable(self.status()['Name'])}, started {duration(self.age())} ago"

    def check_identity(self, started: float | None) -> None:
        if (leader := int(self.status()["Tgid"])) != self.pid:
            raise UsageError(f"{self.pid} is a thread of PID {leader}. Inspect that.")
        if started is not None and time.time() - self.age() > started + _CLOCK_SLACK_SECONDS:
            raise UsageError(
                f"the process that you mean has ended. PID {self.pid} has been reused, and is now "
                f"{self.describe()}."
            )
        if self.status()["State"][0] in "ZX":
            raise UsageError(
                f"PID {self.pid} has exited, or its main thread has. `gpumem-exporter who` says "
                "what keeps its memory."
            )

    def check_running(self) -> None:
        status = self.status()
        if tracer := int(status.get("TracerPid", 0)):
            raise UsageError(
                f"PID {self.pid} is being traced by PID {tracer}, such as a debugger or strace. "
                "End that first."
            )
        if status["State"][0] in "Tt":
            raise UsageError(
                f"PID {self.pid} is stopped, so it can't answer. If it is meant to run, resume it "
                f"with `kill -CONT {self.pid}` or `scontrol resume`."
            )

    def denied(self) -> UsageError:
        """Return the error for a refusal by the kernel, with its likeliest cause."""
        scope, is_own = "", False
        with suppress(OSError):
            is_own = os.stat(f"/proc/{self.pid}/status").st_uid == os.geteuid()
            scope = _YAMA.read_text().strip()
        if scope == "3":
            why = "Yama (kernel.yama.ptrace_scope=3) forbids all debugging until a reboot. Use "
            why += "`gpumem-exporter run` or the probe"
        elif os.geteuid() == 0:
            why = "root needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH for it, and no seccomp, "
            why += "AppArmor or SELinux rule against ptrace"
        elif is_own:
            why = f"{_BY_YAMA.get(scope, 'a security policy forbids it')}. Use sudo"
        else:
            why = "it is another user's, or has turned debugging off. Use sudo"
        return UsageError(f"no permission to debug PID {self.pid}: {why}.")
