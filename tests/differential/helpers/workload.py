"""Importing this puts the probe to work on a simulated pool, if the program has a probe."""

import os
import sys
import time

_pool = None
if "gpumem_probe" in sys.modules:
    from counted_pool import CountedPool, probe

    _pool = CountedPool()
    _pool.blocks += [((("model.py", line, "load"),), 2**20) for line in range(2000)]
    while not probe.pools:
        time.sleep(0.01)
    os.close(os.open(os.environ["PROOF_OF_PROBE"], os.O_CREAT))


def step(seconds=0.02):
    """Allocates, and gives the probe time to notice."""
    if _pool:
        _pool.allocate(8)
    time.sleep(seconds)


def walks(count):
    """Yields until the probe has walked the program that many times, and at least that often."""
    walked = probe._walking._walker if _pool else None
    target, allocated_at = walked.count + count if walked else 0, None
    if walked:  # at every sample, and through the heap and the libraries too
        probe._walking._schedule.is_due = lambda _: True
        probe._walking._schedule.searching.fullness = lambda: 1
    while count > 0 or (walked and walked.count < target):
        assert not (_pool and probe._notes), probe._notes
        count -= 1
        if walked and walked.count != allocated_at:  # memory that no variable explains
            allocated_at = walked.count
            _pool.allocate(32)
        yield
        time.sleep(0.001)
