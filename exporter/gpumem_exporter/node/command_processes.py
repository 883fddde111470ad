"""Finds out for `run` which processes belong to the command, and why one has no probe."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from gpumem_exporter.analysis.account.history import MissingProbe
from gpumem_exporter.probe.install import ERRORS_VARIABLE, STARTUP_FOLDER, is_off

# Holds our PID in the command's environment. It identifies a worker that left its parent before
# we had seen it.
RUN_VARIABLE = "GPUMEM_RUN"

_PYTHON = re.compile(r"(?:platform-)?(?:python|pypy)(?:(\d)\.(\d+))?[\w.]*(?: \(deleted\))?")
_MAX_ERROR_BYTES, _MAX_REASON_LENGTH = 2**20, 300
_OLDEST_PROBED_PYTHON = (3, 9)
_FLAG_EFFECTS = {"I": "ignores PYTHONPATH", "E": "ignores PYTHONPATH", "S": "skips sitecustomize"}


class ProcessTree:
    """The command's process and its descendants."""

    def __init__(self, root: int) -> None:
        self.members: dict[int, psutil.Process] = {root: psutil.Process(root)}
        self._seen = {root}
        self._environment_checked: set[int] = set()

    def update(self, on_gpus: Iterable[int]) -> list[int]:
        """Add the new members. Remove those that have exited, and return their PIDs."""
        pids = set(psutil.pids())
        parents = {}
        for pid in pids - self._seen:
            with suppress(psutil.Error):
                parents[pid] = psutil.Process(pid).ppid()
        while children := [pid for pid, parent in parents.items() if parent in self.members]:
            for pid in children:
                del parents[pid]
                with suppress(psutil.Error):
                    self.members[pid] = psutil.Process(pid)
        self._seen = pids
        self._environment_checked &= pids
        for pid in pids.intersection(on_gpus) - self.members.keys() - self._environment_checked:
            self._environment_checked.add(pid)
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).environ().get(RUN_VARIABLE) == str(os.getpid()):
                    self.members[pid] = process
        ended = [pid for pid in self.members if pid not in pids]
        for pid in ended:
            del self.members[pid]
        return ended

    def is_alive(self, pid: int) -> bool:
        with suppress(psutil.Error):
            process = self.members[pid]
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return False

    def parent(self, pid: int) -> int | None:
        with suppress(psutil.Error):
            return self.members[pid].ppid()
        return None

    def command(self, pid: int) -> str:
        """Return a member's command line, or "" if it has just exited."""
        with suppress(psutil.Error):
            program, *arguments = self.members[pid].cmdline() or [""]
            words = " ".join([os.path.basename(program), *arguments])
            return os.fsencode(words[:200]).decode(errors="replace")
        return ""


def neighbour_name(pid: int) -> str:
    """Return a process's user and name. Its command line may hold secrets, so it is left out."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return f"{process.username()}'s {os.fsencode(process.name()).decode(errors='replace')}"
    return "another process"


@contextmanager
def collecting_probe_errors(errors: dict[int, str]) -> Iterator[dict[str, str]]:
    """Yield the variables that tell probes where to report a failure. Fill `errors` on leaving.

    A probe that fails appends a line "PID reason" to a temporary file.
    """
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(
                tempfile.NamedTemporaryFile(prefix="gpumem-run-", delete=False)
            )
        except OSError:  # no writable folder: diagnose_missing_probe still notices the failure
            yield {}
            return
        try:
            yield {ERRORS_VARIABLE: file.name}
        finally:
            with suppress(OSError):  # the command may have emptied the folder
                os.unlink(file.name)
        text = file.read(_MAX_ERROR_BYTES).decode(errors="replace")
    for pid, reason in re.findall(r"^([0-9]{1,9}) (.+)", text, re.MULTILINE):
        errors[int(pid)] = reason[:_MAX_REASON_LENGTH].removesuffix(".")


def diagnose_missing_probe(pid: int) -> MissingProbe | None:
    """Say why a process has no probe record. Return None if it has just exited."""
    try:
        process = psutil.Process(pid)
        program, words, environment = process.exe(), process.cmdline(), process.environ()
        if not (program and words):
            return None
        python = _PYTHON.fullmatch(os.path.basename(program))
        if not python:
            return MissingProbe("it is not a Python program", expected=True)
        if is_off(environment):
            return MissingProbe("GPUMEM_PROBE turns it off", expected=True)
        uses_cuda = b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except (psutil.AccessDenied, PermissionError):
        return MissingProbe("`run` may not read its /proc folder, as under sudo")
    except (psutil.Error, OSError):
        return None
    if python[1] and (int(python[1]), int(python[2])) < _OLDEST_PROBED_PYTHON:
        reason = f"it runs Python {python[1]}.{python[2]}, and the probe needs 3.9 or later"
    elif flag := next((flag for flag in _python_flags(words[1:]) if flag in _FLAG_EFFECTS), None):
        reason = f"python -{flag} {_FLAG_EFFECTS[flag]}"
    elif str(STARTUP_FOLDER) not in environment.get("PYTHONPATH", "").split(os.pathsep):
        reason = "its PYTHONPATH was replaced; add to that variable instead"
    else:
        reason = "the probe did not start, perhaps because another sitecustomize comes first"
    return MissingProbe(reason, uses_cuda=uses_cuda)


def _python_flags(arguments: Sequence[str]) -> str:
    """Return the letters of the interpreter's own flags, which end where the program is named."""
    flags, words = "", iter(arguments)
    for word in words:
        if not (match := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        letters, takes_value, value = match.groups()
        flags += letters
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, None)
    return flags
