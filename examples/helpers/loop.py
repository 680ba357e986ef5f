"""A training loop that can be jitted and vmapped whole."""

import jax
import numpy as np
import optax


def train(tx, loss, params, batches, watch=lambda params, state: None):
    """Takes a step on `loss(params, batch)` for each batch.

    Returns the last parameters, the loss before each step, and what `watch` saw after each.
    """
    tx = optax.with_extra_args_support(tx)

    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (params, state), (value, watch(params, state))

    (params, _), (losses, seen) = jax.lax.scan(step, (params, tx.init(params)), batches)
    return params, losses, seen


def first(flags):
    """The number, from 1, of the first True along the last axis; infinity where there is none."""
    flags = np.asarray(flags)
    return np.where(flags.any(-1), flags.argmax(-1) + 1, np.inf)
