"""Matrix Rprop's state, and its view as a step size for each parameter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import nan_where
from optax_rms._base.types import Tree
from optax_rms._base.vectors import flatten, length, unflatten
from optax_rms._engine.creation import placed_like
from optax_rms._engine.leaf import compiled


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


def shapes(state: MatrixState) -> Tree:
    """A tree that is shaped like the parameters, after any leading axes."""
    return state.last_gradients


def _matrix(state: MatrixState) -> Array:
    return jax.tree.leaves(state.step_matrix)[0]  # Flax NNX boxes it


@compiled()
def read(state: MatrixState) -> dict[str, Tree]:
    """Each parameter's reach: the furthest that one step can take it, which is its row's length."""
    reach, like = length(_matrix(state)), shapes(state)
    if reach.ndim > 1:  # from vmap or scan
        like = jax.tree.map(lambda x: jnp.zeros(x.shape[reach.ndim - 1 :], x.dtype), like)
    return {"step_size": unflatten(reach, like)}


def read_origins(state: MatrixState) -> Tree:
    """Each weight's origin, or NaN where it has none."""
    if state.origins is None:
        return None
    (has,) = jax.tree.leaves(state.has_origins)
    return jax.tree.map(
        lambda x: nan_where(~has.reshape(has.shape + (1,) * (x.ndim - has.ndim)), x), state.origins
    )


def write(state: MatrixState, values: Callable[[str], list[Array | None]]) -> MatrixState:
    """`state` with `values(name)` in the leaves of each buffer, except where a value is None."""
    matrix, olds = _matrix(state), jax.tree.leaves(read(state))
    flat = partial(flatten, dtype=matrix.dtype, leading=matrix.shape[:-2])

    sizes = values("step_size")
    if any(size is not None for size in sizes):
        news = [old if new is None else new for old, new in zip(olds, sizes, strict=True)]
        new, old = (flat(x)[..., None] for x in (news, olds))
        # A row keeps its direction. One that has none goes along its own axis.
        axes = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
        rows = jnp.where(old > 0, matrix / jnp.where(old > 0, old, 1), axes)
        scaled = jnp.where(new == old, matrix, jnp.maximum(new, 0) * rows)
        state = state._replace(step_matrix=jax.tree.map(lambda _: scaled, state.step_matrix))
    if state.origins is None:
        return state
    origins = [origin for origin in values("origin") if origin is not None]
    olds, structure = jax.tree.flatten(state.origins)
    if not origins or len(origins) < len(olds):  # a point needs all of its weights
        return state
    news = [placed_like(x, new).astype(x.dtype) for x, new in zip(olds, origins, strict=True)]
    has_origins = ~jnp.isnan(flat(news)).any(-1)
    return state._replace(
        has_origins=jax.tree.map(lambda _: has_origins, state.has_origins),
        origins=jax.tree.unflatten(structure, map(jnp.nan_to_num, news)),
    )
