import atexit

import workload

atexit.register(print, "cleaned up")
workload.step(0.1)
raise ValueError("bad input")
