"""Reads and writes the buffers of our rules' stages, under the names that `read_state` gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from optax_rms._base.numerics import largest_square, widen, working_dtype
from optax_rms._base.trees import PlainKeyPath, plain_key_path
from optax_rms._base.types import Tree
from optax_rms._engine import checks
from optax_rms._engine.creation import nearest_codes, placed_like
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.kronecker_rmsprop.state import KroneckerRmsState
from optax_rms._optimizers.kronecker_rprop import state as kronecker_state
from optax_rms._optimizers.matrix_rprop import state as matrix_state
from optax_rms._optimizers.rmsprop.state import (
    ScaleByRmsWithCountState,
    ScaleByVarianceState,
    VelocityState,
)
from optax_rms._optimizers.rprop import state as rprop_state
from optax_rms._optimizers.smorms3.api import Smorms3State
from optax_rms._state.walk import Stage, map_stages, our_stages
from optax_rms._storage import codec_of, codes_of
from optax_rms._storage.codec import Codec, Codes, unwrap, wrap


class Slot(NamedTuple):
    """One parameter's part of one buffer."""

    stage: Stage
    name: str
    key_path: PlainKeyPath
    shape: tuple[int, ...]


# Gives the value to write into a slot, or None to leave it as it is.
Fetch: TypeAlias = Callable[[Slot], ArrayLike | None]

_NEVER_NEGATIVE = ("mean_square", "variance", "memory")
# For each stage that holds plain averages, the name of the buffer in each of its fields.
_FIELDS: dict[type, dict[str, str]] = {
    optax.ScaleByRmsState: {"nu": "mean_square"},
    ScaleByRmsWithCountState: {"nu": "mean_square"},
    ScaleByVarianceState: {"mu": "mean", "variance": "variance"},
    optax.TraceState: {"trace": "momentum"},
    VelocityState: {"velocity": "momentum"},
    KroneckerRmsState: {"whitened_momentum": "momentum"},
    Smorms3State: {name: name for name in Smorms3State._fields},
}
# Each other stage is read and written by the module that defines it.
_VIEWS = dict.fromkeys(get_args(rprop_state.State), rprop_state)
_VIEWS |= {
    matrix_state.MatrixState: matrix_state,
    kronecker_state.KroneckerRpropState: kronecker_state,
}


def is_rprop(stage: Stage) -> bool:
    """Whether a stage has step sizes."""
    return type(stage.node) in _VIEWS


def factor_shapes(stage: Stage, name: str) -> tuple[tuple[int, ...], ...] | None:
    """The shapes of the factors that a Kronecker rule has under a leaf's name, if any."""
    factors = getattr(stage.node, "factors", None) if stage.is_ours else None
    if not isinstance(factors, dict) or name not in factors:
        return None
    return tuple(map(jnp.shape, jax.tree.leaves(factors[name])))


def holds_rate(stage: Stage) -> bool:
    """Whether a stage is momentum with the rate inside it, as for `lr_in_momentum=True`."""
    return isinstance(stage.node, optax.TraceState)


def shapes(stage: Stage) -> Tree:
    """Some tree of a stage that is shaped like its parameters."""
    if is_rprop(stage):
        return _VIEWS[type(stage.node)].shapes(stage.node)
    return codes_of(stage.node[-1])


@compiled(static=3)
def _decode(codec: Codec[Array], name: str, is_negated: bool, codes: Codes) -> Array:
    value = widen(codec.decode(codes))
    if name == "momentum":  # a saved state may hold NaN for 0, as its formula says
        return jnp.where(jnp.isnan(value), 0, -value if is_negated else value)
    return value.real if name in _NEVER_NEGATIVE else value


@compiled(static=4)
def _encode(
    codec: Codec[Array], name: str, is_negated: bool, dtype: jnp.dtype, value: Array
) -> Array:
    value = value.astype(working_dtype(dtype))
    if name in _NEVER_NEGATIVE:  # a square that overflowed would freeze its weight for good
        value = jnp.clip(value.real, 0, largest_square(value.dtype))
    return jnp.array(nearest_codes(codec, -value if is_negated else value), dtype)


def read(stage: Stage) -> dict[str, Tree]:
    """A stage's buffers, as trees of floats."""
    if is_rprop(stage):
        return _VIEWS[type(stage.node)].read(stage.node)
    trees = {}
    for field, name in _FIELDS[type(stage.node)].items():
        buffer = getattr(stage.node, field)
        codec = codec_of(buffer)
        codes = unwrap(codec.layout, buffer)[0]
        is_float = (jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in jax.tree.leaves(codes))
        is_known = bool(codec.layout.codes) or all(is_float)
        checks.assert_state(is_known, f"State {field}", buffer, "in one of today's storages")
        # optax's trace sums updates, which have the opposite sign to the gradients.
        trees[name] = jax.tree.map(partial(_decode, codec, name, holds_rate(stage)), codes)
    return trees


def read_slots(state: Tree) -> list[tuple[Slot, Array]]:
    """Every leaf of every buffer in `state`, and also the "origin" that a retreat goes back to."""
    found = []
    for stage in our_stages(state):
        trees = read(stage)
        if is_rprop(stage):
            trees["origin"] = _VIEWS[type(stage.node)].read_origins(stage.node)
        for name, tree in trees.items():
            for path, leaf in jax.tree.leaves_with_path(tree):
                found.append((Slot(stage, name, plain_key_path(path), leaf.shape), leaf))
    return found


def write(state: Tree, fetch: Fetch) -> Tree:
    """`state` with whatever `fetch` gives. If it gives everything, the buffers may be shapes."""

    def value_for(stage: Stage, name: str, path: KeyPath, old: Array) -> ArrayLike | None:
        return fetch(Slot(stage, name, plain_key_path(path), jnp.shape(old)))

    def write_floats(stage: Stage, name: str, buffer: Tree) -> Tree:
        codec = codec_of(buffer)
        codes, phase = unwrap(codec.layout, buffer)

        def leaf(path: KeyPath, old: Array) -> Array:
            if (value := value_for(stage, name, path, old)) is None:
                return old
            dtype = jnp.result_type(old)
            return _encode(codec, name, holds_rate(stage), dtype, placed_like(old, value))

        return wrap(codec.layout, jax.tree.map_with_path(leaf, codes), phase)

    def write_stage(stage: Stage) -> Tree:
        node = stage.node
        if is_rprop(stage):
            leaves = jax.tree.leaves_with_path(shapes(stage))
            return _VIEWS[type(node)].write(
                node, lambda name: [value_for(stage, name, *leaf) for leaf in leaves]
            )
        if not stage.is_ours:
            return node
        fields = _FIELDS[type(node)].items()
        return node._replace(**{f: write_floats(stage, n, getattr(node, f)) for f, n in fields})

    return map_stages(write_stage, state)
