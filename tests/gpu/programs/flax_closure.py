"""Each static argument stays in JAX's compilation cache, with the weights that it holds."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from common import clock

os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.03"
net = nn.Sequential([nn.Dense(2048), nn.relu, nn.Dense(2048)])
x = jnp.ones((64, 2048))
params = net.init(jax.random.key(0), x)
tx = optax.adam(1e-3)
state = tx.init(params)


@jax.jit
def train(p, s):
    u, s = tx.update(jax.grad(lambda p: (net.apply(p, x) ** 2).mean())(p), s)
    return optax.apply_updates(p, u), s


class Evaluator:
    def __init__(self, p):
        self.p = p

    def __call__(self, x):
        return net.apply(self.p, x).mean()


evaluate = jax.jit(lambda ev, x: ev(x), static_argnums=0)
for _ in clock(30, 1):
    params, state = train(params, state)
    float(evaluate(Evaluator(params), x))
