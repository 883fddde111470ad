"""Healthy: it runs out of memory on purpose, to find its batch size."""

import torch
from accelerate.utils import find_executable_batch_size
from common import cap, clock, mlp

cap(2)
net = mlp()
opt = torch.optim.AdamW(net.parameters())


@find_executable_batch_size(starting_batch_size=65536)
def train(batch):
    for _ in clock(20, 5):
        opt.zero_grad()
        net(torch.randn(batch, 2048, device="cuda")).square().mean().backward()
        opt.step()


train()
