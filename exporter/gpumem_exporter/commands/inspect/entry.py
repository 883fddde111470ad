"""Starts a visit in a process, and ends it. docs/inspect.md says why each step is safe."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.probe.visit import mailbox
from gpumem_exporter.sources.probe.reader import RecordReader, open_if_memfd

from . import ptrace, trampoline
from .interpreter import Interpreter
from .safe_points import SafePoint, SafePointFinder
from .target import InspectedProcess

_POLL_SECONDS = 0.01
_SECONDS_FOR_EACH_PLACE = 0.1  # before a more disturbing place is tried as well
_LEAST_STOP_SECONDS = 1
_MOST_LETTER_SECONDS = 20  # that the process waits for the letter, in case we have died
_LEAVING_SECONDS = 5


@contextmanager
def visiting(
    target: InspectedProcess, interpreter: Interpreter, timeout: float
) -> Iterator[RecordReader]:
    """Yield the visit's record, once it has one. On leaving, wait for the visit to end."""
    deadline, letter = time.monotonic() + timeout, mailbox.letter()
    name = f"gpumem-inspect:{secrets.token_hex(8)}"
    _start_thread(
        target, interpreter, mailbox.knock(name, min(timeout, _MOST_LETTER_SECONDS)), deadline
    )
    file, link = _await_mailbox(target, f"/memfd:{name}", deadline)
    reader = RecordReader(file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the visit lasts as long as this lock
        os.pwrite(file, letter[1:], mailbox.LETTER_AT + 1)
        os.pwrite(file, letter[:1], mailbox.LETTER_AT)
        while True:
            is_open = _points_to(link, f"/memfd:{name}")  # before the reply, which comes first
            if reply := os.pread(file, 1200, mailbox.REPLY_AT).rstrip(b"\0"):
                reason = printable(reply.decode(errors="replace"))
                raise UsageError(f"PID {target.pid} can't be inspected: {reason}.")
            if (record := reader.read()) and (record.walks.count or record.notes):
                break
            if record and time.monotonic() > deadline:  # it samples, but has yet to walk
                break
            if not is_open and target.is_alive():
                raise _gave_up(target, "it closed the file through which it answers")
            _pause(target, deadline, "it was too busy to load the probe")
        yield reader
    finally:
        reader.close()
        deadline = time.monotonic() + _LEAVING_SECONDS
        while _points_to(link, f"/memfd:{name}") and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _start_thread(
    target: InspectedProcess, interpreter: Interpreter, script: bytes, deadline: float
) -> None:
    began = time.monotonic()
    while True:
        points = SafePointFinder(target, interpreter)
        worst = SafePoint.RESUMABLE_WAIT + (time.monotonic() - began) / _SECONDS_FOR_EACH_PLACE
        for place, thread in points.candidates():
            try:
                if place <= worst and _borrow(
                    target, interpreter, points, thread, script, deadline
                ):
                    return
            except TimeoutError:
                raise _gave_up(target, "it is frozen, or stuck in the kernel") from None
            except (ProcessLookupError, FileNotFoundError, ChildProcessError):
                continue  # the thread has ended
            except PermissionError:
                with suppress(OSError):  # a thread that is ending or traced refuses too
                    status = target.status(thread)
                    if status["State"][0] in "RS" and not int(status.get("TracerPid", 0)):
                        raise target.denied() from None
        target.check_running()
        _pause(target, deadline, "no thread came to a safe point, as if it is frozen or hung")


def _borrow(
    target: InspectedProcess,
    interpreter: Interpreter,
    points: SafePointFinder,
    thread: int,
    script: bytes,
    deadline: float,
) -> bool:
    """Send a thread through the trampoline, if it stops at a safe point."""
    with ptrace.stopped(thread, max(deadline, time.monotonic() + _LEAST_STOP_SECONDS)) as held:
        if not held:
            return False
        registers = points.hide_interruption(held.registers())
        held.set_registers(registers)
        if not (resumption := points.resumption(thread, registers)):
            return False
        if not (present := target.memory(interpreter.code_at, len(interpreter.code))):
            raise UsageError(f"PID {target.pid} has just started another program. Try again.")
        stack = trampoline.stack(resumption, script)
        top = (registers["rsp"] - trampoline.RED_ZONE_BYTES - len(stack)) % 2**64
        # Neither write touches memory that is in use. Only the last step changes what it does.
        if present != interpreter.code:
            held.write(interpreter.code_at, interpreter.code)
        held.write(top, stack)
        no_call = 2**64 - 1  # or the kernel would restart the system call in the trampoline
        held.set_registers(
            registers | {"rip": interpreter.code_at, "rsp": top, "orig_rax": no_call}
        )
        return True


def _await_mailbox(target: InspectedProcess, name: str, deadline: float) -> tuple[int, str]:
    """Return the mailbox, open for writing, and its link under /proc."""
    while True:
        links = [f"{target.folder}/fd/{each}" for each in os.listdir(f"{target.folder}/fd")]
        for link in (each for each in reversed(links) if _points_to(each, name)):
            with suppress(FileNotFoundError):
                if (file := open_if_memfd(link, name, mailbox.SIZE)) is not None:
                    try:
                        if _points_to(link, name):
                            return os.open(f"/proc/self/fd/{file}", os.O_RDWR), link
                    finally:
                        os.close(file)
        _pause(
            target,
            deadline,
            "its interpreter did not answer. Native code may be keeping the GIL, or it has no "
            "room for one more thread or file, or lacks ctypes",
        )


def _points_to(link: str, name: str) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return os.readlink(link).startswith(name)
    return False


def _pause(target: InspectedProcess, deadline: float, reason: str) -> None:
    if not target.is_alive():
        raise ProcessLookupError
    if time.monotonic() > deadline:
        raise _gave_up(target, reason)
    time.sleep(_POLL_SECONDS)


def _gave_up(target: InspectedProcess, reason: str) -> UsageError:
    return UsageError(f"gave up on PID {target.pid}, which runs on as before: {reason}.")
