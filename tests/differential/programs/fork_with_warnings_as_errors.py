import os
import warnings

import workload

warnings.simplefilter("always")
for _ in range(15):
    workload.step(0.013)
    if not (pid := os.fork()):
        os._exit(3)
    print(os.waitpid(pid, 0)[1], flush=True)
