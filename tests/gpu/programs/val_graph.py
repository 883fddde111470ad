"""A sum of losses keeps every autograd graph of a validation."""

import torch
from common import cap, clock, mlp

cap(3)
net = mlp()
opt = torch.optim.AdamW(net.parameters())
for _ in clock(15, 20):
    net(torch.randn(1024, 2048, device="cuda")).square().mean().backward()
    opt.step()
    opt.zero_grad()
net.eval()
total = 0
for _ in clock(20, 60):
    loss = net(torch.randn(1024, 2048, device="cuda")).square().mean()
    total += loss
