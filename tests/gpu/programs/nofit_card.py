"""A bucket of long inputs does not fit on the whole card."""

import torch
from common import cap, clock, llama

cap(0)
model = llama(2048, 24)
opt = torch.optim.AdamW(model.parameters())
for step in clock(20, 2):
    length = 128 if step < 16 else 4096
    ids = torch.randint(0, 1000, (8, length), device="cuda")
    model(ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
