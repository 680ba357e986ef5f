"""Matrix Rprop's step, on all the parameters as one vector.

B is far larger than the vectors, so the time of a step is that of its passes over B. There are
three: one for Bᵀg and Bᵀg′, one for B's products with four vectors, and one that writes the new B.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.numerics import root
from optax_rms._base.vectors import inverse, times_each, unit
from optax_rms._optimizers.matrix_rules.formulas import (
    Hyperparams,
    gains_for,
    into_range,
    normalized,
)


def first_step_sizes(weights: Array) -> Array:
    """1% of each |w|, or 0.01 where w is 0."""
    sizes = 0.01 * jnp.abs(weights)
    return jnp.where(sizes >= jnp.finfo(sizes.dtype).tiny, sizes, 0.01)


def step(hyperparams: Hyperparams, matrix: Array, g: Array, last_g: Array) -> tuple[Array, Array]:
    """The move, and B lengthened along what held and shortened along what flipped."""
    g, last_g = map(normalized, (g, last_g), hyperparams.largest)
    u, last_u = map(unit, times_each(matrix, [g, last_g], transposed=True))
    h, f = (u + last_u) / 2, (u - last_u) / 2
    hh, hf, ff = (h * h).sum(), (h * f).sum(), (f * f).sum()
    grow, shrink, log_gamma = gains_for(hyperparams, (u * last_u).sum(), u.any() & last_u.any())

    # The new Bᵀg is the bracket times u = h + f, which is a combination of h and f.
    a, b = 1 + grow * (hh + hf), 1 + shrink * (hf + ff)
    direction, overlaps = a * h + b * f, (a * hh + b * hf, a * hf + b * ff)
    # A row's product with numbers that have no pattern tells roughly how long the row is, and
    # needs no pass of its own.
    jumble = jnp.asarray(np.cos(np.arange(len(g)) ** 2.0), g.dtype)
    *changes, move, sizes = times_each(matrix, [grow * h, shrink * f, direction, jumble])

    # The bracket is I plus two outer products, so it is never formed. A row whose gradient is 0
    # learns nothing from this step, and stays as it is.
    adapts = g != 0
    scales = jnp.where(adapts, jnp.exp(log_gamma), hyperparams.retreat)
    scales *= into_range(abs(sizes) + abs(move))
    for change, part, overlap in zip(changes, (h, f), overlaps, strict=True):
        change = jnp.where(adapts, change, 0)
        matrix, move = matrix + jnp.outer(change, part), move + change * overlap
    # The three sums would give the direction's square too, but could round it to below 0.
    return -scales * move * inverse(root(jnp.square(direction).sum())), scales[:, None] * matrix
