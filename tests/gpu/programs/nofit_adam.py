"""The optimizer's state does not fit, at a batch of 1."""

import torch
from common import cap, clock, llama

cap(4)
model = llama(1536, 7)
opt = torch.optim.AdamW(model.parameters())
for _ in clock(10, 5):
    ids = torch.randint(0, 1000, (1, 64), device="cuda")
    model(ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
