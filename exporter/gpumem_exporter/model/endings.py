"""How a process ended, as far as its parent or its container's runtime says."""

import signal
from typing import NamedTuple

# A status is an exit code, or minus a signal's number. Shells and runtimes add 128 to the number.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
ENDED_BY_SOMEBODY = (*KILLED, *_TERMINATED, -signal.SIGINT, 128 + signal.SIGINT)


class Ending(NamedTuple):
    status: int
    is_oom_killed: bool = False  # the kernel killed it, or earlier some process in its container
    was_told_to_stop: bool = False  # its pod was being deleted

    @property
    def is_clean(self) -> bool:
        """It succeeded, or ended because it was asked to."""
        was_asked = self.was_told_to_stop or self.status in _TERMINATED
        return self.status == 0 or (was_asked and not self.is_oom_killed)
