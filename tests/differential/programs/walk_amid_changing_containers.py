import collections
import threading

import workload


def churn(table, queue):
    def deep(depth):
        local = [table, depth]
        return deep(depth - 1) if depth else tuple(item for item in local)

    while not done.is_set():
        for key in range(3000):
            table[key] = [key]
            queue.append(deep(5))
        while table:
            table.popitem()
        queue.clear()


done = threading.Event()
shared = [({}, collections.deque()) for _ in range(2)]
threads = [threading.Thread(target=churn, args=pair) for pair in shared]
for thread in threads:
    thread.start()
for _ in workload.walks(6):
    pass
done.set()
for thread in threads:
    thread.join()
print(shared)
