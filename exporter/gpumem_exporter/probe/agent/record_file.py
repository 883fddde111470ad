"""The anonymous file in which the probe publishes its record. docs/probe.md has the format."""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any

# Linux's values. conda-forge builds Python against a C library so old that it lacks these names.
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
FIXED_SIZE_SEALS = 0x2 | 0x4  # F_SEAL_SHRINK, F_SEAL_GROW
_MEMFD_FLAGS = 0x1 | 0x2  # MFD_CLOEXEC, MFD_ALLOW_SEALING


def create_memfd(name: str) -> int:
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MEMFD_FLAGS)
    if file < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return file


def _ever_shorter(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The record, and then the record with less and less of its detail."""
    yield record
    pools = record["pools"]
    for stacks in (1, 0):
        for index, pool in enumerate(pools):
            sites = [{**site, "stack": []} for site in pool["sites"][stacks:]]
            pools[index] = {**pool, "sites": pool["sites"][:stacks] + sites}
        yield record
    record = {**record, "pools": [{**pool, "sites": [], "samples": []} for pool in pools]}
    yield record
    failure = record["failure"] and {**record["failure"], "contents": None, "site": None}
    yield {**record, "failure": failure, "retainers": [], "cell_lines": []}


class RecordFile:
    """Two slots are written in turn, so that one is whole even if the program dies in a write."""

    SLOT_BYTES = 65536
    HEADER = struct.Struct("<4sIQII")  # magic, version, sequence, length, CRC-32

    def __init__(self) -> None:
        self._sequence = 0
        self._open()

    def _open(self) -> None:
        first = create_memfd(f"gpumem-probe:{os.getpid()}")
        # If the program was started with standard output closed, this must not take its number.
        self._file = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)
        os.close(first)
        os.ftruncate(self._file, 2 * self.SLOT_BYTES)
        fcntl.fcntl(self._file, F_ADD_SEALS, FIXED_SIZE_SEALS)
        self._identity = os.fstat(self._file)

    def _is_ours(self) -> bool:
        """Whether the descriptor is still the record's. A daemon may have reused its number."""
        try:
            return os.path.samestat(os.fstat(self._file), self._identity)
        except OSError:
            return False

    def write(self, record: dict[str, Any]) -> None:
        for shorter in _ever_shorter(record):
            body = json.dumps(shorter, separators=(",", ":")).encode()
            if len(body) <= self.SLOT_BYTES - self.HEADER.size:
                break
        if not self._is_ours():
            self._open()
        self._sequence += 1
        header = self.HEADER.pack(b"GPUM", 1, self._sequence, len(body), zlib.crc32(body))
        os.pwrite(self._file, header + body, self._sequence % 2 * self.SLOT_BYTES)

    def close(self) -> None:
        if self._is_ours():
            os.close(self._file)
