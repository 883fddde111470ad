"""Ties a child's life to ours, so that even SIGKILL leaves nothing running."""

import ctypes
import os
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def ending_with_us() -> Callable[[], None]:
    """Return a `preexec_fn` that has the kernel send the child SIGTERM when we end.

    Start the child from the main thread: the signal comes when the thread that started it ends.
    """
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))  # not SIGKILL: they have data to save
        if os.getppid() != parent:  # the parent died before prctl
            os._exit(1)

    return tie
