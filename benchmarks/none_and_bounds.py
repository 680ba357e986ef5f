"""Two costs that must not grow: eager updates with gradients of None, and compiling with bounds."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rms
from benchmarks.helpers.jax_steps import compile_step, update_and_apply
from benchmarks.helpers.memory import peak_bytes


def with_random_none(tx, steps=150):
    """The seconds for eager steps on 40 leaves, a random fifth of which have no gradient."""
    params, rng = [jnp.ones(8 + index % 4) for index in range(40)], np.random.default_rng(0)
    state = tx.init(params)
    for index in range(steps + 10):
        if index == 10:  # what is compiled at all has been by now
            start, before = time.perf_counter(), peak_bytes()
        grads = [None if rng.random() < 0.2 else param for param in params]
        _, state = jax.block_until_ready(tx.update(grads, state, params))
    return time.perf_counter() - start, peak_bytes() - before


def compile_seconds(leaves, **options):
    tx, params = optax_rms.rprop(0.01, **options), [jnp.ones(8 + i % 4) for i in range(leaves)]
    state, start = tx.init(params), time.perf_counter()
    compile_step(partial(update_and_apply, tx), params, state, params)
    return time.perf_counter() - start


if __name__ == "__main__":
    rules = {"RMSprop": optax_rms.rmsprop(0.01), "Rprop": optax_rms.rprop(0.01)}
    rules["Clipping, RMSprop"] = optax.chain(optax_rms.clip_by_global_norm(1.0), rules["RMSprop"])
    for name, tx in rules.items():
        seconds, grown = with_random_none(tx)
        print(f"{name}, 150 eager steps with None: {seconds:.2f} s, {grown / 1e6:.0f} MB more")
    for leaves in (300, 1200):
        plain, bounded = compile_seconds(leaves), compile_seconds(leaves, bounds=(-1.0, 1.0))
        print(f"{leaves} leaves compile in {plain:.1f} s, and with bounds in {bounded:.1f} s")
    print(f"The peak was {peak_bytes() / 1e9:.1f} GB")
