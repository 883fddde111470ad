import asyncio
import atexit
import functools
import sys

import workload
from native_workload import allocate

FAILS = 2**50  # a failure always gets its stack


class Buffer:
    def __init__(self):
        print("init", allocate(FAILS))

    def __del__(self):
        print("del", allocate(FAILS))


def generator():
    yield allocate(FAILS)


async def coroutine():
    return allocate(FAILS)


def descend(depth):
    return functools.reduce(lambda *_: descend(depth - 1), "ab") if depth else allocate(FAILS)


for _ in range(100):  # until the interpreter has specialised the call
    Buffer()
print(list(generator()), asyncio.run(coroutine()), descend(250))
exec(compile("print(allocate(FAILS))", "\udc80é\\" * 500, "exec"))
sys.settrace(lambda *_: print("traced", allocate(FAILS)))
descend(0)
sys.settrace(None)
atexit.register(lambda: print("at exit", allocate(FAILS)))
workload.step()
