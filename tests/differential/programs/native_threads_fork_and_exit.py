import os
import threading
import warnings

import workload
from native_workload import allocate

warnings.simplefilter("ignore", DeprecationWarning)


def work():
    while True:
        allocate(), allocate(2**50)


for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for _ in range(10):
    workload.step()
    if not os.fork():
        import sqlite3  # noqa: F401 (it loads a library, which needs the loader's locks)

        os._exit(allocate())
    print(os.wait()[1])
