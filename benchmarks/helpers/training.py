"""Trains a problem's network in one compiled loop."""

import time

import jax
import numpy as np
import optax


def start_of(problem, seed, draws):
    """The first parameters, and `draws` sets of points."""
    rng = np.random.default_rng(seed)
    return problem.init(rng), np.stack([problem.draw(rng) for _ in range(draws)])


def trainer(make, loss, steps, warm_up=0.0):
    """A function from the parameters, the sets of points, a rate and any more settings of `make`.

    It spends an equal share of the steps on each set of points, while the rate falls along a
    cosine. It gives the last parameters and the loss before each step.
    """
    shape = optax.warmup_cosine_decay_schedule(0, 1, int(warm_up * steps), steps)

    @jax.jit
    def train(params, batches, rate, *settings):
        tx = make(lambda count: rate * shape(count), *settings)

        def step(carry, index):
            value, grads = jax.value_and_grad(loss)(carry[0], batches[index])
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        indices = np.arange(steps) * len(batches) // steps
        (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), indices)
        return params, losses

    return train


def least_seconds(calls, rounds=5):
    """The least time of each call. They take turns, after a first round that compiles them."""
    seconds = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            jax.block_until_ready(call())
            seconds[name].append(time.perf_counter() - began)
    return {name: min(found[1:]) for name, found in seconds.items()}
