"""Clipping gradients by their norm or by their values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import keystr

from optax_rms._base.arguments import LIMIT, check_number
from optax_rms._base.numerics import (
    abs_sq,
    at_least,
    nan_where,
    real_scalar,
    widen,
    working_dtype,
)
from optax_rms._base.trees import has_none
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._engine.leaf import compiled

_LARGE = 2**16  # elements in a leaf


@compiled(static=1)
def _scale_for(dtype: jnp.dtype, max_norm: Scalar) -> tuple[Array, Array]:
    """A factor for the gradients that keeps their squares in range, and the limit times that.

    Only norms near or above the limit matter. So the limit goes to 2⁻⁴⁰ in float32, which leaves
    room below it for the small elements of such a norm, and above it for norms 1e31 times as large.
    """
    info, limit = jnp.finfo(dtype), at_least(real_scalar(max_norm, dtype), 0)
    least = 2.0 ** (info.minexp + 16)  # for a limit that is huge, infinite or 0
    scale = 2.0 ** (5 * info.minexp // 16) / jnp.where(limit > 0, lax.stop_gradient(limit), jnp.inf)
    # If XLA saw a constant, it could square the gradients first and multiply afterwards.
    scale = lax.optimization_barrier(at_least(scale, least))
    return scale, limit * scale


@compiled()
def _scaled_square(grad: Array, scale: Array) -> Array:
    """The sum of the squares of grad·scale."""

    def scale_first() -> Array:
        return abs_sq(grad * scale).sum()

    def sum_first() -> Array:
        plain, info = (
            abs_sq(grad.astype(jnp.result_type(grad, scale))).sum(),
            jnp.finfo(scale.dtype),
        )
        is_in_range = (plain > info.tiny**0.5) & (plain < info.max)
        return lax.cond(is_in_range, lambda: jnp.square(jnp.sqrt(plain) * scale), scale_first)

    # XLA's CPU sums write a factor out at the size of the leaf. A branch is cheaper if that is
    # large.
    if grad.size < _LARGE:
        return scale_first()
    return lax.platform_dependent(cpu=sum_first, default=scale_first)


@compiled()
def _factor(square: Array, limit: Array) -> Array:
    """What to multiply the gradients by. It is NaN, and not 0, if their norm is out of range."""
    norm = jnp.sqrt(square)
    factor = jnp.where(norm < limit, 1, limit / at_least(norm, float(jnp.finfo(norm.dtype).tiny)))
    return nan_where(~jnp.isfinite(norm), factor)


@compiled(static=1)
def _times(dtype: jnp.dtype, grad: Array, factor: Array) -> Array:
    # A product with a scalar is cheap enough for XLA to repeat in each pass, with no temporary.
    return (grad * factor).astype(dtype)


def _square_and_scale(grads: Tree, max_norm: Scalar) -> tuple[Array, Array, Array]:
    leaves = jax.tree.leaves(grads)
    scale, limit = _scale_for(jnp.result_type(jnp.float32, *map(working_dtype, leaves)), max_norm)
    return sum((_scaled_square(g, scale) for g in leaves), 0 * scale), scale, limit


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped(dtype_for: Callable[[Array], jnp.dtype], grads: Tree, max_norm: Scalar) -> Tree:
    """`grads` with a norm of at most `max_norm`."""
    square, _, limit = _square_and_scale(grads, max_norm)
    factor = _factor(square, limit)
    return jax.tree.map(lambda g: _times(dtype_for(g), g, factor), grads)


@_clipped.defjvp
def _clipped_jvp(dtype_for: Callable[[Array], jnp.dtype], primals: Tree, dots: Tree) -> Tree:
    """In terms of the gradients' direction, so that no step on the way leaves the range."""
    (grads, max_norm), (grad_dots, limit_dot) = primals, dots
    square, scale, limit = _square_and_scale(grads, max_norm)
    is_clipped = (square > 0) & (square >= limit**2)
    square = jnp.where(is_clipped, square, 1)
    factor = jnp.where(is_clipped, _factor(square, limit), limit > 0)
    with jax.numpy_dtype_promotion("standard"):
        units = jax.tree.map(lambda g: g * scale * (is_clipped * lax.rsqrt(square)), grads)
        along = jax.tree.map(lambda u, dot: (u.conj() * dot).real.sum(), units, grad_dots)
        change = limit_dot - factor * sum(jax.tree.leaves(along))
        return _clipped(dtype_for, grads, max_norm), jax.tree.map(
            lambda dot, u: (factor * dot + change * u).astype(dtype_for(dot)), grad_dots, units
        )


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
            grads = jax.tree.map(lambda g: _clipped(working_dtype, g, leaf_norm), grads)
        return grads if global_norm is None else _clipped(working_dtype, grads, global_norm)


def _update(grads: Tree, max_norm: Scalar) -> Tree:
    for path, grad in jax.tree.leaves_with_path(grads):
        if not jnp.issubdtype(dtype := jnp.result_type(grad), jnp.inexact):
            raise TypeError(
                f"The gradient of params{keystr(path)} has dtype {dtype}, which cannot be "
                "scaled. Cast it to a float, or leave it out with optax.masked."
            )
    return _clipped(jnp.result_type, grads, max_norm * 1.0)


_compiled_update = compiled()(_update)


def clip_by_global_norm(max_norm: Scalar) -> Transformation:
    """Scales the gradients down, if need be, so that their norm is at most `max_norm`.

    ```text
    g = g · min(1, max_norm / ‖g‖)
    ```

    It has the arguments, results and empty state of `optax.clip_by_global_norm`, but needs no
    temporary copy of the gradients. It is also right where their squares overflow, as those of 1e20
    do in float32 and those of 300 in float16. A gradient that is not finite makes every result NaN,
    and so does a norm over 1e31 times the limit in float32.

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
        # Each pattern of None would be a new program, so such a tree goes leaf by leaf.
        return (_update if has_none(updates) else _compiled_update)(updates, max_norm), state

    return Transformation(optax.init_empty_state, update)
