"""Reads one process's native trace, and has the stacks that matter named."""

import time
from collections.abc import Collection

from gpumem_exporter.analysis.native.follow import StackFollower
from gpumem_exporter.analysis.native.stacks import calls_of, pool_of, site_of
from gpumem_exporter.model.native import Address, RawFailure, RawStack, Trace, Usage
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.probe_record import FailedAllocation
from gpumem_exporter.sources.native.reader import TraceReader
from gpumem_exporter.sources.native.symbols import NameRequest, Names, Symbolizer

_MAX_NAMES = 2048


class TracedProcess:
    """One process's trace. `trace` is its meaning at the latest `update`."""

    def __init__(self, pid: int, reader: TraceReader, symbolizer: Symbolizer) -> None:
        self.reader, self._pid, self._symbolizer = reader, pid, symbolizer
        self.trace: Trace | None = None
        self._stacks = StackFollower(reader.stack)
        self._names: Names = {}
        self._request: NameRequest | None = None
        self._began = self._may_ask_at = self._alive_at = time.monotonic()
        self._failed_stack = RawStack()
        self._failed_site: dict[tuple[int, int], Site] = {}  # by stack ID and number of names

    def update(self, has_probe: bool) -> Trace | None:
        now = time.monotonic()
        self._alive_at = now if self.reader.is_alive else self._alive_at
        if not (reading := self.reader.read()):
            return self.trace
        self._stacks.add(now, reading.usages, skip_pools=has_probe)
        failure, in_pool = reading.failure, False
        if failure:
            self._failed_stack = self.reader.stack(failure.usage)
            in_pool = bool(pool_of(self._failed_stack))
        urgent = calls_of(self._failed_stack) if not (in_pool and has_probe) else ()
        self._name(self._stacks.addresses(), urgent, now)
        last = reading.exited_at or max(self._alive_at, failure.time if failure else 0)
        self.trace = Trace(
            time=last,
            outstanding=self._stacks.outstanding(),
            sites=self._stacks.sites(self._names),
            failure=self._describe(failure, last) if failure else None,
            failed_in_pool=in_pool,
            exited=reading.exited_at is not None,
            dropped=reading.dropped,
            has_symbols=self._symbolizer.has_tools,
        )
        return self.trace

    @property
    def awaits_failures_names(self) -> bool:
        unnamed = any(address not in self._names for address in calls_of(self._failed_stack))
        return unnamed and self._request is not None

    def wait_for_names(self, seconds: float) -> None:
        if self._request:
            self._request.done.wait(seconds)

    def _name(self, wanted: set[Address], urgent: Collection[Address], now: float) -> None:
        """Ask for names, ever less often, so that no process can keep the symbolizer busy."""
        if self._request and self._request.done.is_set():
            if len(self._names) > _MAX_NAMES:
                self._names = {key: self._names[key] for key in self._names.keys() & wanted}
            self._names |= self._request.names
            self._request = None
        is_due = now >= self._may_ask_at or not self.reader.is_alive
        if not self._request and is_due and (unnamed := {*wanted, *urgent} - self._names.keys()):
            self._request = self._symbolizer.ask(self._pid, unnamed)
            self._may_ask_at = now + (now - self._began) / 20

    def _site_of_failure(self, usage: Usage) -> Site:
        key = usage.stack_id, len(self._names)
        if key not in self._failed_site:
            site = site_of(self._failed_stack, self._names, self._stacks.freeing_calls())
            self._failed_site = {key: site._replace(native=usage.kind)}
        return self._failed_site[key]

    def _describe(self, failure: RawFailure, last: float) -> FailedAllocation:
        usage = failure.usage
        return FailedAllocation(
            failure.time,
            gpu_uuid=usage.gpu_uuid,
            requested_bytes=usage.bytes or None,
            live_bytes=failure.held_bytes,
            reserved_bytes=failure.held_bytes,
            free_bytes=failure.free_bytes,
            total_bytes=failure.total_bytes,
            site=self._site_of_failure(usage),
            # Native code can work for hours without allocating, so one success is carrying on.
            worked_seconds=max(0, last - failure.time) if failure.recovered else None,
            recoveries=failure.recoveries,
            errors=usage.calls,
        )
