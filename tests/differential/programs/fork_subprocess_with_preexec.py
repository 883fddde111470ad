import os
import subprocess

import workload

for _ in range(5):
    workload.step()
    subprocess.run(["grep", "SigBlk", "/proc/self/status"], preexec_fn=os.setsid)
