"""A cache on a method keeps every instance."""

import functools

import torch
from common import cap, clock, mlp

cap(3)
net = mlp()


class Document:
    def __init__(self):
        with torch.no_grad():
            self.states = net(torch.randn(512, 2048, device="cuda"))

    @functools.cache  # noqa: B019
    def score(self, k):
        return self.states.topk(k).values.mean().item()


for _ in clock(30, 8):
    Document().score(3)
