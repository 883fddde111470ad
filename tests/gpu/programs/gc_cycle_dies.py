"""Each batch is in a reference cycle, and the collector comes too late."""

import torch
from common import cap, clock, mlp

cap(2)
net = mlp()


class Batch:
    def __init__(self, x):
        self.x = x
        self.on_done = self.log

    def log(self):
        return self.x.shape


@torch.no_grad()
def step():
    b = Batch(torch.randn(4096, 2048, device="cuda"))
    b.out = net(b.x)
    b.on_done()


for _ in clock(40, 3):
    step()
