"""Healthy: its inputs get longer, and so does the output that it holds."""

import torch
from common import cap, clock, llama

cap(4)
model = llama(512, 4, 16000)
opt = torch.optim.AdamW(model.parameters())
for step in clock(35, 6):
    ids = torch.randint(0, 1000, (8, 64 + 32 * (step // 12)), device="cuda")
    out = model(ids, labels=ids)
    out.loss.backward()
    opt.step()
    opt.zero_grad()
