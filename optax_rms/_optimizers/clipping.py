"""Clipping gradients by their norm or by their values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import keystr

from optax_rms._base.arguments import LIMIT, check_number
from optax_rms._base.numerics import (
    abs_sq,
    clamp_setting,
    divide,
    real_scalar,
    root,
    widen,
    working_dtype,
)
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._engine.leaf import compiled, private_copies


def _clipped(grads: Tree, max_norm: Scalar) -> Tree:
    """`grads` in their working dtypes, with a norm of at most `max_norm`."""
    dtype = jnp.result_type(jnp.float32, *map(working_dtype, jax.tree.leaves(grads)))
    info = jnp.finfo(dtype)

    def sum_of_squares(scale: Array | None = None) -> Array:
        leaves = [g.astype(jnp.result_type(g, info.dtype)) for g in jax.tree.leaves(grads)]
        if scale is not None:
            leaves = list(map(jnp.multiply, leaves, private_copies(scale, len(leaves))))
        return sum((abs_sq(g).sum() for g in leaves), real_scalar(0, dtype))

    # Squares leave the range long before gradients do. Only then is a second pass made, in which
    # a power of two brings them back.
    plain, shift = sum_of_squares(), real_scalar(2.0 ** (5 * info.maxexp // 8), dtype)
    scale = jnp.where(jnp.isinf(plain), 1 / shift, jnp.where(plain < 1 / shift, shift, 1))
    norm = root(lax.cond(scale == 1, lambda: plain, lambda: sum_of_squares(scale)))
    limit = clamp_setting(max_norm, dtype, 0)
    fits = norm <= limit * scale  # False for NaN, which then reaches every leaf
    first = jnp.where(fits, 1, scale)
    second = jnp.where(fits, 1, divide(limit, jnp.where(fits, 1, norm)))
    # A product with scalars is cheap enough for XLA to repeat in each pass, with no temporary.
    return jax.tree.map(lambda g: (widen(g) * first * second).astype(working_dtype(g)), grads)


class Limits(NamedTuple):
    """The clipping that Keras builds into its optimizers. None or 0 turns a limit off."""

    value: Scalar | None = None
    leaf_norm: Scalar | None = None
    global_norm: Scalar | None = None

    def applied_to(self, grads: Tree) -> Tree:
        """The gradients, clipped and in their working dtypes."""
        value, leaf_norm, global_norm = (
            None if limit is None else jnp.where(limit > 0, limit, jnp.inf) for limit in self
        )
        if value is not None:
            grads = jax.tree.map(lambda g: jnp.clip(widen(g), -value, value), grads)
        if leaf_norm is not None:
            grads = jax.tree.map(lambda g: _clipped(g, leaf_norm), grads)
        return grads if global_norm is None else _clipped(grads, global_norm)


@compiled()
def _update(grads: Tree, max_norm: Scalar) -> Tree:
    for path, grad in jax.tree.leaves_with_path(grads):
        if not jnp.issubdtype(grad.dtype, jnp.inexact):
            raise TypeError(
                f"The gradient of params{keystr(path)} has dtype {grad.dtype}, which cannot be "
                "scaled. Cast it to a float, or leave it out with optax.masked."
            )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), _clipped(grads, max_norm), grads)


def clip_by_global_norm(max_norm: Scalar) -> Transformation:
    """Scales the gradients down, if need be, so that their norm is at most `max_norm`.

    ```text
    g = g · min(1, max_norm / ‖g‖)
    ```

    It has the arguments, results and empty state of `optax.clip_by_global_norm`, but needs no
    temporary copy of the gradients. It is also right where their squares overflow, as those of 1e20
    do in float32 and those of 300 in float16. A NaN in any gradient makes every result NaN.

    Args:
      max_norm: The greatest norm of all the leaves together, at least 0.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax.numpy as jnp, optax_rms
      >>> tx, grads = optax_rms.clip_by_global_norm(1.0), jnp.array([3e20, -4e20])
      >>> print(jnp.round(tx.update(grads, tx.init(grads))[0], 3))
      [ 0.6 -0.8]
    """
    check_number("max_norm", max_norm, LIMIT, may_be_rounded=True)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        return _update(updates, max_norm), state

    return Transformation(optax.init_empty_state, update)
