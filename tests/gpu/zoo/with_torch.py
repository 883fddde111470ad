"""PyTorch programs that leak."""

import os
import random
import sys
import threading
import time

import torch
from pace import MIB, main, steps
from torch import nn


def cap(mib):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(mib * MIB / total)


def block(mib):
    return torch.ones(int(mib * MIB), dtype=torch.uint8, device="cuda")


def trainer(width=1024, batch=2048):
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step(rows=batch):
        optimizer.zero_grad()
        loss = model(torch.randn(rows, width, device="cuda")).square().mean()
        loss.backward()  # leaks: kept_gradients
        optimizer.step()
        return loss.item()

    return model, step


def kept_outputs():
    model, step = trainer()
    history = []
    for _ in steps():
        step()
        with torch.no_grad():
            history.append(model(torch.randn(512, 1024, device="cuda")))  # leaks: kept_outputs


def kept_graph():
    model, step = trainer()
    total, inputs = 0, torch.randn(256, 1024, device="cuda")
    for _ in steps():
        step()
        total = total + model(inputs).square().mean()  # leaks: kept_graph


def long_kept_graph():
    """The graph soon has more nodes than one walk can visit."""
    model, _ = trainer()
    total, inputs = 0, torch.randn(16, 1024, device="cuda")
    for _ in steps(20):
        for _ in range(25):
            total = total + model(inputs).square().mean()  # leaks: long_kept_graph


def kept_gradients():
    model, step = trainer()
    seen = []
    for _ in steps(per_second=5):
        step()
        seen.append(model[0].weight.grad)


def inside_warm_cache():
    """The driver's figure is flat until it dies."""
    cap(1500)
    _, step = trainer()
    block(1300)
    cache = {}
    for request in steps(60):
        step()
        cache[request] = torch.zeros(6 * MIB // 4, device="cuda")  # leaks: inside_warm_cache


def each_epoch():
    """Launch-bound, so stacks are costly, with one step up after each validation."""
    _, step = trainer(64, 8)
    best = []
    for _ in range(12):
        until = time.monotonic() + 3
        while time.monotonic() < until:
            step()
        best.append(torch.zeros(48 * MIB // 4, device="cuda"))  # leaks: each_epoch


def slow_under_swings():
    _, step = trainer(batch=16384)
    kept = []
    for _ in steps(40):
        step(random.randrange(2048, 16384))
        kept.append(torch.zeros(MIB // 8, device="cuda"))  # leaks: slow_under_swings


def dies_in_seconds():
    cap(1500)
    _, step = trainer()
    kept = []
    for _ in steps(20, 20):
        step()
        kept.append(torch.zeros(24 * MIB // 4, device="cuda"))  # leaks: dies_in_seconds


def kept_by_no_object():
    """It takes from the pool as a C++ extension does. Its inputs also get a little larger."""
    cap(1500)
    _, step = trainer()
    for index in steps(60):
        step(8192 + index)
        torch.cuda.caching_allocator_alloc(8 * MIB)  # leaks: kept_by_no_object


def carries_its_state():
    """The hidden state is never detached, so each step builds on all earlier ones."""
    cap(1500)
    cell, state = nn.RNNCell(1024, 1024).cuda(), None
    for _ in steps(60):
        state = cell(torch.randn(1024, 1024, device="cuda"), state)  # leaks: carries_its_state
        state.mean().backward(retain_graph=True)


def catches_and_exits():
    cap(1000)
    kept = []
    try:
        for _ in steps(60):
            kept.append(torch.randn(8 * MIB // 4, device="cuda") * 2)  # leaks: catches_and_exits
    except torch.OutOfMemoryError:
        kept.clear()
        torch.cuda.empty_cache()
        sys.exit(1)


def server_at_its_limit():
    """It answers each failed request with an error, and never dies."""
    cap(800)
    sessions = [block(0.1)]  # which leaves room for the error's small tensor

    def serve():
        for _ in steps(30):
            try:
                sessions.append(torch.zeros(MIB, device="cuda"))  # leaks: server_at_its_limit
            except torch.OutOfMemoryError:
                block(0.1)

    worker = threading.Thread(target=serve)
    worker.start()
    worker.join()


def worker(rank):
    _, step = trainer()
    kept = []
    for _ in steps(20):
        step()
        if rank == 1:
            kept.append(torch.zeros(MIB // 2, device="cuda"))  # leaks: worker


def under_torchrun():
    worker(int(os.environ["LOCAL_RANK"]))


def spawned_workers():
    torch.multiprocessing.spawn(worker, nprocs=2)


def forked_worker():
    child = torch.multiprocessing.get_context("fork").Process(target=worker, args=(1,))
    child.start()
    child.join()


def beside_native_leak():
    import ctypes

    library = ctypes.CDLL(os.environ["ZOO_LIBRARY"])
    _, step = trainer()
    for _ in steps():
        step()
        library.make_plan(2)


def kept_models():
    """Weights that grow, but with work in between."""
    fits = []
    for _ in range(12):
        model = nn.Linear(4096, 4096).cuda()  # leaks: kept_models
        for _ in steps(2):
            model(torch.randn(64, 4096, device="cuda")).sum().backward()
            model.zero_grad()
        fits.append(model)


def concatenates():
    _, step = trainer()
    seen = torch.zeros(0, device="cuda")
    for _ in steps(25):
        step()
        seen = torch.cat([seen, torch.ones(MIB // 4, device="cuda")])  # leaks: concatenates


def many_small_tensors():
    kept, inputs = [], torch.ones(4096, device="cuda")
    for _ in steps(25):
        kept += [inputs + 1 for _ in range(100)]  # leaks: many_small_tensors


def with_expandable_segments():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    dies_in_seconds()


def with_async_allocator():
    """It has no snapshots, so no line can be known."""
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    os.execve(sys.executable, [sys.executable, __file__, "kept_outputs"], env)


if __name__ == "__main__":
    main(globals())
