"""Finds our rules' stages inside any state, and reads and writes the buffers of each by name.

The names are those of `read_state`, but that momentum is `trace` if it holds the rate and
`velocity` if not.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_rms import _rprop_state
from optax_rms._engine import checks
from optax_rms._engine.creation import nearest_codes, placed_like
from optax_rms._engine.leaf import compiled
from optax_rms._engine.schedule import RateState
from optax_rms._numerics import largest_square, widen, working_dtype
from optax_rms._paths import Place, place_of
from optax_rms._retired import Log8
from optax_rms._rmsprop_step import ScaleByRmsWithCountState, ScaleByVarianceState, VelocityState
from optax_rms._smorms3 import Smorms3State
from optax_rms._storage import codec_of
from optax_rms._storage.codec import Codec, Codes, hold, unhold
from optax_rms._types import Tree

# From a buffer's name, a parameter's place and its shape, the value to write or None.
Fetch: TypeAlias = Callable[[str, Place, tuple[int, ...]], ArrayLike | None]

MOMENTA = ("trace", "velocity")
_NEVER_NEGATIVE = ("mean_square", "variance", "memory")
_SCALING: dict[type, dict[str, str]] = {
    optax.ScaleByRmsState: {"nu": "mean_square"},
    ScaleByRmsWithCountState: {"nu": "mean_square"},
    ScaleByVarianceState: {"mu": "mean", "variance": "variance"},
}
# For each stage that holds floats, the name of the buffer in each of its fields.
_FIELDS: dict[type, dict[str, str]] = _SCALING | {
    optax.TraceState: {"trace": "trace"},
    VelocityState: {"velocity": "velocity"},
    Smorms3State: {name: name for name in Smorms3State._fields},
}


def has_our_trace(node: Tree) -> bool:
    """Whether `node` is RMSprop's three stages with a `trace`. Any other trace is not ours."""
    return (
        type(node) in (tuple, list)
        and len(node) == 3
        and type(node[0]) in _SCALING
        and isinstance(node[1], RateState)
        and isinstance(node[2], optax.TraceState)
    )


def is_stage(node: Tree) -> bool:
    """Whether `node` is known by its class to be a stage of ours."""
    is_listed = type(node) in _FIELDS and not isinstance(node, optax.TraceState)
    return is_listed or isinstance(node, _rprop_state.State)


def _map(function: Callable[[Tree], Tree], state: Tree) -> Tree:
    def visit(node: Tree) -> Tree:
        if has_our_trace(node):
            return type(node)((function(node[0]), node[1], function(node[2])))
        return function(node) if is_stage(node) else node

    return jax.tree.map(visit, state, is_leaf=lambda node: is_stage(node) or has_our_trace(node))


def find(state: Tree) -> list[Tree]:
    """Our stages in `state`, in order."""
    found: list[Tree] = []
    _map(found.append, state)
    return found


def shapes(stage: Tree) -> Tree:
    """Some tree of a stage that is shaped like its parameters."""
    if isinstance(stage, _rprop_state.State):
        return _rprop_state.size_codes(stage)
    return unhold(codec_of(stage[-1]).layout, stage[-1])[0]


@compiled(static=2)
def _decode(codec: Codec[Array], name: str, codes: Codes) -> Array:
    value = widen(codec.decode(codes))
    if name in MOMENTA:  # a trace is of updates, and format 1 holds NaN for 0
        return jnp.where(jnp.isnan(value), 0, -value if name == "trace" else value)
    return value.real if name in _NEVER_NEGATIVE else value


@compiled(static=3)
def _encode(codec: Codec[Array], name: str, dtype: jnp.dtype, value: Array) -> Array:
    value = value.astype(working_dtype(dtype))
    if name in _NEVER_NEGATIVE:  # a square that overflowed would freeze its weight for good
        value = jnp.clip(value.real, 0, largest_square(value.dtype))
    return jnp.array(nearest_codes(codec, -value if name == "trace" else value), dtype)


def read(stage: Tree) -> dict[str, Tree]:
    """A stage's buffers, as trees of floats."""
    if isinstance(stage, _rprop_state.State):
        return _rprop_state.read(stage)
    trees = {}
    for field, name in _FIELDS[type(stage)].items():
        held = getattr(stage, field)
        checks.assert_state(not isinstance(held, Log8), f"State {field}", held, "in format 2")
        codec = codec_of(held)
        trees[name] = jax.tree.map(partial(_decode, codec, name), unhold(codec.layout, held)[0])
    return trees


def read_leaves(state: Tree) -> list[tuple[str, Place, Array]]:
    """Every leaf of every buffer in `state`, with Rprop's origins, by name and place."""
    leaves = []
    for stage in find(state):
        trees = read(stage)
        if isinstance(stage, _rprop_state.ReturningState):
            trees["origin"] = _rprop_state.read_origins(stage)
        for name, tree in trees.items():
            leaves += [(name, place_of(path), x) for path, x in jax.tree.leaves_with_path(tree)]
    return leaves


def write(state: Tree, fetch: Fetch) -> Tree:
    """`state` with whatever `fetch` gives. If it gives everything, the buffers may be shapes."""

    def column(name: str, codes: Tree) -> list[Tree]:
        leaves = jax.tree.leaves_with_path(codes)
        return [fetch(name, place_of(path), jnp.shape(leaf)) for path, leaf in leaves]

    def write_floats(name: str, held: Tree) -> Tree:
        codec = codec_of(held)
        codes, phase = unhold(codec.layout, held)

        def leaf(path: jax.tree_util.KeyPath, old: Array) -> Array:
            value = fetch(name, place_of(path), jnp.shape(old))
            if value is None:
                return old
            return _encode(codec, name, jnp.result_type(old), placed_like(old, value))

        return hold(codec.layout, jax.tree.map_with_path(leaf, codes), phase)

    def write_stage(stage: Tree) -> Tree:
        if not isinstance(stage, _rprop_state.State):
            fields = _FIELDS[type(stage)].items()
            return stage._replace(
                **{f: write_floats(name, getattr(stage, f)) for f, name in fields}
            )
        codes = shapes(stage)
        stage = _rprop_state.write(stage, column("sign", codes), column("step_size", codes))
        if isinstance(stage, _rprop_state.ReturningState):
            stage = _rprop_state.write_origins(stage, column("origin", codes))
        return stage

    return _map(write_stage, state)
