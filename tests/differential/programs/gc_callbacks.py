import gc
import threading

import workload

names = set()
gc.callbacks.append(lambda *_: names.add(threading.current_thread().name))
for _ in range(30):
    workload.step()
gc.collect()
print(names)
gc.callbacks.clear()
