"""A table of the host's processes and their ancestors, updated by reading only what changed.

The kernel forgets a process's parent when the parent exits. The table remembers it, so that an
unprivileged exporter can name the children that keep a dead process's GPU memory.
"""

from collections.abc import Collection, Iterable

from gpumem_exporter.model.snapshot import ProcessKey

from .facts import Host, Stat

_MAX_DEPTH = 32
_SETTLING_SECONDS = 2  # a younger process may still be between fork and exec
# These adopt the first process of a container from the runtime's short-lived helper.
CONTAINER_SUPERVISORS = ("containerd-shim", "docker-containe", "conmon")


class Entry:
    """One process in the table."""

    __slots__ = ("adopted_by", "first_parent", "key", "lineage", "pid", "stat")

    def __init__(self, pid: int, stat: Stat, parent: "Entry | None") -> None:
        self.pid, self.stat = pid, stat
        self.key: ProcessKey = (pid, stat.started)
        self.first_parent = stat.parent
        self.adopted_by: float | None = None  # the uptime at which a new parent was first seen
        # Its ancestors when first seen, nearest first, dead or alive.
        self.lineage: tuple[ProcessKey, ...] = (
            (parent.key, *parent.lineage[:_MAX_DEPTH]) if parent else ()
        )


class ProcessTable:
    """All processes that are visible, by PID."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._listed: dict[int, int] = {}
        self._settling: list[int] = []
        self.entries: dict[int, Entry] = {}
        self.newcomers: list[int] = []  # new or still settling at the last refresh

    def refresh(self, wanted: Collection[int]) -> dict[int, Stat | None]:
        """Update the table, and return what was read. `wanted` and their ancestors always are."""
        listed = self._host.pids()
        gone = self.entries.keys() - listed.keys()
        for pid in gone:
            del self.entries[pid]
        adopted = [pid for pid, entry in self.entries.items() if gone and entry.stat.parent in gone]
        new = {pid for pid, _ in listed.items() - self._listed.items()}.union(self._settling)
        stats = self.reread(new.union(wanted, adopted, self._ancestor_pids(wanted)))
        for unread in new - stats.keys():
            listed.pop(unread, None)  # so that it counts as new again
        self._listed = listed
        self.newcomers = [pid for pid in new if pid in self.entries]
        recent = self._host.uptime() - _SETTLING_SECONDS
        self._settling = [pid for pid in self.newcomers if self.entries[pid].stat.started > recent]
        return stats

    def reread(self, pids: Iterable[int]) -> dict[int, Stat | None]:
        """Read these processes again, update their entries, and return what was read."""
        stats = self._host.stats(pids)
        born = []
        for pid, stat in stats.items():
            entry = self.entries.get(pid)
            if entry and stat and entry.stat.started == stat.started:
                entry.stat = stat
                continue
            self.entries.pop(pid, None)
            if stat and not stat.kernel_thread:
                born.append((stat.started, pid, stat))
        for _, pid, stat in sorted(born):
            self.entries[pid] = Entry(pid, stat, self.entries.get(stat.parent))
        now = self._host.uptime()
        for entry in filter(None, map(self.entries.get, stats)):
            entry.adopted_by = (entry.adopted_by or now) if self._has_new_parent(entry) else None
        return stats

    def get(self, key: ProcessKey) -> Entry | None:
        entry = self.entries.get(key[0])
        return entry if entry and entry.key == key else None

    def ancestors(self, entry: Entry) -> list[Entry]:
        """Return a process's present ancestors, nearest first."""
        found: list[Entry] = []
        while (parent := self.entries.get(entry.stat.parent)) and len(found) < _MAX_DEPTH:
            found.append(entry := parent)
        return found

    def _has_new_parent(self, entry: Entry) -> bool:
        parent = self.entries.get(entry.stat.parent)
        if entry.stat.session == entry.pid:
            supervised = parent and parent.stat.command.startswith(CONTAINER_SUPERVISORS)
            return not supervised and entry.stat.parent != entry.first_parent
        # A child is in its parent's session unless it leads its own, so a parent in another session
        # has adopted it. That shows even an adoption from before the exporter started.
        in_other_session = parent and entry.stat.session not in (0, parent.stat.session)
        return bool(in_other_session) or entry.stat.parent != entry.first_parent

    def _ancestor_pids(self, pids: Iterable[int]) -> set[int]:
        found: set[int] = set()
        for pid in pids:
            while (entry := self.entries.get(pid)) and (pid := entry.stat.parent) not in found:
                found.add(pid)
        return found & self.entries.keys()
