"""Tells when a fit has levelled out, and whether it has done so at a minimum.

No test here changes if the loss is multiplied by a constant, and each holds where the minimum is 0.
A parameter's scale is its own size plus its first step size, which stands for its unit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_rms._base.trees import all_of
from optax_rms._base.types import Tree

_PATIENCE = 20  # idle steps that end a fit, and one more for each eight that it has taken
_REACH = 0.1  # how far the probe goes, as a share of each parameter's scale


class Point(NamedTuple):
    """An evaluation of the loss."""

    params: Tree
    value: Array
    gradient: Tree
    aux: Tree
    is_good: Array  # whether the loss and the gradient are finite


class Watch(NamedTuple):
    """What has happened since the loss last fell or the parameters last moved."""

    first_value: Array  # the loss at the start
    value: Array  # and at that time
    params: Tree
    idle_steps: Array
    has_turned: Tree  # whether each sign has since flipped or vanished
    is_level: Array


class _Tolerances(NamedTuple):
    """Relative changes that count as none."""

    rounding: float
    value: float  # 1.2e-7 in float32, and 1.8e-12 in float64
    params: float  # 6.4e-6 in float32, and 9.5e-7 in float64


def _tolerances(point: Point) -> _Tolerances:
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves((point.params, point.value)))
    return _Tolerances(eps, max(eps, 2.0**-39), max(eps**0.75, 2.0**-20))


def _has_vanished(best: Point, first_value: Array) -> Array:
    return jnp.abs(best.value) <= _tolerances(best).value * jnp.abs(first_value)


def first_watch(start: Point) -> Watch:
    """The watch before any step."""
    turned = optax.tree.zeros_like(start.params, bool)
    return Watch(start.value, start.value, start.params, jnp.int32(0), turned, jnp.bool_(False))


def watch(old: Watch, steps: Array, point: Point, best: Point, signs: Tree, units: Tree) -> Watch:
    """The watch after the step from `point`, which left Rprop with `signs`."""
    tolerances, is_first = _tolerances(best), steps == 0
    first_value = jnp.where(is_first, point.value, old.first_value)

    def is_near(w: Array, was: Array, unit: Array) -> Array:
        return jnp.abs(w - was) <= tolerances.params * (jnp.abs(was) + unit)

    # In a narrow valley the parameters can creep on while the loss is too coarse to show a gain.
    moves = ~all_of(jax.tree.map(is_near, point.params, old.params, units))
    # Toward a minimum of 0 the loss falls by large factors for ever, so there only moves count.
    falls = old.value - best.value > tolerances.value * jnp.abs(best.value)
    is_busy = is_first | moves | ~point.is_good | (falls & ~_has_vanished(best, first_value))
    idle_steps = jnp.where(is_busy, 0, old.idle_steps + 1)
    # A sign that still holds is a step size that still grows, perhaps toward a distant minimum.
    turned = jax.tree.map(lambda was, sign: ~is_busy & (was | (sign == 0)), old.has_turned, signs)
    value, params = optax.tree.where(is_busy, (best.value, point.params), (old.value, old.params))
    is_level = (idle_steps >= _PATIENCE + steps // 8) & all_of(turned)
    return Watch(first_value, value, params, idle_steps, turned, is_level)


def has_run_off(point: Point) -> Array:
    """Whether the loss is minus infinity, or a parameter is too large to square."""
    is_near = jax.tree.map(lambda w: jnp.abs(w) < jnp.finfo(w.dtype).max ** 0.5, point.params)
    return (point.value == -jnp.inf) | ~all_of(is_near)


def probe(best: Point, units: Tree) -> Tree:
    """A point some way downhill, at which to see how fast the gradient changes.

    A parameter goes the other way rather than cross 0, where many domains end.
    """

    def moved(w: Array, grad: Array, unit: Array) -> Array:
        way = jnp.where(grad > 0, -_REACH, _REACH) * (jnp.abs(w) + unit)
        return jnp.where(jnp.sign(w) * (w + way) < 0, w - way, w + way)

    return jax.tree.map(moved, best.params, best.gradient, units)


def is_minimum(best: Point, projected: Tree, nearby: Point, first_value: Array) -> Array:
    """Whether what the `projected` gradient promises is too small to count.

    `nearby` is the `probe`. Its gradient gives the curvature, which a kink or a slope lacks.
    """
    way = optax.tree.sub(nearby.params, best.params)

    def over_the_way(gradient: Tree, size: Tree = jnp.abs) -> Array:
        parts = jax.tree.map(lambda g, d: size(g * d).sum(), gradient, way)
        return jnp.asarray(sum(jax.tree.leaves(parts)), best.value.dtype)

    change = optax.tree.sub(nearby.gradient, best.gradient)
    slope, bend = over_the_way(projected), jnp.where(nearby.is_good, over_the_way(change), 0)
    tolerances, size = _tolerances(best), jnp.abs(best.value)
    # A Newton step would gain about slope²/bend, and go slope/bend of the way to the probe.
    is_flat = slope <= 10 * tolerances.value**0.5 * jnp.sqrt(size) * jnp.sqrt(bend)
    distance = jnp.where(_has_vanished(best, first_value), tolerances.params, tolerances.rounding)
    is_close = _REACH * slope <= 10 * distance * bend
    # Where the gradient vanishes from the very start, this may be a peak or a plateau instead.
    has_no_slope = (best.value == first_value) & all_of(
        jax.tree.map(jnp.logical_not, best.gradient)
    )
    is_stranded = has_no_slope & (over_the_way(nearby.gradient, jnp.positive) <= 0)
    return (is_flat | is_close) & ~is_stranded
