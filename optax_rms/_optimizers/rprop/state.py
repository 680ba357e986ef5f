"""Rprop's states: one for each family of its recurrences, since each has its own use for a flag.

In every one, `step_sizes` is Δ and `signs` is an int8 that says what each sign just did. 16-bit
storage packs the signs in with the sizes where it can, and `signs` is then None. `last_value` is
the last good loss, which only iRprop+ keeps up. The fields are so ordered that Equinox, which reads
by position, fails on another family's state or one of format 1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import nan_where, sign_of, working_dtype
from optax_rms._base.types import Tree
from optax_rms._engine.creation import nearest_codes, placed_like
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.rprop.formulas import Shrink
from optax_rms._storage import PACKED, TRENDS, codec_of, codes_of
from optax_rms._storage.codec import Codec, Codes, Layout, unwrap, wrap
from optax_rms._storage.step_sizes import Trend

# Stands for a loss that is not known. It is above any real one, yet replicas can average it.
UNKNOWN_LOSS = 2.0**100


class ForwardState(NamedTuple):
    """The state of the variants that never take a move back."""

    signs: Tree
    step_sizes: Tree
    last_value: Array


class UndoingState(NamedTuple):
    """The state of Rprop+ and iRprop+.

    Where a sign has just flipped, `step_sizes` still holds the move to undo, and `shrink` is what
    the next step will do to it. Its floor is a tree if `min_step_size` is not one number.
    """

    shrink: Shrink
    signs: Tree
    step_sizes: Tree
    last_value: Array


class ReturningState(NamedTuple):
    """The state of a run that retreats, or that undoes moves which bounds may have cut short."""

    origins: Tree
    signs: Tree
    step_sizes: Tree
    last_value: Array


State: TypeAlias = ForwardState | UndoingState | ReturningState


def _layout(state: State) -> Layout:
    return (PACKED if state.signs is None else codec_of(state.step_sizes)).layout


def shapes(state: State) -> Tree:
    """The tree that holds the step sizes, in whichever storage."""
    return codes_of(state.step_sizes)


def _columns(state: State) -> list[tuple[Codes | None, Codes, Shrink | None]]:
    """Each leaf's codes for its trend and its size, and the shrinking that a flip has put off."""
    sizes = jax.tree.leaves(shapes(state))
    signs = jax.tree.leaves(state.signs) or [None] * len(sizes)
    shrinks: list[Shrink | None] = [None] * len(sizes)
    if isinstance(state, UndoingState):
        floors = jax.tree.leaves(state.shrink.floor)
        floors *= len(sizes) if len(floors) == 1 else 1
        (factor,) = jax.tree.leaves(state.shrink.factor)  # Flax NNX boxes it
        shrinks = [Shrink(factor, floor) for floor in floors]
    return list(zip(signs, sizes, shrinks, strict=True))


@compiled(static=1)
def _decode(
    codec: Codec[Array], signs: Codes | None, sizes: Codes, shrink: Shrink | None
) -> tuple[Trend, Array, Array]:
    """A leaf's trend, its size as stored, and its true size."""
    trend, size = (
        PACKED.decode(sizes) if signs is None else (TRENDS.decode(signs), codec.decode(sizes))
    )
    if shrink is None:
        return trend, size, size
    # A state from vmap or scan has leading axes, which the scalars must line up with.
    aligned = (x.reshape(x.shape + (1,) * (size.ndim - x.ndim)).astype(size.dtype) for x in shrink)
    return trend, size, jnp.where(trend.flipped, Shrink(*aligned).applied_to(size), size)


def read(state: State) -> dict[str, Tree]:
    """The step sizes and the stored signs, as trees of floats."""
    rows = [_decode(codec_of(state.step_sizes), *column) for column in _columns(state)]
    tree_of = partial(jax.tree.unflatten, jax.tree.structure(shapes(state)))
    return {
        "step_size": tree_of([size for _, _, size in rows]),
        "sign": tree_of([trend.sign.astype(size.dtype) for trend, _, size in rows]),
    }


@compiled(static=4)
def _encode(
    codec: Codec[Array],
    is_packed: bool,
    dtype: jnp.dtype,
    has_origins: bool,
    old: tuple[Codes | None, Codes, Shrink | None] | None,
    sign: Array | None,
    size: Array | None,
) -> tuple[Codes | None, Codes]:
    """A leaf's new codes. An element that is written as it reads keeps all that it had."""
    if old is None:
        assert sign is not None and size is not None
        zeros = jnp.zeros(size.shape, jnp.int32)
        trend, stored, true = (
            Trend(zeros, zeros, zeros != 0),
            zeros.astype(dtype),
            zeros.astype(dtype),
        )
    else:
        trend, stored, true = _decode(codec, *old)
    new_sign = trend.sign if sign is None else sign_of(sign)
    new_size = true if size is None else jnp.clip(size.astype(dtype), 0, jnp.finfo(dtype).max)
    is_same = (new_sign == trend.sign) & (has_origins | (new_size == true))
    trend = Trend(new_sign, jnp.where(is_same, trend.change, 0), trend.flag & is_same)
    if old is not None and old[2] is not None:
        new_size = jnp.where(trend.flipped, stored, new_size)
    if is_packed:
        return None, nearest_codes(PACKED, (trend, new_size))
    return nearest_codes(TRENDS, trend), nearest_codes(codec, new_size)


def read_origins(state: State) -> Tree:
    """Each weight's origin, or NaN where it has none. Only a `ReturningState` has any."""
    if not isinstance(state, ReturningState):
        return None
    has_origin = jax.tree.map(lambda codes: TRENDS.decode(codes).has_origin, state.signs)
    return jax.tree.map(lambda has, origin: nan_where(~has, origin), has_origin, state.origins)


def _write_origins(state: ReturningState, origins: list[Array | None]) -> ReturningState:
    """`state` with these origins, where NaN means none. A leaf that is given None stays."""
    (signs, structure), olds = jax.tree.flatten(state.signs), jax.tree.leaves(state.origins)
    for index, origin in enumerate(origins):
        if origin is not None:
            origin = placed_like(olds[index], origin).astype(olds[index].dtype)
            trend = TRENDS.decode(signs[index])._replace(flag=~jnp.isnan(origin))
            signs[index], olds[index] = nearest_codes(TRENDS, trend), jnp.nan_to_num(origin)
    return state._replace(
        signs=jax.tree.unflatten(structure, signs), origins=jax.tree.unflatten(structure, olds)
    )


def write(state: State, values: Callable[[str], list[Array | None]]) -> State:
    """`state` with `values(name)` in the leaves of each buffer, except where a value is None."""
    encode = partial(_encode, codec_of(state.step_sizes), state.signs is None)
    rows = []
    for old, *new in zip(_columns(state), values("sign"), values("step_size"), strict=True):
        like, has_origins = old[1], isinstance(state, ReturningState)
        placed = [None if value is None else placed_like(like, value) for value in new]
        has_values = not isinstance(like, jax.ShapeDtypeStruct)
        rows.append(encode(working_dtype(like), has_origins, old if has_values else None, *placed))
    layout, tree_of = (
        _layout(state),
        partial(jax.tree.unflatten, jax.tree.structure(shapes(state))),
    )
    wrapped = wrap(layout, tree_of([row[1] for row in rows]), unwrap(layout, state.step_sizes)[1])
    trends = None if state.signs is None else tree_of([row[0] for row in rows])
    state = state._replace(signs=trends, step_sizes=wrapped)
    return _write_origins(state, values("origin")) if isinstance(state, ReturningState) else state
