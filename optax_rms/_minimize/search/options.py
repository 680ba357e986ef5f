"""Chooses the rule for a fit, and checks its options and any state against the start."""

from typing import get_args

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from optax_rms._base.arguments import check_choice, concrete_or_none
from optax_rms._base.trees import has_none, leaves_by_path
from optax_rms._base.types import Tree
from optax_rms._engine import checks
from optax_rms._minimize.search.rounds import DENSE_SIZE
from optax_rms._minimize.search.rules import KroneckerRprop, MatrixRprop, PlainRprop, SearchRule
from optax_rms._optimizers.bounds import of_each
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.rprop.options import Options, Variant
from optax_rms._state.api import step_sizes


def rule_for(variant: str | None, limits: dict[str, object], start: Tree) -> type[SearchRule]:
    named = {name: value for name, value in limits.items() if value is not None}
    if variant is not None:
        check_choice("variant", variant, ("matrix", "kronecker", *get_args(Variant)))
    if variant in get_args(Variant) or (named and variant is None):
        return PlainRprop
    if named:
        raise ValueError(f'variant="{variant}" has no use for {named}. Leave out one or the other.')
    if variant == "kronecker" or (variant is None and optax.tree.size(start) > DENSE_SIZE):
        return KroneckerRprop
    matrix_rprop.check_size(start)
    return MatrixRprop


def check_options(options: Options, start: Tree) -> None:
    options.check()
    if has_none(options.sizes.learning_rate):
        options.check_sizes(start, ("min_step_size", "max_step_size"))
    else:
        options.check_sizes(start)
    start_at = leaves_by_path(start)
    for path, box in of_each(options.bounds, start).items():
        w, low, high = map(concrete_or_none, (start_at[path], *box))
        if w is not None and low is not None and high is not None:
            dtype = start_at[path].dtype
            with np.errstate(over="ignore"):
                is_outside = (w < low.astype(dtype)) | (w > high.astype(dtype))
            if is_outside.any():
                raise ValueError(
                    f"params{keystr(path)} starts at {start_at[path]}, outside its bounds of "
                    f"{box[0]} and {box[1]}. Start within them, for example with jnp.clip."
                )


def check_state(state: Tree, start: Tree) -> None:
    sizes = jax.eval_shape(step_sizes, state)
    checks.assert_same_leaves("The step sizes in state", sizes, start)
    for (path, size), w in zip(
        jax.tree.leaves_with_path(sizes), jax.tree.leaves(start), strict=True
    ):
        checks.assert_array(f"step_size{keystr(path)}", size, w.shape, size.dtype)
