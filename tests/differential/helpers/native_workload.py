"""Calls the stand-in libcuda, which puts the tracer to work if the program has it."""

import ctypes
import os

cuda = ctypes.CDLL(os.environ["STANDIN_LIBCUDA"], use_errno=True)


def allocate(size=4096):
    """Returns the driver's result, and frees what it got."""
    context, address = ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    result = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    return result or cuda.cuMemFree_v2(address)


allocate()
with open("/proc/self/maps") as _maps:
    assert ("gpumem-trace" in _maps.read()) == ("GPUMEM_RUN" in os.environ)
