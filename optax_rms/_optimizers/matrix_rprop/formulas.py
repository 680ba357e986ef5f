"""Matrix Rprop, on all the parameters as one vector. `steps` is the matrix B."""

import jax.numpy as jnp
from jax import Array

from optax_rms._base.vectors import largest, times, total, unit


def first_step_sizes(weights: Array) -> Array:
    """1% of each |w|, or 0.01 where w is 0."""
    sizes = 0.01 * jnp.abs(weights)
    return jnp.where(sizes >= jnp.finfo(sizes.dtype).tiny, sizes, 0.01)


def direction(steps: Array, g: Array) -> Array:
    """unit(Bᵀg), which stands in for the sign of the gradient."""
    return unit(times(steps.T, g / largest(g)))  # or the product could overflow


def adapted(steps: Array, g: Array, last_g: Array, eta_minus: Array, eta_plus: Array) -> Array:
    """B, lengthened along what held since the last gradient and shortened along what flipped."""
    u, last_u = direction(steps, g), direction(steps, last_g)
    c = total(u * last_u)
    held, flipped = (u + last_u) / 2, (u - last_u) / 2
    gamma = jnp.exp(jnp.where(c > 0, jnp.log(eta_plus), jnp.log(eta_minus)) * jnp.abs(c) / 2)
    new = gamma * (
        steps
        + (eta_plus - 1) * jnp.outer(times(steps, held), held)
        + (eta_minus - 1) * jnp.outer(times(steps, flipped), flipped)
    )
    return jnp.where(total(u * u) * total(last_u * last_u) > 0, new, steps)


def in_range(steps: Array) -> Array:
    """B, with any row scaled back that is about to underflow or overflow, and never to return."""
    info, size = jnp.finfo(steps.dtype), largest(steps)
    return steps * (jnp.clip(size, info.tiny / info.eps, info.max * info.eps) / size)


def move(steps: Array, g: Array) -> Array:
    return -times(steps, direction(steps, g))
