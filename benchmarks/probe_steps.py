"""The program that benchmarks.probe_overhead times: `probe_steps.py STEP SECONDS [stacks]`.

Two runs of one program differ by more than the probe costs. So one process alternates between
spells with the probe at work and spells with it (and `run`) paused, and prints the steps of each.
"""

import json
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

SPELL_SECONDS = 0.1  # short, so that the machine's drift is the same in both of a pair
_WARM_UP_SECONDS = 3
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


def array_step(module: str) -> Step:
    numbers = import_module(module).ones(256)

    def step() -> float:
        result = numbers
        for _ in range(50):
            result = result * 0.5 + numbers
        return float(result[0])

    return step


STEPS: dict[str, Callable[[], Step]] = {
    "torch-compute-bound": lambda: torch_step(4096, 4, 8192),
    "torch-launch-bound": lambda: torch_step(64, 16, 8),
    "jax-launch-bound": lambda: array_step("jax.numpy"),
    "cupy-launch-bound": lambda: array_step("cupy"),
}


class Spells:
    """Lets the probe work in every other spell. Its clock stands still in the others."""

    def __init__(self, always_record: bool) -> None:
        hooks: list[Any] = sys.meta_path
        [self._probe] = [hook for hook in hooks if type(hook).__name__ == "Probe"]
        self.began = time.monotonic()
        self.probe_seconds = 0.0  # of CPU, which bounds the time for which it held the GIL
        for name in ("sampler", "schedule", "pools"):
            vars(sys.modules[f"gpumem_probe.{name}"])["monotonic"] = self._probes_clock
        self._step, self._probe._thread._step = self._probe._step, self._step_if_at_work
        if always_record:
            self._probe._stacks_are_cheap = lambda now: True

    def _place(self, now: float) -> tuple[float, float]:
        """The number of this pair of spells, and the seconds since it began."""
        return divmod(now - self.began, 2 * SPELL_SECONDS)

    def _probes_clock(self) -> float:
        pair, seconds = self._place(time.monotonic())
        return self.began + pair * SPELL_SECONDS + min(seconds, SPELL_SECONDS)

    def _step_if_at_work(self) -> float:
        pair, seconds = self._place(time.monotonic())
        if seconds >= SPELL_SECONDS:
            for framework in self._probe._frameworks:
                framework.record_stacks(False)
            return 2 * SPELL_SECONDS - seconds
        began, pause = time.thread_time(), self._step()
        self.probe_seconds += time.thread_time() - began
        spells, rest = divmod(self._probes_clock() + pause - self.began, SPELL_SECONDS)
        due = 2 * spells * SPELL_SECONDS + rest
        if self._probe._recording_since is not None:  # its own thread has to end the recording
            due = min(due, (2 * pair + 1) * SPELL_SECONDS)
        return max(0.0, float(self.began + due - time.monotonic()))

    def steps_in_each(self, take: Step, seconds: float) -> list[float]:
        """Steps in each whole spell, starting with one of work. A step at an edge is shared."""
        first = 2 * (int(self._place(time.monotonic())[0]) + 1)
        watcher, counts = int(os.getenv("GPUMEM_RUN", "0")), defaultdict[int, float](float)
        start = (time.monotonic() - self.began) / SPELL_SECONDS
        last = first + 2 * int(seconds / SPELL_SECONDS / 2)
        while start < last:
            take()
            end = (time.monotonic() - self.began) / SPELL_SECONDS
            for spell in range(int(start), int(end) + 1):
                counts[spell] += (min(end, spell + 1) - max(start, spell)) / (end - start)
            if watcher and int(start) != int(end):
                # `run` reads the driver after 0.2 s of real time, so every other spell of work.
                os.kill(watcher, signal.SIGSTOP if int(end) % 4 else signal.SIGCONT)
            start = end
        if watcher:
            os.kill(watcher, signal.SIGCONT)
        return [counts[spell] for spell in range(first, last)]


def pin_all_but_the_probe() -> None:
    """Hand-overs between the program's threads on different cores are most of the noise."""
    core = max(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        if (thread / "comm").read_text().strip() != "gpumem-probe":
            os.sched_setaffinity(int(thread.name), {core})


def main(name: str, seconds: str, stacks: str = "") -> None:
    take, warm_at = STEPS[name](), time.monotonic() + _WARM_UP_SECONDS
    while time.monotonic() < warm_at:
        take()
    pin_all_but_the_probe()
    spells = Spells(always_record=bool(stacks))
    counts = spells.steps_in_each(take, float(seconds))
    share = spells.probe_seconds / (float(seconds) / 2)
    print(json.dumps({"working": counts[::2], "paused": counts[1::2], "cpu_share": share}))


if __name__ == "__main__":
    main(*sys.argv[1:])
