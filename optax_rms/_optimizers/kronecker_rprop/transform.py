"""The transformation that joins Kronecker Rprop's options to its formula."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from optax_rms._base.arguments import LIMIT, check_prefix
from optax_rms._base.numerics import at_most, clamp_setting
from optax_rms._base.trees import broadcast_prefix
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._engine import checks
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.factors import tree
from optax_rms._optimizers.factors.leaf import Factors
from optax_rms._optimizers.factors.tree import Blocking, Layout, Layouts
from optax_rms._optimizers.kronecker_rprop import formulas
from optax_rms._optimizers.kronecker_rprop.state import KroneckerRpropState
from optax_rms._optimizers.matrix_rules import transform as shared
from optax_rms._optimizers.matrix_rules.formulas import Hyperparams, step_range
from optax_rms._optimizers.matrix_rules.transform import Options


def _one_for_each(option: str, prefix: Tree, like: Tree) -> dict[str, Tree]:
    """The number that a tree prefix holds for each leaf, by the leaf's name."""
    found = broadcast_prefix(option, prefix, like)
    for path, value in found.items():
        if value is None or np.ndim(value):
            raise TypeError(
                f"{option} is {value} for params{keystr(path)}, but Kronecker Rprop needs one "
                "number for each leaf."
            )
    return {tree.name_of(path): value for path, value in found.items()}


@compiled(static=2)
def _first_factors(layout: Layout, dtype: jnp.dtype, size: Scalar, ceiling: Scalar) -> Factors:
    size, ceiling = (clamp_setting(x, dtype, step_range(dtype)[0]) for x in (size, ceiling))
    each = at_most(size, ceiling) ** (1 / len(layout.axes))
    return tuple(each * factor for factor in tree.identities(layout, dtype))


def _init(
    options: Options, max_step_size: Tree, blocking: Blocking, params: Tree
) -> KroneckerRpropState:
    fields = shared.first_fields(options, params)
    like = fields["last_gradients"]
    sizes = _one_for_each("learning_rate", options.learning_rate, like)
    ceilings, layouts = _one_for_each("max_step_size", max_step_size, like), blocking.layouts(like)
    factors = {
        name: _first_factors(layouts[name], leaf.dtype, sizes[name], ceilings[name])
        for name, leaf in tree.named(like).items()
    }
    return KroneckerRpropState(tree.by_name(factors), **fields)


@compiled(static=1)
def _update(
    layouts: Layouts,
    options: Options,
    max_step_size: Tree,
    grads: Tree,
    state: KroneckerRpropState,
    weights: Tree,
    value: Scalar | None,
) -> tuple[Tree, KroneckerRpropState]:
    like = shared.assert_fields(options, state)
    tree.assert_factors(state.factors, like, layouts)
    checks.assert_gradients(grads, like, weights)
    if not (leaves := tree.named(like)):
        return grads, state
    factors = [state.factors[name] for name in leaves]
    given = _one_for_each("max_step_size", max_step_size, like)
    ceilings = [clamp_setting(given[name], leaf.dtype, 0) for name, leaf in leaves.items()]

    def arrays(gradients: Tree) -> list[Array]:
        return list(map(tree.as_arrays, tree.named(gradients).values(), factors))

    def formula(h: Hyperparams, g: Tree, last_g: Tree) -> tuple[Tree, KroneckerRpropState]:
        moves, new = formulas.step(h, factors, arrays(g), arrays(last_g), ceilings)
        move_at = dict(zip(leaves, map(tree.as_leaf, moves, tree.named(g).values()), strict=True))
        after = state._replace(factors=dict(zip(leaves, new, strict=True)))
        return tree.with_named(g, move_at), after

    return shared.guarded(formula, options, grads, state, weights, value)


def build(options: Options, max_step_size: Tree, blocking: Blocking) -> Transformation:
    """Kronecker Rprop with these options."""
    options.check()
    check_prefix("max_step_size", max_step_size, LIMIT, False)
    blocking.check()

    def step(grads: Tree, state: Tree, weights: Tree, value: Scalar | None) -> tuple[Tree, Tree]:
        layouts = blocking.known_layouts(state.last_gradients)
        return _update(layouts, options, max_step_size, grads, state, weights, value)

    init = partial(_init, options, max_step_size, blocking)
    return shared.transformation(options, KroneckerRpropState, init, step)
