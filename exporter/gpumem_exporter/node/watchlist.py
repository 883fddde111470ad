"""The processes that match `processes.watch`, whose host RAM is followed without a GPU."""

import logging
import re
import time
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.host.table import ProcessTable

if TYPE_CHECKING:
    import regex

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 60  # an old process can exec, or change its title
_SEARCH_SECONDS = 0.05  # for one pattern in one command line
_REFRESH_SECONDS = 0.25  # for all of them; the rest waits for the next snapshot
_LINES_AT_ONCE = 32  # each can take megabytes
_ESCAPE_OR_PLAIN_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!\d*,?\d*\})")


def _with_time_limit(pattern: re.Pattern[str]) -> "regex.Pattern[str]":
    """Recompile with `regex`. A search by `re` can't time out, and blocks every other thread."""
    import regex

    # To `re`, braces such as {e} are text. `regex` would take them for a fuzzy match.
    return regex.compile(_ESCAPE_OR_PLAIN_BRACE.sub(lambda m: m[1] or r"\{", pattern.pattern))


class Watchlist:
    """Searches command lines for the patterns, within a time limit in each round."""

    def __init__(self, patterns: Iterable[re.Pattern[str]], host: Host, table: ProcessTable):
        self._patterns = [_with_time_limit(pattern) for pattern in patterns]
        self._host, self._table = host, table
        self._scanned_at = float("-inf")
        self._matches: set[ProcessKey] = set()
        self._unread: dict[int, None] = {}  # PIDs, in the order of their turns
        self._searched: dict[int, int] = {}  # the hash of each PID's line that did not match
        self._too_slow: set[str] = set()

    def pids(self) -> set[int]:
        return {pid for pid, _ in self._matches}

    def refresh(self) -> None:
        if not self._patterns:
            return
        entries = self._table.entries
        self._unread |= dict.fromkeys(self._table.newcomers)
        if self._host.uptime() - self._scanned_at > _RESCAN_SECONDS:
            self._scanned_at = self._host.uptime()
            self._unread |= dict.fromkeys(entries)
        self._unread = {pid: None for pid in self._unread if pid in entries}
        self._searched = {pid: line for pid, line in self._searched.items() if pid in entries}
        self._search_unread(time.monotonic() + _REFRESH_SECONDS)
        alive = filter(None, map(self._table.get, self._matches))
        self._matches = {entry.key for entry in alive if entry.stat.state != "Z"}

    def _search_unread(self, deadline: float) -> None:
        while pids := list(islice(self._unread, _LINES_AT_ONCE)):
            lines = self._host.command_lines(pids)
            for pid in pids:
                del self._unread[pid]
                if pid in lines and self._searched.get(pid) != hash(lines[pid]):
                    if any(self._finds(pattern, lines[pid], pid) for pattern in self._patterns):
                        self._matches.add(self._table.entries[pid].key)
                    else:
                        self._searched[pid] = hash(lines[pid])
                if time.monotonic() > deadline:
                    return

    def _finds(self, pattern: "regex.Pattern[str]", line: str, pid: int) -> bool:
        try:
            return bool(pattern.search(line, timeout=_SEARCH_SECONDS))
        except TimeoutError:
            if pattern.pattern not in self._too_slow:
                self._too_slow.add(pattern.pattern)
                log.warning(
                    "processes.watch: %r takes too long on the command line of PID %d. "
                    "Such lines count as no match; simplify the pattern.",
                    pattern.pattern,
                    pid,
                )
            return False
