"""The form of B: blocks along the diagonal, each the Kronecker product of its factors.

A factor is a matrix, or a vector that stands for a diagonal one. Matrix Rprop has one block with
one factor. Kronecker Rprop has a block for each leaf, and a factor for each of its axes.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import at_least
from optax_rms._base.vectors import inverse, length

Block: TypeAlias = list[Array]
Plan: TypeAlias = list[list[tuple[int, ...]]]  # the shape of each factor of each block


def unpack(plan: Plan, steps: Array) -> list[Block]:
    """The factors that lie end to end in `steps`."""
    shapes = [shape for block in plan for shape in block]
    pieces = iter(_cut(steps.ravel(), shapes))
    return [[next(pieces) for _ in block] for block in plan]


def split(blocks: list[Block], vectors: Array) -> list[Array]:
    """Each block's part of the last axis, in a shape that has an axis for each factor."""
    return _cut(vectors, [tuple(map(len, block)) for block in blocks])


def _cut(vectors: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    pieces = jnp.split(vectors, list(accumulate(map(math.prod, shapes)))[:-1], axis=-1)
    return [x.reshape(vectors.shape[:-1] + shape) for x, shape in zip(pieces, shapes, strict=True)]


def for_each(function: Callable[..., Any], blocks: list[Block], *others: list[Any]) -> list[Any]:
    """`function` of each block and its entry in each of the `others`.

    Blocks of one shape go together, so that a deep network compiles as quickly as a shallow one.
    """
    rows, groups = list(zip(blocks, *others, strict=True)), defaultdict(list)
    for index, block in enumerate(blocks):
        groups[tuple(factor.shape for factor in block)].append(index)
    found: dict[int, Any] = {}
    for indices in groups.values():
        if len(indices) == 1:
            found |= {i: function(*rows[i]) for i in indices}
            continue
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(rows[index] for index in indices))
        leaves, structure = jax.tree.flatten(jax.vmap(function)(*stacked))
        for index, own in zip(indices, zip(*map(jnp.unstack, leaves), strict=True), strict=True):
            found[index] = jax.tree.unflatten(structure, own)
    return [found[index] for index in range(len(blocks))]


def unfold(x: Array, axis: int) -> Array:
    """A matrix with a row for each index along `axis`."""
    return jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


def fold(matrix: Array, axis: int, shape: tuple[int, ...]) -> Array:
    return jnp.moveaxis(matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]), 0, axis)


def reach(blocks: list[Block]) -> Array:
    """The length of each row of B, which is the furthest that one step can move that weight."""

    def of_block(block: Block) -> Array:
        return reduce(jnp.kron, (length(factor.reshape(len(factor), -1)) for factor in block))

    return jnp.concatenate(for_each(of_block, blocks))


def _rows_for(sizes: Array) -> list[Array]:
    """A vector for each axis, whose outer product is the nearest to `sizes` in logarithms."""
    if sizes.ndim == 1:
        return [at_least(sizes, 0)]
    logs = jnp.log(at_least(sizes, float(jnp.finfo(sizes.dtype).tiny)))
    logs -= (1 - 1 / sizes.ndim) * logs.mean()
    return [jnp.exp(unfold(logs, axis).mean(1)) for axis in range(sizes.ndim)]


def diagonal(plan: Plan, sizes: Array) -> list[Block]:
    """B with these sizes on its diagonal, or the nearest that its form allows."""
    parts = _cut(sizes, [tuple(shape[0] for shape in block) for block in plan])
    return [
        [
            jnp.diag(x) if len(shape) > 1 else x
            for shape, x in zip(block, _rows_for(part), strict=True)
        ]
        for block, part in zip(plan, parts, strict=True)
    ]


def with_reach(blocks: list[Block], sizes: Array) -> list[Block]:
    """B with its rows scaled to these lengths, or to the nearest that its form allows."""

    def scaled(factor: Array, sizes: Array) -> Array:
        if factor.ndim == 1:
            return sizes
        old = length(factor)[:, None]  # a row that has no direction goes along its own axis
        return jnp.where(old > 0, sizes[:, None] * (factor * inverse(old)), jnp.diag(sizes))

    def of_block(block: Block, sizes: Array) -> Block:
        return list(map(scaled, block, _rows_for(sizes)))

    return for_each(of_block, blocks, split(blocks, sizes))


def restarted(blocks: list[Block], fresh: list[Block], mask: Array) -> list[Block]:
    """B with the reach of `fresh` where `mask` holds, and its rows for whole slices of that."""

    def of_block(block: Block, fresh: Block, mask: Array) -> Block:
        return [
            jnp.where(unfold(mask, axis).all(1).reshape(-1, *[1] * (old.ndim - 1)), new, old)
            for axis, (old, new) in enumerate(zip(block, fresh, strict=True))
        ]

    mixed = for_each(of_block, blocks, fresh, split(blocks, mask))
    return with_reach(mixed, jnp.where(mask, reach(fresh), reach(blocks)))
