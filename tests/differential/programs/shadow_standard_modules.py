import os
import sys

import workload

names = ["signal", "json", "ctypes", "struct", "typing", "enum", "zlib", "fcntl", "heapq"]
for name in names:
    with open(f"{name}.py", "w") as file:
        file.write("MINE = True")
sys.path.insert(0, os.getcwd())
workload.step(0.6)
print([name for name in names if hasattr(__import__(name), "MINE")])
