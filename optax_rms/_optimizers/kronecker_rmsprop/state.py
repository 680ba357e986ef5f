"""Kronecker RMSprop's state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._optimizers.factors.tree import ByName, named


class KroneckerRmsState(NamedTuple):
    """A root is 0 until its first gradient.

    Attributes:
      factors: L, R and so on, under each leaf's name.
      leaf_scales: √v, under each leaf's name.
      shared_scale: √r.
      whitened_momentum: b, which sums the gradients after their products with the factors.
    """

    factors: ByName
    leaf_scales: ByName
    shared_scale: Array
    whitened_momentum: Tree


def reset(state: KroneckerRmsState, like: KroneckerRmsState, masks: Tree) -> KroneckerRmsState:
    """`state` with the factors and the v of `like`, in each array where all of `masks` hold."""
    if not (mask_at := named(masks)):
        return state

    def where_whole(mask: Array, batch: Tree, old: Tree, new: Tree) -> Tree:
        is_whole = mask.all(tuple(range(jax.tree.leaves(batch)[0].ndim, mask.ndim)))

        def choose(old: Array, new: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_whole, range(is_whole.ndim, old.ndim)), new, old)

        return jax.tree.unflatten(
            jax.tree.structure(old), map(choose, jax.tree.leaves(old), jax.tree.leaves(new))
        )

    factors, scales = (
        {n: where_whole(mask, state.leaf_scales[n], old[n], new[n]) for n, mask in mask_at.items()}
        for old, new in zip(state[:2], like[:2], strict=True)
    )
    shared = like.shared_scale
    for mask in mask_at.values():  # r goes back only with every weight
        shared = where_whole(mask, shared, state.shared_scale, shared)
    return state._replace(factors=factors, leaf_scales=scales, shared_scale=shared)
