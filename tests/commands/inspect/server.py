"""server.py LIBCUDA BYTES: keeps so many simulated bytes in each step, until its input ends."""

import select
import sys

import simulated_cupy

cupy = simulated_cupy.install(sys.argv[1])


class Service:
    def __init__(self):
        self.weights, self.answers = cupy.ndarray(2**30), []


service = Service()
print(flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:
    if size := int(sys.argv[2]):
        service.answers.append(cupy.ndarray(size))
