"""Follows what GPU processes say of themselves, through a probe or a native trace. Most have none.

Both are untrusted. Their sizes are capped at the driver's figure, and their names are rationed.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gpumem_exporter.analysis.native.failures import with_native_failure
from gpumem_exporter.analysis.retention import growing_retainers
from gpumem_exporter.model.native import Trace
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.host.facts import Host, Probe
from gpumem_exporter.sources.native.symbols import OTHERS_PROGRAM, Symbolizer

from .native_traces import TracedProcess

T = TypeVar("T")

MAX_PROBES, MAX_TRACES = 256, 64
# A probe is nearly always there before the GPU is used, and a search reads every open file's name.
_RETRY_SECONDS = 300
_LOADING_SECONDS = 120
# For one process and kind of name. Each name is a series, so their number needs a limit.
_NAMES_AT_ONCE, _NAMES_IN_A_LIFE = 3, 12


class Insight(NamedTuple):
    """What a process says of its memory on one device. These are fields of its `Holding`."""

    pools: tuple[Pool, ...] = ()
    retainers: tuple[Retainer, ...] = ()
    native_sites: tuple[Site, ...] = ()


_NO_INSIGHT = Insight()


@dataclass(slots=True)
class _Watched:
    """One process's probe and trace, and the names that it has given so far."""

    next_try: float  # when to look for a probe again
    probe: Probe | None = None
    denied: bool = False
    traced: TracedProcess | None = None
    trace_was_sought: bool = False
    sites: set[Hashable] = field(default_factory=set)
    native_sites: set[Hashable] = field(default_factory=set)
    retainers: set[Hashable] = field(default_factory=set)

    @property
    def trace(self) -> Trace | None:
        return self.traced.trace if self.traced else None

    def close(self) -> None:
        if self.probe:
            self.probe.close()
        if self.traced:
            self.traced.reader.close()


class Probes:
    """Finds, reads and closes records and traces as processes come and go."""

    def __init__(self, host: Host) -> None:
        self._host, self._symbolizer = host, Symbolizer(OTHERS_PROGRAM)
        self._watched: dict[ProcessKey, _Watched] = {}

    @property
    def denied(self) -> int:
        return sum(each.denied for each in self._watched.values())

    def refresh(
        self, present: Collection[ProcessKey], ending: Collection[ProcessKey], now: float
    ) -> None:
        """Open and close files. Those of `ending` processes stay open, to explain their exit."""
        for key in self._watched.keys() - {*present, *ending}:
            self._watched.pop(key).close()
        for key in present:
            if key not in self._watched:
                self._watched[key] = _Watched(now)
        by_pid = {key[0]: self._watched[key] for key in present}
        self._open_probes(by_pid, now)
        self._open_traces(by_pid)
        for each in self._watched.values():
            if each.traced:
                each.traced.update(has_probe=each.probe is not None)

    def _open_probes(self, by_pid: dict[int, _Watched], now: float) -> None:
        if due := [pid for pid, each in by_pid.items() if not each.probe and each.next_try <= now]:
            room = MAX_PROBES - sum(each.probe is not None for each in self._watched.values())
            found = self._host.probes(due[:room])
            for pid in due[:room]:
                each = by_pid[pid]
                each.probe, each.denied = found.get(pid), pid not in found
                each.next_try = now + _RETRY_SECONDS

    def _open_traces(self, by_pid: dict[int, _Watched]) -> None:
        """A trace is there before the driver lists its process, so one search is enough."""
        due = [pid for pid, each in by_pid.items() if not (each.trace_was_sought or each.denied)]
        room = MAX_TRACES - len([each for each in self._watched.values() if each.traced])
        if not (due and room):
            return
        found = self._host.traces(due)
        for pid in due:
            if (reader := found.get(pid)) and not room:
                reader.close()
                continue
            by_pid[pid].trace_was_sought = True
            if reader:
                by_pid[pid].traced = TracedProcess(pid, reader, self._symbolizer)
                room -= 1

    def record(self, key: ProcessKey) -> Record | None:
        if not (watched := self._watched.get(key)):
            return None
        return with_native_failure(watched.probe.read() if watched.probe else None, watched.trace)

    def insight(self, key: ProcessKey, uuid: str, only_gpu: bool, used: int | None) -> Insight:
        """`used` is the driver's figure for the process on this device."""
        watched = self._watched.get(key)
        if not (watched and (watched.probe or watched.traced)):
            return _NO_INSIGHT
        record, most = self.record(key) or Record(0), 2**56 if used is None else used
        pools = {pool.framework: pool for pool in record.pools_on(uuid, only_gpu)}
        return Insight(
            tuple(_pool(watched, pool, record.time, most) for pool in pools.values()),
            _retainers(watched, record, uuid, most),
            _native_sites(watched, uuid, most),
        )


def _pool(watched: _Watched, pool: Pool, time: float, most: int) -> Pool:
    """`loaded_at` is kept only while it is recent."""
    is_loading = pool.loaded_at is not None and time - pool.loaded_at < _LOADING_SECONDS
    sites = _rationed([site for site in pool.sites if site.growing], _site_name, watched.sites)
    return pool._replace(
        live_bytes=min(pool.live_bytes, most),
        lowest_bytes=min(pool.lowest_bytes, most),
        reserved_bytes=pool.reserved_bytes and min(pool.reserved_bytes, most),
        sites=tuple(site._replace(stack=()) for site in sites),
        samples=(),
        loaded_at=pool.loaded_at if is_loading else None,
    )


def _retainers(watched: _Watched, record: Record, uuid: str, most: int) -> tuple[Retainer, ...]:
    """Return the variables that grew on a device."""
    here = [each for each in growing_retainers(record) if uuid.endswith(each.gpu_uuid)]
    return tuple(
        retainer._replace(
            bytes=min(retainer.bytes, most),
            growth_bytes=min(retainer.growth_bytes, most),
            file="",  # it has folders, and no view needs it
            history=(),
        )
        for retainer in _rationed(here, lambda each: (each.path, each.reason), watched.retainers)
    )


def _native_sites(watched: _Watched, uuid: str, most: int) -> tuple[Site, ...]:
    """Return the traced sites that still grow on a device."""
    growing = [
        found.site
        for found in (watched.trace.sites if watched.trace else ())
        if found.site.growing and found.is_named and found.is_on(uuid)
        if found.site.native not in ("pinned", "managed")
    ]
    return tuple(
        site._replace(
            bytes=min(site.bytes, most), growth_bytes=min(site.growth_bytes, most), stack=()
        )
        for site in _rationed(growing, _site_name, watched.native_sites)
    )


def _site_name(site: Site) -> Hashable:
    return site.file, site.position


def _rationed(items: list[T], name_of: Callable[[T], Hashable], given: set[Hashable]) -> list[T]:
    """Return those of the first few items whose names are in `given`, or can still be added."""
    first = items[:_NAMES_AT_ONCE]
    given.update(map(name_of, first[: _NAMES_IN_A_LIFE - len(given)]))
    return [item for item in first if name_of(item) in given]
