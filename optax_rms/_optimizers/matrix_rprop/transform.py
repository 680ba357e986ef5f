"""The transformation that joins matrix Rprop's options to its formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._base.trees import broadcast_prefix, size_of
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._engine import checks
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.matrix_rprop import formulas
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.matrix_rules import transform as shared
from optax_rms._optimizers.matrix_rules.formulas import Hyperparams
from optax_rms._optimizers.matrix_rules.transform import Options

MOST_PARAMETERS = 4096


def check_size(params: Tree) -> None:
    """Raises if the parameters' matrix would be too large."""
    size = size_of(params)
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"params has {size:,} numbers, but matrix Rprop keeps a matrix of that size squared, "
            f"and takes at most {MOST_PARAMETERS:,}. Use optax_rms.kronecker_rprop."
        )


def first_step_sizes(learning_rate: Tree, params: Tree) -> Array:
    """The diagonal of the first B. Where `learning_rate` is None, it follows the weight's size."""
    dtype = common_dtype(params)
    given = (
        {} if learning_rate is None else broadcast_prefix("learning_rate", learning_rate, params)
    )

    def first(path: KeyPath, weight: Array) -> Array:
        if (size := given.get(path)) is None:
            return formulas.first_step_sizes(jnp.asarray(weight, dtype))
        return jnp.broadcast_to(jnp.asarray(size, dtype), np.shape(weight))

    return flatten(jax.tree.map_with_path(first, params), dtype)


def _init(options: Options, params: Tree) -> MatrixState:
    check_size(params)
    fields = shared.first_fields(options, params)
    weights = jax.tree.map(
        lambda w, zeros: zeros if isinstance(w, jax.ShapeDtypeStruct) else w,
        params,
        fields["last_gradients"],
    )
    sizes = first_step_sizes(options.learning_rate, weights)
    sizes = sizes if sizes.size else jnp.zeros(1, sizes.dtype)  # Orbax saves no empty array
    return MatrixState(step_matrix=jnp.diag(sizes), **fields)


@compiled()
def _update(
    options: Options, grads: Tree, state: MatrixState, weights: Tree, value: Scalar | None
) -> tuple[Tree, MatrixState]:
    like = shared.assert_fields(options, state)
    size, dtype = size_of(like), common_dtype(like)
    checks.assert_array("step_matrix", state.step_matrix, (max(size, 1),) * 2, dtype)
    checks.assert_gradients(grads, like, weights)
    if not size:
        return grads, state

    def formula(h: Hyperparams, g: Tree, last_g: Tree) -> tuple[Tree, MatrixState]:
        move, matrix = formulas.step(
            h, state.step_matrix, flatten(g, dtype), flatten(last_g, dtype)
        )
        return unflatten(move, g), state._replace(step_matrix=matrix)

    return shared.guarded(formula, options, grads, state, weights, value)


def build(options: Options) -> Transformation:
    """Matrix Rprop with `options`."""
    options.check()
    init, step = partial(_init, options), partial(_update, options)
    return shared.transformation(options, MatrixState, init, step)
