"""The rules that a fit can run, behind what its rounds need of any of them."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.arguments import STATIC
from optax_rms._base.types import Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._minimize.loss import Loss
from optax_rms._minimize.problem import Point, Task
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.rprop import transform as rprop
from optax_rms._optimizers.rprop.options import Options
from optax_rms._state.api import read_state, step_sizes, write_state

NEVER = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """A rule that retreats, on the weights as one vector."""

    options: Options
    is_matrix: bool = field(metadata=STATIC)

    @property
    def patience(self) -> int:
        """How many negligible steps in a row make it worth checking for a minimum."""
        return 2 if self.is_matrix else 10

    @property
    def longest_round(self) -> int:
        """A rule that keeps to the axes crawls along a valley, and needs Newton's step."""
        return NEVER if self.is_matrix else 1000

    def limit(self, name: str, like: Tree) -> Array:
        size_at = self.options.size_for(name, like)
        return self.flat(
            jax.tree.map_with_path(lambda at, w: jnp.full(w.shape, size_at[at], w.dtype), like)
        )

    def flat(self, tree: Tree) -> Array:
        return flatten(tree, common_dtype(tree))

    def _transformation(self, loss: Loss, task: Task) -> Transformation:
        box = None if self.options.bounds is None else tuple(task.box)
        sizes = self.options.sizes
        if self.is_matrix:
            return matrix_rprop.build(
                matrix_rprop.Options(None, sizes.eta_minus, sizes.eta_plus, box, retreat=True)
            )
        least, most = (self.limit(f"{m}_step_size", loss.program.params) for m in ("min", "max"))
        first = jnp.clip(1.0, least, most)
        sizes = sizes._replace(learning_rate=first, min_step_size=least, max_step_size=most)
        return rprop.build(replace(self.options, sizes=sizes, bounds=box))

    def step(
        self, loss: Loss, task: Task, point: Point, state: Tree, is_good: Array
    ) -> tuple[Tree, Tree]:
        """The rule's update and next state. It retreats from a point that is not good."""
        tx, value = self._transformation(loss, task), jnp.where(is_good, point.value, jnp.inf)
        return tx.update(point.gradient, state, point.weights, value=value)

    def state_for(self, loss: Loss, task: Task, weights: Array, steps: Array) -> Tree:
        """A new state, from a vector of step sizes, or from a matrix with a step in each row."""
        state = self._transformation(loss, task).init(weights)
        if not self.is_matrix:
            return write_state(state, step_size=steps)
        if steps.ndim == 1:
            return state._replace(step_matrix=jnp.diag(steps))
        # A weight on a bound must be able to move again, so it takes one of the rows that are empty.
        is_empty, is_left = ~steps.any(1), ~steps.any(0)
        is_own = is_empty[:, None] & is_left & (is_empty.cumsum()[:, None] == is_left.cumsum())
        sizes = loss.eps**0.5 * (jnp.abs(weights) + task.typical)
        return state._replace(step_matrix=jnp.where(is_own, sizes, steps).T)

    def resumed_steps(self, state: Tree, least: Array) -> Array:
        """An earlier result's steps. The rest of its state is for its last point, not its best."""
        sizes = flatten(step_sizes(state), least.dtype)
        usable = jnp.maximum(sizes, least)
        if not (self.is_matrix and isinstance(state, MatrixState)):
            return usable
        factors = usable / jnp.where(sizes > 0, sizes, 1)
        return (factors[:, None] * state.step_matrix).T.astype(usable.dtype)

    def as_tree(self, state: Tree, params: Tree) -> Tree:
        """The state of the rule on a vector, as that of the same rule on the parameters."""
        if isinstance(state, MatrixState):
            origins, gradients = (
                unflatten(x, params) for x in (state.origins, state.last_gradients)
            )
            return state._replace(origins=origins, last_gradients=gradients)
        trees = {name: unflatten(buffer, params) for name, buffer in read_state(state).items()}
        sizes = self.options.sizes._replace(learning_rate=trees["step_size"])
        return write_state(rprop.build(replace(self.options, sizes=sizes)).init(params), **trees)
