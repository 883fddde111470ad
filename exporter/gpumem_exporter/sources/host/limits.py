"""A cgroup's memory: what it holds, its limit, and the kills for going over that."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .cgroup import Placement
from .facts import CgroupUse, MemoryLimit

_UNLIMITED = 2**60  # v1 writes "no limit" as a huge number
_RECHECK_SECONDS = 60
_OOM_KILLS = re.compile(r"^oom_kill (\d+)", re.MULTILINE)


class _Files(NamedTuple):
    """Where one cgroup version keeps its memory figures."""

    limits: tuple[str, ...]
    usage: str
    cache: re.Pattern[str]  # in memory.stat: what the kernel drops before it kills anything
    shared: re.Pattern[str]
    events: str


_V1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    re.compile(r"^total_(?:in)?active_file (\d+)", re.MULTILINE),
    re.compile(r"^total_shmem (\d+)", re.MULTILINE),
    "memory.oom_control",
)
# Past memory.high a process is not killed, but throttled until it all but stops.
_V2 = _Files(
    ("memory.max", "memory.high"),
    "memory.current",
    re.compile(r"^(?:(?:in)?active_file|slab_reclaimable) (\d+)", re.MULTILINE),
    re.compile(r"^shmem (\d+)", re.MULTILINE),
    "memory.events",
)


class _Level(NamedTuple):
    """A cgroup that has a limit: a process's own, or one above it."""

    folder: Path
    files: _Files
    limit: int


class CgroupLimits:
    """Reads memory limits. Which cgroups have one is cached for a minute."""

    def __init__(self, mount: Path) -> None:
        self._mount = mount
        self._levels: dict[str, list[_Level]] = {}
        self._checked = time.monotonic()

    def read(self, placements: Iterable[Placement]) -> dict[Placement, MemoryLimit]:
        """Return each cgroup's limit with the least headroom, which need not be the lowest."""
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            self._levels, self._checked = {}, time.monotonic()
        headroom_at = cache(_headroom)
        found = {}
        for placement in placements:
            path = placement.memory_cgroup
            if path not in self._levels:
                self._levels[path] = self._limited(path)
            if limits := [limit for level in self._levels[path] if (limit := headroom_at(level))]:
                found[placement] = min(limits, key=lambda limit: limit.headroom or 0)
        return found

    def use(self, path: str) -> CgroupUse | None:
        found = self._locate(path)
        if not (found and (use := _use(self._mount / found, _files(path)))):
            return None
        # v1 does not say how much of the kernel's own memory is cached inodes, which a job that
        # reads many files piles up. So none of it counts.
        if _files(path) is _V1:
            with suppress(OSError, ValueError):
                kernel = int((self._mount / found / "memory.kmem.usage_in_bytes").read_text())
                return use._replace(held_bytes=max(0, use.held_bytes - kernel))
        return use

    def oom_kills(self, path: str) -> int | None:
        """Only v2 counts the kills in the cgroups below this one."""
        found = self._locate(path)
        return _read_oom_kills(self._mount / found / _files(path).events) if found else None

    def _locate(self, path: str) -> str:
        """Return a cgroup's folder below the mount, or "" if it is not there."""
        hierarchy, _, below = path.partition("/")
        if below.startswith(".."):
            # In a cgroup namespace, as in most pods, paths start at our own group.
            own = _own_group(self._mount / hierarchy)
            below = os.path.normpath(own / below) if own else ".."
            path = f"{hierarchy}/{below}"
        # A container's own mount shows only its own group, whose limit is not the process's.
        return "" if below.startswith("..") or not os.path.isdir(self._mount / path) else path

    def _limited(self, path: str) -> list[_Level]:
        """Return the cgroup at `path` and its ancestors, as far as they have a limit."""
        if not (path := self._locate(path)):
            return []
        files = _files(path)
        levels = []
        for level in (Path(path), *Path(path).parents):
            limit = min(_limit(self._mount / level / name) for name in files.limits)
            if limit < _UNLIMITED:
                levels.append(_Level(self._mount / level, files, limit))
        return levels


def is_v1(path: str) -> bool:
    return path.partition("/")[0] == "memory"


def count_kernel_kills() -> int | None:
    """Return how many processes the kernel has killed for memory, in any cgroup, since boot."""
    return _read_oom_kills(Path("/proc/vmstat"))


def _read_oom_kills(file: Path) -> int | None:
    """Read the count from a cgroup's file, or from /proc/vmstat. Linux has it since 4.13."""
    with suppress(OSError):
        if match := _OOM_KILLS.search(file.read_text()):
            return int(match[1])
    return None


def _files(path: str) -> _Files:
    return _V1 if is_v1(path) else _V2


def _limit(file: Path) -> int:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # no controller here, or "max"
        return _UNLIMITED


@cache
def _own_group(root: Path) -> Path | None:
    """Find the exporter's own cgroup in the host's hierarchy."""
    for folder, _, _ in os.walk(root):
        with suppress(OSError):  # removed since
            if str(os.getpid()) in Path(folder, "cgroup.procs").read_text().split():
                return Path(folder).relative_to(root)
    return None


def _use(folder: Path, files: _Files) -> CgroupUse | None:
    try:
        usage = int((folder / files.usage).read_text())
        statistics = (folder / "memory.stat").read_text()
    except (OSError, ValueError):  # removed since
        return None
    cached, shared = (
        sum(map(int, each.findall(statistics))) for each in (files.cache, files.shared)
    )
    return CgroupUse(max(0, usage - cached), shared)


def _headroom(level: _Level) -> MemoryLimit | None:
    use = _use(level.folder, level.files)
    return use and MemoryLimit(level.limit, max(0, level.limit - use.held_bytes))
