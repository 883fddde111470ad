import gc
import threading

import workload


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        threads.add(threading.get_ident() == main)


main, threads = threading.get_ident(), set()
gc.set_threshold(1, 1, 1)
for _ in range(30):
    Cycle()
    workload.step()
gc.collect()
print(threads)
