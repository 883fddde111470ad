"""Finds the forked children that share a process's GPU memory.

A forked child inherits its parent's open GPU files, and the driver frees nothing until the last
copy closes. `KeeperSearch` finds the forks that keep a dead process's memory. It goes by their open
files if it may read those, and by the process tree otherwise. `TieFinder` finds the forks that
would keep a live process's memory, and who else runs in its container.

A process is *charged* if the driver lists it as holding memory. A *minor* is N in /dev/nvidiaN.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from gpumem_exporter.model.programs import is_ray_worker, program_family
from gpumem_exporter.model.snapshot import ProcessKey, Ties
from gpumem_exporter.sources.host.facts import Credentials, GpuFiles, Host
from gpumem_exporter.sources.host.table import Entry, ProcessTable
from gpumem_exporter.sources.kubernetes.pods import is_static

from .owners import Identity

_SEARCH_SECONDS = 30  # how long the lists of open files are reused
_CENSUS_SECONDS = 30  # how long the count of each container's users is reused
# Younger forks, such as data loaders that live for one epoch, would keep changing the kill command.
_LASTING_FORK_SECONDS = 300
_BATCH_DAEMONS = ("slurmd", "slurmstepd", "pbs_mom", "sbatchd", "condor_startd")
# Daemons that keep GPU files open, by the kernel's 15-character name. See also GpuFiles.is_monitor.
_NEVER_KEEPERS = (
    "nvidia-cuda-mps",
    "nvidia-persiste",
    "nvidia-smi",
    "nv-fabricmanage",
    "nv-hostengine",
    "dcgm-exporter",
    "gpumem-exporter",
)
_NO_TIES = Ties()


class KeeperSearch:
    """Searches the uncharged processes for those that keep GPU memory."""

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self._table = host, table
        self._files: dict[ProcessKey, GpuFiles | None] = {}
        self._searched_at = 0.0
        self._charged: Collection[int] = ()
        self._candidates: list[Entry] | None = None

    def begin(self, charged: Collection[int]) -> None:
        """Start a round. Nothing is read until a question is asked."""
        self._charged, self._candidates = charged, None
        if self._host.uptime() - self._searched_at > _SEARCH_SECONDS:
            self._files = {}

    def descendants(self, owner: ProcessKey, minors: Collection[int | None]) -> list[Entry]:
        """Return the descendants of a dead or zombie process that keep its memory."""
        (pid, started), masters = owner, self._masters()
        successor = self._table.entries.get(pid) if not self._table.get(owner) else None
        return [
            entry
            for entry in self._search()
            if self._charged_relative(entry) == pid
            and entry.stat.started >= started
            # If the PID was reused, the new process's descendants are not the owner's.
            and not (successor and self._is_family(entry, successor))
            and (entry.stat.forked_only or entry.pid not in masters)
            and (
                self._has_open(entry, minors)
                if self._files[entry.key]
                else self._inherited_files(entry, pid)
            )
        ]

    def strays(self, minors: Collection[int | None]) -> list[Entry]:
        """Return the forks that have a GPU open and no known owner. It may be a dead process."""
        masters = self._masters()
        return [
            entry
            for entry in self._search()
            if self._has_open(entry, minors)
            and not self._is_claimed(entry)
            and self._is_stray(entry)
            and not self._serves_the_living(entry, masters)
        ]

    def successors(self, newcomers: Mapping[Entry, Collection[int | None]]) -> list[Entry]:
        """Return the newly charged processes that merely reuse a dead owner's PID.

        Such a process has no GPU open, while an older stray fork has. `newcomers` gives the minors
        on which each process is charged.
        """
        files = self._host.gpu_files(entry.pid for entry in newcomers)
        closed = [
            entry for entry in newcomers if entry.pid in files and not files[entry.pid].minors
        ]
        if not closed:
            return []
        # Forks are few, so check them before reading every process's files.
        forks = self._host.gpu_files(
            entry.pid for entry in self._table.entries.values() if entry.stat.forked_only
        )
        if not any(each.minors for each in forks.values()):
            return []
        return [
            entry
            for entry in closed
            if entry.stat.state != "Z"
            and any(
                stray.stat.started < entry.stat.started for stray in self.strays(newcomers[entry])
            )
        ]

    def may_keep(self, fork: Entry, minors: Collection[int | None]) -> bool:
        """Return whether a fork that was known to keep memory still can."""
        if fork not in self._search():
            return False
        return self._has_open(fork, minors) if self._files[fork.key] else fork.stat.forked_only

    def has_a_gpu_open(self, entry: Entry) -> bool:
        files = self._host.gpu_files([entry.pid]).get(entry.pid)
        return bool(files and files.minors and not files.is_monitor)

    def suspects(self, minor: int | None) -> list[Entry]:
        """Return the processes that have a GPU open and descend from no charged process."""
        return [
            entry
            for entry in self._search()
            if self._has_open(entry, [minor]) and self._charged_relative(entry) is None
        ]

    def _search(self) -> list[Entry]:
        if self._candidates is None:
            if not self._files:
                self._searched_at = self._host.uptime()
            entries = self._table.entries
            # Read again, since an exec since we last looked has closed the GPU's files.
            self._table.reread([pid for pid, entry in entries.items() if entry.stat.forked_only])
            self._candidates = [
                entry
                for entry in entries.values()
                if entry.pid not in self._charged
                and entry.stat.state != "Z"
                and not entry.stat.command.startswith(_NEVER_KEEPERS)
            ]
            unread = [entry for entry in self._candidates if entry.key not in self._files]
            files = self._host.gpu_files(entry.pid for entry in unread)
            self._files.update({entry.key: files.get(entry.pid) for entry in unread})
        return self._candidates

    def _masters(self) -> set[int]:
        """Return the PIDs of the ancestors of live, charged processes."""
        living = filter(None, map(self._table.entries.get, self._charged))
        return {parent.pid for entry in living for parent in self._table.ancestors(entry)}

    def _serves_the_living(self, entry: Entry, masters: set[int]) -> bool:
        """Return whether this is a live server's master, or has its GPU files from one."""
        for member in (entry, *self._table.ancestors(entry)):
            if member.pid in masters:
                files = self._files.get(member.key)
                return bool(files and files.minors)
            if member.adopted_by:
                break
        return False

    def _is_family(self, entry: Entry, head: Entry) -> bool:
        return head.key in entry.lineage or head.pid in (entry.stat.group, entry.stat.session)

    def _has_open(self, entry: Entry, minors: Collection[int | None]) -> bool:
        files = self._files[entry.key]
        if not files or files.is_monitor:
            return False
        return bool(files.minors) if None in minors else not files.minors.isdisjoint(minors)

    def _charged_relative(self, entry: Entry) -> int | None:
        """Return the nearest charged ancestor, or else a charged group or session leader."""
        relatives = [pid for pid, _ in entry.lineage] + [entry.stat.group, entry.stat.session]
        return next((pid for pid in relatives if pid in self._charged), None)

    def _is_claimed(self, entry: Entry) -> bool:
        """Return whether the process descends from a GPU process, or its owner has exited.

        Sharing a group with a live owner is not enough, since dead siblings were in that group too.
        """
        owner = self._charged_relative(entry)
        descends = any(pid == owner for pid, _ in entry.lineage)
        return descends or (owner is not None and owner not in self._table.entries)

    def _inherited_files(self, entry: Entry, pid: int) -> bool:
        """Return whether no exec, which closes GPU files, is known between it and the owner."""
        lineage = [ancestor for ancestor, _ in entry.lineage]
        if pid in lineage:
            between = [self._table.get(key) for key in entry.lineage[: lineage.index(pid)]]
        else:
            ancestors = self._table.ancestors(entry)
            between = [each for each in ancestors if pid in (each.stat.group, each.stat.session)]
        return all(member.stat.forked_only for member in (entry, *between) if member)

    def _is_stray(self, entry: Entry) -> bool:
        """Return whether this is a fork whose parent is not the process that forked it."""
        for parent in self._table.ancestors(entry):
            if not entry.stat.forked_only:
                return False
            if entry.adopted_by or parent.stat.command != entry.stat.command:
                # A parent with the GPU open, such as a loader of a CUDA library, explains it.
                inherited = self._files.get(parent.key)
                if not (inherited and inherited.minors):
                    return True
            entry = parent
        return False


class TieFinder:
    """Finds what a `kill` must include, and whether a process's container may be ended."""

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self._table = host, table
        self._credentials: dict[ProcessKey, Credentials] = {}
        self._counted_at = 0.0
        self._counted: set[ProcessKey] = set()
        self._uids: dict[str, set[int]] = {}  # by container
        self._run_jobs: set[str] = set()  # the pods and containers that run batch jobs

    def find(
        self, living: Collection[Identity], charged: Collection[int], programs: Mapping[int, str]
    ) -> dict[int, Ties]:
        now = self._host.uptime()
        children: dict[int, list[Entry]] = {}
        for entry in self._table.entries.values():
            # CUDA fails in a fork of a CUDA process, so a charged fork has inherited nothing.
            if entry.stat.forked_only and entry.pid not in charged and entry.stat.state != "Z":
                children.setdefault(entry.stat.parent, []).append(entry)
        forks = {
            owner.entry.pid: list(_lasting_forks(owner.entry, children, now))
            for owner in living
            if owner.entry.pid in children
        }
        self._read([fork for each in forks.values() for fork in each])
        contained = {owner.entry.key for owner in living if owner.placement.container_or_pod}
        is_due = now - self._counted_at >= _CENSUS_SECONDS
        if is_due:
            self._counted_at = now
            self._credentials = {
                key: found for key, found in self._credentials.items() if self._table.get(key)
            }
        if contained and (is_due or not contained <= self._counted):
            self._counted = contained
            self._count_tenants()
        ties = {each.entry.pid: self._ties(each, forks.get(each.entry.pid, [])) for each in living}
        for pid in _cohabitants([each for each in living if each.entry.pid in charged], programs):
            ties[pid] = ties[pid]._replace(has_other_programs=True)
        return ties

    def _read(self, entries: Collection[Entry]) -> None:
        if unread := {
            entry.pid: entry.key for entry in entries if entry.key not in self._credentials
        }:
            found = self._host.credentials(unread)
            self._credentials |= {unread[pid]: credentials for pid, credentials in found.items()}

    def _count_tenants(self) -> None:
        self._read(self._table.entries.values())
        self._uids, self._run_jobs = {}, set()
        for key, found in self._credentials.items():
            place, entry = found.placement, self._table.get(key)
            if entry and place.container_or_pod:
                self._uids.setdefault(place.container_or_pod, set()).add(found.uid)
                if place.scheduler or entry.stat.command in _BATCH_DAEMONS:
                    self._run_jobs.add(place.pod_or_container)

    def _ties(self, identity: Identity, forks: list[Entry]) -> Ties:
        place, own = identity.placement, []
        if not (forks or place.container_or_pod):
            return _NO_TIES
        for fork in sorted(forks, key=lambda fork: fork.pid):
            found = self._credentials.get(fork.key)
            if found and (found.uid, found.placement) == (identity.real_uid, place):
                own.append((fork, found.container_pid))
        # Root does not count as another user, since most images start their service as root.
        others = self._uids.get(place.container_or_pod, set()) - {0, identity.real_uid}
        runs_jobs = place.pod_or_container in self._run_jobs
        # A static pod runs on when its mirror in the API is deleted.
        is_named_safely = identity.pod_is_listed and not is_static(place.pod_uid)
        return Ties(
            fork_pids=tuple(fork.pid for fork, _ in own),
            container_fork_pids=tuple(inside for _, inside in own if inside),
            fork_is_stopped=any(fork.stat.state in "Tt" for fork, _ in own),
            shares_container=bool(others) or runs_jobs,
            pod_name_is_unsafe=bool(place.pod_uid) and not is_named_safely,
        )


def _cohabitants(on_gpus: Collection[Identity], programs: Mapping[int, str]) -> set[int]:
    """Return the PIDs whose pod or container also runs a GPU program that they did not start.

    Ray's workers always count, since the tasks and objects of others live beside them.
    """
    homes: dict[str, dict[ProcessKey, tuple[Entry, str]]] = {}
    for each in on_gpus:
        if home := each.placement.pod_or_container:
            family = program_family(programs.get(each.entry.pid, ""))
            homes.setdefault(home, {})[each.entry.key] = each.entry, family
    found = set()
    for members in homes.values():
        sizes = Counter(family for _, family in members.values())
        others = {key: len(members) - sizes[family] for key, (_, family) in members.items()}
        for entry, family in members.values() if len(sizes) > 1 else ():
            for ancestor in members.keys() & entry.lineage:
                others[ancestor] -= members[ancestor][1] != family
        found |= {
            pid
            for (pid, _), count in others.items()
            if count or is_ray_worker(programs.get(pid, ""))
        }
    return found


def _lasting_forks(owner: Entry, children: dict[int, list[Entry]], now: float) -> Iterator[Entry]:
    age = now - owner.stat.started
    is_young = age < _LASTING_FORK_SECONDS
    waiting = list(children.get(owner.pid, ()))
    seen = {owner.pid}  # parents are read at different times, so they can seem to form a loop
    while waiting:
        if (fork := waiting.pop()).pid not in seen:
            seen.add(fork.pid)
            waiting += children.get(fork.pid, ())
            if is_young or now - fork.stat.started >= _LASTING_FORK_SECONDS:
                yield fork
