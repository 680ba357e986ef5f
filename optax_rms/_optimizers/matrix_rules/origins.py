"""The last good point, which a matrix rule keeps so that it can retreat to it.

Both rules' states have the fields `has_origins`, `origins` and `last_gradients`. The first two are
None unless the run retreats.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import nan_where
from optax_rms._base.types import Tree
from optax_rms._engine.creation import placed_like

State: TypeAlias = Any


def shapes(state: State) -> Tree:
    """A tree that is shaped like the parameters, after any leading axes."""
    return state.last_gradients


def read_origins(state: State) -> Tree:
    """Each weight's origin, or NaN where it has none."""
    if state.origins is None:
        return None
    (has,) = jax.tree.leaves(state.has_origins)  # Flax NNX boxes it
    return jax.tree.map(
        lambda x: nan_where(~has.reshape(has.shape + (1,) * (x.ndim - has.ndim)), x), state.origins
    )


def with_origins(state: State, values: list[Array | None]) -> State:
    """`state` with these origins for its leaves. A point needs all of its weights, or it stays."""
    olds, structure = jax.tree.flatten(state.origins)
    origins = [value for value in values if value is not None]
    if not olds or len(origins) < len(olds):
        return state
    news = [placed_like(x, new).astype(x.dtype) for x, new in zip(olds, origins, strict=True)]
    state = state._replace(
        has_origins=jax.tree.map(jnp.ones_like, state.has_origins),
        origins=jax.tree.unflatten(structure, map(jnp.nan_to_num, news)),
    )
    return without_origins(state, list(map(jnp.isnan, news)))


def without_origins(state: State, masks: Tree) -> State:
    """`state` with no last good point, in each run for which any of the masks holds."""

    def kept(has: Array) -> Array:
        for mask in jax.tree.leaves(masks):
            has &= ~mask.any(tuple(range(has.ndim, mask.ndim)))
        return has

    return state._replace(has_origins=jax.tree.map(kept, state.has_origins))
