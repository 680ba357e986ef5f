"""New buffers, sharded as their parameters are."""

import zlib
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from optax_rms._base.numerics import working_dtype
from optax_rms._base.types import Tree
from optax_rms._engine.leaf import compiled
from optax_rms._storage.codec import Codec, Codes, Layout, V, as_dither, wrap


def filled_like(param: Array, value: ArrayLike, dtype: DTypeLike) -> Array:
    """`value`, broadcast into a new array that is sharded as `param` is."""
    if np.ndim(value):
        return filled_like(param, 0, dtype) + jnp.broadcast_to(value, param.shape).astype(dtype)
    if not isinstance(param, jax.core.Tracer):
        return jnp.full_like(param, value, dtype)
    if jax.typeof(param).memory_space != jax.memory.Space.Device:
        param = jax.device_put(param, jax.memory.Space.Device)
    # Under jit, only what depends on a parameter's value inherits its sharding. The barrier hides
    # from XLA that this does not.
    zero = lax.optimization_barrier(jnp.zeros((), dtype))
    return (param == 0).astype(dtype) * zero + jnp.asarray(value, dtype)


def placed_like(template: Array, value: ArrayLike) -> Array:
    """`value`, which has the shape of `template`, with its sharding too."""
    if isinstance(template, jax.core.Tracer):
        return filled_like(template, value, jnp.result_type(value))
    is_placed = getattr(template, "committed", False)
    return jax.device_put(value, template.sharding) if is_placed else jnp.asarray(value)


@compiled(static=1)
def nearest_codes(codec: Codec[V], value: V) -> Codes:
    """The codes that are nearest to `value`."""
    return codec.encode(value, as_dither(None))


def create(
    codec: Codec[V], name: str, params: Tree, first: Callable[[KeyPath, jnp.dtype], V]
) -> Tree:
    """What a state holds for a buffer that starts at `first(path, working dtype)`."""

    def start(path: KeyPath, param: Array) -> Array:
        dtype = _trainable_dtype(path, param, codec.layout)
        codes = nearest_codes(codec, first(path, dtype))
        return filled_like(param, codes, codec.layout.codes or dtype)

    return wrap(
        codec.layout, jax.tree.map_with_path(start, params), first_phase(codec.layout, name)
    )


def constant(codec: Codec[Array], name: str, params: Tree, value: ArrayLike) -> Tree:
    """What a state holds for a buffer of floats that all start at `value`."""
    in_dtype = cache(lambda dtype: jnp.asarray(value, dtype))
    return create(codec, name, params, lambda _, dtype: in_dtype(dtype))


def first_phase(layout: Layout, name: str) -> Array | None:
    """A new buffer's dither. It differs between buffers, so that their errors do not line up."""
    if layout.dither is None:
        return None
    return jnp.array(np.uint32(zlib.crc32(name.encode())).view(layout.dither))


def _trainable_dtype(path: KeyPath, param: Array, layout: Layout) -> jnp.dtype:
    dtype = jnp.result_type(param)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, which cannot be trained. "
            "Cast it to a float, or leave it out with optax.masked or optax.partition."
        )
    if layout.wrapper and working_dtype(dtype) != jnp.float32:
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, but compact storage is for float32 and "
            'narrower types. Cast it, or use storage="full".'
        )
    return working_dtype(dtype)
