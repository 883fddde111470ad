"""JAX preallocates most of the card, which leaves too little for PyTorch."""

import jax.numpy as jnp
import torch
from common import cap, clock, mlp

cap(0)
sim = jnp.ones((1024, 1024))
(sim @ sim).block_until_ready()
net = mlp(8192, 12)
for _ in clock(3, 2):
    net(torch.randn(40000, 8192, device="cuda")).mean().backward()
