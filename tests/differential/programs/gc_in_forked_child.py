import os
import threading

import workload


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        threads.add(threading.get_ident() == main)


main, threads = threading.get_ident(), set()
for _ in range(15):
    workload.step(0.013)
    if not (pid := os.fork()):
        for _ in range(20000):
            Cycle()
        os._exit(len(threads))
    print(os.waitpid(pid, 0)[1], flush=True)
