"""Keeps the tracker's state in a file. Whatever goes wrong costs at most the history."""

import logging
import os
import threading
import time
from pathlib import Path

from gpumem_exporter.model.snapshot import SourceStatus, StateStatus
from gpumem_exporter.model.text import printable
from gpumem_exporter.plumbing.threads import start_thread

from .monitor import Monitor
from .state import UnusableStateError
from .tracker import Tracker

log = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20
_PATIENCE_SECONDS = 3  # for a disk that hangs, at the start and at the end


def default_path(port: int) -> Path:
    if folders := os.environ.get("STATE_DIRECTORY"):  # systemd's
        return Path(folders.partition(":")[0], "state.json")
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "gpumem-exporter", f"state-{port}.json")


class StateFile:
    """Loads and saves the state on a thread of its own, so that no disk can hold up a scrape."""

    def __init__(self, path: Path, tracker: Tracker, monitor: Monitor, every: float) -> None:
        self._path, self._tracker, self._monitor, self._every = path, tracker, monitor, every
        self._loaded, self._stopping = threading.Event(), threading.Event()

    def start(self) -> None:
        """Restore the tracker from the file, then save it periodically."""
        self._thread = start_thread("state", self._run)
        self._loaded.wait(_PATIENCE_SECONDS)

    def stop(self) -> None:
        """Save once more. Call it only after `start`."""
        self._stopping.set()
        self._thread.join(_PATIENCE_SECONDS)

    def _run(self) -> None:
        outcome = self._load()
        self._tracker.state = StateStatus(outcome, self._save())
        self._loaded.set()
        while True:
            last = self._stopping.wait(self._every)
            self._tracker.state = StateStatus(outcome, self._save())
            if last:
                return

    def _load(self) -> str:
        try:
            if not self._path.exists():
                return "missing"
            if not self._path.is_file() or self._path.stat().st_size > MAX_BYTES:
                raise UnusableStateError("foreign", "it is not a regular file of 64 MiB or less")
            text = self._path.read_bytes()
            with self._monitor.lock:
                count = self._tracker.restore(text)
        except OSError as error:
            problem = UnusableStateError("unreadable", str(error.strerror))
        except UnusableStateError as error:
            problem = error
        else:
            log.info("restored the history of %d holders from %s", count, self._path)
            return "restored"
        kept = self._set_aside() if problem.reason in ("foreign", "unreadable") else ""
        log.warning(printable(f"growth history starts afresh: {self._path}: {problem}{kept}"))
        return problem.reason

    def _set_aside(self) -> str:
        """Rename a file that may be someone else's, named by mistake. Return words for the log."""
        aside = self._path.with_name(f"{self._path.name}.{time.time():.0f}.kept")
        try:
            return f"; it is now {self._path.rename(aside)}" if self._path.is_file() else ""
        except OSError:  # then it can't be replaced either
            return ""

    def _save(self) -> SourceStatus:
        began, problem = time.monotonic(), ""
        with self._monitor.lock:
            text = self._tracker.save()
        try:
            _write_atomically(self._path, text)
        except OSError as error:
            problem = (
                f"can't write {self._path} ({error.strerror}), so a restart loses the growth "
                "history. Choose another --state.file."
            )
        return SourceStatus("state", time.monotonic() - began, problem)


def _write_atomically(path: Path, text: bytes) -> None:
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A fixed name leaves no litter after a kill. O_EXCL refuses a link that someone put there.
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text)
        draft.replace(path)  # no fsync, since a reboot makes the file useless anyway
    finally:
        draft.unlink(missing_ok=True)
