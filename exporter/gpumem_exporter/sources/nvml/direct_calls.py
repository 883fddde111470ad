"""The NVML calls that are made through ctypes rather than through nvidia-ml-py.

For a list of processes, nvidia-ml-py makes two calls, gives up if the list grew in between, knows
only the newest record layout, and misreads the layout of the early R535 drivers. For the calls
that are made every second, its allocations and exceptions would cost more than the calls.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

SUCCESS, NOT_FOUND, INSUFFICIENT_SIZE, FUNCTION_NOT_FOUND = 0, 6, 7, 13

_PROCESS_V1 = struct.Struct("=I4xQ")
_PROCESS_V2 = struct.Struct("=I4xQ8x")
_PROCESS_EARLY_R535 = struct.Struct("=I4xQ16x")
_UTILIZATION = struct.Struct("=I4xQ4I")
_WIDEST_RECORD = 64  # more than any known layout, so that a new one can't overrun the buffer

_UNAVAILABLE = 2**64 - 1
_PID_MAX = 2**22
_BYTES_MAX = 2**48


class UnknownLayoutError(Exception):
    """The driver's process records hold impossible values, so their layout must have changed."""


class Utilization(NamedTuple):
    """One sample of how busy a process kept the GPU."""

    pid: int
    timestamp: float
    percent: int  # of the busiest engine: compute, memory, encoder or decoder


class PollingCalls:
    """The calls that are made every second. They reuse their buffers and raise nothing."""

    def __init__(self) -> None:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        self._get_memory = getattr(library, "nvmlDeviceGetMemoryInfo_v2", None)
        self._get_event = getattr(library, "nvmlEventSetWait_v2", None)
        self._memory = pynvml.c_nvmlMemory_v2_t(version=pynvml.nvmlMemory_v2)
        self._event = pynvml.c_nvmlEventData_t()

    def memory_record(self, handle: object) -> bytes | None:
        """Return a device's raw memory record, to compare with an earlier one. None on error."""
        if self._get_memory and self._get_memory(handle, ctypes.byref(self._memory)) == SUCCESS:
            return bytes(self._memory)
        return None

    def next_event(self, events: object) -> Any:
        """Return the next Xid event, which the next call overwrites. None if there is none."""
        if self._get_event and self._get_event(events, ctypes.byref(self._event), 0) == SUCCESS:
            return self._event
        return None


class ListCalls:
    """The calls that return a list of processes. They raise NVMLError, as nvidia-ml-py does."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._capacity = 128
        self._buffer = ctypes.create_string_buffer(self._capacity * _WIDEST_RECORD)
        early_r535 = hasattr(self._library, "nvmlDeviceGetConfComputeMemSizeInfo") and not hasattr(
            self._library, "nvmlDeviceGetRunningProcessDetailList"
        )
        newest = _PROCESS_EARLY_R535 if early_r535 else _PROCESS_V2
        self._layouts = (("_v3", newest), ("_v2", _PROCESS_V2), ("", _PROCESS_V1))

    def processes(self, handle: object, kind: str) -> dict[int, int | None]:
        """Return the bytes used by each PID. `kind` is Compute, Graphics or MPSCompute."""
        function, layout = self._newest_version(f"nvmlDeviceGet{kind}RunningProcesses")
        rows = self._rows(layout, lambda size: function(handle, size, self._buffer))
        sizes: dict[int, int | None] = {}
        for pid, used in rows:
            if not 0 < pid <= _PID_MAX or _BYTES_MAX < used < _UNAVAILABLE:
                raise UnknownLayoutError
            known = sizes.get(pid)  # a process can have several rows
            sizes[pid] = known if used == _UNAVAILABLE or (known and known > used) else used
        return sizes

    def utilization(self, handle: object, since: float) -> list[Utilization]:
        """Return the samples that are newer than the Unix time `since`."""
        function = getattr(self._library, "nvmlDeviceGetProcessUtilization", None)
        if function is None:
            raise pynvml.NVMLError(FUNCTION_NOT_FOUND)
        cursor = ctypes.c_ulonglong(round(since * 1e6))
        rows = self._rows(_UTILIZATION, lambda size: function(handle, self._buffer, size, cursor))
        return [Utilization(pid, micros / 1e6, max(engines)) for pid, micros, *engines in rows]

    def _newest_version(self, name: str) -> tuple[Callable[..., int], struct.Struct]:
        for suffix, layout in self._layouts:
            if function := getattr(self._library, name + suffix, None):
                return function, layout
        raise pynvml.NVMLError(FUNCTION_NOT_FOUND)

    def _rows(self, layout: struct.Struct, call: Callable[[object], int]) -> list[tuple[int, ...]]:
        for _ in range(5):
            size = ctypes.c_uint(self._capacity)
            code = call(ctypes.byref(size))
            if code == SUCCESS:
                return list(layout.iter_unpack(self._buffer[: size.value * layout.size]))  # type: ignore[arg-type]
            if code == NOT_FOUND:
                return []
            if code != INSUFFICIENT_SIZE:
                break
            self._capacity = 2 * max(size.value, self._capacity)
            self._buffer = ctypes.create_string_buffer(self._capacity * _WIDEST_RECORD)
        raise pynvml.NVMLError(code)
