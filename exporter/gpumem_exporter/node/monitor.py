"""Hands out fresh snapshots to many threads, one read at a time, and logs what changed."""

import logging
import threading
import time
from contextlib import suppress

from gpumem_exporter.analysis.process_limit import limit_processes
from gpumem_exporter.model.readings import StillReadingError
from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.model.text import printable
from gpumem_exporter.sources.nvml.client import ANSWER_SECONDS, OLDEST_READING_SECONDS, TIMEOUT

from .privacy import for_the_open_port
from .tracker import Tracker

log = logging.getLogger(__name__)

_UNSCRAPED_SECONDS = 20.0  # children and history are noted even when nobody scrapes
_DRIVER_DOWN_SECONDS = 2.0
_BLIND = (
    "GPU memory is in use by processes that can't be seen from here. Run in the host's PID "
    "namespace (hostPID: true, or --pid=host), with a /proc that shows all users."
)


class Monitor:
    """Shares one tracker between threads. Hold `lock` to use the tracker directly."""

    def __init__(self, tracker: Tracker, limit: int, speed: float = 1) -> None:
        self._tracker, self._limit, self._speed = tracker, limit, speed
        self.past = tracker.leaks.past
        self.lock = threading.Lock()
        self._latest: Snapshot | None = None
        self._taken_at = self._finished_at = float("-inf")
        self._tracking_seconds = 0.0  # what the last snapshot took beside the driver's time
        self._problems: dict[str, str] = {}

    def snapshot(self, within: float = ANSWER_SECONDS) -> Snapshot:
        """Return a new snapshot if the driver answers in time, or else the latest with its age."""
        asked_at = time.monotonic()
        # With less than half the time left, a sound driver could be taken for a hung one.
        if self.lock.acquire(timeout=within / 2 if self._latest else within):
            try:
                # A read that ended while we waited for the lock is as fresh as one of our own.
                if self._finished_at < asked_at:
                    left = asked_at + within - time.monotonic()
                    self._read(max(left / 2, left - self._tracking_seconds))
            finally:
                self.lock.release()
        return self._aged(asked_at)

    def _read(self, wait_seconds: float) -> None:
        with suppress(StillReadingError):
            snapshot = self._tracker.snapshot(wait_seconds)._replace(speed=self._speed)
            snapshot = limit_processes(snapshot, self._limit)
            self._latest = for_the_open_port(snapshot)
            self._taken_at = time.monotonic()
            self._tracking_seconds = sum(
                source.seconds for source in snapshot.sources if source.name == "proc"
            )
            self._log_changes(snapshot)
        self._finished_at = time.monotonic()

    def _aged(self, asked_at: float) -> Snapshot:
        latest, taken_at = self._latest, self._taken_at
        if latest and (taken_at >= asked_at or latest.reading_age_seconds is None):
            return latest
        age = time.monotonic() - taken_at + ((latest and latest.reading_age_seconds) or 0)
        if latest and age < OLDEST_READING_SECONDS:
            return latest._replace(reading_age_seconds=age)
        unread = Snapshot(bool(latest and latest.simulated), TIMEOUT, "", (), {}, time=time.time())
        if not latest:
            return unread
        return unread._replace(
            location=latest.location,
            speed=latest.speed,
            deaths=latest.deaths,
            leaks=latest.leaks,
            faults=latest.faults,
            accounts=latest.accounts,
        )

    def latest(self) -> Snapshot | None:
        """Return the last snapshot that was taken, without waiting or taking another."""
        return self._latest

    def is_ready(self) -> bool:
        return self._latest is not None

    def failure_reason(self) -> str:
        latest = self._latest
        return latest.failure.reason if latest and latest.failure else ""

    def keep_up(self) -> float:
        """Take a snapshot if none was asked for lately. Returns the seconds until one is due."""
        if self._seconds_left() <= 0:
            try:
                self.snapshot()
            except Exception:  # as when memory or files run out; the next one may succeed
                log.exception("taking a snapshot failed")
                return _DRIVER_DOWN_SECONDS
        return max(0, self._seconds_left())

    def _seconds_left(self) -> float:
        down = self._latest and self._latest.failure
        period = _DRIVER_DOWN_SECONDS if down else _UNSCRAPED_SECONDS
        return self._finished_at + period / self._speed - time.monotonic()

    def _log_changes(self, snapshot: Snapshot) -> None:
        problems = {source.name: source.problem for source in snapshot.sources if source.problem}
        if any(device.blind for device in snapshot.devices):
            problems["visibility"] = _BLIND
        if snapshot.omitted:
            problems["limit"] = f'past {self._limit} processes, the rest is summed as pid="other"'
        for name, problem in problems.items():
            if self._problems.get(name) != problem:
                log.warning("%s", printable(problem))
        for name in self._problems.keys() - problems.keys():
            log.info("%s: the problem has cleared", name)
        self._problems = problems
