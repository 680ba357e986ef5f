"""The rules that a fit can run, behind what its rounds need of any of them."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.arguments import STATIC
from optax_rms._base.types import Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._minimize.problem import Box, Point, Task
from optax_rms._optimizers.kronecker_rprop.state import KroneckerState, is_mostly_diagonal
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.rprop import transform as rprop
from optax_rms._optimizers.rprop.options import Options
from optax_rms._state.api import read_state, step_sizes, write_state

NEVER = 2**31 - 1
Family: TypeAlias = Literal["matrix", "kronecker", "rprop"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """A rule that retreats, for the weights as one vector. `like` is the parameters' tree."""

    options: Options
    family: Family = field(metadata=STATIC)

    @property
    def patience(self) -> int:
        """How many negligible steps in a row make it worth checking for a minimum."""
        return 2 if self.family == "matrix" else 10

    def longest_round(self, like: Tree) -> int:
        """A rule that keeps to the axes crawls along a valley, and needs Newton's step."""
        is_diagonal = self.family == "kronecker" and is_mostly_diagonal(like)
        return 1000 if is_diagonal or self.family == "rprop" else NEVER

    def limit(self, name: str, like: Tree) -> Array:
        size_at = self.options.size_for(name, like)
        sizes = jax.tree.map_with_path(lambda at, w: jnp.full(w.shape, size_at[at], w.dtype), like)
        return flatten(sizes, common_dtype(like))

    def _own_form(self, vector: Array, like: Tree) -> Tree:
        """Only Kronecker Rprop needs the leaves. The others are quicker on one array."""
        return unflatten(vector, like) if self.family == "kronecker" else vector

    def _transformation(self, box: Box, like: Tree) -> Transformation:
        sizes, bounds = self.options.sizes, None
        if self.options.bounds is not None:
            bounds = self._own_form(box.low, like), self._own_form(box.high, like)
        if self.family != "rprop":
            kind = MatrixState if self.family == "matrix" else KroneckerState
            ceiling = None if self.family == "matrix" else jnp.inf
            etas = sizes.eta_minus, sizes.eta_plus
            return matrix_rprop.build(
                matrix_rprop.Options(kind, None, *etas, bounds, True, ceiling)
            )
        least, most = self.limit("min_step_size", like), self.limit("max_step_size", like)
        first = jnp.clip(1.0, least, most)
        sizes = sizes._replace(learning_rate=first, min_step_size=least, max_step_size=most)
        return rprop.build(replace(self.options, sizes=sizes, bounds=bounds))

    def step(
        self, box: Box, like: Tree, point: Point, state: Tree, is_good: Array
    ) -> tuple[Array, Tree]:
        """The rule's update and next state. It retreats from a point that is not good."""
        gradient, weights = (self._own_form(x, like) for x in (point.gradient, point.weights))
        tx, value = self._transformation(box, like), jnp.where(is_good, point.value, jnp.inf)
        updates, state = tx.update(gradient, state, weights, value=value)
        return flatten(updates, value.dtype), state

    def state_for(self, task: Task, like: Tree, weights: Array, steps: Array) -> Tree:
        """A new state, from a vector of step sizes, or from a matrix with a step in each row."""
        state: Tree = self._transformation(task.box, like).init(self._own_form(weights, like))
        if self.family != "matrix":
            return write_state(state, step_size=self._own_form(steps, like))
        if steps.ndim == 1:
            return state._replace(step_matrix=jnp.diag(steps))
        # A weight on a bound must be able to move again, so it takes one of the empty rows.
        is_empty, is_left = ~steps.any(1), ~steps.any(0)
        is_own = is_empty[:, None] & is_left & (is_empty.cumsum()[:, None] == is_left.cumsum())
        sizes = jnp.finfo(steps.dtype).eps ** 0.5 * (jnp.abs(weights) + task.typical)
        return state._replace(step_matrix=jnp.where(is_own, sizes, steps).T)

    def resumed(self, fresh: Tree, state: Tree, least: Array, like: Tree) -> Tree:
        """`fresh` with an earlier result's steps. The rest of that is not for its best point."""
        if type(state) is type(fresh) and self.family != "rprop":
            fresh = fresh._make([*fresh[:2], state[2].astype(least.dtype), fresh[3]])
        sizes = jnp.maximum(flatten(step_sizes(state), least.dtype), least)
        return write_state(fresh, step_size=self._own_form(sizes, like))

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        """The state of the rule on a vector, as that of the same rule on the parameters."""
        if self.family == "kronecker":
            return state
        if self.family == "matrix":
            origins, gradients = (
                unflatten(x, params) for x in (state.origins, state.last_gradients)
            )
            return state._replace(origins=origins, last_gradients=gradients)
        trees = {name: unflatten(buffer, params) for name, buffer in read_state(state).items()}
        sizes = self.options.sizes._replace(learning_rate=trees["step_size"])
        return write_state(rprop.build(replace(self.options, sizes=sizes)).init(params), **trees)
