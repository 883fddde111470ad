"""The probe's thread, which takes no signal and never collects garbage."""

from __future__ import annotations

import ctypes
import os
import signal
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from time import monotonic, sleep

from .interpreter import COLLECTOR, harmless, results_of, unobserved

_PR_SET_NAME = 15


class ProbeThread:
    """Calls `step` until that returns None, and sleeps for the seconds that it returns otherwise.

    It bypasses `threading`, because a program may join every thread that it finds there.
    """

    def __init__(self, step: Callable[[], float | None], at_end: Callable[[], None]) -> None:
        self._step, self._at_end = step, at_end
        self._stopping, self._native_id = False, 0
        self._alarm = allocate_lock()
        self._alarm.acquire()
        self.ident = 0  # while it runs

    def start(self, delay: float) -> None:
        """Until the delay is over, the thread runs no Python code and makes no object."""
        asleep = results_of(self._alarm.acquire, True, delay)
        awake = results_of(unobserved(harmless(self.run)))
        life = chain(asleep, COLLECTOR.postponing(), awake, COLLECTOR.resuming())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it inherits this
            self.ident = start_new_thread(any, (filter(callable, life),))  # which exhausts it
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._alarm.release()

    def stop(self, timeout: float) -> bool:
        """Ends the thread, and returns whether it ended in time. If it did not, it carries on."""
        self._stopping = True
        self.wake()
        deadline = monotonic() + timeout
        while self.ident or os.path.exists(f"/proc/self/task/{self._native_id}"):
            if monotonic() > deadline:
                self._stopping = False
                return not self.ident
            sleep(0.0002)
        return True

    def run(self) -> None:
        """Makes the calling thread the probe's. Collection must be postponed already."""
        self.ident, self._native_id = get_ident(), get_native_id()
        try:
            if self._native_id != os.getpid():  # gevent's threads are all the main thread
                # The name tells the exporter not to count this thread's wake-ups as work.
                ctypes.CDLL(None).prctl(_PR_SET_NAME, b"gpumem-probe")
            while not self._stopping:
                with COLLECTOR.not_counting():
                    seconds = self._step()
                if seconds is None:
                    break
                asleep = results_of(self._alarm.acquire, True, seconds)
                deque(chain(COLLECTOR.resuming(), asleep, COLLECTOR.postponing()), 0)
        finally:
            self._at_end()
            self.ident = 0
