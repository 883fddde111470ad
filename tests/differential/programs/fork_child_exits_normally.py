import os
import sys

import workload

for _ in range(15):
    workload.step(0.013)
    if not (pid := os.fork()):
        sys.exit(4)
    print(os.waitpid(pid, 0)[1], flush=True)
