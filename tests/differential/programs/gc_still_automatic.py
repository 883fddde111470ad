import threading

import workload


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        threads.add(threading.get_ident() == main)


main, threads = threading.get_ident(), set()
for _ in range(20):
    for _ in range(2000):
        Cycle()
    workload.step()
print(threads)
