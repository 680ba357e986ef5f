"""A loss as a function of one vector, with its bounds and its derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.vectors import largest
from optax_rms._optimizers.bounds import is_pressed

_AT_ONCE = 16  # more evaluations than this run one after another, to bound their memory


class Point(NamedTuple):
    """An evaluation of the loss."""

    weights: Array
    value: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


class Problem(NamedTuple):
    """What is to be minimized.

    Attributes:
      loss: From the weights to the loss.
      start: The first weights.
      units: What stands for each weight's size where that is near 0.
      box: The lower and upper bounds, if there are any.
      eps: The relative precision of the weights and the loss.
      tolerance: The share of the loss that is too little to go on for.
      has_hessian: Whether JAX can differentiate the gradient.
    """

    loss: Callable[[Array], Array]
    start: Array
    units: Array
    box: tuple[Array, Array] | None
    eps: float
    tolerance: Array
    has_hessian: bool

    def evaluate(self, weights: Array) -> Point:
        value, gradient = jax.value_and_grad(self.loss)(weights)
        if self.box is not None:  # equal bounds fix a weight, whatever its gradient is
            gradient = jnp.where(self.box[0] >= self.box[1], 0, gradient)
        return Point(weights, value, gradient)

    def clip(self, weights: Array) -> Array:
        if self.box is None:
            return weights
        return jnp.clip(weights, *(jnp.broadcast_to(side, weights.shape) for side in self.box))

    def scale(self, weights: Array) -> Array:
        return jnp.abs(weights) + self.units

    def is_free(self, point: Point) -> Array:
        """Whether no bound holds each weight."""
        if self.box is None:
            return jnp.ones(point.weights.shape, bool)
        return ~is_pressed(point.gradient, point.weights, *self.box) & (self.box[0] < self.box[1])

    def just_inside(self) -> "Problem":
        """The problem with its bounds drawn in by a rounding error.

        Many losses have a value on a bound but no gradient, as x·log(x) and √x do at 0.
        """
        if self.box is None:
            return self
        low, high = self.box
        gap = self.eps**2 * jnp.minimum(self.units, high - low)
        inner = low + (gap + self.eps * jnp.abs(low)), high - (gap + self.eps * jnp.abs(high))
        has_room = inner[0] < inner[1]
        return self._replace(
            box=(jnp.where(has_room, inner[0], low), jnp.where(has_room, inner[1], high))
        )

    def for_derivatives(self, weights: Array) -> Array:
        """`weights`, but just above 0 where they are fixed at 0, where a slope may be infinite."""
        if self.box is None:
            return weights
        is_fixed_at_zero = (self.box[0] == 0) & (self.box[1] == 0)
        return weights + jnp.where(is_fixed_at_zero, self.eps**2 * self.units, 0)

    @property
    def difference(self) -> float:
        """The share of a weight's scale over which to take a finite difference."""
        return self.eps**0.4

    def slope_along(self, function: Callable[[Array], Array], at: Array, way: Array) -> Array:
        """The derivative of `function` along `way`, by a central difference."""
        step = self.difference / largest(way / self.scale(at))[0]
        ahead, behind = jax.vmap(function)(jnp.stack([at + step * way, at - step * way]))
        return (ahead - behind) / (2 * step)

    def hessian_at(self, weights: Array, is_free: Array) -> Callable[[Array], Array]:
        """The product of the free weights' Hessian with a vector."""
        at = self.for_derivatives(weights)

        def times(way: Array) -> Array:
            way = jnp.where(is_free, way, 0)
            if self.has_hessian:
                return jnp.where(is_free, jax.jvp(jax.grad(self.loss), (at,), (way,))[1], 0)
            return jnp.where(is_free, self.slope_along(jax.grad(self.loss), at, way), 0)

        return times


def for_each(function: Callable[[Array], Array], rows: Array) -> Array:
    """`function` of each row."""
    return jax.vmap(function)(rows) if len(rows) <= _AT_ONCE else lax.map(function, rows)
