"""One long input among short ones does not fit."""

import random

import torch
from common import cap, clock, llama

cap(3)
model = llama(512, 6, 8000)
opt = torch.optim.AdamW(model.parameters())
random.seed(0)
for step in clock(30, 6):
    length = 4000 if step == 110 else random.randint(100, 300)
    ids = torch.randint(0, 1000, (8, length), device="cuda")
    model(ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
