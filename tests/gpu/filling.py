"""The server of test_full_card.py. It leaks until an allocation fails, and goes on failing.

Its argument is its limit in GiB, or 0 for the whole card. It prints a line when it is ready and at
its first failure. It starts to leak at a line of input, and frees it all at the next.
"""

import select
import sys
import time

import torch

STEPS, STEP_SECONDS = 250, 0.2

torch.ones(1, device="cuda")
room, total = torch.cuda.mem_get_info()
if limit := int(sys.argv[1]) * 2**30:
    torch.cuda.set_per_process_memory_fraction(limit / total)
size = (limit or room) // STEPS >> 21 << 21
kept, has_failed = [], False
print(flush=True)
input()
while not select.select([sys.stdin], [], [], STEP_SECONDS)[0]:
    try:
        kept.append(torch.ones(size, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        if not has_failed:
            print(flush=True)
        has_failed = True
kept.clear()
torch.cuda.empty_cache()
time.sleep(600)
