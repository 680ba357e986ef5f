"""Format 2 of the saved state: its layout, and how to decode it.

Only Kronecker Rprop's state differs from format 3. It had all of its factors in one vector.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._base.vectors import common_dtype
from optax_rms._engine.creation import placed_like
from optax_rms._optimizers.factors import tree
from optax_rms._optimizers.factors.leaf import Shape, axes_of, diagonal, factor_shapes
from optax_rms._optimizers.kronecker_rprop.state import KroneckerRpropState

_LONGEST_AXIS = 512


class KroneckerState(NamedTuple):
    """Kronecker Rprop's state in format 2."""

    has_origins: Array | None
    origins: Tree
    step_factors: Array
    last_gradients: Tree


def _plan(shapes: list[Shape]) -> list[list[Shape]]:
    """The shape of each factor of each leaf. A vector stood for a diagonal matrix.

    The shortest axes got a whole matrix, while those had at most four entries for each parameter.
    """
    axes = list(map(axes_of, shapes or [()]))
    lengths = np.sort([n for own in axes for n in own]).astype(np.int64)
    budget = max(4 * sum(map(math.prod, shapes)), 2**19)
    too_long = lengths[np.cumsum(lengths**2) > budget].min(initial=_LONGEST_AXIS + 1)
    return [[(n, n) if 1 < n < too_long else (n,) for n in own] for own in axes]


def _size(plan: list[list[Shape]]) -> int:
    return sum(math.prod(shape) for own in plan for shape in own)


def older(node: Tree) -> Tree:
    """The template for a stage in format 2."""
    if not isinstance(node, KroneckerRpropState):
        return node
    factors = jax.tree.leaves(node.factors)
    # Format 2 had no batch_axes, so any axes before those of a factor are from vmap.
    leading = min((factor.shape[:-3] for factor in factors), key=len)
    shapes = [x.shape[len(leading) :] for x in tree.named(node.last_gradients).values()]
    shape, dtype = (*leading, _size(_plan(shapes))), common_dtype(node.last_gradients)

    def zeros(like: Array) -> Array | jax.ShapeDtypeStruct:
        if isinstance(like, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=like.sharding)
        return placed_like(like, jnp.zeros(shape, dtype))

    box = next(iter(node.factors.values()))[0] if shapes else node.factors  # Flax NNX has boxes
    steps = jax.tree.map(zeros, box)
    return KroneckerState(node.has_origins, node.origins, steps, node.last_gradients)


def newer(node: Tree) -> Tree:
    """A stage in format 3, with the default blocks. Every matrix of format 2 is one such block."""
    if not isinstance(node, KroneckerState):
        return node
    node = jax.tree.map(jnp.asarray, node)
    (steps,), leaves = jax.tree.leaves(node.step_factors), tree.named(node.last_gradients)
    leading, start = steps.shape[:-1], 0
    plan = _plan(shapes := [leaf.shape[len(leading) :] for leaf in leaves.values()])
    if steps.shape[-1] != _size(plan):
        raise ValueError(
            f"state has {steps.shape[-1]:,} step_factors, but its parameters need {_size(plan):,}. "
            "Restore it into saved_layout(tx.init(params), 2), with the params of that run."
        )
    factors = {}
    for (name, leaf), shape, olds in zip(leaves.items(), shapes, plan, strict=False):
        own = []
        for old, new in zip(olds, factor_shapes(shape, _LONGEST_AXIS), strict=True):
            entries, start = steps[..., start : start + math.prod(old)], start + math.prod(old)
            decode = partial(jnp.reshape if len(old) == 2 else diagonal, shape=new)
            own.append(
                reduce(lambda f, _: jax.vmap(f), leading, decode)(entries).astype(leaf.dtype)
            )
        factors[name] = tuple(own)
    return KroneckerRpropState(
        tree.by_name(factors), node.last_gradients, node.has_origins, node.origins
    )
