"""The program that benchmarks.probe_overhead times: `probe_steps.py STEP SECONDS [stacks]`.

Two runs of one program differ by more than the probe costs. So one process alternates between
spells with the probe at work and spells with it (and `run`) paused, and prints each pair's ratio.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

SPELL_SECONDS = 0.5
Step = tuple[Callable[[], object], Callable[[], object]]  # to take one, and to wait for the GPU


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

    return step, torch.cuda.synchronize


def array_step(module: str) -> Step:
    numbers = import_module(module).ones(256)

    def step() -> Any:
        result = numbers
        for _ in range(50):
            result = result * 0.5 + numbers
        return result

    return step, lambda: float(step()[0])


STEPS: dict[str, Callable[[], Step]] = {
    "torch-compute-bound": lambda: torch_step(4096, 4, 8192),
    "torch-launch-bound": lambda: torch_step(64, 16, 8),
    "jax-launch-bound": lambda: array_step("jax.numpy"),
    "cupy-launch-bound": lambda: array_step("cupy"),
}


class Pause:
    """Parks the probe's thread, with stacks off, where it would take its next sample."""

    def __init__(self, always_record: bool) -> None:
        hooks: list[Any] = sys.meta_path
        [self._probe] = [hook for hook in hooks if type(hook).__name__ == "Probe"]
        self._may_work, self._parked = threading.Event(), threading.Event()
        self._may_work.set()
        self.probe_seconds = 0.0  # of CPU, which bounds the time for which it held the GIL
        self._step, self._probe._step = self._probe._step, self._step_unless_paused
        if self._probe._thread:  # under `run` it has started already
            self._probe._thread._step = self._step_unless_paused
        if always_record:
            self._probe._stacks_are_cheap = lambda now: True

    def _step_unless_paused(self) -> Any:
        if self._may_work.is_set():
            began, pause = time.thread_time(), self._step()
            self.probe_seconds += time.thread_time() - began
            return pause
        for framework in self._probe._frameworks:
            framework.record_stacks(False)
        self._parked.set()
        return 3600  # in the thread's own sleep, during which garbage is collected as usual

    def switch(self, paused: bool, step: Step) -> None:
        if watcher := os.getenv("GPUMEM_RUN"):
            os.kill(int(watcher), signal.SIGSTOP if paused else signal.SIGCONT)
        if paused:
            self._may_work.clear()
            while not self._parked.is_set():
                step[0]()
        else:
            self._parked.clear()
            self._may_work.set()
            self._probe._thread._alarm.release()


def steps_per_second(step: Step, seconds: float) -> float:
    take, wait = step
    wait()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        take()
        count += 1
    wait()
    return count / (time.perf_counter() - began)


def main(name: str, seconds: str, stacks: str = "") -> None:
    pause, step = Pause(always_record=bool(stacks)), STEPS[name]()
    steps_per_second(step, 1.5)
    ratios, pause.probe_seconds = [], 0
    for _ in range(int(float(seconds) / SPELL_SECONDS / 2)):
        pause.switch(True, step)
        without = steps_per_second(step, SPELL_SECONDS)
        pause.switch(False, step)
        ratios.append(steps_per_second(step, SPELL_SECONDS) / without)
    share = pause.probe_seconds / (len(ratios) * SPELL_SECONDS)
    print(json.dumps({"ratios": ratios, "steps_per_second": without, "cpu_share": share}))


if __name__ == "__main__":
    main(*sys.argv[1:])
