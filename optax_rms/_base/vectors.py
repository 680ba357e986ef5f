"""A tree as one vector, and arithmetic on vectors that keeps its range and its digits."""

import math
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from optax_rms._base.numerics import divide, root, working_dtype
from optax_rms._base.types import Tree


def common_dtype(tree: Tree) -> jnp.dtype:
    """float32, or float64 if any leaf is."""
    is_wide = any(working_dtype(leaf) == jnp.float64 for leaf in jax.tree.leaves(tree))
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def flatten(tree: Tree, dtype: DTypeLike, leading: tuple[int, ...] = ()) -> Array:
    """All the leaves end to end. Unlike `ravel_pytree`, this works on an explicit mesh."""

    def flat(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        if any(sharding.spec):
            leaf = jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec()))
        return jnp.asarray(leaf, dtype).reshape(*leading, np.size(leaf) // math.prod(leading))

    return jnp.concatenate([*map(flat, jax.tree.leaves(tree))] or [jnp.zeros(0, dtype)], -1)


def unflatten(vector: Array, like: Tree) -> Tree:
    """The inverse of `flatten`, with the shapes, sharding and dtypes of `like`.

    `vector` may have leading axes, which each leaf then has too.
    """
    leaves, structure = jax.tree.flatten(like)

    def part(end: int, leaf: Array) -> Array:
        kind = jax.typeof(leaf)
        piece = vector[..., end - kind.size : end].reshape(vector.shape[:-1] + kind.shape)
        if any(kind.sharding.spec) and vector.ndim == 1:
            piece = jax.sharding.reshard(piece, kind.sharding)
        return piece.astype(kind.dtype)

    return jax.tree.unflatten(structure, list(map(part, accumulate(map(np.size, leaves)), leaves)))


def product(first: Array, second: Array) -> Array:
    """A matrix product, with all the bits that a GPU or a TPU would otherwise drop."""
    return jnp.matmul(first, second, precision=lax.Precision.HIGHEST)


def times_each(matrix: Array, vectors: list[Array], *, transposed: bool = False) -> list[Array]:
    """A square matrix, or its transpose, times each vector. A large one is read only once."""
    if transposed:
        return list(product(jnp.stack(vectors), matrix))
    return list(jnp.unstack(product(matrix, jnp.stack(vectors, 1)), axis=1))


def largest(x: Array) -> Array:
    """The greatest magnitude along the last axis, which it keeps, or 1 where all are 0.

    Dividing by it keeps squares in range. That changes no result, so it has no derivative.
    """
    most = jnp.abs(lax.stop_gradient(x)).max(-1, initial=0)
    return jnp.where(most >= jnp.finfo(x.dtype).tiny, most, 1)[..., None]


def length(x: Array) -> Array:
    """‖x‖ along the last axis, even where the squares would overflow or underflow."""
    return largest(x)[..., 0] * root(jnp.square(divide(x, largest(x))).sum(-1))


def unit(x: Array) -> Array:
    """x/‖x‖ along the last axis, or 0 if x is 0."""
    x = divide(x, largest(x))
    square = jnp.square(x).sum(-1)
    return x * lax.rsqrt(jnp.where(square > 0, square, 1))[..., None]


def inverse(x: Array) -> Array:
    """1/x, or 0 where x is 0."""
    return 1 / jnp.where(x == 0, jnp.inf, x)
