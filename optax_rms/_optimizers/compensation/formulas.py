"""Compensated rounding. Here g is the update that came from the optimizer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import round_to, widen


class Values(NamedTuple):
    weight: Array
    move: Array  # u
    residual: Array  # r


def move(g: Array, s: Values, h: None) -> Array:
    weight = _finite_weight(s)
    reached = round_to(weight + (g.astype(weight.dtype) + s.residual), s.weight.dtype)
    return round_to(reached - weight, g.dtype)


def residual(g: Array, s: Values, h: None) -> Array:
    weight = _finite_weight(s)
    moved = round_to(weight + s.move, s.weight.dtype) - weight
    left = g.astype(weight.dtype) + s.residual - moved
    return jnp.where(jnp.isfinite(left), left, s.residual)


def update(g: Array, s: Values, h: None) -> Array:
    return s.move


def _finite_weight(s: Values) -> Array:
    """An infinite weight, such as a mask's, stays as it is whatever is added to it."""
    return jnp.where(jnp.isfinite(s.weight), widen(s.weight), 0)
