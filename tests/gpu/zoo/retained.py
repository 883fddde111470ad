"""PyTorch programs whose verdict or advice depends on what keeps their memory."""

import copy
import time

import torch
from pace import MIB, main, steps
from torch import nn
from with_torch import block, cap, trainer


def stored_errors():
    errors = []

    def handle():
        batch = torch.ones(MIB, device="cuda")  # leaks: stored_errors
        raise ValueError(batch.shape)

    for _ in steps(20):
        try:
            handle()
        except ValueError as error:
            errors.append(error)


def repeated_hooks():
    model, step = trainer()

    def watch(reference):
        model[0].register_forward_hook(lambda *_: reference.shape and None)

    for _ in steps(20, 5):
        watch(torch.ones(MIB, device="cuda"))  # leaks: repeated_hooks
        step()


def four_epochs():
    model, step = trainer(2048)
    snapshots = []
    for _ in range(4):
        for _ in steps(5):
            step()
        snapshots.append(copy.deepcopy(model))  # leaks: four_epochs
    for _ in steps(2):  # a local's last gain is seen only if its function runs on
        step()


def trims_its_list():
    _, step = trainer()
    recent = []
    for _ in steps(30):
        step()
        recent.append(block(3))
        del recent[:-180]


def clears_each_epoch():
    _, step = trainer()
    outputs = []
    for _ in range(3):
        outputs.clear()
        for _ in steps(9):
            step()
            outputs.append(block(3))


def joins_its_pieces():
    model, _ = trainer()
    with torch.no_grad():
        pieces = [model(torch.randn(512, 1024, device="cuda")) for _ in steps(20)]
    return torch.cat(pieces)


def preloads_then_waits():
    shards = [block(4) for _ in steps(12)]
    time.sleep(12)
    return shards


def forgotten_checkpoint():
    cap(1500)
    checkpoint = {"weights": block(1000)}
    _, step = trainer()
    step(65536)
    return checkpoint


def evaluates_with_autograd():
    cap(1500)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40))).cuda().eval()
    model(torch.randn(16384, 1024, device="cuda"))


def saves_before_it_exits():
    """While it handles the error, that error keeps the failed step's activations."""
    cap(1500)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40))).cuda()
    time.sleep(3)
    try:
        model(torch.randn(16384, 1024, device="cuda"))
    except torch.OutOfMemoryError:
        time.sleep(4)
        raise


def has_too_much_state():
    cap(1500)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20))).cuda()
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    model(torch.randn(8, 2048, device="cuda")).sum().backward()
    optimizer.step()


if __name__ == "__main__":
    main(globals())
