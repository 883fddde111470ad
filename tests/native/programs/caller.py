"""caller.py LIBRARY CYCLES: calls a library that leaks, without the GIL."""

import ctypes
import sys
import time

library = ctypes.CDLL(sys.argv[1])


def entraîner():
    library.fit_model(24 << 20)  # LEAK


for _ in range(int(sys.argv[2])):
    entraîner()  # CALLER
    time.sleep(0.1)
