"""Queries of the CUDA driver that start no context."""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import suppress
from typing import Any


class Cuda:
    """The CUDA driver. Queries answer None until the program has loaded and started it."""

    def __init__(self) -> None:
        self._library: Any = None

    def _ask(self, function: str, answer: str, *arguments: int) -> Any:
        """`answer` is the struct format of each value that the function returns by pointer."""
        with suppress(OSError, AttributeError):
            self._library = self._library or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            formats = answer.split()
            values = [ctypes.create_string_buffer(struct.calcsize(each)) for each in formats]
            # This is the one function that takes its device first.
            first = function == "cuDevicePrimaryCtxGetState"
            ordered = [*arguments, *values] if first else [*values, *arguments]
            if getattr(self._library, function)(*ordered) == 0:
                return struct.unpack(formats[-1], values[-1 if first else 0].raw)[0]
        return None

    def started(self) -> bool:
        return self._ask("cuDeviceGetCount", "i") is not None

    def devices_with_context(self) -> list[int]:
        devices = range(self._ask("cuDeviceGetCount", "i") or 0)
        return [each for each in devices if self._ask("cuDevicePrimaryCtxGetState", "i i", each)]

    def free_bytes(self) -> Any:
        """Free bytes on this thread's current device, or None if the thread has no context."""
        return self._ask("cuMemGetInfo_v2", "N N")

    def uuid(self, device: int) -> str:
        raw = self._ask("cuDeviceGetUuid_v2", "16s", device)
        if not raw:
            return ""
        return "-".join(part.hex() for part in struct.unpack("4s2s2s2s6s", raw))


CUDA = Cuda()
