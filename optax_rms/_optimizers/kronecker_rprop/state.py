"""Kronecker Rprop's state, and which axes get a whole matrix in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._optimizers.matrix_rprop.blocks import Block, Plan
from optax_rms._optimizers.matrix_rprop.state import size_of

# These fix the layout of saved states. docs/performance.md has the measurements behind them.
_LONGEST_AXIS = 512
_ENTRIES_PER_PARAMETER = 4
_FREE_ENTRIES = 2**19  # so that a small tree is never held back


class KroneckerState(NamedTuple):
    """The first two fields are None unless the run retreats.

    Attributes:
      has_origins: Whether there has been a good point.
      origins: The last good point, from which the weights made their last move.
      step_factors: The factors of each leaf in turn, flattened into one vector.
      last_gradients: g′.
    """

    has_origins: Array | None
    origins: Tree
    step_factors: Array
    last_gradients: Tree

    @staticmethod
    def plan(like: Tree) -> Plan:
        """A factor for each axis that is longer than 1. The longest axes keep only a diagonal."""
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(like) if np.size(leaf)] or [()]
        axes = [[n for n in shape if n > 1] or [1] for shape in shapes]
        lengths = np.sort([n for block in axes for n in block]).astype(np.int64)
        budget = max(_ENTRIES_PER_PARAMETER * size_of(like), _FREE_ENTRIES)
        too_long = lengths[np.cumsum(lengths**2) > budget].min(initial=_LONGEST_AXIS + 1)
        return [[(n, n) if 1 < n < too_long else (n,) for n in block] for block in axes]

    @staticmethod
    def pack(blocks: list[Block]) -> Array:
        return jnp.concatenate([factor.ravel() for block in blocks for factor in block])


def is_mostly_diagonal(like: Tree) -> bool:
    """Whether most parameters are in leaves that get no matrix, such as one long vector."""
    bare = (block for block in KroneckerState.plan(like) if all(len(x) == 1 for x in block))
    return 2 * sum(int(np.prod(block)) for block in bare) > size_of(like)
