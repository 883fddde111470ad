import threading
import time
import weakref

import workload


class Tensor:
    def __init__(self):
        self.data = [bytearray(8192)]

    def __del__(self):
        threads.add(threading.get_ident() == main)


def train():
    """It keeps the GIL, so each walk begins at some point of this loop."""
    for _ in workload.walks(12):
        until = time.monotonic() + 0.02
        while time.monotonic() < until:
            local = Tensor()
            queue.append(Tensor())
            watchers = [weakref.ref(local), weakref.ref(queue[0])]
            del local, queue[0]
            outlived.update(watcher() is not None for watcher in watchers)


main, threads, outlived = threading.get_ident(), set(), set()
queue = [Tensor() for _ in range(300)]
train()
print(threads, outlived)
