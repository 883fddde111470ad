"""Real JAX on the CPU, which the probe is made to take for a GPU. It has no pool there."""

import sys
import time

import gpumem_probe
import jax
import jax.numpy as jnp

gpumem_probe.jax.Jax._clients = lambda _: list(jax._src.xla_bridge._backends.values())

double = jax.jit(lambda array: array * 2)
weights, kept = jnp.ones(2**19), []
if sys.argv[1] == "leak":
    for _ in range(120):
        kept.append(double(weights))  # leaks
        time.sleep(0.1)
else:
    time.sleep(0.5)
    try:
        jnp.ones(2**46).block_until_ready()  # fails
    except Exception:
        sys.exit(1)
