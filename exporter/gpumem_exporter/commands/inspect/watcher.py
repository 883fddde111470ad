"""Watches one process that is already running, as `run` watches a command."""

import os
import time
from contextlib import suppress

from gpumem_exporter.analysis.account.history import RunHistory
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.source_code import Excerpt
from gpumem_exporter.node.command_watcher import Member, Watcher
from gpumem_exporter.sources.probe.reader import RecordReader
from gpumem_exporter.sources.source_code import read_excerpt

from .target import InspectedProcess


class ProcessWatcher(Watcher):
    """`reader` has the process's record, and is the caller's to close. None reads the driver."""

    def __init__(
        self, target: InspectedProcess, reader: RecordReader | None, history: RunHistory
    ) -> None:
        self._target, self._reader = target, reader
        self._started_at = time.time() - target.age()
        self._user = int(target.status()["Uid"].split()[-1])
        super().__init__(target.pid, history)

    def _search_for_record(self, member: Member, now: float) -> None:
        member.search_at = float("inf")
        if member.history.pid == self._target.pid:
            member.reader = self._reader

    def _read_trace(self, member: Member, now: float) -> None:
        """A tracer that came late would have missed the calls, so there is none."""

    def _close(self, member: Member) -> None:
        """Nothing was opened for it."""

    def _read_excerpt(self, site: Site, member: Member) -> Excerpt:
        """The process names the file, so only one that is its user's or public is shown."""
        with suppress(OSError, ValueError):
            start = "root" if os.path.isabs(site.file) else "cwd"
            file = os.open(f"{self._target.folder}/{start}/{site.file}", os.O_PATH)
            try:
                if os.fstat(file).st_uid == self._user or os.fstat(file).st_mode & 0o004:
                    pinned = site._replace(file=f"/proc/self/fd/{file}")
                    return read_excerpt(pinned, self._started_at)
            finally:
                os.close(file)
        return Excerpt({})
