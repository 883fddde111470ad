"""Runs calls that can block for ever, such as a read of a stuck process's /proc files."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import psutil

from gpumem_exporter.plumbing.threads import try_start_thread

T = TypeVar("T")

_NEXT_STALL_SECONDS = 0.05
_MAX_STALLS_PER_CALL = 6


class _Pass(Generic[T]):
    """One thread's pass over a queue of keys. It is abandoned if a read blocks."""

    def __init__(self, read: Callable[[int], T], todo: deque[int], results: dict[int, T]) -> None:
        self._read, self._todo, self._results = read, todo, results
        self.current = todo[0]
        self._abandoned = False

    def run(self) -> None:
        while not self._abandoned:
            try:
                self.current = key = self._todo.popleft()
            except IndexError:
                return
            try:
                self._results[key] = self._read(key)
            except (OSError, psutil.Error):
                continue  # unknown, like a key that blocks

    def finishes(self, thread: threading.Thread, timeout: float) -> bool:
        """Wait for the thread. Abandon it and return False if one read takes over `timeout`."""
        while thread.is_alive() and not self._abandoned:
            before = self.current
            thread.join(timeout)
            self._abandoned = thread.is_alive() and self.current == before
        return not self._abandoned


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
        for stalls in range(_MAX_STALLS_PER_CALL):
            if not todo or len(self._stuck) >= self._max_stuck:
                break
            attempt = _Pass(self._read, todo, results)
            if not (thread := try_start_thread("read", attempt.run)):
                # Reads rarely block, so read on this thread, unless some are blocked right now.
                if not self._stuck:
                    attempt.run()
                break
            if not attempt.finishes(thread, _NEXT_STALL_SECONDS if stalls else self._timeout):
                self._stuck[thread] = attempt
        return results.copy()  # an abandoned pass may still add to the original
