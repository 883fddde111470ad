"""A copy of the weights is kept after each of only five epochs."""

import copy

import torch
from common import cap, clock, mlp

cap(4)
net = mlp(4096, 5)
opt = torch.optim.SGD(net.parameters(), 1e-3)
best = []
for epoch in range(5):
    for _ in clock(9, 10):
        net(torch.randn(4096, 4096, device="cuda")).square().mean().backward()
        opt.step()
        opt.zero_grad()
    best.append(copy.deepcopy(net.state_dict()))
    print("epoch", epoch, flush=True)
