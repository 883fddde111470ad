import os

import workload

os.closerange(3, 100)
with open("first.log", "w") as first, open("second.log", "w") as second:
    workload.step(0.6)
    first.write("mine")
