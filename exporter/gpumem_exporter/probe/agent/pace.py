"""How often the probe wakes, and the allowances that keep its work to a small share of the time."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import NamedTuple

MIB = 2**20
_STEEP_RISE = 0.05  # of a pool's peak
_RISE_SECONDS = 2  # for which samples then come faster


class Pace(NamedTuple):
    rising_sample_seconds: float  # while memory rises
    sample_seconds: float
    publish_seconds: float
    walk_seconds: float  # the shortest time between walks while nothing rises
    rise_bytes: int  # the least rise in live bytes that is worth a closer look
    eager: bool  # record stacks whenever that is cheap, and publish every sample
    sampling_share: float = 0.003  # of the program's time


RUN_PACE = Pace(0.04, 0.5, 0.25, 1, 4 * MIB, eager=True)
CLUSTER_PACE = Pace(0.2, 0.5, 1.0, 10, 16 * MIB, eager=False)


class Allowance:
    """Seconds that may be spent. It starts full, and refills at a share of the time that passes."""

    def __init__(self, seconds: float, share: float) -> None:
        self.share, self._most, self._left, self._at = share, seconds, seconds, monotonic()

    def fullness(self) -> float:
        now = monotonic()
        self._left = min(self._most, self._left + (now - self._at) * self.share)
        self._at = now
        return self._left / self._most

    def spend(self, seconds: float) -> None:
        self.fullness()
        self._left -= seconds


class Sampling:
    """Spaces the samples, which take the pace's share of the time except in a rise."""

    # What a wake costs a busy program beyond the probe's CPU time: its thread sleeps until it has
    # the GIL back, and resumes with cold caches.
    _HAND_OVER_SECONDS = 0.001
    # A wake is late if the program had to be made to give up the GIL. It then loses it several
    # times, and was seen to run slower for a while afterwards.
    _LATE_SECONDS, _FORCED_HAND_OVER_SECONDS = 0.002, 0.004
    _SHARE_IN_A_RISE = 0.03

    def __init__(self, pace: Pace) -> None:
        self._pace, self._rising_until, self._due_at = pace, 0.0, float("inf")
        self._cpu_seconds: deque[float] = deque([0], maxlen=3)
        self._were_late: deque[bool] = deque(maxlen=5)
        self._peaks: dict[tuple[str, int], tuple[int, int]] = {}  # at the last steep rise, and any
        self.seconds_for_slow_rises = 45.0

    def expect_rise(self) -> None:
        self._rising_until = monotonic() + _RISE_SECONDS

    def sampled(self, woke_at: float, cpu_seconds: float) -> None:
        self._cpu_seconds.append(cpu_seconds)
        self._were_late.append(woke_at > self._due_at + self._LATE_SECONDS)

    def follow(self, pool: tuple[str, int], peak: int, floor_rises: bool) -> None:
        """Notes a rise. A pool has few steep ones, and the others share a fixed time."""
        least = self._pace.rise_bytes
        steep, slow = self._peaks.get(pool, (-least, -least))
        if peak >= steep + max(least, _STEEP_RISE * steep):
            self._peaks[pool] = peak, peak
            self.expect_rise()
        elif (floor_rises or peak >= slow + least) and self.seconds_for_slow_rises > 0:
            self._peaks[pool], before = (steep, peak), max(monotonic(), self._rising_until)
            self.expect_rise()
            self.seconds_for_slow_rises -= self._rising_until - before

    def pause(self) -> float:
        """The seconds until the next sample."""
        now, pace = monotonic(), self._pace
        cpu = min(self._cpu_seconds)  # since a sample can be slow by chance
        if now < self._rising_until:
            least = pace.rising_sample_seconds
            seconds = (cpu + self._HAND_OVER_SECONDS) / self._SHARE_IN_A_RISE
        else:
            is_forced = sum(self._were_late) >= 3
            hand_over = self._FORCED_HAND_OVER_SECONDS if is_forced else self._HAND_OVER_SECONDS
            least, seconds = pace.sample_seconds, (cpu + hand_over) / pace.sampling_share
        self._due_at = now + max(least, seconds)
        return max(least, seconds)
