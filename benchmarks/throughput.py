"""A busy training loop's speed on a real GPU, with and without the exporter, in turns.

    python -m benchmarks.throughput

The exporter is scraped every second, fifteen times as often as usual. It needs PyTorch.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.exporter import serving
from tests.support.tools import running

TURNS, SECONDS = 5, 8

TRAINER = """
import sys, time, torch
layer = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 6).cuda().bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(32, 512, 1024, device="cuda", dtype=torch.bfloat16)
for seconds in sys.stdin:
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < float(seconds):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        steps += 1
    print(steps / (time.monotonic() - began), flush=True)
"""


def main() -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    speeds: dict[str, list[float]] = {"alone": [], "with the exporter": []}
    with (
        running([sys.executable, "-c", TRAINER], **pipes) as trainer,
        tempfile.TemporaryDirectory() as folder,
    ):
        print(SECONDS, file=trainer.stdin, flush=True)
        trainer.stdout.readline()  # warm-up
        for _ in range(TURNS):
            print(SECONDS, file=trainer.stdin, flush=True)
            speeds["alone"].append(float(trainer.stdout.readline()))
            with serving(Path(folder)) as exporter:
                exporter.until(lambda scrape: scrape.owner(trainer.pid))
                print(SECONDS, file=trainer.stdin, flush=True)
                for _ in range(SECONDS):
                    exporter.get("/metrics")
                    time.sleep(1)
                speeds["with the exporter"].append(float(trainer.stdout.readline()))
    for name, each in speeds.items():
        print(f"{name}: {statistics.mean(each):.3f} ± {statistics.stdev(each):.3f} steps/s")


if __name__ == "__main__":
    main()
