"""The processes that match `processes.watch`, whose host RAM is followed without a GPU."""

import re

from gpumem_exporter.host.facts import Host
from gpumem_exporter.host.table import Key, ProcessTable

_RESCAN_SECONDS = 60  # an old process can exec, or change its title


class Watchlist:
    def __init__(self, patterns: tuple[re.Pattern[str], ...], host: Host, table: ProcessTable):
        self._patterns, self._host, self._table = patterns, host, table
        self._scanned_at = float("-inf")
        self._matches: set[Key] = set()

    def pids(self) -> set[int]:
        return {pid for pid, _ in self._matches}

    def refresh(self) -> None:
        if not self._patterns:
            return
        entries, unread = self._table.entries, self._table.newcomers
        if self._host.uptime() - self._scanned_at > _RESCAN_SECONDS:
            self._scanned_at, unread = self._host.uptime(), list(entries)
        for pid, line in self._host.command_lines(unread).items():
            if pid in entries and any(pattern.search(line) for pattern in self._patterns):
                self._matches.add(entries[pid].key)
        alive = filter(None, map(self._table.get, self._matches))
        self._matches = {entry.key for entry in alive if entry.stat.state != "Z"}
