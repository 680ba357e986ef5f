"""The three rules that a fit can run, behind the few methods that its rounds need.

Each rule retreats from bad points. The rounds hold the weights as one vector, and `like` is always
the parameters' tree.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_rms._base.types import Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._minimize.loss.problem import Point, Problem
from optax_rms._optimizers.factors.tree import BLOCK_SIZE, Blocking
from optax_rms._optimizers.kronecker_rprop import transform as kronecker_rprop
from optax_rms._optimizers.kronecker_rprop.state import KroneckerRpropState
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.matrix_rules import transform as matrix_rules
from optax_rms._optimizers.rprop import transform as rprop
from optax_rms._optimizers.rprop.options import Options
from optax_rms._state.api import read_state, step_sizes, write_state

NEVER = 2**31 - 1


@dataclass(frozen=True)
class SearchRule:
    """What the three have in common.

    Attributes:
      has_matrix: Whether its steps can point in any direction, and so follow the whole Hessian.
      eta_minus: Its default η⁻.
      patience: How many negligible steps in a row make it worth checking for a minimum.
      longest_round: The steps after which its point is checked even if it is still gaining. A rule
        with no whole matrix crawls along some valleys, until Newton's step helps it.
    """

    options: Options
    has_matrix: ClassVar[bool] = False
    eta_minus: ClassVar[float] = 0.2
    patience: ClassVar[int] = 10
    longest_round: ClassVar[int] = 1000

    def transformation(self, problem: Problem, like: Tree, weights: Array) -> Transformation:
        raise NotImplementedError

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        """The state, as that of the same rule on the parameters themselves."""
        raise NotImplementedError

    def own_form(self, vector: Array, like: Tree) -> Tree:
        """What the transformation works on. One array is quickest, unless it needs the leaves."""
        return vector

    def with_matrices_of(self, fresh: Tree, old: Tree) -> Tree:
        """`fresh` with the directions that an earlier state has learned, if they fit it."""
        return fresh

    def limit(self, name: str, like: Tree) -> Array:
        size_at = self.options.size_for(name, like)
        sizes = jax.tree.map_with_path(lambda at, w: jnp.full(w.shape, size_at[at], w.dtype), like)
        return flatten(sizes, common_dtype(like))

    def bounds(self, problem: Problem, like: Tree) -> tuple[Tree, Tree] | None:
        low, high = (self.own_form(side, like) for side in problem.box)
        return None if self.options.bounds is None else (low, high)

    def step(
        self, problem: Problem, like: Tree, point: Point, state: Tree, is_good: Array
    ) -> tuple[Array, Tree]:
        """The rule's update and next state. It retreats from a point that is not good."""
        gradient, weights = (self.own_form(x, like) for x in (point.gradient, point.weights))
        value = jnp.where(is_good, point.value, jnp.inf)
        tx = self.transformation(problem, like, point.weights)
        updates, state = tx.update(gradient, state, weights, value=value)
        return flatten(updates, value.dtype), state

    def state_for(self, problem: Problem, like: Tree, weights: Array, steps: Array) -> Tree:
        """A new state with these step sizes."""
        state = self.transformation(problem, like, weights).init(self.own_form(weights, like))
        return write_state(state, step_size=self.own_form(steps, like))

    def resumed(self, fresh: Tree, old: Tree, least: Array, like: Tree) -> Tree:
        """`fresh` with the steps of an earlier result's state.

        The old state's last gradient and origins are left out. They belong to the point where the
        earlier fit stopped, which need not be the best point that it returned.
        """
        sizes = jnp.maximum(flatten(step_sizes(old), least.dtype), least)
        return write_state(self.with_matrices_of(fresh, old), step_size=self.own_form(sizes, like))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlainRprop(SearchRule):
    eta_minus = 0.5

    def transformation(self, problem: Problem, like: Tree, weights: Array) -> Transformation:
        least, most = self.limit("min_step_size", like), self.limit("max_step_size", like)
        sizes = self.options.sizes._replace(
            learning_rate=jnp.clip(1.0, least, most), min_step_size=least, max_step_size=most
        )
        return rprop.build(replace(self.options, sizes=sizes, bounds=self.bounds(problem, like)))

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        trees = {name: unflatten(buffer, params) for name, buffer in read_state(state).items()}
        sizes = self.options.sizes._replace(learning_rate=trees["step_size"])
        return write_state(rprop.build(replace(self.options, sizes=sizes)).init(params), **trees)


def _matrix_options(options: Options, bounds: tuple[Tree, Tree] | None) -> matrix_rules.Options:
    """The first step size is a stand-in, since `state_for` writes the real ones."""
    return matrix_rules.Options(1.0, options.sizes.eta_minus, options.sizes.eta_plus, bounds, True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MatrixRprop(SearchRule):
    has_matrix = True
    patience = 2
    longest_round = NEVER

    def transformation(self, problem: Problem, like: Tree, weights: Array) -> Transformation:
        return matrix_rprop.build(_matrix_options(self.options, self.bounds(problem, like)))

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        origins, gradients = (unflatten(x, params) for x in (state.origins, state.last_gradients))
        return state._replace(origins=origins, last_gradients=gradients)

    def with_matrices_of(self, fresh: Tree, old: Tree) -> Tree:
        if not isinstance(old, MatrixState):
            return fresh
        return fresh._replace(step_matrix=old.step_matrix.astype(fresh.step_matrix.dtype))

    def state_for(self, problem: Problem, like: Tree, weights: Array, steps: Array) -> Tree:
        """`steps` may also be a matrix, with a step in each row."""
        state: Tree = self.transformation(problem, like, weights).init(weights)
        if steps.ndim == 1:
            return state._replace(step_matrix=jnp.diag(steps))
        # A weight that a bound holds has no part in any of the steps, and leaves one row empty. It
        # must be able to move again, so that row becomes a small step along its own axis.
        is_empty, is_left = ~steps.any(1), ~steps.any(0)
        is_own = is_empty[:, None] & is_left & (is_empty.cumsum()[:, None] == is_left.cumsum())
        sizes = jnp.finfo(steps.dtype).eps ** 0.5 * (jnp.abs(weights) + problem.typical)
        return state._replace(step_matrix=jnp.where(is_own, sizes, steps).T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KroneckerRprop(SearchRule):
    def transformation(self, problem: Problem, like: Tree, weights: Array) -> Transformation:
        options = _matrix_options(self.options, self.bounds(problem, like))
        # With no ceiling, a flat direction such as a softmax's intercepts would drift until
        # rounding spoiled the fit. This one grows with the weights, but too slowly to compound.
        sizes = unflatten(problem.typical + abs(weights) / 1000, like)
        ceilings = jax.tree.map(lambda leaf: leaf.max(initial=0), sizes)
        return kronecker_rprop.build(options, ceilings, Blocking(BLOCK_SIZE, None))

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        return state

    def own_form(self, vector: Array, like: Tree) -> Tree:
        return unflatten(vector, like)

    def with_matrices_of(self, fresh: Tree, old: Tree) -> Tree:
        if not isinstance(old, KroneckerRpropState):
            return fresh
        if jax.tree.map(jnp.shape, old.factors) != jax.tree.map(jnp.shape, fresh.factors):
            return fresh
        return fresh._replace(factors=optax.tree.cast_like(old.factors, fresh.factors))
