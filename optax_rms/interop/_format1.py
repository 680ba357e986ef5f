"""Format 1 of the saved state: its layout, and how to decode it.

Only Rprop's state and the 8-bit mean square differ from format 2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import working_dtype
from optax_rms._base.trees import plain_key_path
from optax_rms._base.types import Tree
from optax_rms._engine.creation import filled_like
from optax_rms._optimizers.rprop import state as rprop_state
from optax_rms._optimizers.rprop.formulas import Shrink
from optax_rms._state import buffers
from optax_rms._storage.codec import from_bits, to_bits
from optax_rms._storage.floats import Grid8


class RpropState(NamedTuple):
    """Rprop's state in format 1."""

    signed_steps: Tree
    shrink: Array
    last_value: Array


class Steps16(NamedTuple):
    """Rprop's 16-bit step sizes in format 1."""

    steps16: Tree
    bounds: Array


class Log8(NamedTuple):
    """An 8-bit mean square in format 1."""

    log8: Tree
    dither: Array
    peak: Array


def older(node: Tree) -> Tree:
    """The template for a stage or a buffer in format 1."""
    if isinstance(node, Grid8):
        peaks = (max(len(jax.tree.leaves(node.grid8)), 1),)
        return Log8(node.grid8, _like(node.dither, "uint32", ()), _like(node.dither, "f4", peaks))
    if not isinstance(node, rprop_state.State):
        return node
    steps = rprop_state.shapes(node)
    if steps is not node.step_sizes:
        codes = jax.tree.map(lambda leaf: _like(leaf, "uint16"), steps)
        steps = Steps16(codes, _like(node.last_value, "f4", (2,)))
    return RpropState(steps, _like(node.last_value, None, (2,)), node.last_value)


def _like(box: Tree, dtype: str | None, more_axes: tuple[int, ...] = ()) -> Tree:
    """Zeros with another dtype or more axes, in the same box and on the same devices."""

    def zeros(leaf: Array) -> Array | jax.ShapeDtypeStruct:
        shape, new_dtype = (*leaf.shape, *more_axes), dtype or leaf.dtype
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, new_dtype, sharding=leaf.sharding)
        filled = filled_like(leaf, 0, new_dtype)
        return jnp.stack([filled] * more_axes[0], axis=-1) if more_axes else filled

    return jax.tree.map(zeros, box)


def newer(node: Tree) -> Tree:
    """A stage or a buffer of format 1, decoded into full storage."""
    decode = _rprop if isinstance(node, RpropState) else _log8
    if not isinstance(node, RpropState | Log8):
        return node
    for leaf in jax.tree.leaves(node):
        if leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype):
            raise ValueError(
                f"state is in {leaf.dtype}, and a cast would lose the flags in its lowest "
                "bits. Turn on jax_enable_x64 to convert it."
            )
    scalar = node.last_value if isinstance(node, RpropState) else node.dither
    for _ in range(jnp.ndim(jax.tree.leaves(scalar)[0])):  # from vmap, or replicas
        decode = jax.vmap(decode)
    return decode(jax.tree.map(jnp.asarray, node))


def _log8(wrapped: Tree) -> Tree:
    """A code is a depth under the power of two above its leaf's peak: 6 to an octave, later 1."""
    (leaves, structure), (peaks,), octave = (
        jax.tree.flatten(wrapped.log8),
        jax.tree.leaves(wrapped.peak),
        2**23,
    )
    values = []
    for index, leaf in enumerate(leaves):
        code, top = leaf.astype(jnp.int32), (to_bits(peaks[index]) | (octave - 1)) + 1
        depth = jnp.maximum(code * (octave // 6), (code - 190) * octave)
        values.append(from_bits(jnp.maximum(top - depth, 0)))
    return jax.tree.unflatten(structure, values)


def _rprop(state: Tree) -> Tree:
    """A word has a size and two flags. `negative` with `unsigned` marks a shrinking put off."""
    wrapped, (shrink,) = state.signed_steps, jax.tree.leaves(state.shrink)
    words = wrapped.steps16 if isinstance(wrapped, Steps16) else wrapped
    values = {}
    for path, word in jax.tree.leaves_with_path(words):
        if isinstance(wrapped, Steps16):  # 14 bits count down from the upper bound to the lower
            (low, high), bits = to_bits(*jax.tree.leaves(wrapped.bounds)), word.astype(jnp.int32)
            key_paths = 32 - jax.lax.clz((high - low) // (2**14 - 1))
            size = from_bits(jnp.maximum(high - ((bits >> 2) << key_paths), low))
            negative = (bits & 2) == 2
        else:
            bits = to_bits(word)
            size, negative = from_bits(bits & (jnp.iinfo(bits.dtype).max - 1)), bits < 0
        unsigned, shrunk = (bits & 1) == 1, Shrink(*shrink.astype(size.dtype)).applied_to(size)
        values["step_size", plain_key_path(path)] = jnp.where(unsigned & negative, shrunk, size)
        values["sign", plain_key_path(path)] = jnp.where(unsigned, 0, jnp.where(negative, -1, 1))
    return plain_rprop(words, state.last_value, lambda slot: values[slot.name, slot.key_path])


def plain_rprop(like: Tree, last_value: Array, fetch: buffers.Fetch) -> Tree:
    """Rprop's state in full storage, with the shapes of `like` and the values from `fetch`."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), working_dtype(x)), like)
    return buffers.write(rprop_state.ForwardState(shapes, shapes, last_value), fetch)
