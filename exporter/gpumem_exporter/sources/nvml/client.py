"""The exporter's side of the NVML worker: starts it, asks it for readings, and replaces it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from gpumem_exporter.config import DriverConfig
from gpumem_exporter.model.hardware import Failure, Xid
from gpumem_exporter.model.readings import MAX_SAMPLES, DeviceReading, Reading, StillReadingError

from .channel import Channel

ANSWER_SECONDS = 4.0
OLDEST_READING_SECONDS = 60
_OVERDUE_ANSWER_SECONDS = 0.1
_HUNG_SECONDS = 10
# A slow driver counts as hung once it takes this many times as long as for its last reading.
_SLOWER_FACTOR = 2
_NEVER_HUNG_SECONDS = 1  # a busy node can keep the worker waiting this long
_MAX_UNKILLABLE = 2  # no new worker is started while this many are stuck in the kernel
_MAX_RETRY_SECONDS = 15.0
_WORKER_PROGRAM = "from gpumem_exporter.sources.nvml.worker import main; main({}, {})"

TIMEOUT = Failure(
    "timeout", "the driver does not answer. Look for Xid errors in `dmesg` on the node."
)
_RELEASED = Failure("released", "an operator made the exporter let go of it (SIGUSR2 resumes).")


def merge_readings(newer: Reading, older: Reading, seconds_apart: float) -> Reading:
    """Return the newer reading, with the activity and samples of an older one that nobody took."""
    earlier = {device.card: device for device in older.devices}
    devices = (
        _merge_devices(device, earlier[device.card], seconds_apart)
        if device.card in earlier
        else device
        for device in newer.devices
    )
    return newer._replace(devices=tuple(devices))


def _merge_devices(new: DeviceReading, old: DeviceReading, seconds_apart: float) -> DeviceReading:
    samples = [
        sample._replace(seconds_ago=sample.seconds_ago + seconds_apart) for sample in old.samples
    ]
    activity = None
    if new.activity is not None and old.activity is not None:
        activity = {
            pid: new.activity.get(pid, 0) + old.activity.get(pid, 0)
            for pid in new.activity | old.activity
        }
    return new._replace(activity=activity, samples=(*samples, *new.samples)[-MAX_SAMPLES:])


class _Worker:
    """One worker process, and the state of the request that it is working on."""

    def __init__(self, activity_interval: float, newcomer_signal: int) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            # -P keeps the working directory, which may be a user's, off the import path, and -S
            # leaves out the start-up hooks that cost megabytes in a machine-learning environment.
            # The worker gets none of our pipes, so a stuck one can't keep our caller waiting.
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-PSc",
                    _WORKER_PROGRAM.format(activity_interval, newcomer_signal),
                ],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        self.asked_at: float | None = None  # None unless an answer is due
        self.answered_at: float | None = None
        self.last_took = 0.0
        self.unused: Reading | None = None  # received, and not yet returned to a caller

    def ask(self) -> None:
        self.asked_at = time.monotonic()
        with contextlib.suppress(ConnectionError):  # a dead worker may have sent why it died
            self.channel.send(None)

    def seconds_unanswered(self) -> float:
        return 0 if self.asked_at is None else time.monotonic() - self.asked_at

    def seconds_since_answer(self) -> float:
        return float("inf") if self.answered_at is None else time.monotonic() - self.answered_at

    def is_just_slow(self) -> bool:
        """Return whether the wait is still in line with how long the last reading took."""
        return (
            self.seconds_unanswered() < max(_SLOWER_FACTOR * self.last_took, _NEVER_HUNG_SECONDS)
            and self.seconds_since_answer() < OLDEST_READING_SECONDS
        )

    def stop(self, patience: float) -> None:
        """End the worker. It may first shut NVML down, as killing a client can upset the driver."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()


class WorkerDriver:
    """The real driver. No call waits longer than its time limit, whatever NVML does."""

    def __init__(self, config: DriverConfig, answer_seconds: float = ANSWER_SECONDS) -> None:
        self.answer_seconds = answer_seconds
        self.newcomer_signal = 0  # the worker sends it to us when a GPU has a new process
        self._config = config
        self._worker: _Worker | None = None
        self._dying: list[subprocess.Popen[bytes]] = []
        self._xids: list[Xid] = []
        self._failure = TIMEOUT
        self._retry_at = 0.0
        self._retry_seconds = 1.0

    def read(self) -> Reading | Failure:
        """Return a reading that was taken after this call began."""
        return self._read(self.answer_seconds, accept_earlier=False)

    def read_within(self, seconds: float) -> Reading | Failure:
        """Return a new reading or, from a slow driver, one finished since the last call.

        Raises StillReadingError if there is neither, so that no reading is returned twice.
        """
        return self._read(seconds, accept_earlier=True)

    def _read(self, seconds: float, accept_earlier: bool) -> Reading | Failure:
        self._dying = [process for process in self._dying if process.poll() is None]
        if not self._worker:
            if time.monotonic() < self._retry_at or len(self._dying) >= _MAX_UNKILLABLE:
                return self._failure
            try:
                self._worker = _Worker(self._config.activity_interval_seconds, self.newcomer_signal)
            except OSError as error:
                return self._fail(Failure("error", f"can't start the driver worker: {error}"))
        worker = self._worker
        try:
            failure = self._collect(worker, seconds, accept_earlier)
        except TimeoutError:
            if not (accept_earlier and worker.is_just_slow()):
                return self._overdue(worker)
            failure = None
        except ConnectionError:
            return self._crashed(worker)
        if failure:
            # A worker keeps a wrong library once loaded, so any failure replaces the worker.
            return self._fail(failure)
        self._retry_seconds = 1.0
        reading, worker.unused = worker.unused, None
        if not reading:
            raise StillReadingError
        return reading._replace(age_seconds=worker.seconds_since_answer())

    def take_xids(self) -> list[Xid]:
        xids, self._xids = self._xids, []
        return xids

    def release(self) -> None:
        """Close every handle on the driver, for a GPU reset."""
        self.close()
        self._failure = _RELEASED
        self._retry_at = time.monotonic() + self._config.release_seconds

    def resume(self) -> None:
        self._retry_at = 0.0

    def close(self, patience: float = 1.0) -> None:
        if self._worker:
            self._worker.stop(patience)
            self._dying.append(self._worker.process)
            self._worker = None

    def _collect(self, worker: _Worker, seconds: float, accept_earlier: bool) -> Failure | None:
        """Put the newest reading in `worker.unused`. Raises TimeoutError if no new one came."""
        began = time.monotonic()
        if worker.asked_at is not None:
            # An earlier request is unanswered. Wait for it only briefly if the driver seems hung.
            expected = accept_earlier and worker.is_just_slow()
            patience = seconds if expected else _OVERDUE_ANSWER_SECONDS
            if failure := self._receive(worker, began + patience):
                return failure
            if expected and (worker.answered_at or 0) > began:
                return None  # the answer is newer than this call, so there is no need to ask again
        worker.ask()
        return self._receive(worker, began + seconds)

    def _receive(self, worker: _Worker, deadline: float) -> Failure | None:
        while isinstance(message := worker.channel.receive(deadline - time.monotonic()), Xid):
            self._xids.append(message)
        if isinstance(message, Failure):
            return message
        assert isinstance(message, tuple)
        reading, began, taken_at = message
        if worker.unused:
            reading = merge_readings(reading, worker.unused, taken_at - (worker.answered_at or 0))
        worker.last_took = taken_at - began
        worker.unused, worker.asked_at, worker.answered_at = reading, None, taken_at
        return None

    def _overdue(self, worker: _Worker) -> Failure:
        limit = max(_HUNG_SECONDS, _SLOWER_FACTOR * worker.last_took)
        if worker.answered_at is None:
            limit = self._config.start_timeout_seconds
        if worker.seconds_unanswered() > limit:
            self.close(patience=0)
        self._failure = TIMEOUT
        return TIMEOUT

    def _crashed(self, worker: _Worker) -> Failure:
        self.close(patience=0.2)
        code = worker.process.poll() or 0
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return self._fail(
            Failure("crashed", f"the NVML worker died ({how}). Check `dmesg` on the node.")
        )

    def _fail(self, failure: Failure) -> Failure:
        self.close(patience=0.2)
        self._failure = failure
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
        return failure
