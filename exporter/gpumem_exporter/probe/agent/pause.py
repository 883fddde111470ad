"""Stops the program's other threads for the length of one walk.

A walk holds references to the program's objects. If the program ran meanwhile, its tensors would
outlive their `del`, and their finalizers would run on the walk's thread. So the walk keeps the GIL
from start to end, by raising the interval after which another thread may ask for it.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, compress
from operator import itemgetter
from time import monotonic, sleep
from typing import Any

from .interpreter import results_of

_SWITCH_SECONDS = 0.25
_release_gil_briefly = ctypes.CDLL(None).getpid
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_CLEAR_SET = ctypes.cast(ctypes.pythonapi.PySet_Clear, ctypes.c_void_p)
_get_usage = ctypes.PyDLL(None).getrusage  # which keeps the GIL
_RUSAGE_THREAD, _CONTEXT_SWITCHES = 1, itemgetter(16, 17)
_for_main_thread: set[Iterator[Any]] = set()


def can_pause() -> bool:
    """A free-threaded Python has no GIL to keep."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


@contextmanager
def collection_disabled() -> Iterator[None]:
    """For threads other than the probe's own, on which a collection would destroy the evidence."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pause:
    """A context in which no other thread runs Python code."""

    def __enter__(self) -> Pause:
        _for_main_thread.clear()  # if the main thread has been blocked since the last pause
        self._interval = sys.getswitchinterval()
        # A thread that already waits for the GIL has the old interval. Each release wakes it to
        # read the new one. The first gives the program a turn, so that it seldom takes the second.
        lengthen = results_of(sys.setswitchinterval, _SWITCH_SECONDS)
        deque(chain(results_of(sleep, 1e-4), lengthen, results_of(_release_gil_briefly)), 0)
        self.began = monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = monotonic() - self.began
        if sys.getswitchinterval() == _SWITCH_SECONDS:
            sys.setswitchinterval(self._interval + 1e-7)  # it is rounded down to microseconds

    def is_overdue(self) -> bool:
        """Whether other threads may have run, because the kernel gave this one no CPU."""
        return monotonic() - self.began > 0.9 * _SWITCH_SECONDS


class OvertakenError(Exception):
    """Another thread may have run since the turn began."""


class Turn:
    """A stretch in which this thread has kept the GIL, for reads that are safe only in one.

    A pause is not certain: a thread that was waiting already can still ask for the GIL. But this
    thread can't lose the GIL and get it back without the kernel counting a context switch.
    """

    def __init__(self) -> None:
        self._usage = (ctypes.c_long * 18)()  # struct rusage
        self.begin()

    def _switches(self) -> Iterator[Any]:
        filled = results_of(_get_usage, _RUSAGE_THREAD, self._usage)
        return map(itemgetter(1), zip(filled, map(_CONTEXT_SWITCHES, [self._usage])))

    def begin(self) -> None:
        self._at_start = next(self._switches())

    def read(self, getter: Callable[[Any], Any], value: Any) -> Any:
        """Calls a built-in getter, in one chain with the test that the turn still lasts."""
        for result in map(getter, compress([value], map(self._at_start.__eq__, self._switches()))):
            return result
        raise OvertakenError


def let_go(objects: list[Any]) -> None:
    """Empties the list. Objects that only the list still holds are freed on the main thread."""
    objects.append(object())
    counts = list(map(sys.getrefcount, objects))
    objects.pop()
    if abandoned := list(compress(objects, map(counts[-1].__eq__, counts))):
        _for_main_thread.add(iter(abandoned))
        objects.clear()
        del abandoned
        _add_pending_call(_CLEAR_SET, id(_for_main_thread))
    objects.clear()
