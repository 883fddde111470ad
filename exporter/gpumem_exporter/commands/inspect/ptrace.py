"""Stops one thread for a moment. If we die meanwhile, the kernel lets it run on."""

import ctypes
import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_POKE, _GET_REGISTERS, _SET_REGISTERS, _DETACH, _SEIZE, _INTERRUPT = 5, 12, 13, 17, 0x4206, 0x4207
_OUR_STOP = signal.SIGTRAP | 128 << 8  # PTRACE_EVENT_STOP
_ALL_THREADS = 0x40000000  # __WALL
_REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx"),
    *("rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base"),
    *("ds", "es", "fs", "gs"),
)
_Registers = ctypes.c_uint64 * len(_REGISTERS)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class StoppedThread:
    def __init__(self, thread: int) -> None:
        self._thread = thread

    def registers(self) -> dict[str, int]:
        _ptrace(_GET_REGISTERS, self._thread, 0, values := _Registers())
        return dict(zip(_REGISTERS, values, strict=True))

    def set_registers(self, registers: dict[str, int]) -> None:
        values = [registers[name] for name in _REGISTERS]
        _ptrace(_SET_REGISTERS, self._thread, 0, _Registers(*values))

    def write(self, address: int, content: bytes) -> None:
        """Write whole words. Unlike /proc/PID/mem, this needs no more than the right to debug."""
        for index, (word,) in enumerate(struct.iter_unpack("<Q", content)):
            _ptrace(_POKE, self._thread, address + 8 * index, word)


@contextmanager
def stopped(thread: int, deadline: float) -> Iterator[StoppedThread | None]:
    """Yield None if the thread stopped for a signal instead, which it then gets, or has ended.

    Raises TimeoutError if it does not stop. The kernel then lets it go when we exit.
    """
    # Ctrl-Z must not stop us while the thread waits for us.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _ptrace(_SEIZE, thread)
        _ptrace(_INTERRUPT, thread)
        reason = _wait(thread, deadline)
        try:
            yield StoppedThread(thread) if reason == _OUR_STOP else None
        finally:
            with suppress(ProcessLookupError):
                _ptrace(_DETACH, thread, 0, reason if reason < signal.NSIG else 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait(thread: int, deadline: float) -> int:
    """Return why it stopped, or 0 if it has ended."""
    # WNOWAIT leaves a signal with the thread, so that it is not lost if we die.
    flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_THREADS
    while not (event := os.waitid(os.P_PID, thread, flags)):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.0001)
    return event.si_status if event.si_code in (os.CLD_TRAPPED, os.CLD_STOPPED) else 0


def _ptrace(request: int, thread: int, address: int = 0, data: object = 0) -> None:
    if _libc.ptrace(request, thread, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
