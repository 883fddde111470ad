"""Runs calls that can block for ever, such as a read of a stuck process's /proc files."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import psutil

from gpumem_exporter.plumbing.threads import try_start_thread

T = TypeVar("T")

_NEXT_STALL_SECONDS = 0.05
_MAX_STALLS_PER_CALL = 6
_MAX_STARVED_SECONDS = 3  # for which one call waits on reads that get no processor


class _Pass(Generic[T]):
    """One thread's pass over a queue of keys. It is abandoned if a read blocks."""

    def __init__(self, read: Callable[[int], T], todo: deque[int], results: dict[int, T]) -> None:
        self._read, self._todo, self._results = read, todo, results
        self.current = todo[0]
        self._cpu_before_read = 0.0
        self._abandoned = False

    def run(self) -> None:
        while not self._abandoned:
            try:
                self.current = key = self._todo.popleft()
            except IndexError:
                return
            self._cpu_before_read = time.thread_time()
            try:
                self._results[key] = self._read(key)
            except (OSError, psutil.Error):
                continue  # unknown, like a key that blocks

    def finishes(self, thread: threading.Thread, timeout: float, deadline: float) -> bool:
        """Wait for the thread. Abandon it and return False if one read takes over `timeout`.

        A read that only waits for a processor has until `deadline`: a busy node is not stuck.
        """
        while thread.is_alive() and not self._abandoned:
            before = self.current
            thread.join(timeout)
            if thread.is_alive() and time.monotonic() < deadline and self._starves(thread, timeout):
                continue
            self._abandoned = thread.is_alive() and self.current == before
        return not self._abandoned

    def _starves(self, thread: threading.Thread, timeout: float) -> bool:
        """Return whether the thread could run, and its read has had little CPU time."""
        try:
            task = psutil.Process(thread.native_id)
            cpu = sum(it.user_time + it.system_time for it in task.threads() if it.id == task.pid)
            is_runnable = task.status() == psutil.STATUS_RUNNING
        except (OSError, psutil.Error):
            return False
        return is_runnable and cpu - self._cpu_before_read < timeout / 2


class TimeLimitedReader(Generic[T]):
    """Calls `read` for many keys, such as PIDs, and gives up on a call that blocks.

    A blocked call keeps one thread, and its key is skipped until the call returns.
    """

    def __init__(
        self, read: Callable[[int], T], timeout: float = 0.2, max_stuck: int = 128
    ) -> None:
        self._read, self._timeout, self._max_stuck = read, timeout, max_stuck
        self._stuck: dict[threading.Thread, _Pass[T]] = {}

    def stuck(self) -> set[int]:
        self._stuck = {thread: each for thread, each in self._stuck.items() if thread.is_alive()}
        return {each.current for each in self._stuck.values()}

    def __call__(self, keys: Iterable[int]) -> dict[int, T]:
        """Return the result for each key, leaving out those whose read blocks or fails."""
        stuck = self.stuck()
        todo = deque([key for key in keys if key not in stuck])
        results: dict[int, T] = {}
        deadline = time.monotonic() + _MAX_STARVED_SECONDS
        for stalls in range(_MAX_STALLS_PER_CALL):
            if not todo or len(self._stuck) >= self._max_stuck:
                break
            attempt = _Pass(self._read, todo, results)
            if not (thread := try_start_thread("read", attempt.run)):
                # Reads rarely block, so read on this thread, unless some are blocked right now.
                if not self._stuck:
                    attempt.run()
                break
            timeout = _NEXT_STALL_SECONDS if stalls else self._timeout
            if not attempt.finishes(thread, timeout, deadline):
                self._stuck[thread] = attempt
        return results.copy()  # an abandoned pass may still add to the original
