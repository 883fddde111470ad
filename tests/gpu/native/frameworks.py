"""frameworks.py NAME: a framework's pool beside, or without, a native leak."""

import ctypes
import sys
import time


def rounds(seconds=25):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
        time.sleep(0.2)


def beside_torch():
    import torch

    torch.ones(2**28, device="cuda")
    runtime, address = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    for _ in rounds():
        runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8 << 20))  # beside_torch
        torch.ones(2**20, device="cuda").sum().item()


def pools():
    """Each pool takes over a GiB, which is not a native allocation of the program's."""
    import cupy
    import jax.numpy
    import torch

    kept = torch.ones(2**28, device="cuda"), cupy.ones(2**28, "f4"), jax.numpy.ones(2**28)
    for _ in rounds(10):
        assert all(float(array[0]) == 1 for array in kept)


def profiled():
    import torch

    values = torch.ones(2**20, device="cuda")
    with torch.profiler.profile() as profile:
        for _ in range(10):
            values.add_(1)
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(kernels) >= 10


globals()[sys.argv[1]]()
