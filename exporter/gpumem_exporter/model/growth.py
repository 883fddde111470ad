"""What the detector says about one holder of memory."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A holder's trend. The figures are 0 unless the trend is "growing"."""

    trend: Literal["steady", "levelled_off", "growing"]
    seen_bytes: float = 0  # the growth so far
    seconds: float = 0  # the time that this growth took
    expected_bytes: float = 0  # how much more growth is expected
    peak_bytes: float = 0  # the bytes held if the highest recent spike came again now
    spike_bytes: float = 0  # that spike's height
    stairs: int = 0  # if the growth is no more than a few equal steps, their number

    @property
    def is_growing(self) -> bool:
        return self.trend == "growing"

    @property
    def bytes_per_second(self) -> float:
        return self.seen_bytes / self.seconds if self.seconds else 0

    @property
    def stair_bytes(self) -> float:
        return self.seen_bytes / self.stairs if self.stairs else 0


STEADY, LEVELLED_OFF = Finding("steady"), Finding("levelled_off")


class Room(NamedTuple):
    """The headroom under one limit, shared by all holders that grow towards that limit."""

    limit: str
    bytes: float  # what is free once the largest expected spike is allowed for
    seconds_left: float
    fastest_bytes_per_second: float = 0  # the rate of the fastest of those holders
    spike_bytes: float = 0  # how much of the free memory is set aside for that spike


class Outlook(NamedTuple):
    """A holder's finding, with the headroom under each of its limits."""

    finding: Finding
    held_bytes: int
    rooms: tuple[Room, ...] = ()  # empty unless the holder is growing
    spare_bytes: float | None = None  # what is left below its limits; None unless one is full
    pool_spare_bytes: float | None = None  # the same, for the live bytes in its pools
    is_in_pools: bool = False  # its live bytes grow
    earlier_life_seconds: float = 0  # how long its workload lasted, if that ran out of memory

    @property
    def is_growing(self) -> bool:
        return self.finding.is_growing

    @property
    def seconds_left(self) -> float | None:
        return min((room.seconds_left for room in self.rooms), default=None)

    @property
    def spike_bytes(self) -> float:
        """The spike that the time left allows for, if it takes up most of the free memory."""
        room = min(self.rooms, key=lambda room: room.seconds_left, default=None)
        return room.spike_bytes if room and room.spike_bytes > room.bytes else 0


class Recurrence(NamedTuple):
    """How often one workload has run out of memory lately."""

    times: int
    seconds: float  # from the start of the first of those processes to the end of the last
    life_seconds: float  # how long the last of those processes ran
    leaked: bool = True  # the last one grew until it ran out, so growth would repeat it
