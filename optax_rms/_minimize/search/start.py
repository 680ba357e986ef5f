"""From the arguments of `minimize` to a problem on one vector, and its first round."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._base.types import Scalar, Tree
from optax_rms._base.vectors import flatten
from optax_rms._minimize.check.verdict import TOLERANCE
from optax_rms._minimize.loss.function import Loss
from optax_rms._minimize.loss.problem import Box, Point, Problem
from optax_rms._minimize.search import descent
from optax_rms._minimize.search.rules import SearchRule
from optax_rms._optimizers import bounds
from optax_rms._optimizers.matrix_rprop.transform import first_step_sizes


def prepare(
    loss: Loss,
    params: Tree,
    rule: SearchRule,
    state: Tree,
    max_steps: int | Array,
    tolerance: Scalar | None,
) -> tuple[Tree, SearchRule, descent.Round]:
    """The problem's arrays leave out the data, which would be copied on their way through `jit`."""
    start = flatten(params, loss.dtype)
    typical, true_box = jnp.where(start == 0, 1, jnp.abs(start)), _box(loss, rule, params)
    share = jnp.maximum(TOLERANCE if tolerance is None else tolerance, 8 * loss.eps)
    box = true_box if rule.options.bounds is None else true_box.just_inside(typical, loss.eps)
    problem = Problem(
        loss, [], start, typical, true_box, box, share.astype(loss.dtype), jnp.asarray(max_steps)
    )
    weights, sizes = box.clip(start), first_step_sizes(rule.options.sizes.learning_rate, params)
    fresh = rule.state_for(problem, params, weights, sizes)
    state = fresh if state is None else rule.resumed(fresh, state, loss.eps * typical, params)
    nowhere = Point(start, jnp.full((), jnp.inf, loss.dtype), jnp.zeros_like(start))
    first = descent.begun(loss, weights, state, jnp.int32(0), nowhere)
    is_inside = (true_box.clip(start) == start).all() | ~jnp.isfinite(start).all()
    return problem.arrays, rule, first._replace(goes_on=is_inside)


def _box(loss: Loss, rule: SearchRule, params: Tree) -> Box:
    found = bounds.of_each(rule.options.bounds, params)

    def side(index: int) -> Array:
        def bound(path: KeyPath, w: Array) -> Array:
            box = bounds.inward(*found.get(path, (-np.inf, np.inf)), w.dtype)
            return jnp.broadcast_to(box[index], w.shape)

        return flatten(jax.tree.map_with_path(bound, params), loss.dtype)

    return Box(side(0), side(1))
