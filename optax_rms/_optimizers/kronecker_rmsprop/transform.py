"""Kronecker RMSprop's options, and the transformation that joins them to its formulas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from optax_rms._base.arguments import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SHARE,
    check_number,
    check_rate,
    concrete_or_none,
)
from optax_rms._base.numerics import clamp_setting, nan_where, narrow, real_scalar
from optax_rms._base.trees import leaves_by_path, picked
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype
from optax_rms._engine import checks, creation, schedule
from optax_rms._engine.leaf import compiled
from optax_rms._engine.skipping import filled
from optax_rms._optimizers import weight_decay
from optax_rms._optimizers.factors import tree
from optax_rms._optimizers.factors.tree import Blocking, Layouts
from optax_rms._optimizers.kronecker_rmsprop import formulas
from optax_rms._optimizers.kronecker_rmsprop.state import KroneckerRmsState
from optax_rms._storage import WHOLE


class Options(NamedTuple):
    """The arguments of `kronecker_rmsprop` that may be traced, but for the rate."""

    decay: Scalar
    momentum: Scalar
    damping: Scalar
    weight_decay: Scalar = 0.0

    def check(self) -> None:
        check_number("decay", self.decay, SHARE)
        check_number("momentum", self.momentum, FRACTION)
        check_number("damping", self.damping, POSITIVE)  # or a factor could become singular
        check_number("weight_decay", self.weight_decay, NON_NEGATIVE)

    def hyperparams(self, dtype: jnp.dtype) -> formulas.Hyperparams:
        return formulas.Hyperparams(
            clamp_setting(self.decay, dtype, 0, 1),
            clamp_setting(self.momentum, dtype, 0, 1 - float(jnp.finfo("f").eps)),
            clamp_setting(self.damping, dtype, 0),
        )


def init(blocking: Blocking, params: Tree) -> KroneckerRmsState:
    momentum = creation.constant(WHOLE, "whitened_momentum", params, 0)
    layouts = blocking.layouts(momentum)
    dtypes = {name: jnp.finfo(leaf.dtype).dtype for name, leaf in tree.named(momentum).items()}
    scales = {name: jnp.zeros(layouts[name].batch, dtype) for name, dtype in dtypes.items()}
    factors = {name: tree.identities(layouts[name], dtype) for name, dtype in dtypes.items()}
    shared = jnp.zeros((), common_dtype(scales))
    return KroneckerRmsState(tree.by_name(factors), tree.by_name(scales), shared, momentum)


def _assert_state(state: KroneckerRmsState, layouts: Layouts) -> Tree:
    """Gives each leaf's shape and working dtype."""
    like = checks.assert_buffers({"whitened_momentum": WHOLE.layout}, state._asdict())
    tree.assert_factors(state.factors, like, layouts)
    for name in tree.named(like):
        factor, fits = state.factors[name][0], name in state.leaf_scales
        checks.assert_state(fits, "State leaf_scales", state.leaf_scales, f"a dict with {name}")
        scale = state.leaf_scales[name]
        checks.assert_array(f"leaf_scales[{name!r}]", scale, factor.shape[:-3], factor.dtype)
    checks.assert_array("shared_scale", state.shared_scale, (), common_dtype(state.leaf_scales))
    return like


@compiled(static=2)
def _update(
    layouts: Layouts,
    undecayed: frozenset[KeyPath],
    options: Options,
    rate: ArrayLike | None,
    grads: Tree,
    state: KroneckerRmsState,
    weights: Tree,
) -> tuple[Tree, KroneckerRmsState]:
    like = _assert_state(state, layouts)
    checks.assert_gradients(grads, like, weights)
    schedule.check_shape(rate, grads)
    grad_at, momentum_at = tree.named(grads), tree.named(state.whitened_momentum)
    if not grad_at:
        return grads, state
    gs, leaves = [], []
    for name, b in momentum_at.items():
        factors = state.factors[name]
        gs.append(tree.as_arrays(grad_at[name].astype(b.dtype), factors))
        leaves.append(formulas.Leaf(factors, state.leaf_scales[name], tree.as_arrays(b, factors)))
    h = options.hyperparams(state.shared_scale.dtype)
    moves, leaves, shared_scale, is_good = formulas.step(h, gs, leaves, state.shared_scale)
    factors, scales, momenta, move_at = (
        dict(zip(momentum_at, column, strict=True))
        for column in (*zip(*leaves, strict=True), moves)
    )
    weight_at = leaves_by_path(weights)
    # A traced weight decay could not be checked against the lack of params.
    is_bad = ~is_good | ((options.weight_decay != 0) & (weights is None))

    def update(path: KeyPath, grad: Array) -> Array:
        if not grad.size:
            return grad
        move = tree.as_leaf(move_at[tree.name_of(path)], grad)
        if path in weight_at and path not in undecayed:
            move += clamp_setting(options.weight_decay, move.dtype, 0) * weight_at[path]
        if rate is not None:
            move *= -real_scalar(rate, move.dtype)
        return narrow(nan_where(is_bad, move), grad.dtype)

    momenta = {name: tree.as_leaf(momenta[name], b) for name, b in momentum_at.items()}
    momentum = tree.with_named(state.whitened_momentum, momenta)
    after = KroneckerRmsState(factors, scales, shared_scale, momentum)
    return jax.tree.map_with_path(update, grads), after


def _step(
    options: Options,
    blocking: Blocking,
    rate: ArrayLike | None,
    mask: Tree,
    updates: Tree,
    state: KroneckerRmsState,
    params: Tree,
) -> tuple[Tree, KroneckerRmsState]:
    buffer, known = state.whitened_momentum, concrete_or_none(options.weight_decay)
    weights, undecayed = None, frozenset[KeyPath]()
    if known or (known is None and params is not None):
        weights = checks.weights_for(updates, params, f"weight_decay={options.weight_decay}")
        weights = filled(weights, buffer, params)
        undecayed = weight_decay.left_out(mask, picked(params, buffer))
    layouts = blocking.known_layouts(buffer)
    grads = filled(updates, buffer, params)  # a gradient of None is as one that is all 0
    new, state = _update(layouts, undecayed, options, rate, grads, state, weights)
    return picked(new, updates), state


def scaling(options: Options, blocking: Blocking) -> Transformation:
    """The rule with no rate, no minus sign and no weight decay."""
    options.check()
    blocking.check()

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [KroneckerRmsState])
        return _step(options, blocking, None, None, updates, state, params)

    return Transformation(lambda params: init(blocking, params), update)


def build(options: Options, blocking: Blocking, rate: Rate, mask: Tree) -> Transformation:
    """The whole rule. Its state is a chain of the scaling's and the rate's."""
    options.check()
    blocking.check()
    check_rate("learning_rate", rate)
    weight_decay.check_mask(mask, options.decay, options.weight_decay)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [KroneckerRmsState, schedule.state_kind(rate)])
        now = schedule.current(rate, state[1])
        updates, own = _step(options, blocking, now, mask, updates, state[0], params)
        return updates, (own, schedule.advance(state[1]))

    return Transformation(lambda params: (init(blocking, params), schedule.init(rate)), update)
