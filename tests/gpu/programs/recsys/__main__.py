"""A meter in another module keeps every batch's scores."""

import torch
from common import cap, clock

from .meters import Meter
from .model import Tower

cap(2)
net, meter = Tower().cuda(), Meter()
opt = torch.optim.SGD(net.parameters(), 1e-3)
for _ in clock(45, 12):
    s = net(torch.randn(1024, 2048, device="cuda"))
    s.mean().backward()
    opt.step()
    opt.zero_grad()
    meter.update(s.detach())
