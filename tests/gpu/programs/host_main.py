"""Predictions pile up in host RAM."""

import torch
from common import cap, clock, mlp

cap(1)
net, preds = mlp(), []
for _ in clock(30, 10):
    with torch.no_grad():
        preds.append(net(torch.randn(1024, 2048, device="cuda")).cpu())
