import gc

import workload


class Batch:
    def __init__(self):
        self.data, self.on_done = bytearray(2**17), self.log

    def log(self):
        pass


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


kept = [{number: Batch()} for number in range(200)]
gc.collect()
before = collections()
for number, _ in enumerate(workload.walks(15)):
    if number < 15:  # too little garbage to set off a collection
        Batch()
print(collections() - before)
