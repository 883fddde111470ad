"""Detects a holder that grew in several steps and then levelled off, by following its new highs."""

import msgspec

# In the history's steps, which on a node are minutes.
LOADING_STEPS = 16  # memory taken this early is start-up, and is ignored
_FLAT_STEPS = 30
_REMEMBERED_STEPS = 1440
# As shares of the holder's highest level.
_LEAST_GROWTH = 0.03  # not counting the largest single rise
_STILL_FLAT = 0.01
_STILL_HELD = 0.9


class Plateau(msgspec.Struct):
    """A holder's highs. State files store these fields in this order."""

    gain: float = 0  # the sum of its rises
    high: float = 0
    kept: float = 0  # its latest level
    largest_rise: float = 0
    rose_at: float = 0  # the step of its last notable rise
    rose_to: float = 0

    def add(self, step: int, kept: float) -> None:
        """Add a sample. `kept` is the median of the bytes held in the last few steps."""
        self.kept = kept
        if step <= LOADING_STEPS or not 0 <= step - self.rose_at <= _REMEMBERED_STEPS:
            self.high = self.rose_to = kept
            self.gain, self.largest_rise, self.rose_at = 0, 0, step
        elif (rise := kept - self.high) > 0:
            self.high, self.gain = kept, self.gain + rise
            self.largest_rise = max(self.largest_rise, rise)
            if kept > self.rose_to * (1 + _STILL_FLAT):
                self.rose_at, self.rose_to = step, kept

    def is_reached(self, step: int, least_bytes: float) -> bool:
        return (
            (growth := self.gain - self.largest_rise) > least_bytes
            and growth > _LEAST_GROWTH * self.high
            and step - self.rose_at >= _FLAT_STEPS
            and self.kept >= _STILL_HELD * self.high
        )
