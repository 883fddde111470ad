"""The host RAM of a command's processes."""

import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from .cgroup import parse_cgroup
from .limits import CgroupLimits

# The kernel walks a process's page tables for smaps_rollup, so that gets a small share of the time.
_ROLLUP_SHARE = 0.005
# The page cache is left out, since the kernel drops it before it kills anything.
_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s*(\d+)", re.MULTILINE)
_ALL_RESIDENT = re.compile(rb"^VmRSS:\s*(\d+)", re.MULTILINE)  # all that gVisor gives
_PRIVATE = re.compile(rb"^Private_Dirty:\s*(\d+)", re.MULTILINE)


class RamReader:
    """Reads each process's RAM, and how much of it a forked worker no longer shares."""

    def __init__(self) -> None:
        self.limit_bytes = _own_limit()
        self._shared: dict[int, int] = {}  # by PID, least recently measured first
        self._rollup_at = 0.0

    def read(
        self, pids: Iterable[int], workers: Collection[int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """Return resident and private bytes by PID. Only those of `workers` are measured in full.

        Until then, a process is taken to share all that it held when it was first seen.
        """
        resident = {pid: held for pid in pids if (held := _resident_bytes(pid))}
        self._shared = {pid: held for pid, held in self._shared.items() if pid in resident}
        self._shared |= {pid: held for pid, held in resident.items() if pid not in self._shared}
        began = time.monotonic()
        due = next((pid for pid in self._shared if pid in workers), None)
        if due and began >= self._rollup_at:
            before, private = self._shared.pop(due), _sum(_PRIVATE, _read(due, "smaps_rollup"))
            self._shared[due] = max(0, resident[due] - private) if private else before
            self._rollup_at = began + (time.monotonic() - began) / _ROLLUP_SHARE
        return resident, {pid: max(0, held - self._shared[pid]) for pid, held in resident.items()}


def _own_limit() -> int | None:
    with suppress(OSError):
        placement = parse_cgroup(Path("/proc/self/cgroup").read_text(errors="replace"))
        if limit := CgroupLimits(Path("/sys/fs/cgroup")).read([placement]).get(placement):
            return limit.limit
    return None


def _resident_bytes(pid: int) -> int:
    status = _read(pid, "status")
    return _sum(_RESIDENT, status) or _sum(_ALL_RESIDENT, status)


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # it has exited, or is another user's
        return b""


def _sum(pattern: re.Pattern[bytes], text: bytes) -> int:
    return 1024 * sum(map(int, pattern.findall(text)))
