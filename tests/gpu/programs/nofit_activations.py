"""The activations of a deep model do not fit."""

import torch
from common import cap, clock, llama

cap(4)
model = llama(512, 24, 1000)
opt = torch.optim.AdamW(model.parameters())
for _ in clock(10, 5):
    ids = torch.randint(0, 1000, (8, 1024), device="cuda")
    model(ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
