"""The options of a matrix rule, and what surrounds its formula: checks, bounds and retreat."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import KeyPath

from optax_rms._base.arguments import POSITIVE, STATIC, check_number, check_prefix
from optax_rms._base.numerics import at_least_tiny, clamp_setting, nan_where, narrow
from optax_rms._base.trees import all_of, leaves_by_path, picked
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype, sharded_like
from optax_rms._engine import checks, creation
from optax_rms._engine.skipping import filled
from optax_rms._optimizers import bounds
from optax_rms._optimizers.bounds import Bounds
from optax_rms._optimizers.matrix_rules.formulas import Hyperparams
from optax_rms._optimizers.matrix_rules.origins import State
from optax_rms._optimizers.rprop import options as rprop
from optax_rms._storage import WHOLE

# From the hyperparameters, g and g′ to the moves and to the state with its new B.
Formula: TypeAlias = Callable[[Hyperparams, Tree, Tree], tuple[Tree, State]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Options:
    """The arguments that both factories have."""

    learning_rate: Tree
    eta_minus: Scalar
    eta_plus: Scalar
    bounds: Bounds | None = None
    retreat: bool = field(default=False, metadata=STATIC)

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        rprop.check_adaptation(self.learning_rate, self.eta_minus, self.eta_plus)
        check_number("eta_minus", self.eta_minus, POSITIVE)  # B could never regain a direction
        check_prefix("learning_rate", self.learning_rate, POSITIVE, True)
        bounds.check(self.bounds)


def first_fields(options: Options, params: Tree) -> dict[str, Tree]:
    """The fields of a new state, but for B."""
    rprop.check_real(params)
    bounds.of_each(options.bounds, params)
    return {
        "last_gradients": creation.constant(WHOLE, "last_gradients", params, 0),
        "has_origins": jnp.bool_(False) if options.retreat else None,
        "origins": creation.constant(WHOLE, "origins", params, 0) if options.retreat else None,
    }


def assert_fields(options: Options, state: State) -> Tree:
    """Asserts those fields, and gives each leaf's shape and working dtype."""
    expected = "a tree, for retreat=True" if options.retreat else "None, for retreat=False"
    fits = (state.has_origins is not None) == options.retreat
    checks.assert_state(fits, "State origins", state.origins, expected)
    names = ["last_gradients", *["origins"] * options.retreat]
    like = checks.assert_buffers(dict.fromkeys(names, WHOLE.layout), state._asdict())
    if state.has_origins is not None:
        checks.assert_array("has_origins", state.has_origins, (), bool)
    return like


def _largest(tree: Tree) -> Array:
    """The greatest magnitude in a tree, or inf if any of it is not finite."""
    sizes = (jnp.where(jnp.isfinite(x), abs(x), jnp.inf) for x in jax.tree.leaves(tree))
    return lax.stop_gradient(jnp.stack([size.max(initial=0) for size in sizes]).max())


def guarded(
    formula: Formula, options: Options, grads: Tree, state: State, weights: Tree, value: Tree
) -> tuple[Tree, State]:
    """A step of `formula` that keeps within the bounds, and takes nothing from a bad point."""
    like = state.last_gradients
    dtype, weight_at, origin_at = common_dtype(like), *map(leaves_by_path, (weights, state.origins))
    box_at = {
        path: bounds.inward(*box, weight_at[path].dtype)
        for path, box in bounds.of_each(options.bounds, like).items()
    }
    is_held_at = {
        path: bounds.has_active_bound(grad, weight_at[path], *box_at[path])
        for path, grad in leaves_by_path(grads).items()
        if path in box_at
    }

    def where_free(path: KeyPath, x: Array, kind: Array) -> Array:
        return (jnp.where(is_held_at[path], 0, x) if path in box_at else x).astype(kind.dtype)

    g, last_g = (jax.tree.map_with_path(where_free, tree, like) for tree in (grads, like))
    most = _largest(g)
    is_good = jnp.isfinite(most) & all_of(jax.tree.map(jnp.isfinite, value))
    is_lost = ~is_good
    if options.retreat:
        is_lost &= ~state.has_origins | all_of(jax.tree.map(jnp.equal, state.origins, weights))
    eta_minus = clamp_setting(at_least_tiny(options.eta_minus, dtype), dtype, 0, 1)
    eta_plus = clamp_setting(options.eta_plus, dtype, 1)
    largest = jnp.stack([jnp.where(is_good, most, jnp.inf), _largest(last_g)])
    h = Hyperparams(eta_minus, eta_plus, jnp.where(is_good | is_lost, 1, eta_minus), largest)
    moves, after = formula(h, g, last_g)

    def update(path: KeyPath, grad: Array, move: Array) -> Array:
        move = where_free(path, move, move)
        if options.retreat:
            way = origin_at[path] - weight_at[path]
            back = bounds.retreat(way, weight_at[path], eta_minus.astype(move.dtype))
            move = jnp.where(is_good, move, back)
        if path in box_at:
            move = bounds.cut_short(move, weight_at[path], *box_at[path], grad.dtype)
        return narrow(nan_where(is_lost, move), grad.dtype)

    def if_good(new: Tree, old: Tree) -> Tree:
        # On an explicit mesh both sides need one sharding, and a restored state may have none.
        return jax.tree.map(
            lambda a, b: jnp.where(is_good, a.astype(b.dtype), sharded_like(b, a)), new, old
        )

    after = after._replace(last_gradients=if_good(g, like))
    if options.retreat:
        origins = if_good(weights, state.origins)
        after = after._replace(has_origins=state.has_origins | is_good, origins=origins)
    return jax.tree.map_with_path(update, grads, moves), after


def transformation(
    options: Options,
    kind: type[tuple],
    init: Callable[[Tree], State],
    step: Callable[[Tree, State, Tree, Scalar | None], tuple[Tree, State]],
) -> Transformation:
    """A rule whose state is a `kind`. Its `step` gets the gradients, state, weights and loss."""

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        **extra_args: object,
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [kind])
        weights = bounds.weights_for(updates, params, options.bounds, options.retreat)
        # A gradient of None counts as 0, and its weight as one that has nowhere to go back to.
        grads = filled(updates, state.last_gradients, params)
        if weights is not None:
            weights = filled(weights, state.last_gradients, params, state.origins)
        new, state = step(grads, state, weights, rprop.scalar(value, options.retreat))
        return picked(new, updates), state

    return Transformation(lambda params: init(params), update)
