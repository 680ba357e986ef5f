"""SMORMS3."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import abs_sq, divide, root, saturate


class Values(NamedTuple):
    mean: Array  # m
    mean_square: Array  # v
    memory: Array  # n


class Hyperparams(NamedTuple):
    rate: Array
    eps: Array


def mean(g: Array, s: Values, h: Hyperparams) -> Array:
    return s.mean + (saturate(g, s.mean.dtype) - s.mean) / (s.memory + 1)


def mean_square(g: Array, s: Values, h: Hyperparams) -> Array:
    return s.mean_square + (abs_sq(saturate(g, s.mean.dtype)) - s.mean_square) / (s.memory + 1)


def memory(g: Array, s: Values, h: Hyperparams) -> Array:
    return 1 + s.memory * (1 - _signal(s, h))


def update(g: Array, s: Values, h: Hyperparams) -> Array:
    step = jnp.minimum(h.rate, _signal(s, h)) * saturate(g, s.mean.dtype)
    return -divide(step, root(s.mean_square.real) + h.eps)


def _signal(s: Values, h: Hyperparams) -> Array:  # x
    return divide(abs_sq(s.mean), s.mean_square.real + h.eps)
