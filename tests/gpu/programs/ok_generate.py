"""Healthy: the attention cache of one long generation grows."""

import torch
from common import cap, llama

cap(4)
model = llama(1024, 4).half().eval()
model.generate(
    torch.randint(0, 1000, (32, 32), device="cuda"),
    do_sample=False,
    min_new_tokens=2500,
    max_new_tokens=2500,
    max_time=30,
    pad_token_id=0,
)
