"""What a probe says of its program.

Times are seconds on the program's monotonic clock, so only their differences mean anything. None is
unknown. Texts are bounded, but are the user's own.
"""

from typing import NamedTuple

from .pools import Pool, Site
from .retainers import Contents, Retainer, Walks

FRAMEWORKS = ("torch", "jax", "cupy", "tensorflow", "paddle")
# The last record also says "running" if the program was killed, or left through os._exit.
ENDINGS = ("running", "exited", "error", "out_of_memory")


class FailedAllocation(NamedTuple):
    """The latest allocation that failed, with its pool as it was at that moment."""

    time: float
    framework: str = ""  # empty if it failed outside any pool
    device: int | None = None
    gpu_uuid: str = ""
    requested_bytes: int | None = None
    live_bytes: int | None = None
    reserved_bytes: int | None = None
    limit_bytes: int | None = None
    free_bytes: int | None = None  # on the device
    site: Site | None = None
    waited_seconds: float = 0  # since the last allocation that succeeded before it
    worked_seconds: float | None = None  # until the last that succeeded after it; None if none did
    recoveries: int = 0  # earlier failures after which the program carried on
    errors: int | None = None  # out-of-memory errors raised in the program so far
    contents: Contents | None = None
    total_bytes: int | None = None  # of the device; only the native tracer gives this


class CellLine(NamedTuple):
    """A site's line in a notebook. It is the user's source, so only `run` may show it."""

    file: str
    line: int
    source: str
    cell: int | None = None  # the n of In[n]


class Record(NamedTuple):
    """One report of a probe."""

    time: float
    ending: str = "running"
    pools: tuple[Pool, ...] = ()
    failure: FailedAllocation | None = None
    recording: bool = False  # stacks are being recorded
    notes: tuple[str, ...] = ()  # why the probe is silent about a framework
    retainers: tuple[Retainer, ...] = ()  # for each kind of memory: most growth, then most bytes
    walks: Walks = Walks()
    cell_lines: tuple[CellLine, ...] = ()

    def pools_on(self, uuid: str, only_gpu: bool = False) -> tuple[Pool, ...]:
        """Return the pools on a device, and the unplaced ones too if it is the `only_gpu` used."""
        return tuple(p for p in self.pools if p.is_on(uuid) or (only_gpu and not p.gpu_uuid))
