"""The standard errors and the covariance of a fit, each compiled as one program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import nan_where, one_with_no_slope
from optax_rms._base.types import Scalar, Tree
from optax_rms._base.vectors import flatten, length, unflatten
from optax_rms._engine.leaf import compiled
from optax_rms._minimize.check.status import Mark, Status


class Scale(NamedTuple):
    """What turns the inverse of the Hessian into a covariance.

    Attributes:
      value: The loss at the minimum.
      factor: 1 for a negative log-likelihood, and 2 for a sum of squares, which is twice that.
      rows: The number of residuals, if their variance is to be estimated from `value`.
    """

    value: Array
    factor: int
    rows: Scalar | None


def rank(inverse_root: Tree) -> Array:
    """How many combinations of the parameters the fit determined."""
    return (abs(inverse_root) > 0).any(-1).sum(-1)


def _covariance_root(status: Tree, scale: Scale) -> tuple[Array, Array, Array]:
    """R, where RᵀR is the covariance, then which parameters get NaN, and which get inf."""
    root = status.inverse_root
    marks = flatten(status.marks, jnp.int8, root.shape[:-2])
    is_unknown = (marks & Mark.HELD != 0) | jnp.isnan(root).any(-2)
    # The model is not differentiated, and a derivative of 0 would be wrong.
    factor = scale.factor * one_with_no_slope(scale.value)
    if scale.rows is not None:
        freedom = (scale.rows - rank(root)).astype(root.dtype)
        factor *= nan_where(freedom <= 0, scale.value / freedom)
    return root * jnp.sqrt(factor)[..., None, None], is_unknown, marks & Mark.UNDETERMINED != 0


@compiled()
def standard_errors(status: Status, scale: Scale) -> Tree:
    root, is_unknown, is_undetermined = _covariance_root(status, scale)
    errors = nan_where(is_unknown, jnp.where(is_undetermined, jnp.inf, length(root.mT)))
    leading = errors.ndim - 1
    like = jax.tree.map(lambda x: jnp.zeros(x.shape[leading:], root.dtype), status.marks)
    return unflatten(errors, like)


@compiled()
def covariance(status: Status, scale: Scale) -> Array:
    root, is_unknown, is_undetermined = _covariance_root(status, scale)
    is_bad = is_unknown | is_undetermined
    matrix = jnp.matmul(root.mT, root, precision="highest")
    matrix = nan_where(is_bad[..., None] | is_bad[..., None, :], matrix)
    is_diagonal = jnp.eye(root.shape[-1], dtype=bool)
    return jnp.where((is_undetermined & ~is_unknown)[..., None] & is_diagonal, jnp.inf, matrix)
