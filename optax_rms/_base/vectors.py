"""A tree as one vector, and arithmetic on vectors that keeps its range and its digits."""

import math
from itertools import accumulate
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from optax_rms._base.numerics import working_dtype
from optax_rms._base.types import Tree


def common_dtype(tree: Tree) -> jnp.dtype:
    """float32, or float64 if any leaf is."""
    is_wide = any(working_dtype(leaf) == jnp.float64 for leaf in jax.tree.leaves(tree))
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def replicated(array: Array) -> Array:
    """An array on an explicit mesh, whole on each device. Any other is left as it is."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def sharded_like(array: Array, like: Array) -> Array:
    """The inverse of `replicated`."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array


def flatten(tree: Tree, dtype: DTypeLike, leading: tuple[int, ...] = ()) -> Array:
    """All the leaves end to end. Unlike `ravel_pytree`, this works on an explicit mesh."""

    def flat(leaf: Array) -> Array:
        whole = jnp.asarray(replicated(leaf), dtype)
        return whole.reshape(*leading, np.size(leaf) // math.prod(leading))

    return jnp.concatenate([*map(flat, jax.tree.leaves(tree))] or [jnp.zeros(0, dtype)], -1)


def unflatten(vector: Array, like: Tree) -> Tree:
    """The inverse of `flatten`, with the shapes, sharding and dtypes of `like`.

    `vector` may have leading axes, which each leaf then has too.
    """
    leaves, structure = jax.tree.flatten(like)

    def part(end: int, leaf: Array) -> Array:
        kind = jax.typeof(leaf)
        piece = vector[..., end - kind.size : end].reshape(vector.shape[:-1] + kind.shape)
        return (sharded_like(piece, leaf) if vector.ndim == 1 else piece).astype(kind.dtype)

    return jax.tree.unflatten(structure, list(map(part, accumulate(map(np.size, leaves)), leaves)))


def product(first: Array, second: Array) -> Array:
    """A matrix product, with all the bits that a GPU or a TPU would otherwise drop."""
    return jnp.matmul(first, second, precision=lax.Precision.HIGHEST)


def times_each(matrix: Array, vectors: list[Array], *, transposed: bool = False) -> list[Array]:
    """A square matrix, or its transpose, times each vector. A large one is read only once."""
    if transposed:
        return list(product(jnp.stack(vectors), matrix))
    return list(jnp.unstack(product(matrix, jnp.stack(vectors, 1)), axis=1))


def unit(x: Array) -> Array:
    """x/‖x‖ for a vector, or 0 if x is 0."""
    x = x / largest(x)
    square = jnp.square(x).sum()
    return x * lax.rsqrt(jnp.where(square > 0, square, 1))


def namespace(array: Array) -> ModuleType:
    """NumPy for its own arrays, and otherwise JAX's. The functions below take either kind."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def largest(x: Array) -> Array:
    """The greatest magnitude along the last axis, or 1 where all are 0.

    Dividing by it keeps squares in range. That changes no result, so it has no derivative.
    """
    xp = namespace(x)
    most = abs(x if xp is np else lax.stop_gradient(x)).max(-1, initial=0)
    return xp.where(most >= np.finfo(x.dtype).tiny, most, 1)


def length(x: Array) -> Array:
    """‖x‖ along the last axis, even where the squares would overflow or underflow."""
    xp, most = namespace(x), largest(x)
    square = ((x / most[..., None]) ** 2).sum(-1)
    return most * (square != 0) * xp.sqrt(xp.where(square == 0, 1, square))


def inverse(x: Array) -> Array:
    """1/x, or 0 where x is 0."""
    return 1 / namespace(x).where(x == 0, np.inf, x)
