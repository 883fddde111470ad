"""Real PyTorch on the CPU, where it has the stacks of its memory snapshots, but no CUDA pool."""

import sys
import time
from collections import Counter

import gpumem_probe
import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks

[probe] = [hook for hook in sys.meta_path if isinstance(hook, gpumem_probe.sampler.Probe)]
[adapter] = probe._frameworks
blocks = []


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(1024, 1024)
        self.register_forward_hook(lambda *arguments: allocated(arguments[-1]))


def allocated(tensor):
    blocks.append((tensor.nbytes, gather_traceback(True, False, False)))


def snapshot():
    sizes, stacks = zip(*blocks, strict=True)
    listed = [
        {"state": "active_allocated", "size": size, "frames": frames[2:]}
        for size, frames in zip(sizes, symbolize_tracebacks(list(stacks)), strict=True)
    ]
    return [{"device": 0, "blocks": listed}]


def stats(device):
    sizes = Counter(current=sum(size for size, _ in blocks), allocated=len(blocks))
    names = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes", "allocation")
    return {name: {"all": sizes} for name in names}


# The probe waits for CUDA to start, through PyTorch's own queue, and samples no pool until then.
assert not probe._expects_pools
[started] = [call for call, _ in torch.cuda._queued_calls if "gpumem_probe" in call.__module__]
torch.cuda.memory_snapshot, torch.cuda.memory_stats_as_nested_dict = snapshot, stats
adapter.devices = lambda: [0]
switched = []
torch._C._cuda_record_memory_history = lambda *arguments: switched.append(arguments[:3])
torch._C._cuda_record_memory_history_legacy = torch._C._cuda_isHistoryEnabled = lambda: False
started()

model = torch.nn.Sequential(Layer())
while not switched:
    time.sleep(0.05)
torch.cuda.memory._record_memory_history(stacks="python")
for _ in range(100):
    model(torch.ones(512, 1024))  # leaks
    time.sleep(0.1)
assert "torch._inductor" not in sys.modules, "the probe imported it"
# The probe had started a recording, ended it before the program's own, and left that alone.
assert [enabled for enabled, *_ in switched] == ["state", None, "all"], switched
