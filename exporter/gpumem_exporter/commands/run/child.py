"""Runs the command so that its terminal, signals and status are as they would be without `run`.

The command stays in our process group. A signal to the group, such as Ctrl-C, therefore reaches it
directly, and only a signal to `run` alone has to be passed on.
"""

import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP}
_PASSED_ON = {
    *_STOPS,
    *_FROM_KEYBOARD,
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    *(signal.SIGCONT, signal.SIGWINCH, signal.SIGABRT, signal.SIGURG),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1
_BROADCAST_SECONDS = 0.05  # Slurm and systemd signal a job's processes one after another
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
# Programs whose children inherit the signals that they ignore. Others, such as Python, sshd and
# tmux, ignore SIGPIPE for their own sake and restore it in their children.
_PASS_ON_IGNORED = {
    "sh",
    "ash",
    "bash",
    "dash",
    "ksh",
    "zsh",
    "busybox",
    "flock",
    "time",
    "timeout",
}


def _signals_in_status(pid: int, field: str) -> set[int] | None:
    """Return a set of signals from /proc/PID/status, or None if the kernel does not give it."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        if match := re.search(rf"^{field}:\s*(\w+)", status, re.MULTILINE):
            return {number for number in range(1, 65) if int(match[1], 16) >> (number - 1) & 1}
    return None


def _ignored_by_caller() -> set[int]:
    """Return the signals that our parent had us ignore.

    Python ignores SIGPIPE and SIGXFSZ before any of our code runs, and does not keep their earlier
    settings. The parent's own settings are the only evidence left.
    """
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        return {signal.SIGPIPE}  # a service's default, IgnoreSIGPIPE=yes
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if os.path.basename(parent.exe()) in _PASS_ON_IGNORED:
            return _signals_in_status(parent.pid, "SigIgn") or set()
    return set()


class _Witness:
    """An idle process in our group. A signal that it too has received was sent to all of us.

    It is `cat`, so that it can't be hit by a `pkill` that means us or the command. It inherits our
    blocked signals, which therefore stay pending, where /proc shows them.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._received: set[int] = set()
        self._replace()

    def received(self, number: int) -> bool | None:
        """Return whether it got this signal since the last call for it, or None if unknown."""
        pending = _signals_in_status(self._process.pid, "ShdPnd") if self._process else None
        if pending is None:
            return None
        if pending:
            self._received |= pending
            self._replace()
        found = number in self._received
        self._received.discard(number)
        return found

    def _replace(self) -> None:
        old, self._process = self._process, None
        with suppress(OSError):  # an image with no `cat`
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
            )
        self._end(old)

    def close(self) -> None:
        self._end(self._process)

    @staticmethod
    def _end(process: subprocess.Popen[bytes] | None) -> None:
        if process:
            with process:
                process.kill()


class Child:
    """The running command. Create it before any thread, so that threads inherit its signal mask."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises OSError if the command can't be started."""
        prctl = ctypes.CDLL(None).prctl
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, no status is kept
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        not_ignored = _IGNORED_BY_PYTHON - _ignored_by_caller()

        def restore_signals() -> None:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # the one signal that we can't pass on
            signal.signal(signal.SIGCHLD, on_child)
            for number in not_ignored:
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def start(*words: str) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                words,
                env=environment,
                close_fds=False,
                preexec_fn=restore_signals,
                restore_signals=False,
            )

        try:
            self._process = start(*command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell would run too.
            self._process = start("/bin/sh", shutil.which(command[0]) or command[0], *command[1:])
        self.pid = self._process.pid
        self._witness = _Witness()

    def wait(self) -> int:
        """Pass signals on until the command ends. Return its status, or minus its fatal signal."""
        asked_to_stop = False
        while True:
            received = signal.sigwaitinfo(_AWAITED)
            if received.si_signo != signal.SIGCHLD:
                self._pass_on(received)
                asked_to_stop = asked_to_stop or received.si_signo in _STOPS
            events = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            event = os.waitid(os.P_PID, self.pid, events)
            if event and event.si_code != os.CLD_STOPPED:
                self._witness.close()
                return self._process.wait()
            # Stop along with the command, but only if the stop signal came to us too. Whoever stops
            # the command alone will continue only the command.
            if event and asked_to_stop:
                asked_to_stop = False
                _raise(event.si_status)

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number, from_kernel = received.si_signo, received.si_code == _SI_KERNEL
        if not from_kernel:
            time.sleep(_BROADCAST_SECONDS)
        to_group = self._witness.received(number)
        # A pending stop and SIGCONT cancel each other, so the witness can miss one.
        to_group = to_group or (from_kernel and number in _FROM_KEYBOARD | _STOPS)
        with suppress(OSError):  # it has just ended, or is `sudo`
            if not to_group or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)


def end_like(status: int) -> int:
    """Die of the signal that killed the command, so that our caller sees it, or return a status."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        _raise(-status)
    return status if status >= 0 else 128 - status  # no signal kills a container's first process


def _raise(number: int) -> None:
    if number not in (signal.SIGKILL, signal.SIGSTOP):
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
