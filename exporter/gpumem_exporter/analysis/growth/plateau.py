"""Detects a holder that grew in several steps and then levelled off, by following its new highs."""

from collections.abc import Iterator
from itertools import islice

# In the history's steps, which on a node are minutes.
LOADING_STEPS = 16  # memory taken this early is start-up, and is ignored
_FLAT_STEPS = 30
_REMEMBERED_STEPS = 1440
# As shares of the holder's highest level.
_LEAST_GROWTH = 0.03  # not counting the largest single rise
_STILL_FLAT = 0.01
_STILL_HELD = 0.9


class Plateau:
    # State files store these values in this order.
    __slots__ = ("_gain", "_high", "_kept", "_largest_rise", "_rose_at", "_rose_to")

    def __init__(self) -> None:
        self._kept = self._high = self._gain = self._largest_rise = 0.0
        self._rose_at = self._rose_to = 0.0

    def add(self, step: int, kept: float) -> None:
        """Add a sample. `kept` is the median of the bytes held in the last few steps."""
        self._kept = kept
        if step <= LOADING_STEPS or not 0 <= step - self._rose_at <= _REMEMBERED_STEPS:
            self._high = self._rose_to = kept
            self._gain, self._largest_rise, self._rose_at = 0, 0, step
        elif (rise := kept - self._high) > 0:
            self._high, self._gain = kept, self._gain + rise
            self._largest_rise = max(self._largest_rise, rise)
            if kept > self._rose_to * (1 + _STILL_FLAT):
                self._rose_at, self._rose_to = step, kept

    def is_reached(self, step: int, least_bytes: float) -> bool:
        return (
            (growth := self._gain - self._largest_rise) > least_bytes
            and growth > _LEAST_GROWTH * self._high
            and step - self._rose_at >= _FLAT_STEPS
            and self._kept >= _STILL_HELD * self._high
        )

    def dump(self) -> Iterator[float]:
        return (getattr(self, name) for name in self.__slots__)

    def load(self, numbers: Iterator[float]) -> None:
        for name, number in zip(self.__slots__, islice(numbers, len(self.__slots__)), strict=True):
            setattr(self, name, number)
