"""The program that benchmarks.probe_overhead times: `probe_steps.py STEP SECONDS MODE`.

It prints, as JSON, when each step ended and when the probe was awake. In the mode `stacks`, it
prints what recording them adds to each allocation instead.
"""

import json
import math
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any

_WARM_UP_SECONDS = 3
_STEPS_IN_A_TURN = 4
_EXTRA_FRAMES = 30  # which make the stacks as deep as a real trainer's
Step = Callable[[], object]  # it returns once the GPU has finished


def torch_step(width: int, depth: int, rows: int) -> Step:
    torch = import_module("torch")
    layers = [m for _ in range(depth) for m in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).cuda().bfloat16()
    inputs = torch.randn(rows, width, device="cuda").bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def leaking_step() -> Step:
    torch, train = import_module("torch"), torch_step(64, 16, 8)
    kept = [torch.empty(2**30, device="cuda")]

    def step() -> None:
        train()
        kept.append(torch.empty(2**12, device="cuda"))

    return step


def python_step() -> Step:
    """It holds the GIL nearly all the time, and allocates seldom enough for `run` to record."""
    numbers, turns = import_module("torch").ones(256, device="cuda"), count()

    def step() -> None:
        total = sum(n % 3 for n in range(50_000))
        if next(turns) % 10 == 0:
            (numbers * total).sum().item()

    return step


def array_step(module: str) -> Step:
    numbers = import_module(module).ones(256)

    def step() -> float:
        result = numbers
        for _ in range(20):
            result = result * 0.5 + numbers
        return float(result[0])

    return step


STEPS: dict[str, Callable[[], Step]] = {
    "torch-compute-bound": lambda: torch_step(4096, 4, 8192),
    "torch-launch-bound": lambda: torch_step(64, 16, 8),
    "torch-python-bound": python_step,
    "torch-leaking": leaking_step,
    "jax-launch-bound": lambda: array_step("jax.numpy"),
    "cupy-launch-bound": lambda: array_step("cupy"),
}


def ends_of_steps(take: Step, seconds: float) -> list[float]:
    ends = [time.monotonic()]
    while ends[-1] < ends[0] + seconds:
        take()
        ends.append(time.monotonic())
    return ends


def time_wakes(probe: Any, take: Step, seconds: float, is_late_in_leak: bool) -> dict[str, object]:
    wakes, stack_seconds, due = [], [], math.inf
    wake, decide_on_stacks = probe._thread._step, probe._decide_on_stacks

    def timed_wake() -> object:
        nonlocal due
        began = min(due, time.monotonic())  # its wait for the GIL counts too
        pause = wake()
        wakes.append((began, time.monotonic()))
        due = time.monotonic() + pause
        return pause

    def count_stacks() -> None:
        if probe._recording_since is not None:
            stack_seconds.append(probe._cost_of_stacks())
        decide_on_stacks()

    if is_late_in_leak:  # which has used up what the allowances start with
        schedule = probe._walking._schedule
        for allowance in (probe._stack_allowance, schedule.walking, schedule.searching):
            allowance.spend(allowance._left)
        probe._sampling.seconds_for_slow_rises = probe._sampling._rising_until = 0
    probe._thread._step, probe._decide_on_stacks = timed_wake, count_stacks
    ends = ends_of_steps(take, seconds)
    # A leak records in bursts, minutes apart, that take all that the allowance has gained.
    share = probe._stack_allowance.share if is_late_in_leak else sum(stack_seconds) / seconds
    return {"ends": ends, "wakes": wakes, "share_for_stacks": share}


def time_stacks(probe: Any, take: Step, seconds: float, depth: int) -> dict[str, object]:
    """Takes turns with and without recording, on this thread in place of the probe's."""
    if depth:
        return time_stacks(probe, take, seconds, depth - 1)
    probe._thread.stop(5)
    probe._thread.ident = threading.get_ident()
    [framework] = probe._frameworks

    def turn(recording: bool) -> tuple[float, int]:
        framework.record_stacks(recording)
        allocations, began = framework.counters(0).allocations or 0, time.monotonic()
        for _ in range(_STEPS_IN_A_TURN):
            take()
        return time.monotonic() - began, (framework.counters(0).allocations or 0) - allocations

    added, usual, until = [], [], time.monotonic() + seconds
    while time.monotonic() < until:
        (recorded, allocations), (plain, _) = turn(True), turn(False)
        added.append((recorded - plain) / allocations)
        usual.append(plain / allocations)
    probe._thread.ident = 0
    return {"added": added, "usual": usual, "reckoned": framework.seconds_per_stack}


def main(name: str, seconds: str, mode: str) -> None:
    take = STEPS[name]()
    take()  # which compiles, or loads libraries
    ends_of_steps(take, 0 if mode == "onset" else _WARM_UP_SECONDS)
    [probe] = [hook for hook in sys.meta_path if type(hook).__name__ == "Probe"]
    if mode == "stacks":
        print(json.dumps(time_stacks(probe, take, float(seconds), _EXTRA_FRAMES)))
    else:
        is_late_in_leak = name == "torch-leaking" and mode != "onset"
        print(json.dumps(time_wakes(probe, take, float(seconds), is_late_in_leak)))


if __name__ == "__main__":
    main(*sys.argv[1:])
