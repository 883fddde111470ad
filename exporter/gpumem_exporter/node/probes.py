"""Keeps the records of GPU processes' probes open, and reads them. Most processes have none."""

from collections.abc import Collection

from gpumem_exporter.analysis.native.failures import with_native_failure
from gpumem_exporter.analysis.retention import growing_retainers
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.host.facts import Host, Probe

from .native_traces import NativeTraces

MAX_PROBES = 256
# A probe is nearly always there before the GPU is used, and a search reads every open file's name.
_RETRY_SECONDS = 300
_LOADING_SECONDS = 120
_SHOWN_SITES = 3
_SITES_IN_A_LIFE = 12  # for one process; each site is a series, so their number needs a limit
_SHOWN_RETAINERS, _RETAINERS_IN_A_LIFE = 3, 12


def _is_loading(pool: Pool, record: Record) -> bool:
    return pool.loaded_at is not None and record.time - pool.loaded_at < _LOADING_SECONDS


class _Watched:
    """One process's probe, or when to look for one again."""

    def __init__(self, now: float) -> None:
        self.probe: Probe | None = None
        self.denied = False
        self.next_try = now
        self.sites: set[tuple[str, int]] = set()
        self.retainers: set[tuple[str, str]] = set()


class Probes:
    """Finds, reads and closes the probes' records as processes come and go."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._watched: dict[ProcessKey, _Watched] = {}
        self.native = NativeTraces(host)

    @property
    def denied(self) -> int:
        return sum(each.denied for each in self._watched.values())

    def refresh(
        self, present: Collection[ProcessKey], ending: Collection[ProcessKey], now: float
    ) -> None:
        """Open and close records. Those of `ending` processes stay open, to explain their exit."""
        for key in self._watched.keys() - {*present, *ending}:
            if probe := self._watched.pop(key).probe:
                probe.close()
        for key in present:
            if key not in self._watched:
                self._watched[key] = _Watched(now)
        places = MAX_PROBES - sum(each.probe is not None for each in self._watched.values())
        watched = {pid: self._watched[pid, started] for pid, started in present}
        due = [pid for pid, each in watched.items() if not each.probe and each.next_try <= now]
        due = due[:places]
        found = self._host.probes(due) if due else {}
        for pid in due:
            each = watched[pid]
            each.probe, each.denied = found.get(pid), pid not in found
            each.next_try = now + _RETRY_SECONDS
        readable = [key for key in present if not self._watched[key].denied]
        probed = [key for key, each in self._watched.items() if each.probe]
        self.native.refresh(readable, ending, probed)

    def record(self, key: ProcessKey) -> Record | None:
        watched = self._watched.get(key)
        record = watched.probe.read() if watched and watched.probe else None
        return with_native_failure(record, self.native.trace(key))

    def pools(
        self, key: ProcessKey, uuid: str, only_gpu: bool, used: int | None
    ) -> tuple[Pool, ...]:
        """Return a process's pools on a device, one for each framework.

        The record is untrusted, so sizes are capped at the driver's figure, `used`. `loaded_at`
        is kept only while it is recent.
        """
        if not (record := self.record(key)):
            return ()
        pools = {pool.framework: pool for pool in record.pools_on(uuid, only_gpu)}
        most = float("inf") if used is None else used
        return tuple(
            pool._replace(
                live_bytes=int(min(pool.live_bytes, most)),
                lowest_bytes=int(min(pool.lowest_bytes, most)),
                reserved_bytes=pool.reserved_bytes and int(min(pool.reserved_bytes, most)),
                sites=self._sites(self._watched[key], pool),
                samples=(),
                loaded_at=pool.loaded_at if _is_loading(pool, record) else None,
            )
            for pool in pools.values()
        )

    def retainers(self, key: ProcessKey, uuid: str, used: int | None) -> tuple[Retainer, ...]:
        """Return the variables that grew on a device, with sizes capped as in `pools`."""
        if not (record := self.record(key)):
            return ()
        named, most = self._watched[key].retainers, 2**56 if used is None else used
        here = [each for each in growing_retainers(record) if uuid.endswith(each.gpu_uuid)]
        for retainer in here[:_SHOWN_RETAINERS][: _RETAINERS_IN_A_LIFE - len(named)]:
            named.add((retainer.path, retainer.reason))
        return tuple(
            retainer._replace(
                bytes=min(retainer.bytes, most),
                growth_bytes=min(retainer.growth_bytes, most),
                file="",  # it has folders, and no view needs it
                history=(),
            )
            for retainer in here[:_SHOWN_RETAINERS]
            if (retainer.path, retainer.reason) in named
        )

    def _sites(self, watched: _Watched, pool: Pool) -> tuple[Site, ...]:
        growing = [site for site in pool.sites if site.growing][:_SHOWN_SITES]
        for site in growing[: _SITES_IN_A_LIFE - len(watched.sites)]:
            watched.sites.add((site.file, site.line))
        shown = (site for site in growing if (site.file, site.line) in watched.sites)
        return tuple(site._replace(stack=()) for site in shown)
