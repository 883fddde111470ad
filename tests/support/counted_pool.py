"""For programs under the probe: a pool that only counts, to test the rest without a GPU."""

import sys

from gpumem_probe import framework, sampler, sites

MIB = 2**20
[probe] = [hook for hook in sys.meta_path if isinstance(hook, sampler.Probe)]


class CountedPool(framework.Framework):
    name = "torch"

    def __init__(self, limit_mib=None):
        super().__init__(sys, probe)
        self.limit_bytes = limit_mib and limit_mib * MIB
        self.blocks, self.allocations, self.recording = [], 0, False
        probe._frameworks.append(self)
        probe.start_thread()

    def allocate(self, mib):
        if self.limit_bytes and self.counters(0).live + mib * MIB > self.limit_bytes:
            probe.error_raised()
            probe.allocation_failed(self, 0, mib * MIB, None)
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {mib} MiB")
        stack = tuple(sites.stack_of(sys._getframe(1)))
        self.blocks.append((stack if self.recording else None, mib * MIB))
        self.allocations += 1

    def is_known(self):
        return True

    def devices(self):
        return [0]

    def counters(self, device):
        live = sum(size for _, size in self.blocks)
        return framework.Counters(live, live, allocations=self.allocations)

    def limit(self, device):
        return self.limit_bytes

    def record_stacks(self, wanted):
        self.recording = wanted

    def sites(self):
        held = sites.Counter()  # importing collections here would hide a program's own
        for stack, size in list(self.blocks):
            if stack:
                held[stack] += size
        return {0: held}
