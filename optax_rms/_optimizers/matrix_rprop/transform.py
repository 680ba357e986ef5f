"""The options of matrix and Kronecker Rprop, and the transformation that guards their formulas."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.arguments import LIMIT, POSITIVE, STATIC, check_number, check_prefix
from optax_rms._base.numerics import at_least_tiny, clamp_setting, nan_where, narrow
from optax_rms._base.trees import all_of, broadcast_prefix, leaves_by_path, picked
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._engine import checks, creation
from optax_rms._engine.leaf import compiled
from optax_rms._engine.skipping import filled
from optax_rms._optimizers import bounds
from optax_rms._optimizers.bounds import Bounds
from optax_rms._optimizers.matrix_rprop import formulas
from optax_rms._optimizers.matrix_rprop.blocks import Block, diagonal, for_each, unpack
from optax_rms._optimizers.matrix_rprop.state import MatrixState, State, size_of
from optax_rms._optimizers.rprop import options as rprop
from optax_rms._storage import WHOLE

MOST_PARAMETERS = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Options:
    """The class of the state, and the arguments of the factory. Matrix Rprop has no ceiling."""

    kind: State = field(metadata=STATIC)
    learning_rate: Tree
    eta_minus: Scalar
    eta_plus: Scalar
    bounds: Bounds | None = None
    retreat: bool = field(default=False, metadata=STATIC)
    max_step_size: Tree = None

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        rprop.check_adaptation(self.learning_rate, self.eta_minus, self.eta_plus)
        check_number("eta_minus", self.eta_minus, POSITIVE)  # B could never regain a direction
        check_prefix("learning_rate", self.learning_rate, POSITIVE, True)
        check_prefix("max_step_size", self.max_step_size, LIMIT, False)
        bounds.check(self.bounds)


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


def _capped(options: Options, blocks: list[Block], like: Tree) -> list[Block]:
    """Kronecker Rprop's blocks, each held to its leaf's ceiling."""
    if options.max_step_size is None or not size_of(like):
        return blocks
    dtype, ceiling_at = (
        common_dtype(like),
        one_for_each("max_step_size", options.max_step_size, like),
    )
    least = float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)  # from 0, no step could return
    ceilings = [ceiling_at[path] for path, leaf in leaves_by_path(like).items() if np.size(leaf)]
    return for_each(formulas.capped, blocks, [clamp_setting(x, dtype, least) for x in ceilings])


def one_for_each(name: str, prefix: Tree, params: Tree) -> dict[KeyPath, Any]:
    """The number that a tree prefix holds for each leaf."""
    found = broadcast_prefix(name, prefix, params)
    for path, value in found.items():
        if value is None or np.ndim(value):
            raise TypeError(
                f"{name} is {value} for params{keystr(path)}, but Kronecker Rprop needs one number "
                "for each leaf."
            )
    return found


@compiled()
def first_steps(options: Options, sizes: Array, like: Tree) -> Array:
    """A diagonal B that is as near to `sizes` as its form allows."""
    blocks = diagonal(options.kind.plan(like), sizes if sizes.size else jnp.zeros(1, sizes.dtype))
    return options.kind.pack(_capped(options, blocks, like))


def _init(options: Options, params: Tree) -> Tree:
    if options.kind is MatrixState:
        check_size(params)
    elif options.learning_rate is not None:
        one_for_each("learning_rate", options.learning_rate, params)
    rprop.check_real(params)
    bounds.of_each(options.bounds, params)
    gradients = creation.constant(WHOLE, "last_gradients", params, 0)
    weights = jax.tree.map(
        lambda w, zeros: zeros if isinstance(w, jax.ShapeDtypeStruct) else w, params, gradients
    )
    steps = first_steps(options, first_step_sizes(options.learning_rate, weights), gradients)
    if not options.retreat:
        return options.kind(None, None, steps, gradients)
    origins = creation.constant(WHOLE, "origins", params, 0)
    return options.kind(jnp.bool_(False), origins, steps, gradients)


def _assert_state(options: Options, state: State) -> Tree:
    """Gives each leaf's shape and working dtype."""
    expected = "a tree, for retreat=True" if options.retreat else "None, for retreat=False"
    fits = (state.has_origins is not None) == options.retreat
    checks.assert_state(fits, "State origins", state.origins, expected)
    names = ["last_gradients", *["origins"] * options.retreat]
    like = checks.assert_buffers(dict.fromkeys(names, WHOLE.layout), state._asdict())
    blocks = [[jax.ShapeDtypeStruct(s, bool) for s in block] for block in state.plan(like)]
    shape = jax.eval_shape(state.pack, blocks).shape
    checks.assert_array(state._fields[2], state[2], shape, common_dtype(like))
    if state.has_origins is not None:
        checks.assert_array("has_origins", state.has_origins, (), bool)
    return like


@compiled()
def _update(
    options: Options, grads: Tree, state: State, weights: Tree, value: Scalar | None
) -> tuple[Tree, State]:
    like = _assert_state(options, state)
    checks.assert_gradients(grads, like, weights)
    if not size_of(grads):
        return grads, state
    dtype, (has_origins, origins, old_steps, last_gradients) = common_dtype(like), state
    eta_minus = clamp_setting(at_least_tiny(options.eta_minus, dtype), dtype, 0, 1)
    weight_at, origin_at = leaves_by_path(weights), leaves_by_path(origins)
    box_at = {
        path: bounds.inward(*box, weight_at[path].dtype)
        for path, box in bounds.of_each(options.bounds, like).items()
    }

    def is_free(path: KeyPath, grad: Array) -> Array:
        if path not in box_at:
            return jnp.ones(grad.shape, bool)
        return ~bounds.has_active_bound(grad, weight_at[path], *box_at[path])

    free = flatten(jax.tree.map_with_path(is_free, grads), bool)
    g, last_g = (jnp.where(free, flatten(tree, dtype), 0) for tree in (grads, last_gradients))
    is_good = jnp.isfinite(g).all() & all_of(jax.tree.map(jnp.isfinite, value))
    is_lost = ~is_good
    if options.retreat:
        is_lost &= ~has_origins | (flatten(origins, dtype) == flatten(weights, dtype)).all()
    g, shrink = jnp.where(is_good, g, 0), jnp.where(is_good | is_lost, 1, eta_minus)
    eta_plus, blocks = (
        clamp_setting(options.eta_plus, dtype, 1),
        unpack(state.plan(like), old_steps),
    )
    blocks, move = formulas.step(
        blocks, g, last_g, eta_minus, eta_plus, shrink, options.kind is not MatrixState
    )

    def update(path: KeyPath, grad: Array, move: Array) -> Array:
        if options.retreat:
            way = origin_at[path] - weight_at[path]
            back = bounds.retreat(way, weight_at[path], eta_minus.astype(move.dtype))
            move = jnp.where(is_good, move, back)
        if path in box_at:
            move = bounds.cut_short(move, weight_at[path], *box_at[path], grad.dtype)
        return narrow(nan_where(is_lost, move), grad.dtype)

    def if_good(new: Tree, old: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jnp.where(is_good, a.astype(b.dtype), b), new, old)

    if options.retreat:
        has_origins, origins = has_origins | is_good, if_good(weights, origins)
    moves = unflatten(jnp.where(free, move, 0), last_gradients)
    steps = state.pack(_capped(options, blocks, like))
    last_gradients = if_good(unflatten(g, last_gradients), last_gradients)
    after = options.kind(has_origins, origins, steps, last_gradients)
    return jax.tree.map_with_path(update, grads, moves), after


def build(options: Options) -> Transformation:
    """Matrix or Kronecker Rprop with `options`."""
    options.check()

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        **extra_args: object,
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [options.kind])
        weights = bounds.weights_for(updates, params, options.bounds, options.retreat)
        # A gradient of None counts as 0, and its weight as one that has nowhere to go back to.
        grads = filled(updates, state.last_gradients, params)
        if weights is not None:
            weights = filled(weights, state.last_gradients, params, state.origins)
        new, state = _update(options, grads, state, weights, rprop.scalar(value, options.retreat))
        return picked(new, updates), state

    return Transformation(lambda params: _init(options, params), update)
