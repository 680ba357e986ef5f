"""Calls the user's function on tracers, and checks what it returns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.numerics import widen
from optax_rms._base.types import Tree
from optax_rms._minimize.loss.function import Loss, loss_of
from optax_rms._minimize.loss.program import trace


def traced(
    fun: Callable[..., Any], start: Tree, args: Tree, has_aux: bool
) -> tuple[Loss, list[Array]]:
    """The loss, and the arrays that it reads.

    pandas cannot do arithmetic with tracers, so its objects may have to become arrays. They go in
    unchanged first, because a loss may take what it needs from them by name.
    """

    def attempt(args: Tree) -> tuple[Loss, list[Array]]:
        program, data = trace(lambda params: _checked(fun(params, *args), has_aux), start)
        with jax.debug_nans(False), jax.debug_infs(False):  # the data may mark gaps with NaN
            return loss_of(program), list(map(jnp.asarray, data))

    try:
        return attempt(args)
    except Exception:
        if not any(hasattr(leaf, "to_numpy") for leaf in jax.tree.leaves(args)):
            raise
    try:
        return attempt(jax.tree.map(lambda x: x.to_numpy() if hasattr(x, "to_numpy") else x, args))
    except Exception as error:
        error.add_note(
            "fun failed on the pandas objects in args, so it was given their NumPy arrays. To take "
            "the columns of a DataFrame by name, pass dict(frame)."
        )
        raise


def _checked(output: Any, has_aux: bool) -> tuple[Array, Tree]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError(f"With has_aux=True, fun must return (loss, aux). It returned {output!r}.")
    value, aux = output if has_aux else (output, None)
    if not jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"fun must return one scalar loss, but returned a {type(value).__name__}. "
            "If that is the loss and something more, pass has_aux=True."
        )
    if np.ndim(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise ValueError(
            f"fun must return a real scalar loss, but returned {jax.typeof(value)}. "
            "Reduce it to one float, for example with jnp.sum."
        )
    return widen(value), aux
