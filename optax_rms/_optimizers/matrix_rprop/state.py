"""Matrix Rprop's state, and the view of it as step sizes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.trees import size_of
from optax_rms._base.types import Tree
from optax_rms._base.vectors import flatten, length, unflatten
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.matrix_rules.formulas import with_row_lengths
from optax_rms._optimizers.matrix_rules.origins import read_origins as read_origins
from optax_rms._optimizers.matrix_rules.origins import shapes as shapes
from optax_rms._optimizers.matrix_rules.origins import with_origins, without_origins


class MatrixState(NamedTuple):
    """The first two fields are None unless the run retreats.

    Attributes:
      has_origins: Whether there has been a good point.
      origins: The last good point, from which the weights made their last move.
      step_matrix: B, with a row for each element of the parameters, in the order of their leaves.
      last_gradients: g′.
    """

    has_origins: Array | None
    origins: Tree
    step_matrix: Array
    last_gradients: Tree


def _matrix(state: MatrixState) -> Array:
    """B, out of any box of Flax NNX's. It has any leading axes that `vmap` or `scan` added."""
    return jax.tree.leaves(state.step_matrix)[0]


def _with_matrix(state: MatrixState, matrix: Array) -> MatrixState:
    return state._replace(step_matrix=jax.tree.map(lambda _: matrix, state.step_matrix))


@compiled()
def read(state: MatrixState) -> dict[str, Tree]:
    """Each parameter's step size: the length of its row, which is the furthest that it can move."""
    count = _matrix(state).ndim - 2
    one_run = jax.tree.map(
        lambda x: jnp.zeros(x.shape[count:], x.dtype) if count else x, shapes(state)
    )
    return {"step_size": unflatten(length(_matrix(state)), one_run)}


@compiled()
def _with_step_sizes(matrix: Array, news: list[Array], olds: list[Array]) -> Array:
    sizes, old = map(partial(flatten, dtype=matrix.dtype, leading=matrix.shape[:-2]), (news, olds))
    # Writing back what was read must change nothing, not even by rounding.
    return jnp.where((sizes == old).all(), matrix, with_row_lengths(matrix, sizes))


def write(state: MatrixState, values: Callable[[str], list[Array | None]]) -> MatrixState:
    """`state` with `values(name)` in the leaves of each buffer, except where a value is None."""
    olds, sizes = jax.tree.leaves(read(state)), values("step_size")
    if size_of(sizes):
        news = [old if new is None else new for old, new in zip(olds, sizes, strict=True)]
        state = _with_matrix(state, _with_step_sizes(_matrix(state), news, olds))
    return state if state.origins is None else with_origins(state, values("origin"))


def reset(state: MatrixState, like: MatrixState, masks: Tree) -> MatrixState:
    """`state` with the rows of `like` where `masks` hold. It then has no last good point."""
    if not size_of(masks):
        return state
    mask = flatten(masks, bool, _matrix(state).shape[:-2])
    matrix = jnp.where(mask[..., None], _matrix(like), _matrix(state))
    return without_origins(_with_matrix(state, matrix), masks)
