"""Finds a process's record through /proc/PID/fd, and reads it without trusting it.

A record speaks only for the process in whose files it was found, and only if it bears that
process's own PID. Its figures are that process's claims: match its pools against the devices on
which the driver lists the process.
"""

import ctypes
import fcntl
import os
import re
import struct
import zlib
from contextlib import ExitStack
from functools import cache
from itertools import islice

from gpumem_exporter.model.probe_record import Record

from .parse import parse_record

SLOT_BYTES = 65536
_HEADER = struct.Struct("<4sIQII")  # magic, version, sequence, length, CRC-32
# Linux's values. conda-forge builds Python against a C library so old that it lacks these names.
_F_GET_SEALS = 1034
_FIXED_SIZE = 0x2 | 0x4  # F_SEAL_SHRINK, F_SEAL_GROW
# The probe opens its file at start-up, so it has a low number; a server can have a million others.
_MAX_FILES_SEARCHED = 1024
_MAX_CANDIDATES = 4


class RecordReader:
    """Holds the record open, so that its last write can be read after the process has died."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._headers: list[bytes] = []
        self._record: Record | None = None

    def read(self) -> Record | None:
        """Return the newest whole record. It is the same object until a new one is written."""
        headers = [os.pread(self._file, _HEADER.size, slot * SLOT_BYTES) for slot in (0, 1)]
        if headers != self._headers:
            slots = [(*_HEADER.unpack(header), slot) for slot, header in enumerate(headers)]
            slots.sort(key=lambda fields: fields[2], reverse=True)
            for magic, version, _, length, checksum, slot in slots:
                if (magic, version) != (b"GPUM", 1) or length > SLOT_BYTES - _HEADER.size:
                    continue
                body = os.pread(self._file, length, slot * SLOT_BYTES + _HEADER.size)
                if zlib.crc32(body) == checksum:
                    self._record = parse_record(body) or self._record
                    break
                headers = []  # caught in the middle of a write: look again next time
            self._headers = headers
        return self._record

    def same_file(self, other: "RecordReader") -> bool:
        """Return whether both read one file. A process that calls `exec` starts a new one."""
        return os.path.sameopenfile(self._file, other._file)

    def close(self) -> None:
        os.close(self._file)


def open_record(pid: int) -> RecordReader | None:
    """Return None if the process has no probe, or is gone. Raises PermissionError."""
    found = open_memfd(pid, "gpumem-probe", 2 * SLOT_BYTES)
    return RecordReader(found[0]) if found else None


def open_memfd(pid: int, name: str, size: int) -> tuple[int, str] | None:
    """Open a process's sealed memfd "NAME:PID". Return the descriptor, and its link under /proc."""
    start = f"/memfd:{name}:"
    try:
        with os.scandir(f"/proc/{pid}/fd") as files:
            paths = [file.path for file in islice(files, _MAX_FILES_SEARCHED)]
        candidates = [path for path in paths if _link(path).startswith(start)]
        for path in candidates[:_MAX_CANDIDATES]:
            if (file := open_if_memfd(path, f"{start}{_own_pid(pid)}", size)) is not None:
                return file, path
    except PermissionError:
        raise
    except OSError:
        pass
    return None


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except PermissionError:
        raise
    except OSError:  # closed since the listing, or a name too long to give
        return ""


def _own_pid(pid: int) -> int:
    """Return the PID that the process sees for itself, which differs in a container."""
    with open(f"/proc/{pid}/status", "rb") as status:
        match = re.search(rb"^NSpid:.*\s(\d+)$", status.read(), re.MULTILINE)
    return int(match[1]) if match else pid


def open_if_memfd(path: str, link: str, size: int) -> int | None:
    """Open `path` if it is a sealed memfd with this name and size.

    Any file can be given that name, so only one that proves to be a memfd is opened for reading.
    """
    with ExitStack() as cleanup:
        # O_PATH touches neither a FIFO, a device nor a file system that might never answer.
        handle = os.open(path, os.O_PATH)
        cleanup.callback(os.close, handle)
        pinned = f"/proc/self/fd/{handle}"
        name = _link(pinned).removesuffix(" (deleted)")
        if name != link or _mount_of(handle) != _mount_of_memfds():
            return None
        try:
            file = os.open(pinned, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:  # its owner took its mode away, or holds a lease on it
            return None
        cleanup.callback(os.close, file)
        # While we hold it, its memory can't be freed: so it must be small, and stay so.
        sealed = fcntl.fcntl(file, _F_GET_SEALS) & _FIXED_SIZE == _FIXED_SIZE
        status = os.fstat(file)
        small = status.st_size == size and status.st_blocks * 512 < size + 2**21
        return os.dup(file) if sealed and small else None


def _mount_of(file: int) -> int:
    with open(f"/proc/self/fdinfo/{file}") as info:
        match = re.search(r"^mnt_id:\s*(\d+)", info.read(), re.MULTILINE)
    return int(match[1]) if match else os.fstat(file).st_dev  # gVisor gives no mount


@cache
def _mount_of_memfds() -> int:
    with open(ctypes.CDLL(None).memfd_create(b"example", 0), "rb") as example:
        return _mount_of(example.fileno())
