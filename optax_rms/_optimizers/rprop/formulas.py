"""Rprop. Its recurrences come in three families, by how a move is taken back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import at_least, clamp, nan_where, sign_of
from optax_rms._optimizers import bounds
from optax_rms._storage.step_sizes import Trend


class Values(NamedTuple):
    weight: Array
    trend: Trend
    step_size: Array  # Δ
    origin: Array  # the last good point, from which the weight made its last move
    way_back: Array  # how far it goes toward its origin now


class Shrink(NamedTuple):
    """Δ = max(η⁻·Δ, Δmin)."""

    factor: Array
    floor: Array

    def applied_to(self, step_size: Array) -> Array:
        return at_least(self.factor * step_size, self.floor)


class Hyperparams(NamedTuple):
    """None leaves a term out."""

    direction: Array  # −1 to descend
    eta_minus: Array
    eta_plus: Array
    min_step_size: Array
    max_step_size: Array
    forgets_sign: Array  # after a flip
    may_undo: Array
    pending_shrink: Shrink  # for a sign that flipped at the last step, by the settings of that step
    bounds: tuple[Array, Array] | None  # of the weight
    has_failed: Array | None  # whether this is a step to retreat from
    is_lost: Array | None  # whether it is, and there is nowhere to go back to


def gradient(g: Array, s: Values, h: Hyperparams) -> Array:
    g = g if h.bounds is None else jnp.where(bounds.has_active_bound(g, s.weight, *h.bounds), 0, g)
    return g if h.has_failed is None else jnp.where(h.has_failed, 0, g)


def trend(g: Array, s: Values, h: Hyperparams) -> Trend:
    """Compares the sign with the stored one. The flag notes a NaN, for `update` to pass on."""
    sign = sign_of(g)
    change = sign * s.trend.sign  # 1 where the sign held, and −1 where it flipped
    return Trend(jnp.where((change < 0) & h.forgets_sign, 0, sign), change, jnp.isnan(g))


def step_size(g: Array, s: Values, h: Hyperparams) -> Array:
    same_sign, flipped = s.trend.change > 0, s.trend.change < 0
    factor = jnp.where(same_sign, h.eta_plus, jnp.where(flipped, h.eta_minus, 1))
    return clamp(factor * s.step_size, h.min_step_size, h.max_step_size)


def update(g: Array, s: Values, h: Hyperparams) -> Array:
    move = nan_where(s.trend.was_nan, h.direction * s.trend.sign * s.step_size)
    return _within_bounds(move, g, s, h)


def undoing_trend(g: Array, s: Values, h: Hyperparams) -> Trend:
    """Flags a flip, and puts off shrinking Δ until the next step, since Δ is the move to undo."""
    now = trend(g, s, h)
    change = jnp.where(s.trend.flipped, -1, jnp.maximum(now.change, 0))
    return Trend(now.sign, change, now.change < 0)


def undoing_step_size(g: Array, s: Values, h: Hyperparams) -> Array:
    size = jnp.where(s.trend.change > 0, h.eta_plus * s.step_size, s.step_size)
    size = jnp.where(s.trend.change < 0, h.pending_shrink.applied_to(s.step_size), size)
    return clamp(size, h.min_step_size, h.max_step_size)


def undoing_update(g: Array, s: Values, h: Hyperparams) -> Array:
    """After a flip, a step of the old Δ against the new sign takes the last move back."""
    moves = (s.trend.sign != 0) | (s.trend.flipped & h.may_undo)
    return h.direction * jnp.sign(g) * jnp.where(moves, s.step_size, 0)


def way_back(g: Array, s: Values, h: Hyperparams) -> Array:
    """The move toward the origin: all the way to undo a step, or part of it to retreat."""
    whole = jnp.where(s.trend.has_origin, s.origin - s.weight, 0)
    undo = jnp.where((trend(g, s, h).change < 0) & h.may_undo, whole, 0)
    if h.has_failed is None:
        return undo
    return jnp.where(h.has_failed, bounds.retreat(whole, s.weight, h.eta_minus), undo)


def origin(g: Array, s: Values, h: Hyperparams) -> Array:
    return jnp.where(_retreats(s, h), s.origin, s.weight)


def returning_trend(g: Array, s: Values, h: Hyperparams) -> Trend:
    """A retreat shrinks Δ as a flip does. From now on, the weight has an origin."""
    now = trend(g, s, h)
    return Trend(now.sign, jnp.where(_retreats(s, h), -1, now.change), jnp.ones_like(now.flag))


def returning_update(g: Array, s: Values, h: Hyperparams) -> Array:
    move = h.direction * jnp.sign(g) * jnp.where(s.trend.sign != 0, s.step_size, 0)
    move = _within_bounds(move + s.way_back, g, s, h)
    return move if h.is_lost is None else nan_where(h.is_lost, move)


def _retreats(s: Values, h: Hyperparams) -> Array | bool:
    return h.has_failed is not None and h.has_failed & (s.way_back != 0)


def _within_bounds(move: Array, g: Array, s: Values, h: Hyperparams) -> Array:
    return move if h.bounds is None else bounds.cut_short(move, s.weight, *h.bounds, g.dtype)
