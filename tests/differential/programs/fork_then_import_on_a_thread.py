import os
import pathlib
import sys
import threading

import workload

pathlib.Path("torch").mkdir()
pathlib.Path("torch/lazy.py").touch()
sys.path.insert(0, ".")
for _ in range(15):
    workload.step(0.013)
    if not (pid := os.fork()):
        thread = threading.Thread(target=__import__, args=["torch.lazy"])
        thread.start()
        thread.join()
        os._exit("torch.lazy" not in sys.modules)
    print(os.waitpid(pid, 0)[1], flush=True)
