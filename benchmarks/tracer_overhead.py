"""What the native tracer costs a launch-bound step, on a GPU: python -m benchmarks.tracer_overhead

Two processes differ by more than the tracer does, so one process alternates short turns with the
tracer on and off. For that it gets a build in which the switch is visible. Needs nvcc and PyTorch.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from gpumem_exporter.probe.native import build

# For each line that it reads, 1 for off or 0 for on, a program takes a turn and prints its seconds.
TORCH = """
import ctypes, sys, time, torch
is_turned_off = ctypes.c_bool.in_dll(ctypes.CDLL(None), "is_turned_off")
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).cuda()
optimizer, inputs = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(32, 64).cuda()
for line in sys.stdin:
    is_turned_off.value, began = int(line), time.perf_counter()
    for _ in range(4):
        optimizer.zero_grad(), model(inputs).sum().backward(), optimizer.step()
    torch.cuda.synchronize()
    print(time.perf_counter() - began, flush=True)
"""
CUDA = r"""
#include <dlfcn.h>
#include <chrono>
#include <cstdio>
#include <cstdlib>
__global__ void touch(float *values) { values[threadIdx.x] = 1; }
int main(int, char **words) {
    bool *is_turned_off = (bool *)dlsym(RTLD_DEFAULT, "is_turned_off");
    int launches = atoi(words[1]), off;
    float *kept, *values;
    cudaMallocAsync(&kept, 4096, 0);
    while (scanf("%d", &off) == 1) {
        *is_turned_off = off;
        auto began = std::chrono::steady_clock::now();
        for (int step = 0; step < 1000 / launches; step++) {
            cudaMallocAsync(&values, 4096, 0);
            for (int launch = 0; launch < launches; launch++) touch<<<1, 32>>>(values);
            cudaFreeAsync(values, 0);
        }
        cudaDeviceSynchronize();
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
        printf("%.9f\n", taken.count());
        fflush(stdout);
    }
}
"""
WARM_UP_SECONDS, BATCHES = 1, 8


def turn(program: subprocess.Popen[str], is_off: int) -> float:
    assert program.stdout
    print(is_off, file=program.stdin, flush=True)
    return float(program.stdout.readline())


def slowdown(program: subprocess.Popen[str], seconds: float) -> float:
    """Return by what share the traced turns took longer, in percent."""
    plain = traced = 0.0
    while plain + traced < seconds:
        before, first, second, after = (turn(program, is_off) for is_off in (1, 0, 0, 1))
        plain, traced = plain + before + after, traced + first + second
    return 100 * (traced / plain - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each step")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        build.build(Path(folder), flags=("-fvisibility=default", "-Wl,-Bsymbolic"))

        def start(*command: str, **variables: str) -> subprocess.Popen[str]:
            variables = {**os.environ, **variables, "LD_PRELOAD": f"{folder}/{build.PRELOAD_NAME}"}
            pipe = subprocess.PIPE
            program = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)
            return stack.enter_context(program)

        programs = {
            "PyTorch": start(sys.executable, "-c", TORCH),
            "PyTorch, cudaMallocAsync backend": start(
                sys.executable, "-c", TORCH, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"
            ),
        }
        Path(folder, "step.cu").write_text(CUDA)
        subprocess.run(["nvcc", "-O2", "-o", "step", "step.cu"], cwd=folder, check=True)
        for launches in ("10", "1"):
            name = f"C++, {launches} launches for each cudaMallocAsync"
            programs[name] = start(f"{folder}/step", launches)
        for program in programs.values():
            turn(program, is_off=0)
        for name, program in programs.items():
            slowdown(program, WARM_UP_SECONDS)
            losses = [slowdown(program, seconds / BATCHES) for _ in range(BATCHES)]
            error = statistics.stdev(losses) / BATCHES**0.5
            print(f"{name}: {statistics.mean(losses):.2f} ± {error:.2f}% slower", flush=True)


if __name__ == "__main__":
    main()
