"""What the probe costs a program's throughput. Needs an idle GPU, PyTorch, JAX and CuPy.

    python -m benchmarks.probe_overhead [--seconds N] [STEP:MODE ...]

Modes: `cluster` is the probe alone, `run` is all of `gpumem-exporter run`, and `stacks` is the cost
of recording one allocation's stack. It fails unless the first two are two standard errors under 1%,
and the last is no more than the probe reckons.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import probe_steps, timed_run
from benchmarks.lost_time import loss_to
from gpumem_exporter.probe import startup

TARGET = 0.01
# For how long after a wake the steps count against it. The probe shares the program's caches.
_PROBES_TAIL_SECONDS, _WATCHERS_TAIL_SECONDS = 0.04, 0.002
CASES = [
    *(f"{step}:{mode}" for step in probe_steps.STEPS for mode in ("cluster", "run")),
    *("torch-launch-bound:stacks", "cupy-launch-bound:stacks"),
]


def run_steps(step: str, mode: str, seconds: float) -> dict[str, Any]:
    command, environment = (
        [sys.executable, probe_steps.__file__, step, str(seconds)],
        {**os.environ},
    )
    if mode == "run":
        command = [sys.executable, "-m", timed_run.__name__, *command]
    else:
        environment["PYTHONPATH"] = str(Path(startup.__file__).parent)
        command += ["stacks"] * (mode == "stacks")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return dict(item for line in done.stdout.splitlines() for item in json.loads(line).items())


def judge_wakes(result: dict[str, Any]) -> tuple[bool, str]:
    ends, stacks = result["ends"], result["share_for_stacks"]
    losses = {"probe": loss_to(result["wakes"], ends, _PROBES_TAIL_SECONDS)}
    if "watchers_wakes" in result:
        losses["watcher"] = loss_to(result["watchers_wakes"], ends, _WATCHERS_TAIL_SECONDS)
    total = stacks + sum(loss.share for loss in losses.values())
    error = math.hypot(*(loss.error for loss in losses.values()))
    parts = "".join(
        f"{name} {loss.share:.2%} ± {loss.error:.2%} in {loss.wakes_per_second:.1f} wakes/s, "
        for name, loss in losses.items()
    )
    pace = (len(ends) - 1) / (ends[-1] - ends[0])
    text = f"{total:.2%} ± {error:.2%} of {pace:.0f} steps/s: {parts}stacks {stacks:.2%}"
    return total + 2 * error <= TARGET, text


def judge_stacks(result: dict[str, Any]) -> tuple[bool, str]:
    added = statistics.mean(result["added"])
    error = statistics.stdev(result["added"]) / len(result["added"]) ** 0.5
    share = added / (added + statistics.mean(result["usual"]))
    text = f"{added * 1e6:.1f} ± {error * 1e6:.1f} µs an allocation, {share:.0%} of the throughput"
    return added <= result["reckoned"], text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="STEP:MODE")
    options = parser.parse_args()
    missed = False
    for case in options.cases:
        step, _, mode = case.partition(":")
        judge = judge_stacks if mode == "stacks" else judge_wakes
        is_met, text = judge(run_steps(step, mode, options.seconds))
        print(f"{step:20} {mode:8} {text}{'' if is_met else '  MISSED'}", flush=True)
        missed = missed or not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
