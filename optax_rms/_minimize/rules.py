"""The two rules that a fit can run, on one vector, behind what the loop needs of either."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Transformation, Tree
from optax_rms._base.vectors import flatten, length, unflatten
from optax_rms._minimize.problem import Point, Problem
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.rprop import transform as rprop
from optax_rms._optimizers.rprop.options import Options as RpropOptions
from optax_rms._state.api import read_state, step_sizes, write_state


class Stepper(NamedTuple):
    """A rule that retreats, for the vector of a problem.

    Attributes:
      tx: The rule.
      most: How far one step may move each weight.
      patience: How many negligible steps in a row make it worth checking for a minimum.
      longest_round: After how many steps to check anyway. A rule that keeps to the axes crawls
        along a valley, and the check then takes it on by Newton's step.
    """

    tx: Transformation
    most: Array | float
    patience: int
    longest_round: int

    def step(self, point: Point, state: Tree, is_good: Array) -> tuple[Tree, Tree]:
        """The rule's update and next state. It retreats from a point that is not good."""
        value = jnp.where(is_good, point.value, jnp.inf)
        return self.tx.update(point.gradient, state, point.weights, value=value)

    def state_for(self, problem: Problem, weights: Array, steps: Array) -> Tree:
        """A new state, from a vector of step sizes, or from a matrix with a step in each row."""
        sizes = steps if steps.ndim == 1 else length(steps.T)
        # A weight that no step covers, as on a bound, must be able to move again.
        sizes = jnp.where(sizes > 0, sizes, problem.eps**0.5 * problem.scale(weights))
        state = self.tx.init(weights)
        if not isinstance(state, MatrixState):
            # Steps along the axes that were as long as a valley would only lead out of it.
            return write_state(state, step_size=sizes if steps.ndim == 1 else 1e-3 * sizes)
        if steps.ndim == 1:
            return state._replace(step_matrix=jnp.diag(sizes))
        # The rows that are not needed come last, and there is one for each weight left uncovered.
        is_left = ~steps.any(0)
        columns = (~is_left).sum() + jnp.cumsum(is_left) - 1
        own = is_left[:, None] & (columns[:, None] == jnp.arange(sizes.size)[None])
        return state._replace(step_matrix=jnp.where(own, sizes[:, None], steps.T))


def stepper_for(options: RpropOptions, is_matrix: bool, problem: Problem, like: Tree) -> Stepper:
    """The rule with the limits of `options`, which are for a tree `like`, and the problem's box."""
    _, eta_minus, eta_plus, *_ = options.sizes
    if is_matrix:
        own = matrix_rprop.Options(None, eta_minus, eta_plus, problem.box, retreat=True)
        return Stepper(matrix_rprop.build(own), jnp.inf, 2, 2**31 - 1)

    def limit(name: str) -> Array:
        size_at = options.size_for(name, like)
        sizes = jax.tree.map_with_path(lambda at, w: jnp.broadcast_to(size_at[at], w.shape), like)
        return flatten(sizes, problem.start.dtype)

    least, most = limit("min_step_size"), limit("max_step_size")
    sizes = options.sizes._replace(
        learning_rate=jnp.clip(1.0, least, most), min_step_size=least, max_step_size=most
    )
    return Stepper(rprop.build(replace(options, sizes=sizes, bounds=problem.box)), most, 10, 1000)


def resumed_steps(state: Tree, is_matrix: bool, problem: Problem) -> Array:
    """An earlier result's steps. The rest of its state belongs to its last point, not its best."""
    sizes = flatten(step_sizes(state), problem.start.dtype)
    usable = jnp.maximum(sizes, problem.eps * problem.scale(problem.start))
    if not (is_matrix and isinstance(state, MatrixState)):
        return usable
    factors = usable / jnp.where(sizes > 0, sizes, 1)
    return (factors[:, None] * state.step_matrix).T.astype(usable.dtype)


def as_tree(state: Tree, options: RpropOptions, params: Tree) -> Tree:
    """The state of the rule on a vector, as that of the same rule on the parameters."""
    if isinstance(state, MatrixState):
        origins, gradients = (unflatten(x, params) for x in (state.origins, state.last_gradients))
        return state._replace(origins=origins, last_gradients=gradients)
    trees = {name: unflatten(buffer, params) for name, buffer in read_state(state).items()}
    sizes = options.sizes._replace(learning_rate=trees["step_size"])
    return write_state(rprop.build(replace(options, sizes=sizes)).init(params), **trees)
