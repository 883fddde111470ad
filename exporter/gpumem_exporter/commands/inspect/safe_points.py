"""Decides which thread may be borrowed to start another, and how it then resumes.

pthread_create needs the locks of malloc and of the dynamic loader. A thread holds neither while
it waits in one of the system calls here, or while it runs the interpreter's own code.
"""

import errno
import struct
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from .interpreter import Interpreter
from .target import InspectedProcess, Region

_CLOSE, _FUTEX, _RESTART_SYSCALL = 3, 202, 219
# The kernel resumes these with the time that is left: poll, select, pause, nanosleep, wait4,
# flock, restart_syscall, clock_nanosleep, waitid, pselect6 and ppoll.
_RESUMABLE = {7, 23, 34, 35, 61, 73, _RESTART_SYSCALL, 230, 247, 270, 271}
# These start any timeout again: read, accept, recvfrom, recvmsg, rt_sigtimedwait and accept4.
_REPEATABLE = {0, 43, 45, 47, 128, 288}
_EPOLL = {232, 281}  # epoll_wait and epoll_pwait
# Semaphores and conditions wait by this operation. The locks inside glibc use another.
_FUTEX_WAIT_BITSET, _FUTEX_OPERATION = 9, 0x7F
_SHORT_MILLISECONDS = 1000
# The kernel's own results, which it turns into a restart before the program sees them.
_RESTART_UNLESS_HANDLED, _RESTART_BLOCK = -514, -516
_RESTARTS = (-512, -513, _RESTART_UNLESS_HANDLED, _RESTART_BLOCK)
_SYSCALL_BYTES = 2
_WRITTEN_BYTES, _STACK_BYTES = 4096, 32 * 1024  # of the stack: by us, and by the trampoline


class SafePoint(IntEnum):
    """Where a thread is, the least disturbing first."""

    RESUMABLE_WAIT = 0
    PYTHONS_EPOLL = 1  # it gets EINTR, and the interpreter waits for the rest of the time
    RUNNING = 2
    REPEATABLE_WAIT = 3


class SystemCall(NamedTuple):
    """A system call that a thread is in."""

    number: int
    arguments: Sequence[int]
    stack_pointer: int
    instruction: int


class SafePointFinder:
    def __init__(self, target: InspectedProcess, interpreter: Interpreter) -> None:
        self._target, self._interpreter = target, interpreter
        self._mappings = target.mappings()

    def candidates(self) -> list[tuple[SafePoint, int]]:
        """Return the threads that are worth stopping, best first. It stops none to find out."""
        found = []
        for thread in self._target.threads():
            with suppress(FileNotFoundError, ProcessLookupError):
                if (place := self._place_of_thread(thread)) is not None:
                    found.append((place, thread))
        # Signals go to the main thread, so it is the last choice.
        return sorted(found, key=lambda each: (each[0], each[1] == self._target.pid))

    def _place_of_thread(self, thread: int) -> SafePoint | None:
        if self._target.status(thread)["State"][0] not in "RS":
            return None
        try:
            number, *values = self._target.read(f"task/{thread}/syscall").split()
        except FileNotFoundError:  # gVisor has no such file
            return SafePoint.RUNNING
        if number in ("running", "-1"):
            return SafePoint.RUNNING
        *arguments, stack_pointer, instruction = (int(value, 16) for value in values)
        return self._place_of(SystemCall(int(number), arguments, stack_pointer, instruction))

    def _place_of(self, call: SystemCall) -> SafePoint | None:
        if not _within(call.instruction, self._interpreter.glibc):
            return None  # the thread may not be one of glibc's
        if call.number == _FUTEX:
            is_safe = call.arguments[1] & _FUTEX_OPERATION == _FUTEX_WAIT_BITSET
            return SafePoint.RESUMABLE_WAIT if is_safe else None
        if call.number in _EPOLL:
            if self._is_called_by_python(call):
                return SafePoint.PYTHONS_EPOLL
            has_long_timeout = _SHORT_MILLISECONDS < call.arguments[3] % 2**32 < 2**31
            return None if has_long_timeout else SafePoint.REPEATABLE_WAIT
        if call.number in _RESUMABLE:
            return SafePoint.RESUMABLE_WAIT
        return SafePoint.REPEATABLE_WAIT if call.number in _REPEATABLE else None

    def _is_called_by_python(self, call: SystemCall) -> bool:
        """Whether the top of the stack leads back to the select module, and to no other caller."""
        words = self._target.memory(call.stack_pointer, 128).ljust(128, b"\0")
        callers = [
            "python" if _within(word, self._interpreter.python) else mapping.path
            for word in struct.unpack("<16Q", words)
            if (mapping := self._mapping_at(word)) and "x" in mapping.permissions
            if not _within(word, self._interpreter.glibc)
        ]
        return bool(callers) and all(
            path == "python" or "/select.cpython-" in path for path in callers
        )

    def _mapping_at(self, address: int) -> Region | None:
        return next((each for each in self._mappings if each.start <= address < each.end), None)

    def hide_interruption(self, registers: dict[str, int]) -> dict[str, int]:
        """Return a stopped thread's registers, changed so that our stop gives it no EINTR."""
        call = _call_of(registers)
        failed = call and call.number != _CLOSE and _signed(registers["rax"]) == -errno.EINTR
        if call and failed and self._place_of(call) is not SafePoint.PYTHONS_EPOLL:
            return registers | {"rax": _RESTART_UNLESS_HANDLED % 2**64}
        return registers

    def resumption(self, thread: int, registers: dict[str, int]) -> dict[str, int] | None:
        """Return the registers that a stopped thread resumes with, or None if it is not safe."""
        status, call = self._target.status(thread), _call_of(registers)
        own, shared, blocked, caught = (
            int(status.get(name, "0"), 16) for name in ("SigPnd", "ShdPnd", "SigBlk", "SigCgt")
        )
        stack = self._mapping_at(registers["rsp"])
        if (own | shared) & ~blocked:  # it is due to end the wait, which we would restart
            return None
        needed = _WRITTEN_BYTES if stack and stack.path == "[stack]" else _STACK_BYTES  # it grows
        if not stack or registers["rsp"] - stack.start < needed:
            return None
        if not call:
            # A handler blocks its own signal, and may have interrupted malloc.
            may_be_in_handler = blocked & caught and blocked.bit_count() < 32
            is_safe = _within(registers["rip"], self._interpreter.python) and not may_be_in_handler
            return registers if is_safe else None
        if self._place_of(call) is None:
            return None
        if (result := _signed(registers["rax"])) not in _RESTARTS:
            return registers
        number = _RESTART_SYSCALL if result == _RESTART_BLOCK else call.number
        return registers | {"rax": number, "rip": registers["rip"] - _SYSCALL_BYTES}


def _call_of(registers: dict[str, int]) -> SystemCall | None:
    arguments = [registers[name] for name in ("rdi", "rsi", "rdx", "r10")]
    number = _signed(registers["orig_rax"])
    return (
        SystemCall(number, arguments, registers["rsp"], registers["rip"]) if number >= 0 else None
    )


def _within(address: int, ranges: Sequence[range]) -> bool:
    return any(address in each for each in ranges)


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
