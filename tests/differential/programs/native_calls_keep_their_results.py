import ctypes

import workload
from native_workload import allocate, cuda

ctypes.set_errno(33)
print([allocate(size) for size in (1, 2**30, 2**50, 2**63)], ctypes.get_errno())
print(hasattr(cuda, "cuMemAlloc_v2"), hasattr(cuda, "cuCtxCreate_v3"), hasattr(cuda, "cuNothing"))
workload.step()
