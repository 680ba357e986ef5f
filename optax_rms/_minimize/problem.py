"""What is to be minimized: a loss with its data, its start and its bounds."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.vectors import namespace
from optax_rms._minimize.control import for_each
from optax_rms._minimize.loss import Loss


class Point(NamedTuple):
    """An evaluation of the loss."""

    weights: Array
    value: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        xp = namespace(self.weights)
        return xp.isfinite(self.value) & xp.isfinite(self.gradient).all()


class Box(NamedTuple):
    """The bounds of each weight."""

    low: Array
    high: Array

    def clip(self, weights: Array) -> Array:
        xp = namespace(weights)
        return xp.minimum(xp.maximum(weights, self.low), self.high)

    def just_inside(self, typical: Array, eps: float) -> "Box":
        """Drawn in by a rounding error. x·log(x) and √x have a value at 0, but no gradient."""
        gap = eps**2 * jnp.minimum(typical, self.high - self.low)
        low = self.low + (gap + eps * jnp.abs(self.low))
        high = self.high - (gap + eps * jnp.abs(self.high))
        return Box(jnp.where(low < high, low, self.low), jnp.where(low < high, high, self.high))


class Task(NamedTuple):
    """What may change between the fits of one loss, besides its data.

    Attributes:
      start: The first weights.
      typical: |start|, or 1 where that is 0. A weight's scale is |w| plus this.
      bounds: The true bounds, which are the largest floats where there are none.
      box: The bounds that the search keeps to, just inside those.
      tolerance: The share of the loss that is too little to go on for.
    """

    start: Array
    typical: Array
    bounds: Box
    box: Box
    tolerance: Array
    max_steps: Array


class Problem(NamedTuple):
    loss: Loss
    data: list[Array]
    task: Task

    def evaluate(self, weights: Array) -> Point:
        """The loss at weights that are known to be finite and within the bounds."""
        return self._point(weights, self.loss.evaluate(self.data, weights))

    def evaluate_each(self, rows: Array, is_wanted: Array) -> Point:
        """The loss at each row that is wanted and finite, within the bounds, and else NaN."""
        xp, size = namespace(rows), rows.shape[-1]
        is_wanted &= xp.isfinite(rows).all(-1)
        # Under vmap, even a row that is not wanted is evaluated.
        rows = self.task.box.clip(xp.where(is_wanted[..., None], rows, self.task.start))
        evaluate = partial(self.loss.evaluate, self.data)
        found = for_each(evaluate, rows.reshape(-1, size), is_wanted.reshape(-1), 1 + size)
        point = self._point(rows, found.reshape(*is_wanted.shape, 1 + size))
        return point._replace(value=xp.where(is_wanted, point.value, xp.nan))

    def _point(self, weights: Array, found: Array) -> Point:
        xp, (low, high) = namespace(weights), self.task.box
        found = xp.asarray(found)
        # Equal bounds fix a weight, whatever its gradient is.
        return Point(weights, found[..., 0], xp.where(low < high, found[..., 1:], 0))
