import gc

import workload


class Cycle:
    def __init__(self):
        self.me, self.data = self, bytearray(2**20)

    def __del__(self):
        freed.append(1)


freed = []
gc.disable()
for _ in range(20):
    Cycle()
for _ in workload.walks(4):
    pass
print(len(freed), gc.isenabled())
gc.collect()
print(len(freed))
