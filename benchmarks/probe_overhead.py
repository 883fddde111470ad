"""What the probe costs a program's throughput. Needs an idle GPU, PyTorch, JAX and CuPy.

    python -m benchmarks.probe_overhead [--seconds N] [STEP:MODE ...]

Modes: `cluster` is the probe alone, `run` is all of `gpumem-exporter run`, and `stacks` is `run`
made to record stacks throughout, as it does while live bytes grow. It fails if either of the first
two costs over 1%.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import probe_steps
from gpumem_exporter.probe import startup

TARGET = 0.01
MODES = ("cluster", "run", "stacks")


def measure(step: str, mode: str, seconds: float) -> tuple[float, float, float, float]:
    """Throughput lost, its standard error, steps a second alone, and the probe's share of a CPU."""
    command, environment = (
        [sys.executable, probe_steps.__file__, step, str(seconds)],
        {**os.environ},
    )
    if mode == "cluster":
        environment["PYTHONPATH"] = str(Path(startup.__file__).parent)
    else:
        command = [sys.executable, "-m", "gpumem_exporter", "run", "--", *command]
        command += ["stacks"] * (mode == "stacks")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    usual = statistics.mean(result["paused"])
    pairs = zip(result["paused"], result["working"], strict=True)
    losses = [(paused - working) / usual for paused, working in pairs]
    error = statistics.stdev(losses) / len(losses) ** 0.5
    return statistics.mean(losses), error, usual / probe_steps.SPELL_SECONDS, result["cpu_share"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    everything = [f"{step}:{mode}" for step in probe_steps.STEPS for mode in MODES]
    parser.add_argument("cases", nargs="*", default=everything, metavar="STEP:MODE")
    options = parser.parse_args()
    missed = False
    for case in options.cases:
        step, _, mode = case.partition(":")
        cost, error, pace, cpu = measure(step, mode, options.seconds)
        details = f"at {pace:.0f} steps/s, the probe's thread using {cpu:.2%} of a CPU"
        print(f"{step:20} {mode:8} {cost:7.2%} ± {error:.2%}  {details}", flush=True)
        missed = missed or (mode != "stacks" and cost > TARGET)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
