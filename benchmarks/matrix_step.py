"""The time of one step of matrix Rprop inside a compiled loop, with a gradient that is nearly free."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp

import optax_rms


def seconds_per_step(tx, params, steps=30):
    def step(_, carry):
        params, state = carry
        grads = jax.tree.map(
            lambda w: jnp.sin(50 * w + jnp.arange(w.size).reshape(w.shape)), params
        )
        updates, state = tx.update(grads, state, params)
        return jax.tree.map(jnp.add, params, updates), state

    run, carry = jax.jit(lambda c: jax.lax.fori_loop(0, steps, step, c)), (params, tx.init(params))
    seconds = []
    for _ in range(4):  # the first compiles
        began = time.perf_counter()
        jax.block_until_ready(run(carry))
        seconds.append(time.perf_counter() - began)
    return min(seconds) / steps


if __name__ == "__main__":
    print("| Parameters | Microseconds |\n|--:|--:|")
    for size in (3, 30, 300, 1000, 3000):
        seconds = seconds_per_step(optax_rms.matrix_rprop(), jnp.ones(size), max(30, 9000 // size))
        print(f"| {size:,} | {1e6 * seconds:,.1f} |")
