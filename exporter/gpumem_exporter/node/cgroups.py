"""Follows the cgroups of the processes: each whole job's RAM, and the kernel's kills for memory."""

import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from gpumem_exporter.analysis.oom.ram_kills import FATAL_KILL_SECONDS, Kills
from gpumem_exporter.model.snapshot import Cgroup, Process, short_container_id
from gpumem_exporter.sources.host.cgroup import Placement, whole_cgroup
from gpumem_exporter.sources.host.facts import CgroupUse, Host, MemoryLimit
from gpumem_exporter.sources.host.limits import is_v1

_READS_IN_A_STEP = 2
_KEPT_SECONDS = 600  # a count outlasts its processes, which are judged after they have gone


class _Count(NamedTuple):
    kills: int | None
    read_at: float
    rose_at: float = -math.inf


class LimitWatch:
    """Reads each memory limit twice in a step, or for every snapshot once half of it is used."""

    def __init__(self, host: Host, step_seconds: float) -> None:
        self._host, self._period = host, step_seconds / _READS_IN_A_STEP
        self._read_at = -math.inf
        self._half_empty: dict[Placement, MemoryLimit] = {}

    def read(self, placements: set[Placement], now: float) -> dict[Placement, MemoryLimit]:
        if now - self._read_at >= self._period:
            self._read_at, self._half_empty = now, {}
        fresh = self._host.memory_limits(placements - self._half_empty.keys())
        self._half_empty |= {
            place: each for place, each in fresh.items() if (each.headroom or 0) > each.limit / 2
        }
        return self._half_empty | fresh


class CgroupWatch:
    """Reads each cgroup twice in a step of the detector, however often the node is scraped."""

    def __init__(self, host: Host, step_seconds: float) -> None:
        self._host, self._period = host, step_seconds / _READS_IN_A_STEP
        self._read_at = -math.inf
        self._uses: dict[str, CgroupUse | None] = {}
        self._counts: dict[str | None, _Count] = {}  # by cgroup, and None for the node

    def update(
        self, processes: Mapping[int, Process], placements: Mapping[int, Placement], now: float
    ) -> tuple[Cgroup, ...]:
        """Return the jobs and containers of the living processes in `placements`."""
        is_due = now - self._read_at >= self._period
        if is_due:
            self._read_at, self._uses = now, {}
            oldest = now - _KEPT_SECONDS
            self._counts = {path: at for path, at in self._counts.items() if at.read_at > oldest}
        members: dict[Placement, list[Process]] = {}
        for pid, placement in placements.items():
            members.setdefault(placement, []).append(processes[pid])
        counted = {path for placement in members for path in (None, *_counting_cgroups(placement))}
        for path in counted if is_due else counted - self._counts.keys():
            self._count(path, now)
        by_cgroup: dict[str, list[Process]] = {}  # of each whole job or container
        for placement, inside in members.items():
            if whole := whole_cgroup(placement):
                by_cgroup.setdefault(whole, []).extend(inside)
        # A restarted container can overlap with its predecessor, and would repeat its labels.
        found = filter(None, (self._cgroup(*each) for each in by_cgroup.items()))
        return tuple({each.owner.worker_group: each for each in found}.values())

    def kills(self, placement: Placement, now: float) -> Kills:
        """Return whether the kernel has just killed in an ended process's cgroup, or anywhere."""

        def rose(path: str | None) -> bool | None:
            count = self._count(path, now)
            if now - count.rose_at <= FATAL_KILL_SECONDS:
                return True
            return None if count.kills is None else False

        own = [answer for answer in map(rose, _counting_cgroups(placement)) if answer is not None]
        return Kills(any(own) if own else None, rose(None))

    def _count(self, path: str | None, now: float) -> _Count:
        before, kills = self._counts.get(path, _Count(None, now)), self._host.oom_kills(path)
        rose = kills is not None and before.kills is not None and kills > before.kills
        self._counts[path] = _Count(kills, now, now if rose else before.rose_at)
        return self._counts[path]

    def _cgroup(self, path: str, inside: list[Process]) -> Cgroup | None:
        if path not in self._uses:
            self._uses[path] = self._host.cgroup_use(path)
        if not (use := self._uses[path]):
            return None
        oldest = max(inside, key=lambda process: (process.age_seconds or 0, -process.owner.pid))
        owner = oldest.owner
        if not owner.pod:  # nothing else would tell one user's containers apart
            owner = owner._replace(container=short_container_id(oldest.info.container_id))
        # The path's start depends on our own cgroup, which changes with a restart.
        stable_path = f"{owner.job_id}/{path.rpartition('/')[2]}"
        name = f"{zlib.crc32(stable_path.encode(errors='replace')):08x}"
        return Cgroup(name, owner, tuple(process.owner.pid for process in inside), *use)


def _counting_cgroups(placement: Placement) -> set[str]:
    """Return the cgroups that count a kill of this process. In v1, only its own does.

    The root is everybody's, so it says nothing of one process.
    """
    own = placement.memory_cgroup
    return {own, "" if is_v1(own) else whole_cgroup(placement)} - {"", "memory/"}
