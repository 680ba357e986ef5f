"""The loss around one point. Moves and gradients here are in units of each weight's scale."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import largest, namespace
from optax_rms._minimize.loss.control import cond, map_rows
from optax_rms._minimize.loss.problem import Point, Problem
from optax_rms._optimizers.bounds import has_active_bound


class Probes(NamedTuple):
    """Evaluations near the point, as changes from it."""

    moves: Array
    changes: Array
    gradient_changes: Array


class Neighbourhood:
    """Evaluates the loss and its derivatives around a point, along the weights that are free.

    Attributes:
      is_free: For each weight, whether no bound holds it.
      scale: |w| + |start|, the unit in which each weight's moves are measured.
      gradient: In those units, and 0 for a weight that is not free.
    """

    def __init__(self, problem: Problem, point: Point) -> None:
        self.problem, self.point, self.eps = problem, point, problem.loss.eps
        self.xp, (low, high) = namespace(point.weights), problem.box
        self.is_free = ~has_active_bound(point.gradient, point.weights, low, high) & (low < high)
        self.scale = abs(point.weights) + problem.typical
        self.gradient = self._scaled(point.gradient)

    def _scaled(self, gradients: Array) -> Array:
        return self.xp.where(self.is_free, self.scale * gradients, 0)

    def random(self, *shape: int) -> Array:
        """Numbers of size 1/2 to 1 with either sign, the same at every call."""
        return self.xp.asarray(_random(shape, self.scale.dtype))

    def probe(self, moves: Array, is_wanted: Array) -> Probes:
        weights, value, gradient = self.point
        found = self.problem.evaluate_each(weights + self.scale * moves, is_wanted)
        moves = (found.weights - weights) / self.scale  # as they were rounded and clipped
        return Probes(moves, found.value - value, self._scaled(found.gradient - gradient))

    def room(self, moves: Array) -> Array:
        """How many times each move fits before it meets a bound."""
        (low, high), weights = self.problem.box, self.point.weights
        gaps = self.xp.where(moves > 0, high - weights, weights - low) / self.scale
        return self.xp.where(moves == 0, np.inf, gaps / abs(moves)).min(-1)

    def straddling(self, moves: Array, middle: Array) -> tuple[Array, Array]:
        """The two ends of a central difference along each move, and the distance between them.

        That distance is in moves, so it is usually 2. To stay within the bounds, the pair is
        shifted away from one that is near, and is shortened if the box is too narrow for it.
        """
        xp, (low, high), steps = self.xp, self.problem.box, self.scale * moves
        spans = xp.where(steps == 0, 2, xp.minimum((high - low) / abs(steps), 2)).min(-1)[..., None]
        steps = steps * spans / 2
        middle = xp.minimum(xp.maximum(middle, low + abs(steps)), high - abs(steps))
        return xp.stack([middle + steps, middle - steps]), spans

    def differences(self, moves: Array, middle: Array) -> Array:
        """The change of the gradient over each move, around the weights `middle`."""
        ends, spans = self.straddling(moves, middle)
        gradients = self.problem.evaluate_each(ends, self.xp.stack(2 * [moves.any(-1)])).gradient
        return self._scaled(gradients[0] - gradients[1]) / spans

    def products(self, is_exact: Array, rows: Array) -> Array:
        """The Hessian times each row: by JAX if `is_exact`, and otherwise from differences."""
        loss, data = self.problem.loss, self.problem.data

        def exact() -> Array:
            times = partial(loss.hessian_times, data, self.point.weights)
            return self._scaled(map_rows(times, self.scale * rows, rows.any(-1), rows.shape[-1]))

        def from_differences() -> Array:
            steps = self.eps**0.4 * unit_distance(rows)[:, None]
            return self.differences(steps * rows, self.point.weights) / steps

        return cond(is_exact, exact, from_differences) if loss.has_hessian else from_differences()


@cache
def _random(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    uniform = np.random.default_rng(0).uniform(-0.5, 0.5, shape)
    return (uniform + np.copysign(0.5, uniform)).astype(dtype)


def unit_distance(directions: Array) -> Array:
    """The multiple of each direction at which some weight has moved by one whole scale."""
    return 1 / largest(directions)
