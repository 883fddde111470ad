"""Each request gets a new stream, for which cuBLAS keeps a workspace."""

from concurrent.futures import ThreadPoolExecutor

import torch
from common import cap, clock, mlp

cap(3)
net = mlp(512)
pools = [ThreadPoolExecutor(1) for _ in range(5)]


def handle():
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        torch.no_grad(),
    ):
        x = torch.randn(8, 512, device="cuda")
        return (net(x) @ x.T).sum().item()


for i in clock(50, 4):
    pools[i % 5].submit(handle).result()
