"""PyTorch programs that run out of memory without a leak."""

import time

import torch
from pace import main, steps
from torch import nn
from with_torch import block, cap, trainer


def loads_slowly():
    cap(1500)
    return [nn.Linear(2048, 2048).cuda() for _ in steps(20, 15)]


def fragments():
    cap(1500)
    block(1400)
    pieces = [block(20) for _ in range(70)]
    del pieces[::2]
    for _ in steps(10):
        block(1)
    block(300)


def one_large_request():
    cap(1500)
    _, step = trainer()
    for _ in steps(10):
        step()
    tokens = torch.randn(40_000, 64, device="cuda")
    return tokens @ tokens.T


def too_deep():
    cap(1500)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(30))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in steps():
        model(torch.randn(64, 2048, device="cuda")).sum().backward()
        optimizer.step()


def convolution_too_large():
    cap(1500)
    layers = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(12)]
    nn.Sequential(*layers).cuda()(torch.randn(16, 64, 224, 224, device="cuda")).sum().backward()


def slow_first_step():
    """Its one forward pass climbs as evenly, and for as long, as a leak."""
    cap(1500)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(200))).cuda()
    for layer in model:
        layer.register_forward_hook(lambda *_: time.sleep(0.1))
    model(torch.randn(12288, 256, device="cuda")).sum().backward()


def crowded_out():
    return [block(500) for _ in range(16)]


def gets_no_context():
    block(1)


if __name__ == "__main__":
    main(globals())
