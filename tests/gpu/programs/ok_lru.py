"""Healthy: a bounded cache fills up."""

import functools
import random

import torch
from common import cap, clock, mlp

cap(3)
net = mlp()
random.seed(0)


@functools.lru_cache(maxsize=100)
def encode(key):
    with torch.no_grad():
        return net(torch.randn(512, 2048, device="cuda"))


for _ in clock(35, 15):
    encode(int(random.paretovariate(0.35))).mean().item()
print(encode.cache_info())
