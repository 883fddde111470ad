import gc
import threading
import weakref

import workload


class Node:
    pass


names = set()
for _ in range(30):
    node = Node()
    node.me = node
    weakref.finalize(node, lambda: names.add(threading.current_thread().name))
    workload.step()
gc.collect()
print(names)
