import os

import workload
from native_workload import allocate

workload.step()
os.closerange(3, 1024)
files = [open(f"file{number}", "w") for number in range(8)]  # noqa: SIM115
print(allocate(), allocate(2**50))
for file in files:
    file.close()
