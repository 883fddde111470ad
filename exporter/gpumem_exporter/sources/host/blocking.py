"""Runs calls that can block for ever, such as a read of a stuck process's /proc files."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import psutil

from gpumem_exporter.plumbing.threads import try_start_thread

T = TypeVar("T")

_NEXT_STALL_SECONDS = 0.05
_MAX_STALLS_PER_CALL = 6


class _Run(Generic[T]):
    """One thread's pass over a queue of keys. It is abandoned if a read blocks."""

    def __init__(self, read: Callable[[int], T], todo: deque[int], results: dict[int, T]) -> None:
        self._read, self._todo, self._results = read, todo, results
        self.current = todo[0]
        self.abandoned = False
        self._thread = try_start_thread("read", self.run)
        self.has_thread = self._thread is not None

    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def run(self) -> None:
        while not self.abandoned:
            try:
                self.current = key = self._todo.popleft()
            except IndexError:
                return
            try:
                self._results[key] = self._read(key)
            except (OSError, psutil.Error):
                continue  # unknown, like a key that blocks

    def finishes(self, timeout: float) -> bool:
        """Wait for the thread. Abandon it and return False if one read takes over `timeout`."""
        while self._thread and self._thread.is_alive():
            before = self.current
            self._thread.join(timeout)
            if self.is_alive() and self.current == before:
                self.abandoned = True
                return False
        return True


class TimeLimitedReader(Generic[T]):
    """Calls `read` for many keys, such as PIDs, and gives up on a call that blocks.

    A blocked call keeps one thread, and its key is skipped until the call returns.
    """

    def __init__(
        self, read: Callable[[int], T], timeout: float = 0.4, max_stuck: int = 128
    ) -> None:
        self._read, self._timeout, self._max_stuck = read, timeout, max_stuck
        self._runs: list[_Run[T]] = []

    def stuck(self) -> set[int]:
        self._runs = [run for run in self._runs if run.is_alive()]
        return {run.current for run in self._runs}

    def read(self, keys: Iterable[int]) -> dict[int, T]:
        """Return the result for each key, leaving out those whose read blocks or fails."""
        stuck = self.stuck()
        todo = deque(key for key in keys if key not in stuck)
        results: dict[int, T] = {}
        for stalls in range(_MAX_STALLS_PER_CALL):
            if not todo or len(self._runs) >= self._max_stuck:
                break
            run = _Run(self._read, todo, results)
            if not run.has_thread:
                # Reads rarely block, so read on this thread, unless some are blocked right now.
                if not self._runs:
                    run.run()
                break
            if not run.finishes(_NEXT_STALL_SECONDS if stalls else self._timeout):
                self._runs.append(run)
        return results.copy()  # an abandoned run may still add to the original
