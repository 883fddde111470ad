import os
import signal
import subprocess
import time

import psutil

from tests.support.exporter import WITHOUT_CAPABILITIES, run, serving
from tests.support.standin import MIB
from tests.support.tools import eventually

# A worker that is stuck on a sample, as on a dead file server, never notices its parent's death.
TRAINER = """
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        time.sleep(600 * (index == 1))
        return torch.zeros(1)
held = torch.ones(2000 << 20, dtype=torch.uint8, device='cuda')
loader = torch.utils.data.DataLoader(Samples(), num_workers=2, multiprocessing_context='fork')
batches = iter(loader)
next(batches)
"""


def test_a_loader_worker_keeps_a_killed_trainers_memory(exporter, cuda, tmp_path):
    trainer = cuda(TRAINER)
    survivor = trainer.do("batches._workers[1].pid")
    user, config = psutil.Process(trainer.pid).username(), "orphans: {grace_seconds: 2}"

    def names_the_survivor(scrape):
        return scrape.holders(trainer.pid) == {survivor}

    with serving(tmp_path, config=config, prefix=WITHOUT_CAPABILITIES) as unprivileged:
        for each in (exporter, unprivileged):
            assert each.scrape().owner(trainer.pid)
        trainer.kill()
        with serving(tmp_path, config=config) as started_later:
            for each in (exporter, unprivileged, started_later):
                scrape = each.until(names_the_survivor)
                assert scrape.orphan_reason(trainer.pid) == "owner_dead"
                assert scrape.owner(trainer.pid)["user"] == user
    held = scrape.value("process_memory_used_bytes", pid=trainer.pid) / MIB
    assert "No running processes found" in subprocess.check_output("nvidia-smi", text=True)
    began = time.monotonic()
    check = run("check")
    print(f"{held} MiB; check took {time.monotonic() - began:.2f} s: {check.stdout}")
    print(run("who", "--url", exporter.url).stdout)
    assert (check.returncode, check.stdout.endswith(f"kill {survivor}\n")) == (1, True)

    os.kill(survivor, signal.SIGTERM)
    exporter.until(lambda scrape: not scrape.owner(trainer.pid))
    eventually(lambda: exporter.scrape().value("device_memory_used_bytes", gpu=0) < 100 * MIB)
    assert run("check").returncode == 0


def test_threads_keep_a_zombies_memory(exporter, cuda):
    child = cuda("held = torch.ones(500 << 20, dtype=torch.uint8, device='cuda')")
    child.do("end_main_thread()")
    exporter.until(lambda scrape: scrape.orphan_reason(child.pid) == "zombie")
    os.kill(child.pid, signal.SIGKILL)
    exporter.until(lambda scrape: not scrape.owner(child.pid))
