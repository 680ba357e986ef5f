"""The ways to call an optimizer in JAX. Each makes a `Step` from one, and from some shapes."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Step(NamedTuple):
    run: Callable[[range], None]  # takes the steps' numbers, and returns when the last is done
    compile_seconds: float = np.nan
    state_bytes: float = np.nan
    temporary_bytes: float = np.nan
    is_loop: bool = False  # whether each of its steps is many updates already


def gradients(shapes, dtype="float32", leading=()):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal((*leading, *s), np.float32), dtype) for s in shapes]


def update_and_apply(tx, params, state, grads, value):
    updates, state = tx.update(grads, state, params, value=value)
    return optax.apply_updates(params, updates), state


def compile_step(step, params, state, inputs, donate=True):
    jitted = jax.jit(step, donate_argnums=(0, 1) if donate else ())
    return jitted.lower(params, state, inputs, 0.0).compile()


def _compiled(step, params, state, inputs, donate=True, is_loop=False):
    """A step of `step(params, state, inputs[number], value)`."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled, carry = compile_step(step, params, state, inputs[0], donate), (params, state)
    seconds = time.perf_counter() - start
    values = [jnp.asarray(value) for value in (0.0, 1.0, 2.0)]

    def run(numbers):
        nonlocal carry
        for number in numbers:
            carry = compiled(*carry, inputs[number % len(inputs)], values[number % 3])
        jax.block_until_ready(carry)

    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    return Step(run, seconds, state_bytes, compiled.memory_analysis().temp_size_in_bytes, is_loop)


def jitted(tx, shapes, dtype, donate=True):
    """One jitted update with `apply_updates`."""
    first = gradients(shapes, dtype)
    grads = [first, jax.device_put([np.flip(np.asarray(g)) for g in first])]
    params = jax.device_put([np.ones(g.shape, g.dtype) for g in first])
    return _compiled(partial(update_and_apply, tx), params, tx.init(params), grads, donate)


def eager(tx, shapes, dtype):
    """Twenty calls of `update`, with no `jit` around them."""
    params = grads = gradients(shapes, dtype)
    state = tx.init(params)

    def run(numbers):
        nonlocal state
        for _ in range(20 * len(numbers)):
            _, state = jax.block_until_ready(tx.update(grads, state, params, value=0.0))

    return Step(run, is_loop=True)


def scanned(tx, shapes, dtype, seeds=None):
    """Two hundred updates under `scan`, and perhaps under `vmap` over seeds."""

    def many(params, state, grads, value):
        def one(carry, grads):
            return update_and_apply(tx, *carry, grads, value), None

        return jax.lax.scan(one, (params, state), grads)[0]

    if seeds is None:
        params, grads = gradients(shapes, dtype), gradients(shapes, dtype, [200])
        return _compiled(many, params, tx.init(params), [grads], is_loop=True)

    def batched(params, state, grads, value):
        def one(carry, grads):
            return jax.vmap(partial(update_and_apply, tx, value=value))(*carry, grads), None

        return jax.lax.scan(one, (params, state), grads)[0]

    params, grads = gradients(shapes, dtype, [seeds]), gradients(shapes, dtype, [200, seeds])
    return _compiled(batched, params, jax.vmap(tx.init)(params), [grads], is_loop=True)


def training(tx, shapes, dtype):
    """A whole step of a perceptron on a batch of 32: forward, backward and update."""

    def loss(params, x):
        for kernel, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = jax.nn.relu(x @ kernel + bias)
        return optax.huber_loss(x @ params[-2] + params[-1], 1.0).mean()

    def step(params, state, batch, value):
        return update_and_apply(tx, params, state, jax.grad(loss)(params, batch), value)

    params = [0.02 * leaf for leaf in gradients(shapes, dtype)]
    return _compiled(step, params, tx.init(params), gradients([(32, shapes[0][0])] * 4, dtype))


def copy_bandwidth(burst):
    """Bytes read and written in a second, by the fastest of five bursts of passes over 2 GB."""
    step, array, seconds = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**29), []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(burst):
            array = step(array)
        array.block_until_ready()
        seconds.append((time.perf_counter() - start) / burst)
    return 2 * array.nbytes / min(seconds)
