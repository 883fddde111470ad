"""JAX programs. Their pool is preallocated, so the driver's figure is flat for all of them."""

import collections
import os
import sys

import jax
import jax.numpy as jnp
from pace import MIB, main, share_of_card, steps


@jax.jit
def train(weights, inputs):
    gradient = jax.grad(lambda w: jnp.tanh(inputs @ w).mean())(weights)
    return weights - 0.01 * gradient, jnp.tanh(inputs @ weights)


def block(mib):
    return jnp.ones(mib * MIB // 4).block_until_ready()


def loop(seconds, rows, history):
    weights, inputs = jnp.ones((1024, 1024)), jnp.ones((rows, 1024))
    for _ in steps(seconds):
        weights, activations = train(weights, inputs)  # leaks: jax_loop
        history.append(activations.block_until_ready())


def kept_metrics():
    loop(25, 512, [])


def without_a_pool():
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    kept_metrics()


def without_preallocation():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    fills_its_pool()


def crowded_out():
    del os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    return [block(500) for _ in range(16)]


def fills_its_pool():
    loop(60, 2048, [])


def catches_and_exits():
    try:
        loop(60, 8192, [])
    except Exception:
        sys.exit(1)


def bounded_history():
    loop(30, 1024, collections.deque(maxlen=100))


def one_large_request():
    loop(5, 512, collections.deque(maxlen=1))
    block(4000)


def too_many_weights():
    return [block(150) for _ in range(12)]


def holds_its_state_twice():
    params = [block(40) for _ in range(20)]
    update = jax.jit(lambda old: [weights * 0.99 for weights in old])
    params = jax.block_until_ready(update(params))


def fragments():
    pieces = [block(40) for _ in range(28)]
    del pieces[::2]
    for _ in steps(3):
        block(1)
    block(250)


def retries_smaller():
    try:
        block(4000)
    except Exception:
        loop(10, 512, collections.deque(maxlen=1))


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share_of_card(1220))
    main(globals())
