"""Which weights are decayed, for every rule that takes a `weight_decay_mask`."""

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from optax_rms._base.arguments import is_function
from optax_rms._base.trees import broadcast_prefix
from optax_rms._base.types import Tree

_MASK_IS_STATIC = (
    "optax.inject_hyperparams takes a function for a schedule, and calls it on the step count, "
    'unless you give it static_args="weight_decay_mask".'
)


def check_mask(mask: Tree, *settings: object) -> None:
    """Raises for one boolean beside settings that are arrays, as a function's result would be."""
    is_injected = any(isinstance(x, jax.Array) for x in settings)
    if is_injected and isinstance(mask, bool | np.bool_ | jax.Array):
        raise TypeError(f"weight_decay_mask is {mask} for all the parameters. {_MASK_IS_STATIC}")


def left_out(mask: Tree, weights: Tree) -> frozenset[KeyPath]:
    """The paths of the weights that `mask` leaves out."""
    if mask is None:
        return frozenset()
    flags = broadcast_prefix(
        "weight_decay_mask", mask(weights) if is_function(mask) else mask, weights
    )
    for path, flag in flags.items():
        if flag is None or np.ndim(flag) or isinstance(flag, jax.core.Tracer):
            raise TypeError(
                f"weight_decay_mask has {flag!r} for params{keystr(path)}, but needs one True or "
                f"False that is known before the step is traced. {_MASK_IS_STATIC}"
            )
    return frozenset(path for path, flag in flags.items() if not flag)
