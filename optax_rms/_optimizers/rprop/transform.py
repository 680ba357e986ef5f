"""The transformation that joins Rprop's options and states to its rule."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._base.numerics import clamp_setting, real_scalar, working_dtype
from optax_rms._base.trees import all_of, broadcast_prefix, has_none, leaves_by_path
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype
from optax_rms._engine import checks, creation
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, intermediate, packed, stored
from optax_rms._engine.run import run
from optax_rms._engine.skipping import filled, update_skipping_none
from optax_rms._optimizers import bounds
from optax_rms._optimizers.rprop import formulas
from optax_rms._optimizers.rprop.options import Options, check_real, scalar
from optax_rms._optimizers.rprop.state import (
    UNKNOWN_LOSS,
    ForwardState,
    ReturningState,
    State,
    UndoingState,
    shapes,
)
from optax_rms._storage import STEP_SIZES, TRENDS, WHOLE
from optax_rms._storage.step_sizes import Trend

_FAMILIES = {
    ForwardState: (formulas.trend, formulas.step_size, formulas.update),
    UndoingState: (formulas.undoing_trend, formulas.undoing_step_size, formulas.undoing_update),
    ReturningState: (formulas.returning_trend, formulas.step_size, formulas.returning_update),
}


def _family(options: Options) -> type[State]:
    if options.retreat or (options.undoes and options.bounds is not None):
        return ReturningState
    return UndoingState if options.undoes else ForwardState


def _rule(options: Options) -> Rule[formulas.Values, formulas.Hyperparams]:
    family, codecs = _family(options), STEP_SIZES[options.storage]
    trend, step_size, update = _FAMILIES[family]
    signs = stored("signs", trend, TRENDS, field="trend")
    sizes = stored("step_sizes", step_size, codecs.size, field="step_size")
    if family is ReturningState:
        buffers = [
            intermediate(formulas.way_back),
            stored("origins", formulas.origin, WHOLE),
            signs,
            sizes,
        ]
    elif codecs.packed:
        buffers = [packed("step_sizes", signs, sizes, codecs.packed)]
    else:
        buffers = [signs, sizes]
    # An infinite gradient has a sign, which is all that Rprop needs.
    return Rule(formulas.Values, tuple(buffers), update, options.gradient, is_guarded=False)


def _shrink(options: Options, like: Tree, dtype: jnp.dtype) -> formulas.Shrink:
    """This step's η⁻ and Δmin. `like` gives the floor's structure, if it is not one number."""
    floor_at = options.size_for("min_step_size", like)

    def floor(path: KeyPath, leaf: Array) -> Array:
        dtype = working_dtype(leaf)
        return creation.filled_like(leaf, options.limits(floor_at[path], 0, dtype)[0], dtype)

    factor = clamp_setting(options.sizes.eta_minus, dtype, 0, 1)
    return formulas.Shrink(factor, jax.tree.map_with_path(floor, like))


def _has_one_floor(options: Options) -> bool:
    floor = options.sizes.min_step_size
    return jax.tree_util.all_leaves([floor]) and not np.ndim(floor)


def _init(options: Options, params: Tree) -> State:
    check_real(params)
    options.check_sizes(params)
    bounds.of_each(options.bounds, params)
    first_at, family = options.size_for("learning_rate", params), _family(options)
    codecs, dtype = STEP_SIZES[options.storage], common_dtype(params)
    nothing = Trend(jnp.int32(0), jnp.int32(0), jnp.bool_(False))

    def first(path: KeyPath, dtype: jnp.dtype) -> Array:
        return jnp.asarray(first_at[path], dtype)

    if codecs.packed and family is not ReturningState:
        signs = None
        sizes = creation.create(codecs.packed, "", params, lambda *at: (nothing, first(*at)))
    else:
        signs = creation.create(TRENDS, "signs", params, lambda *_: nothing)
        sizes = creation.create(codecs.size, "step_sizes", params, first)
    shared = signs, sizes, jnp.asarray(UNKNOWN_LOSS, dtype)
    if family is ReturningState:
        return ReturningState(creation.constant(WHOLE, "origins", params, 0), *shared)
    if family is UndoingState:
        like = jnp.zeros((), dtype) if _has_one_floor(options) else params
        return UndoingState(_shrink(options, like, dtype), *shared)
    return ForwardState(*shared)


def _assert_globals(options: Options, state: State, dtype: jnp.dtype) -> None:
    checks.assert_array("last_value", state.last_value, (), dtype)
    if isinstance(state, UndoingState):
        checks.assert_array("shrink.factor", state.shrink.factor, (), dtype)
        like = jax.ShapeDtypeStruct((), dtype) if _has_one_floor(options) else shapes(state)
        checks.assert_same_leaves("State shrink.floor", state.shrink.floor, like)
        for (path, floor), peer in zip(
            jax.tree.leaves_with_path(state.shrink.floor), jax.tree.leaves(like), strict=True
        ):
            name = f"shrink.floor{keystr(path)}"
            checks.assert_array(name, floor, peer.shape, working_dtype(peer))


def _can_go_back(state: State, weights: Tree) -> Array:
    assert isinstance(state, ReturningState)
    signs, origins = leaves_by_path(state.signs), leaves_by_path(state.origins)

    def is_home(path: KeyPath, weight: Array) -> Array:
        return ~TRENDS.decode(signs[path]).has_origin | (origins[path] == weight)

    return ~all_of(jax.tree.map_with_path(is_home, weights))


@compiled()
def _update(
    options: Options, grads: Tree, state: State, weights: Tree, value: Scalar | None
) -> tuple[Tree, State]:
    rule = _rule(options)
    layouts = {buffer.name: buffer.codec.layout for buffer in rule.buffers if buffer.codec}
    like = checks.assert_buffers(layouts, state._asdict())
    checks.assert_gradients(grads, like, weights)
    dtype = common_dtype(like)
    _assert_globals(options, state, dtype)

    has_failed = is_lost = None
    if options.retreat:
        has_failed = ~all_of(jax.tree.map(jnp.isfinite, (grads, value)))
        is_lost = has_failed & ~_can_go_back(state, weights)
    may_undo, last_value = jnp.bool_(options.undoes), state.last_value
    if options.variant == "irprop+" and value is not None:
        loss = jnp.asarray(value, dtype)
        may_undo = loss > last_value
        last_value = loss if has_failed is None else jnp.where(has_failed, last_value, loss)

    low_at, high_at = (options.size_for(name, like) for name in ("min_step_size", "max_step_size"))
    bounds_at, weight_at = (
        bounds.of_each(options.bounds, like),
        leaves_by_path(weights),
    )
    pending = state.shrink if isinstance(state, UndoingState) else None
    floor_at = {} if pending is None else broadcast_prefix("shrink.floor", pending.floor, like)

    def own_options(path: KeyPath, _: object) -> tuple[object, ...]:
        box = (*bounds_at[path], weight_at[path].dtype) if path in bounds_at else ()
        return low_at[path], high_at[path], floor_at.get(path), *box

    def hyperparams_for(
        dtype: jnp.dtype, least: ArrayLike, most: ArrayLike, floor: ArrayLike, *box: Any
    ) -> formulas.Hyperparams:
        low, high = options.limits(least, most, dtype)
        eta_minus = clamp_setting(options.sizes.eta_minus, dtype, 0, 1)
        shrink = formulas.Shrink(eta_minus, low)
        if pending is not None:
            shrink = formulas.Shrink(pending.factor.astype(dtype), jnp.asarray(floor, dtype))
        return formulas.Hyperparams(
            direction=real_scalar(-1 if options.descends else 1, dtype),
            eta_minus=eta_minus,
            eta_plus=clamp_setting(options.sizes.eta_plus, dtype, 1),
            min_step_size=low,
            max_step_size=high,
            forgets_sign=jnp.bool_(options.variant != "rprop-"),
            may_undo=may_undo,
            pending_shrink=shrink,
            bounds=bounds.inward(*box) if box else None,
            has_failed=has_failed,
            is_lost=is_lost,
        )

    updates, buffers = run(rule, grads, state._asdict(), hyperparams_for, own_options, weights)
    if pending is not None:
        buffers["shrink"] = _shrink(options, pending.floor, dtype)
    return updates, state._replace(last_value=last_value, **buffers)


def build(options: Options) -> Transformation:
    """Rprop with `options`."""
    options.check()
    family = _family(options)
    reads_value = options.retreat or options.variant == "irprop+"

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        **extra_args: object,
    ) -> tuple[Tree, State]:
        checks.assert_stages(state, [family])
        if value is None and options.variant == "irprop+":
            raise TypeError(
                'variant="irprop+" compares losses, but got no value. '
                "Call update(grads, state, params, value=loss)."
            )
        weights = bounds.weights_for(updates, params, options.bounds, options.retreat)
        if options.retreat and has_none(updates):  # a weight that is skipped cannot go back
            weights = filled(weights, state.origins, params, state.origins)
        value = scalar(value, reads_value)
        return update_skipping_none(
            lambda grads, weights: _update(options, grads, state, weights, value),
            updates,
            state,
            state.step_sizes,
            params,
            weights,
        )

    return Transformation(lambda params: _init(options, params), update)
