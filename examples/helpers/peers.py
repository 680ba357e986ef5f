"""Other minimisers in JAX. Each gives the parameters, whether it converged, and its evaluations."""

import jax
import jax.numpy as jnp
import optax
import optimistix


def optax_lbfgs(loss, start, tolerance, most_steps=10_000):
    """optax has no test of its own, so this stops when the gradient's norm is under `tolerance`."""
    tx = optax.lbfgs()

    def step(carry):
        params, state, count = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        count += optax.tree.get(state, "num_linesearch_steps").astype(count.dtype)
        return optax.apply_updates(params, updates), state, count

    def has_converged(state):
        count, grad = optax.tree.get(state, "count"), optax.tree.get(state, "grad")
        return (count > 0) & (jnp.linalg.norm(grad) < tolerance)

    def goes_on(carry):
        return ~has_converged(carry[1]) & (optax.tree.get(carry[1], "count") < most_steps)

    params, state, count = jax.lax.while_loop(goes_on, step, (start, tx.init(start), jnp.int32(1)))
    return params, has_converged(state), count


def optimistix_bfgs(loss, start, rtol, atol, most_steps=10_000):
    solver = optimistix.BFGS(rtol, atol)
    found = optimistix.minimise(
        lambda w, _: loss(w), solver, start, max_steps=most_steps, throw=False
    )
    return found.value, found.result == optimistix.RESULTS.successful, found.stats["num_steps"]
