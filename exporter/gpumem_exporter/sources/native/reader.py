"""Reads a process's trace without trusting it. probe/native/tracer.h defines the layout."""

import os
import re
import struct
import uuid
from contextlib import suppress

from gpumem_exporter.model.native import (
    HANDLE_KINDS,
    MEMORY_KINDS,
    Address,
    RawFailure,
    RawStack,
    TraceReading,
    Usage,
)
from gpumem_exporter.model.pools import Frame
from gpumem_exporter.sources.probe.reader import open_memfd

_KINDS = (*MEMORY_KINDS, *HANDLE_KINDS)
_MAX_DEVICES, _MAX_MODULES, _MAX_STACKS, _MAX_FRAMES = 64, 256, 4096, 60
_HEADER = struct.Struct("<4sIIIQ")  # magic, version, stacks used, dropped, time of exit
_FAILURE = struct.Struct("<6QII3B5x")
_USAGE = struct.Struct("<QQI4B")
_MODULE = struct.Struct("<Q1016s")
_STACK = struct.Struct(f"<QII{_MAX_FRAMES}Q7696s")
_UUIDS_AT = _HEADER.size + _FAILURE.size
_USAGES_AT = _UUIDS_AT + 16 * _MAX_DEVICES
_MODULES_AT = _USAGES_AT + _USAGE.size * _MAX_STACKS
_STACKS_AT = _MODULES_AT + _MODULE.size * _MAX_MODULES
TRACE_BYTES = _STACKS_AT + _STACK.size * (_MAX_STACKS + 1)

_MAX_BYTES = 2**56
_PYTHON_FRAMES_AT_EACH_END = 50
_PYTHON_FRAME = re.compile(rb"([^\0]{0,300})\0(-?\d{1,9})\0([^\0]{0,100})\0")
_ESCAPE = re.compile(r"\\U(000[0-9a-f]{5}|0010[0-9a-f]{4})")


class TraceReader:
    """Holds a trace open, so that it can be read after its process has died."""

    def __init__(self, file: int, link: str) -> None:
        self._file, self._link = file, link
        self._modules: dict[int, tuple[str, float]] = {0: ("", 0)}

    @property
    def is_alive(self) -> bool:
        """Whether the process still has the trace open. It closes it if it calls `exec`."""
        with suppress(OSError):
            return os.readlink(self._link).startswith("/memfd:gpumem-trace:")
        return False

    def read(self) -> TraceReading | None:
        head = os.pread(self._file, _USAGES_AT, 0)
        magic, version, used, dropped, exited_at = _HEADER.unpack_from(head)
        if (magic, version) != (b"GPUN", 1) or used > _MAX_STACKS:
            return None
        names = (head[at : at + 16] for at in range(_UUIDS_AT, _USAGES_AT, 16))
        uuids = [str(uuid.UUID(bytes=name)) if any(name) else "" for name in names]
        rows = _USAGE.iter_unpack(os.pread(self._file, used * _USAGE.size, _USAGES_AT))
        usages = tuple(
            Usage(
                stack_id, slot, _KINDS[kind], uuids[device], size, calls, has_stack > 0, freed > 0
            )
            for slot, (stack_id, size, calls, kind, device, has_stack, freed) in enumerate(rows)
            if kind < len(_KINDS) and device < _MAX_DEVICES and size <= _MAX_BYTES
        )
        return TraceReading(usages, _failure(head, uuids), dropped, exited_at / 1e9 or None)

    def stack(self, usage: Usage) -> RawStack:
        """Return a usage's stack, which is empty if the tracer has reused its slot since."""
        if not usage.has_stack:
            return RawStack()
        body = os.pread(self._file, _STACK.size, _STACKS_AT + usage.slot * _STACK.size)
        stack_id, depth, length, *frames, text = _STACK.unpack(body)
        if stack_id != usage.stack_id:
            return RawStack()
        native = []
        for frame in frames[:depth]:
            path, seen_at = self._module(frame >> 48)
            native.append(Address(path, frame & (2**48 - 1), seen_at))
        rows = _PYTHON_FRAME.findall(text[:length])
        del rows[_PYTHON_FRAMES_AT_EACH_END:-_PYTHON_FRAMES_AT_EACH_END]
        python = (
            Frame(_unescape(file), int(line) if int(line) > 0 else None, _unescape(function))
            for file, line, function in rows
        )
        return RawStack(tuple(native), tuple(python))

    def _module(self, index: int) -> tuple[str, float]:
        index = index if index < _MAX_MODULES else 0
        if index not in self._modules:
            row = os.pread(self._file, _MODULE.size, _MODULES_AT + index * _MODULE.size)
            seen_at, path = _MODULE.unpack(row)
            self._modules[index] = os.fsdecode(path.partition(b"\0")[0]), seen_at / 1e9
        return self._modules[index]

    def close(self) -> None:
        os.close(self._file)


def open_trace(pid: int) -> TraceReader | None:
    """Return None if the process has no trace, or is gone. Raises PermissionError."""
    found = open_memfd(pid, "gpumem-trace", TRACE_BYTES)
    return TraceReader(*found) if found else None


def _failure(head: bytes, uuids: list[str]) -> RawFailure | None:
    fields = _FAILURE.unpack_from(head, _HEADER.size)
    time, stack_id, *sizes, count, recoveries, kind, device, recovered = fields
    if not count or kind >= len(MEMORY_KINDS) or device >= _MAX_DEVICES:
        return None
    requested, free, total, held = sizes  # a request may be a negative number, taken as unsigned
    return RawFailure(
        time / 1e9,
        Usage(stack_id, _MAX_STACKS, _KINDS[kind], uuids[device], requested, count, True, False),
        min(held, _MAX_BYTES),
        min(free, _MAX_BYTES) if total else None,
        min(total, _MAX_BYTES) or None,
        recovered > 0,
        recoveries,
    )


def _unescape(text: bytes) -> str:
    whole = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text.decode("ascii", "replace"))
    return whole.encode(errors="replace").decode()
