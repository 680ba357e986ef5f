"""The factors of one array: their shapes, the products with them, and Gram matrices.

The factor for an axis is block diagonal, and is held as an array of shape (blocks, size, size). If
the blocks reach past the end of the axis, the last one is 0 in the rows and columns that are left
over. The functions here take an array in the shape that `axes_of` gives.
"""

import math
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.vectors import length

Factors: TypeAlias = tuple[Array, ...]
Shape: TypeAlias = tuple[int, ...]

# A factor may have this many entries however small its array is, so an axis of 512 can be whole.
# It is part of the format of saved states.
_FREE_ENTRIES = 2**18


def axes_of(shape: Shape) -> Shape:
    """The axes that get a factor. Those of length 1 need none, but every array has at least one."""
    return tuple(n for n in shape if n > 1) or (1,)


def factor_shapes(shape: Shape, block_size: int) -> list[Shape]:
    """Cuts each axis into the fewest blocks that keep its factor no larger than a large array."""

    def for_axis(n: int) -> Shape:
        longest = min(block_size, max(math.prod(shape), _FREE_ENTRIES) // n)
        count = math.ceil(n / longest)
        return count, math.ceil(n / count), math.ceil(n / count)

    return list(map(for_axis, axes_of(shape)))


def in_blocks(x: Array, shape: Shape) -> Array:
    """`x` with its first axis made into the two that a factor of this shape has: block, and row."""
    count, size, _ = shape
    widths = [(0, count * size - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), widths).reshape(count, size, *x.shape[1:])


def diagonal(entries: Array, shape: Shape) -> Array:
    """A factor with a vector on its diagonal."""
    return jnp.where(jnp.eye(shape[1], dtype=bool)[None], for_rows(entries, shape), 0)


def for_rows(values: Array, shape: Shape) -> Array:
    """A value for each index along an axis, shaped so that it broadcasts over its factor's rows."""
    return in_blocks(values, shape)[..., None]


def row_lengths(factor: Array, n: int) -> Array:
    """The length of each row of a factor for an axis of n."""
    return length(factor).ravel()[:n]


def other_axes(x: Array, axis: int) -> Shape:
    return tuple(other for other in range(x.ndim) if other != axis)


def unfolded(x: Array, axis: int, shape: Shape) -> Array:
    """For each block of a factor, a matrix with a row for each of its indices along `axis`."""
    return in_blocks(jnp.moveaxis(x, axis, 0), shape).reshape(*shape[:2], -1)


def contract(subscripts: str, *arrays: Array) -> Array:
    """`einsum`, with all the bits that a GPU or a TPU would otherwise drop."""
    return jnp.einsum(subscripts, *arrays, precision=lax.Precision.HIGHEST)


def times(factors: Factors, x: Array, *, transposed: bool = False) -> Array:
    """L·X·Rᵀ, or Lᵀ·X·R if `transposed`, and likewise for any number of axes."""
    for factor in factors:
        # Each product is along the first axis and puts that axis last, so they end in order.
        n, *rest = x.shape
        subscripts = "kjr,kji->kri" if transposed else "kjr,kij->kri"
        product = contract(subscripts, unfolded(x, 0, factor.shape), factor)
        x = product.swapaxes(0, 1).reshape(*rest, -1)[..., :n]
    return x


def gram(x: Array, axis: int, shape: Shape) -> Array:
    """The blocks of X·Xᵀ, where X has a row for each index along `axis`."""
    rows = unfolded(x, axis, shape)
    return contract("kir,kjr->kij", rows, rows)
