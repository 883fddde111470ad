"""The account of a run: the records that the text, JSON and HTML outputs show."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumem_exporter.analysis.oom.causes import Explanation
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.probe_record import FailedAllocation
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.source_code import Excerpt

# In the order of listing.
VERDICTS = ("leak", "unknown", "growing", "levelled_off", "steady", "too_short")

Points = Sequence[tuple[float, int]]  # seconds since the command started, and bytes


class DeviceAccount(NamedTuple):
    """One process on one GPU."""

    gpu: int | None
    uuid: str
    model: str
    frameworks: tuple[str, ...]
    peak_driver_bytes: int | None
    peak_reserved_bytes: int | None
    peak_live_bytes: int | None
    limit_bytes: int | None
    total_bytes: int | None
    curves: tuple[tuple[str, Points], ...]  # "driver", "reserved" and "live"
    whole_card: Points  # what all processes on the device held together


class ProcessAccount(NamedTuple):
    """One process that used a GPU."""

    pid: int
    command: str
    verdict: str
    summary: str  # the verdict as a sentence
    steps: tuple[str, ...]  # what to change, best first
    peak_bytes: int | None
    growth_bytes_per_second: float | None
    grew_in: str | None  # "live", "cache", "outside_pools", "driver" or "host"
    grown_bytes: int
    retainers: tuple[Retainer, ...]  # those that grew, or else the largest at an out-of-memory
    sites: tuple[Site, ...]
    out_of_memory: Explanation | None
    caught: Explanation | None  # of the last failed allocation, if the program survived it
    failure: FailedAllocation | None  # the fatal one, if a probe saw it
    failed_at: float | None
    failed_allocations: int | None
    seconds: float  # on a GPU
    still_running: bool
    devices: tuple[DeviceAccount, ...]
    host: Points  # its host RAM, with that of its workers that use no GPU
    notes: tuple[str, ...]
    excerpts: Mapping[tuple[str, int], Excerpt]  # by file and line
    native: Mapping[str, int] | None = None  # what traced calls had outstanding before its exit
    largest: tuple[Retainer, ...] = ()  # what holds its memory now, for `inspect`

    @property
    def advice(self) -> str:
        return " Or: ".join(self.steps)

    def cell_of(self, site: Site) -> int | None:
        return self.excerpts.get((site.file, site.line), Excerpt({})).cell

    def lines_around(self, site: Site) -> Mapping[int, str]:
        return self.excerpts.get((site.file, site.line), Excerpt({})).lines

    def source_line(self, site: Site) -> str:
        return self.lines_around(site).get(site.line, "").strip()


class Account(NamedTuple):
    """One run of a command."""

    command: tuple[str, ...]
    status: int | None  # negative for a signal; None for `inspect`
    ending: str  # the status in words
    seconds: float
    processes: tuple[ProcessAccount, ...]
    notes: tuple[str, ...]
    inconclusive: str = ""  # why a leak can't be ruled out; empty if it can
    simulated: bool = False
    folder: str = ""  # where it ran; the text names files relative to this

    @property
    def leaked(self) -> bool:
        return any(process.verdict == "leak" for process in self.processes)
