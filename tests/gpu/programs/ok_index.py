"""Healthy: it gathers embeddings, joins them into an index, and releases the pieces."""

import torch
from common import cap, clock, mlp

cap(3)
net, chunks = mlp(), []
with torch.no_grad():
    for _ in clock(25, 10):
        chunks.append(net(torch.randn(256, 2048, device="cuda")))
    index = torch.cat(chunks)
    del chunks
    print((index[:8] @ index.T).topk(5).indices.shape)
