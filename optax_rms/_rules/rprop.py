"""Rprop. Its recurrences come in three families, by how a move is taken back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._numerics import at_least, clamp, nan_where, room_up_to, round_to, sign_of
from optax_rms._types import Trend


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


class Settings(NamedTuple):
    """None leaves a term out."""

    direction: Array  # −1 to descend
    eta_minus: Array
    eta_plus: Array
    min_step_size: Array
    max_step_size: Array
    forgets_sign: Array  # after a flip
    may_undo: Array
    owed: Shrink  # by the settings of the step before
    bounds: tuple[Array, Array] | None  # of the weight
    has_failed: Array | None  # whether this is a step to retreat from


def projected_gradient(g: Array, weight: Array, low: Array, high: Array) -> Array:
    """A gradient that presses a weight against its bound counts as 0."""
    return jnp.where(((g > 0) & (weight <= low)) | ((g < 0) & (weight >= high)), 0, g)


def gradient(g: Array, s: Values, h: Settings) -> Array:
    g = g if h.bounds is None else projected_gradient(g, s.weight, *h.bounds)
    return g if h.has_failed is None else jnp.where(h.has_failed, 0, g)


def torch_gradient(g: Array, s: Values, h: Settings) -> Array:
    """In PyTorch the sign of NaN is 0."""
    return jnp.where(jnp.isnan(g), 0, g)


def torch_ascent(g: Array, s: Values, h: Settings) -> Array:
    return torch_gradient(-g, s, h)


def trend(g: Array, s: Values, h: Settings) -> Trend:
    """Where no move is taken back, the mark says that the gradient was NaN."""
    sign = sign_of(g)
    change = sign * s.trend.sign  # 1 where the sign held, and −1 where it flipped
    return Trend(jnp.where((change < 0) & h.forgets_sign, 0, sign), change, jnp.isnan(g))


def step_size(g: Array, s: Values, h: Settings) -> Array:
    held, flipped = s.trend.change > 0, s.trend.change < 0
    factor = jnp.where(held, h.eta_plus, jnp.where(flipped, h.eta_minus, 1))
    return clamp(factor * s.step_size, h.min_step_size, h.max_step_size)


def update(g: Array, s: Values, h: Settings) -> Array:
    move = nan_where(s.trend.marked, h.direction * s.trend.sign * s.step_size)
    return _within_bounds(move, g, s, h)


def undoing_trend(g: Array, s: Values, h: Settings) -> Trend:
    """The mark says that the sign flipped. Δ shrinks a step late, so it is still the last move."""
    now = trend(g, s, h)
    change = jnp.where(s.trend.marked, -1, jnp.maximum(now.change, 0))
    return Trend(now.sign, change, now.change < 0)


def undoing_step_size(g: Array, s: Values, h: Settings) -> Array:
    size = jnp.where(s.trend.change > 0, h.eta_plus * s.step_size, s.step_size)
    size = jnp.where(s.trend.change < 0, h.owed.applied_to(s.step_size), size)
    return clamp(size, h.min_step_size, h.max_step_size)


def undoing_update(g: Array, s: Values, h: Settings) -> Array:
    """To undo a move against the old sign is to make it against the new one."""
    moves = (s.trend.sign != 0) | (s.trend.marked & h.may_undo)
    return h.direction * jnp.sign(g) * jnp.where(moves, s.step_size, 0)


def way_back(g: Array, s: Values, h: Settings) -> Array:
    whole = jnp.where(s.trend.marked, s.origin - s.weight, 0)
    undo = jnp.where((trend(g, s, h).change < 0) & h.may_undo, whole, 0)
    if h.has_failed is None:
        return undo
    part = (1 - h.eta_minus) * whole
    is_lost = round_to(s.weight + part, s.weight.dtype) == s.weight
    return jnp.where(h.has_failed, jnp.where(is_lost, whole, part), undo)


def origin(g: Array, s: Values, h: Settings) -> Array:
    return jnp.where(_retreats(s, h), s.origin, s.weight)


def returning_trend(g: Array, s: Values, h: Settings) -> Trend:
    """The mark says that the weight has an origin."""
    now = trend(g, s, h)
    return Trend(now.sign, jnp.where(_retreats(s, h), -1, now.change), jnp.ones_like(now.marked))


def returning_update(g: Array, s: Values, h: Settings) -> Array:
    move = h.direction * jnp.sign(g) * jnp.where(s.trend.sign != 0, s.step_size, 0)
    return _within_bounds(move + s.way_back, g, s, h)


def _retreats(s: Values, h: Settings) -> Array | bool:
    return h.has_failed is not None and h.has_failed & (s.way_back != 0)


def _within_bounds(move: Array, g: Array, s: Values, h: Settings) -> Array:
    if h.bounds is None:
        return move
    (low, high), weight = h.bounds, s.weight.astype(move.dtype)
    return jnp.clip(move, -room_up_to(-low, -weight, g.dtype), room_up_to(high, weight, g.dtype))
