"""Matrix Rprop's state, and the view of it or of Kronecker Rprop's as step sizes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.numerics import nan_where
from optax_rms._base.types import Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._engine.creation import placed_like
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.matrix_rprop.blocks import (
    Block,
    Plan,
    reach,
    restarted,
    unpack,
    with_reach,
)

# `MatrixState` or `KroneckerState`. They have the same methods, and B is the third field of each.
State: TypeAlias = Any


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

    @staticmethod
    def plan(like: Tree) -> Plan:
        size = max(size_of(like), 1)  # Orbax saves no empty array
        return [[(size, size)]]

    @staticmethod
    def pack(blocks: list[Block]) -> Array:
        return blocks[0][0]


def size_of(tree: Tree) -> int:
    """Unlike `optax.tree.size`, this takes leaves that are mere shapes."""
    return sum(map(np.size, jax.tree.leaves(tree)))


def shapes(state: State) -> Tree:
    """A tree that is shaped like the parameters, after any leading axes."""
    return state.last_gradients


def _for_each_run(function: Callable[..., Array], state: State, *vectors: Array) -> Array:
    """`function(blocks, *vectors)`, over any leading axes that `vmap` or `scan` has added."""
    (steps,) = jax.tree.leaves(state[2])  # Flax NNX boxes it
    plan = state.plan(_one_run(state))

    def for_one(steps: Array, *vectors: Array) -> Array:
        return function(unpack(plan, steps), *vectors)

    return reduce(lambda f, _: jax.vmap(f), _leading(state), for_one)(steps, *vectors)


def _leading(state: State) -> tuple[int, ...]:
    return jax.tree.leaves(state[2])[0].shape[: -2 if isinstance(state, MatrixState) else -1]


def _one_run(state: State) -> Tree:
    count = len(_leading(state))
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape[count:], x.dtype) if count else x, shapes(state)
    )


@compiled()
def read(state: State) -> dict[str, Tree]:
    """Each parameter's reach: the furthest that one step can take it."""
    return {"step_size": unflatten(_for_each_run(reach, state), _one_run(state))}


@compiled()
def _with_reach(state: State, sizes: Array, old_sizes: Array) -> Array:
    def rescale(blocks: list[Block], sizes: Array) -> Array:
        return state.pack(with_reach(blocks, sizes))

    (steps,) = jax.tree.leaves(state[2])
    is_same = (sizes == old_sizes).all()  # so that writing what was read changes nothing
    return jnp.where(is_same, steps, _for_each_run(rescale, state, sizes))


def read_origins(state: State) -> Tree:
    """Each weight's origin, or NaN where it has none."""
    if state.origins is None:
        return None
    (has,) = jax.tree.leaves(state.has_origins)
    return jax.tree.map(
        lambda x: nan_where(~has.reshape(has.shape + (1,) * (x.ndim - has.ndim)), x), state.origins
    )


def write(state: State, values: Callable[[str], list[Array | None]]) -> State:
    """`state` with `values(name)` in the leaves of each buffer, except where a value is None."""
    olds, sizes = jax.tree.leaves(read(state)), values("step_size")
    flat = partial(flatten, dtype=common_dtype(olds), leading=_leading(state))
    if any(size is not None for size in sizes):
        news = [old if new is None else new for old, new in zip(olds, sizes, strict=True)]
        steps = _with_reach(state, flat(news), flat(olds))
        state = state._make([*state[:2], jax.tree.map(lambda _: steps, state[2]), state[3]])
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


def reset(state: State, like: State, masks: Tree) -> State:
    """`state` with the steps of `like` where `masks` hold. Its last good point is then no more."""
    mask = flatten(masks, bool, _leading(state))
    (new,) = jax.tree.leaves(like[2])
    if not mask.size:
        return state

    def restart(blocks: list[Block], new: Array, mask: Array) -> Array:
        mixed = restarted(blocks, unpack(state.plan(_one_run(state)), new), mask)
        return jnp.where(mask.any(), state.pack(mixed), state.pack(blocks))

    steps = _for_each_run(restart, state, new, mask)
    has_origins = jax.tree.map(lambda has: has & ~mask.any(-1), state.has_origins)
    return state._make([has_origins, state[1], jax.tree.map(lambda _: steps, state[2]), state[3]])
