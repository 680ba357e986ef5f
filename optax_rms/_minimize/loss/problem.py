"""What is to be minimized: a loss with its data, its start and its bounds."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._base.vectors import namespace
from optax_rms._minimize.loss.control import map_rows, on_host
from optax_rms._minimize.loss.function import Loss

R = TypeVar("R")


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
        """The bounds, moved inward by a rounding error.

        A loss such as x·log(x) or √x has a value on its bound of 0, but no finite gradient there.
        """
        gap = eps**2 * jnp.minimum(typical, self.high - self.low)
        low = self.low + (gap + eps * jnp.abs(self.low))
        high = self.high - (gap + eps * jnp.abs(self.high))
        return Box(jnp.where(low < high, low, self.low), jnp.where(low < high, high, self.high))


class Problem(NamedTuple):
    """A fit's loss and data, and its settings for the weights as one vector.

    Attributes:
      data: The arrays that the loss reads.
      start: The first weights.
      typical: |start|, or 1 where that is 0. A weight's scale is |w| plus this.
      bounds: The true bounds, which are the largest floats where there are none.
      box: The bounds that the search keeps to, just inside those.
      tolerance: The share of the loss that is too little to go on for.
    """

    loss: Loss
    data: list[Array]
    start: Array
    typical: Array
    bounds: Box
    box: Box
    tolerance: Array
    max_steps: Array

    @property
    def arrays(self) -> Tree:
        """The same without its loss, which is no array, so that JAX can take it as an argument."""
        return Problem._make([None, *self[1:]])

    def run(self, function: Callable[..., R], *arguments: Tree) -> R:
        """`function(self, *arguments)`, compiled once for this loss."""
        return self.loss.compiled(_taking_arrays(function))(self.arrays, *arguments)

    def for_the_check(self) -> "Problem":
        """The same with its settings in NumPy, unless it is traced. The data stay on the device."""
        return Problem(self.loss, self.data, *on_host(self[2:]))

    def evaluate(self, weights: Array) -> Point:
        """The loss at weights that are known to be finite and within the bounds."""
        return self._point(weights, self.loss.evaluate(self.data, weights))

    def evaluate_each(self, rows: Array, is_wanted: Array) -> Point:
        """The loss at each row, clipped to the bounds. It is NaN if unwanted or not finite."""
        xp, size = namespace(rows), rows.shape[-1]
        is_wanted &= xp.isfinite(rows).all(-1)
        # Under vmap even an unwanted row is evaluated, so it must be safe to call the loss there.
        rows = self.box.clip(xp.where(is_wanted[..., None], rows, self.start))
        evaluate = partial(self.loss.evaluate, self.data)
        found = map_rows(evaluate, rows.reshape(-1, size), is_wanted.reshape(-1), 1 + size)
        point = self._point(rows, found.reshape(*is_wanted.shape, 1 + size))
        return point._replace(value=xp.where(is_wanted, point.value, xp.nan))

    def _point(self, weights: Array, found: Array) -> Point:
        xp, (low, high) = namespace(weights), self.box
        found = xp.asarray(found)
        # Equal bounds fix a weight, whatever its gradient is.
        return Point(weights, found[..., 0], xp.where(low < high, found[..., 1:], 0))


@cache
def _taking_arrays(function: Callable[..., R]) -> Callable[..., R]:
    def with_loss(loss: Loss, arrays: Tree, *arguments: Tree) -> R:
        return function(arrays._replace(loss=loss), *arguments)

    return with_loss
