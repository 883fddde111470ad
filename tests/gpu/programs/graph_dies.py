"""Each CUDA graph keeps a private pool, until memory runs out."""

import torch
from common import cap, clock, mlp

cap(2)
net, graphs = mlp(), {}
buf = torch.randn(4096, 2048, device="cuda")
out = torch.zeros(1, device="cuda")
with torch.no_grad():
    net(buf)
    for i in clock(45, 1.5):
        n = 2048 + 8 * i
        if n not in graphs:
            graphs[n] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[n]):
                out.copy_(net(buf[:n]).mean())
        graphs[n].replay()
        out.item()
