"""What the probe costs a program's throughput. Needs an idle GPU, PyTorch, JAX and CuPy.

    python -m benchmarks.probe_overhead [--seconds N] [STEP:MODE ...]

It fails unless each mode meets its target:

    cluster  the probe alone, in the long run          two standard errors under 1%
    run      all of `gpumem-exporter run`, likewise    the same
    onset    `run` from the program's first step       two standard errors under 5 s in all
    stacks   recording one allocation's stack          no more than the probe reckons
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

TARGET, ONSET_TARGET_SECONDS = 0.01, 5
# For how long after a wake the steps count against it. The probe shares the program's caches.
_PROBES_TAIL_SECONDS, _WATCHERS_TAIL_SECONDS = 0.04, 0.002
_ONSETS_TAIL_SECONDS = 0.01  # its wakes come too close together for the whole tail
CASES = [
    *(f"{step}:{mode}" for step in probe_steps.STEPS for mode in ("cluster", "run")),
    *("torch-leaking:onset", "torch-launch-bound:stacks", "cupy-launch-bound:stacks"),
]


def run_steps(step: str, mode: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, probe_steps.__file__, step, str(seconds), mode]
    environment = {**os.environ}
    if mode in ("run", "onset"):
        command = [sys.executable, "-m", timed_run.__name__, *command]
    else:
        environment["PYTHONPATH"] = str(Path(startup.__file__).parent)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return dict(item for line in done.stdout.splitlines() for item in json.loads(line).items())


def total_loss(result: dict[str, Any], probes_tail: float) -> tuple[float, float, str]:
    """Returns the share of the throughput that was lost, its standard error, and its parts."""
    ends, stacks = result["ends"], result["share_for_stacks"]
    losses = {"probe": loss_to(result["wakes"], ends, probes_tail)}
    if "watchers_wakes" in result:
        losses["watcher"] = loss_to(result["watchers_wakes"], ends, _WATCHERS_TAIL_SECONDS)
    total = stacks + sum(loss.share for loss in losses.values())
    error = math.hypot(*(loss.error for loss in losses.values()))
    parts = "".join(
        f"{name} {loss.share:.2%} ± {loss.error:.2%} in {loss.wakes_per_second:.1f} wakes/s, "
        for name, loss in losses.items()
    )
    pace = (len(ends) - 1) / (ends[-1] - ends[0])
    return total, error, f"of {pace:.0f} steps/s: {parts}stacks {stacks:.2%}"


def judge_wakes(result: dict[str, Any]) -> tuple[bool, str]:
    total, error, parts = total_loss(result, _PROBES_TAIL_SECONDS)
    return total + 2 * error <= TARGET, f"{total:.2%} ± {error:.2%} {parts}"


def judge_onset(result: dict[str, Any]) -> tuple[bool, str]:
    total, error, parts = total_loss(result, _ONSETS_TAIL_SECONDS)
    seconds = result["ends"][-1] - result["ends"][0]
    text = f"{total * seconds:.1f} ± {error * seconds:.1f} s, or {total:.2%} {parts}"
    return (total + 2 * error) * seconds <= ONSET_TARGET_SECONDS, text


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
        judge = {"stacks": judge_stacks, "onset": judge_onset}.get(mode, judge_wakes)
        is_met, text = judge(run_steps(step, mode, options.seconds))
        print(f"{step:20} {mode:8} {text}{'' if is_met else '  MISSED'}", flush=True)
        missed = missed or not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
