import gc
import time

import workload

seen = set()
gc.set_threshold(900, 9)
gc.disable()
for _ in range(20):
    workload.step(0)
    until = time.monotonic() + 0.03
    while time.monotonic() < until:
        seen.add((gc.isenabled(), gc.get_threshold()))
print(seen)
try:
    gc.set_threshold("many")
except TypeError as error:
    print(error)
