"""A copy of the weights is kept after each epoch, until memory runs out."""

import copy

import torch
from common import cap, clock, mlp

cap(3)
net = mlp(4096, 5)
opt = torch.optim.SGD(net.parameters(), 1e-3)
best = []
for epoch in range(12):
    for _ in clock(6, 10):
        net(torch.randn(4096, 4096, device="cuda")).square().mean().backward()
        opt.step()
        opt.zero_grad()
    best.append(copy.deepcopy(net.state_dict()))
    print("epoch", epoch, flush=True)
