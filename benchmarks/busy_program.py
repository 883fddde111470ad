"""The programs that benchmarks/inspections.py inspects. They run on Python 3.9 and later.

Each worker checks its own results. At SIGTERM the program waits for every worker to take one more
step, and exits with 0. A hang or a wrong result can't end that way.
"""

import asyncio
import ctypes
import faulthandler
import gc
import importlib
import math
import os
import queue
import select
import signal
import socket
import sqlite3
import sys
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
stopping: list[object] = []
kept: list[Any] = []
jobs: "queue.Queue[int]" = queue.Queue()


def allocate() -> None:
    blocks = [bytes(size) for size in range(600, 60_000, 3000)]
    kept[:] = [*kept[-50:], {"blocks": blocks[:2]}]
    assert zlib.decompress(zlib.compress(blocks[3], 1)) == blocks[3]


def compute() -> None:
    assert math.fsum(math.sqrt(n * n) for n in range(300)) == 44850


def hand_over() -> None:
    jobs.put(1)
    assert jobs.get() == 1


def talk() -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"hello")
        assert theirs.recv(5) == b"hello"


def wait_in_c() -> None:
    began = time.monotonic()
    assert libc.poll(None, 0, 20) == libc.usleep(20_000) == 0, ctypes.get_errno()
    assert time.monotonic() - began >= 0.04


def wait_in_cs_epoll() -> None:
    with select.epoll() as nothing:
        events = ctypes.create_string_buffer(12)
        assert libc.epoll_wait(nothing.fileno(), events, 1, 50) == 0, ctypes.get_errno()


def start_thread() -> None:
    thread = threading.Thread(target=compute)
    thread.start()
    thread.join()


def import_module() -> None:
    importlib.import_module("colorsys")
    del sys.modules["colorsys"]
    time.sleep(0.1)


def fork() -> None:
    if not (child := os.fork()):
        os._exit(7)
    assert os.waitpid(child, 0)[1] == 7 << 8
    time.sleep(0.5)


def query() -> None:
    connection = sqlite3.connect(":memory:")
    assert connection.execute("select 1 + 1").fetchone() == (2,)
    connection.close()


def serve() -> None:
    asyncio.run(asyncio.sleep(0.2))


def trainer() -> Callable[[], None]:
    torch = importlib.import_module("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(torch.randn(64, 256, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
        assert math.isfinite(loss.item())

    train()
    return train


def repeat(step: Callable[[], None], pause: float) -> None:
    while not stopping:
        step()
        time.sleep(pause)
    step()


def main(kind: str) -> None:
    faulthandler.enable()
    steps = [allocate, compute, hand_over, talk, wait_in_c, wait_in_cs_epoll, start_thread] * 2
    steps += [import_module, query, serve, fork]
    train = trainer() if kind == "cuda" else None
    before = gc.get_threshold(), gc.get_threshold, sys.getswitchinterval(), len(sys.meta_path)
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    workers = [threading.Thread(target=repeat, args=(step, 0.05)) for step in steps]
    # With no other thread, it is the busy one that has to be borrowed.
    workers = [] if kind == "alone" else workers
    for worker in workers:
        worker.start()
    print(flush=True)
    while kind == "alone" and not stopping:
        allocate()
        compute()
    repeat(train or compute, 0 if train else 0.02)
    for worker in workers:
        worker.join()
    after = gc.get_threshold(), gc.get_threshold, sys.getswitchinterval(), len(sys.meta_path)
    assert after == before, after


if __name__ == "__main__":
    main(sys.argv[1])
