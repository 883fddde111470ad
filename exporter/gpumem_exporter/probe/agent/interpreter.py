"""Keeps the probe's work apart from the program's garbage collector, profiler and debugger.

Several functions here chain built-in iterators where a loop would read better. Such a chain runs
no bytecode, so Python neither switches threads, collects garbage nor calls a tracer inside it.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import add, attrgetter, methodcaller
from types import ModuleType
from typing import Any


def harmless(function: Callable[..., Any]) -> Callable[..., None]:
    """Wraps a callback that runs on a thread of the program, so that it raises nothing there."""

    def call(*arguments: Any) -> None:
        with suppress(Exception):
            function(*arguments)

    return call


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals, read so that a lazy module stays unloaded. Empty for anything else."""
    is_module = issubclass(type(module), ModuleType)
    return (vars(ModuleType)["__dict__"].__get__(module) or {}) if is_module else {}


def results_of(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """An iterator that calls the function once, when it is first asked for an item."""
    return starmap(function, [arguments])


def unobserved(function: Callable[[], None]) -> Callable[[], object]:
    """Wraps a function so that profilers and debuggers do not see it. That needs Python 3.11."""
    if sys.version_info < (3, 11):
        return function
    current = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    switch = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    suspend = switch(("PyThreadState_EnterTracing", ctypes.pythonapi))
    resume = switch(("PyThreadState_LeaveTracing", ctypes.pythonapi))
    threads = starmap(current, repeat(()))
    calls = zip(map(suspend, threads), starmap(function, repeat(())), map(resume, threads))
    return partial(next, calls)


def _top_frames(part: Callable[..., Iterable[Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(part, results_of(sys._current_frames)))


def running_functions() -> list[tuple[int, str]]:
    """Each thread's ID and innermost function.

    No frame is kept: its variables would be finalized on the thread that lets go of it last.
    """
    name = attrgetter("f_code.co_name")
    return list(zip(_top_frames(dict.keys), map(name, _top_frames(dict.values))))


def stack_of_thread(thread: int) -> list[tuple[str, int, str]]:
    """The file, line and function of another thread's frames, innermost first."""
    top = map(methodcaller("get", thread), results_of(sys._current_frames))
    frames = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    place = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
    return [(file, line or 0, name) for file, line, name in list(map(place, frames))]


class Collector:
    """Postpones automatic garbage collection while the probe's thread is awake.

    A collection runs finalizers on the thread that sets it off, and Tcl and SQLite objects can't
    be finalized on a foreign thread. The thresholds are raised, and gc.disable is left to the
    program. The program's calls to get and set them come here, so it sees only its own values.

    The objects that the probe keeps would bring the next collection forward, and so could hide a
    leak of garbage. The first threshold stays raised by their number until that collection.
    """

    _NEVER = (2**31 - 1,) * 3
    _MOST_UNCOUNTED = 50_000

    def __init__(self) -> None:
        self._get, self._set = gc.get_threshold, gc.set_threshold
        self._programs: list[tuple[int, ...]] = [self._get()]  # one item, which `resuming` reads
        self._raised_by = [(0, 0, 0)]  # likewise
        self._collections = 0

    def install(self) -> None:
        gc.get_threshold, gc.set_threshold = self._get_threshold, self._set_threshold  # type: ignore

    def postponing(self) -> Iterator[None]:
        return results_of(self._set, *self._NEVER)

    def resuming(self) -> Iterator[None]:
        return starmap(self._set, map(map, repeat(add), self._programs, self._raised_by))

    @contextmanager
    def not_counting(self) -> Iterator[None]:
        """The objects that are made in this context do not count towards the next collection."""
        ours = 0 if self._has_collected() else self._raised_by[0][0]
        programs = gc.get_count()[0] - ours
        yield
        programs = 0 if self._has_collected() else programs
        ours = min(max(0, gc.get_count()[0] - programs), self._MOST_UNCOUNTED)
        is_automatic = 0 < self._programs[0][0] < self._NEVER[0] - self._MOST_UNCOUNTED
        self._raised_by[0] = (ours if is_automatic else 0, 0, 0)

    def _has_collected(self) -> bool:
        """Whether there has been a collection since the last call."""
        before = self._collections
        self._collections = sum(generation["collections"] for generation in gc.get_stats())
        return self._collections != before

    def _get_threshold(self) -> tuple[int, ...]:
        return self._programs[0]

    def _set_threshold(self, *values: int) -> None:
        valid = 1 <= len(values) <= 3 and all(type(v) is int and abs(v) < 2**31 for v in values)
        if not valid:
            self._set(*values)  # raises Python's own error
        self._raised_by[0] = (0, 0, 0)
        self._programs[0] = values + self._programs[0][len(values) :]
        if self._get()[0] != self._NEVER[0]:
            self._set(*self._programs[0])
            applied = self._get()  # some Pythons ignore the third value
            if applied[0] != self._NEVER[0]:
                self._programs[0] = applied


COLLECTOR = Collector()
