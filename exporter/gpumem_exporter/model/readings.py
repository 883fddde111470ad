"""What a driver reports. Another vendor's driver would produce these same records."""

from typing import NamedTuple, Protocol, runtime_checkable

from .hardware import Card, Failure, Instance, Memory, Xid

MAX_SAMPLES = 120
BUFFER_SECONDS = 14  # how far back the driver remembers activity


class Context(NamedTuple):
    """One process's GPU context on one device."""

    pid: int
    used_bytes: int | None
    shares_activity: bool = False  # an MPS client: its work is charged to the server


class Sample(NamedTuple):
    """One reading of a device's memory, taken when it changed and valid until the next.

    If an NVML call failed, `memory` is None, or `used_bytes` has None for each PID last seen.
    """

    seconds_ago: float  # before the Reading was taken, on a clock that counts suspend
    memory: Memory | None
    used_bytes: dict[int, int | None]  # by PID, for every process on the device


class DeviceReading(NamedTuple):
    """What the driver says of one GPU or MIG instance. None means unknown."""

    card: Card
    lost: bool = False
    partitioned: bool = False  # its memory and processes are reported by its MIG instances
    memory: Memory | None = None
    contexts: tuple[Context, ...] | None = None
    # Seconds of work since the last reading, for the PIDs that did any. None if unknown.
    activity: dict[int, float] | None = None
    utilization: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    problem: str = ""
    # The last MAX_SAMPLES changes since the previous Reading, oldest first, including one that
    # this Reading found. A steady device has none, and so has one that is read for the first time.
    samples: tuple[Sample, ...] = ()
    memory_utilization: float | None = None
    instance: Instance | None = None


class Reading(NamedTuple):
    """What the driver says of all devices at one time."""

    driver_version: str
    devices: tuple[DeviceReading, ...]
    age_seconds: float = 0  # how long ago it was taken


class Driver(Protocol):
    """A source of readings: NVML, or the demo's simulation."""

    def read(self) -> Reading | Failure: ...

    def take_xids(self) -> list[Xid]:
        """Return the Xid errors that occurred since the last call."""


class StillReadingError(Exception):
    """A slow driver has nothing newer yet than the reading that it gave last."""


@runtime_checkable
class TimedDriver(Protocol):
    """A driver that can be slow, and that takes a time limit."""

    def read_within(self, seconds: float) -> Reading | Failure:
        """Return a reading, which may have been requested earlier, or raise StillReadingError."""
