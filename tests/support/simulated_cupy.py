"""A simulated CuPy, for programs that are inspected with no GPU. Its arrays only count bytes."""

import ctypes
import subprocess
import sys
from types import ModuleType, SimpleNamespace

_LIBCUDA = """
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *active = 1; return 0; }
"""


def build_libcuda(folder):
    """Return a driver library that has one device, with a context."""
    library = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True)
    return library


class Pool:
    live = 0

    def used_bytes(self):
        return self.live

    def total_bytes(self):
        return 2**33

    def get_limit(self):
        return 0


class Memory:
    __slots__ = ("device_id", "mem", "ptr", "size")


class ndarray:
    __module__ = "cupy"
    __slots__ = ("data", "nbytes", "shape")

    def __init__(self, size):
        memory = self.data = Memory()
        self.nbytes, self.shape = size, (size,)
        memory.mem, memory.ptr, memory.size, memory.device_id = memory, id(self), size, 0
        POOL.live += size


POOL = Pool()


def install(libcuda):
    ctypes.CDLL(libcuda)
    cupy, memory = ModuleType("cupy"), ModuleType("cupy.cuda.memory")
    runtime = SimpleNamespace(getDevice=lambda: 0)
    cupy.cuda = SimpleNamespace(get_allocator=lambda: POOL.used_bytes, runtime=runtime)
    cupy.__version__, cupy.ndarray = "14.0", ndarray
    vars(memory).update(MemoryPointer=Memory, BaseMemory=Memory, UnownedMemory=None)
    sys.modules.update({"cupy": cupy, "cupy.cuda.memory": memory})
    return cupy
