"""How long one walk pauses a program that has five million objects. Needs no GPU.

    python -m benchmarks.walk_pause [--objects N]

Each heap also has a small leak, which the walks must name. The pause is the longest time for which
a second thread could not run. It fails if that is over 100 ms, so it needs an idle machine.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gpumem_exporter.probe.agent.pause import collection_disabled
from gpumem_exporter.probe.agent.walker import Walker

TARGET_SECONDS = 0.1
WALKS = 8


class Row:
    def __init__(self, following: object = None) -> None:
        self.following = following


def chain_of_rows(count: int) -> Row:
    row = Row()
    for _ in range(count):
        row = Row(row)
    return row


def tree(count: int) -> list[Any]:
    return [tree(count // 5 - 1) for _ in range(5)] if count >= 5 else [count]


def full_cache(count: int) -> object:
    cached = lru_cache(maxsize=count)(Row)
    deque(map(cached, range(count)), 0)
    return cached


HEAPS: dict[str, Callable[[int], object]] = {
    "list": lambda count: [Row() for _ in range(count)],
    "dict": lambda count: {key: [key] for key in range(count)},
    "set": lambda count: {Row() for _ in range(count)},
    "deque": lambda count: deque(Row() for _ in range(count)),
    "table": lambda count: [[Row() for _ in range(1000)] for _ in range(count // 1000)],
    "tree": tree,
    "chain": chain_of_rows,
    "cache": full_cache,
}
heap: object = None
leaked: list[bytearray] = []


def measure(shape: str, count: int) -> bool:
    global heap
    heap, walker, gaps, done = HEAPS[shape](count), Walker(), [0.0], threading.Event()

    def tick() -> None:
        while not done.is_set():
            began = time.monotonic()
            time.sleep(0.001)
            gaps[0] = max(gaps[0], time.monotonic() - began)

    threading.Thread(target=tick).start()
    with collection_disabled():
        for _ in range(WALKS):
            leaked.append(bytearray(2**20))
            walker.walk()
            time.sleep(0.02)
    done.set()
    named = [each["path"] for each in walker.describe()["retainers"] if each["growth_count"]]
    ending = "stopped short" if walker.stopped_short else "complete"
    print(f"{shape:6} longest pause {gaps[0] * 1000:4.0f} ms  {ending:14} named {named[:1]}")
    return gaps[0] <= TARGET_SECONDS and named[:1] == ["leaked[*]"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=5_000_000)
    parser.add_argument("--shape", choices=HEAPS, help="measure only this one, in this process")
    options = parser.parse_args()
    if options.shape:
        return int(not measure(options.shape, options.objects))
    command = [sys.executable, "-m", __spec__.name, "--objects", str(options.objects), "--shape"]
    return max(subprocess.run([*command, shape]).returncode != 0 for shape in HEAPS)


if __name__ == "__main__":
    sys.exit(main())
