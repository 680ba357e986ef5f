"""RMSprop. Rates are negative here, so that an update is added to its weight."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import (
    at_least,
    at_most,
    can_be_squared,
    divide,
    largest_square,
    root,
    saturate,
)


class Values(NamedTuple):
    weight: Array
    mean: Array  # m
    square: Array  # v, or if centered v − m²
    momentum: Array  # b, or −b if the rate is inside it


class Hyperparams(NamedTuple):
    """None leaves a term out."""

    direction: Array | None  # −1 to maximize
    coupled_decay: Array | None  # wd
    decoupled_decay: Array | None  # −lr·wd
    decay: Array  # ρ
    gain: Array  # 1 − ρ
    variance_gain: Array | None  # (1 − ρ)/ρ, if centered
    least_root: Array  # the root after one gradient of size 1
    eps_inside: Array
    eps_outside: Array
    momentum: Array  # μ
    rate_inside: Array  # −lr, or 1 if the rate is outside the momentum
    rate_outside: Array | None


def gradient(g: Array, s: Values, h: Hyperparams) -> Array:
    g = g.astype(s.square.dtype)
    g = g if h.direction is None else h.direction * g
    return g if h.coupled_decay is None else g + h.coupled_decay * s.weight.astype(g.dtype)


def mean(g: Array, s: Values, h: Hyperparams) -> Array:
    return h.decay * s.mean + h.gain * saturate(g, g.dtype)


def square(g: Array, s: Values, h: Hyperparams) -> Array:
    """If centered, this keeps v − m² itself, which cannot cancel to less than 0."""
    gain, sample = (h.gain, g) if h.variance_gain is None else (h.variance_gain, g - s.mean)
    total = h.decay * s.square + gain * sample * sample.conj()
    return at_most(total.real, largest_square(g.dtype))


def scaled(g: Array, s: Values, h: Hyperparams) -> Array:
    """The gradient divided by its root mean square, and times the rate: lr·u.

    The root can never be less than this gradient alone would make it. Where g² overflowed,
    underflowed or was rounded down in storage, that floor takes its place.
    """
    floor = abs(h.least_root * g)
    if h.variance_gain is not None:  # a variance may truly be near 0, but the step must be finite
        floor = jnp.where(can_be_squared(floor), 2.0**-58 * floor, floor)
    denominator = at_least(root(s.square.real + h.eps_inside), floor) + h.eps_outside
    return h.rate_inside * divide(g, denominator)


def momentum(g: Array, s: Values, h: Hyperparams) -> Array:
    # A state of format 1 holds NaN for 0 if its last gradient was bad.
    return h.momentum * jnp.where(jnp.isnan(s.momentum), 0, s.momentum) + scaled(g, s, h)


def plain_update(g: Array, s: Values, h: Hyperparams) -> Array:
    return _with_rate_and_decay(scaled(g, s, h), s, h)


def momentum_update(g: Array, s: Values, h: Hyperparams) -> Array:
    return _with_rate_and_decay(s.momentum, s, h)


def nesterov_update(g: Array, s: Values, h: Hyperparams) -> Array:
    return _with_rate_and_decay(scaled(g, s, h) + h.momentum * s.momentum, s, h)


def _with_rate_and_decay(step: Array, s: Values, h: Hyperparams) -> Array:
    step = step if h.rate_outside is None else h.rate_outside * step
    return step if h.decoupled_decay is None else step + h.decoupled_decay * s.weight
