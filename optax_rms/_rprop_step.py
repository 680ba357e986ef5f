"""The transformation that joins Rprop's settings and states to its rule."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._engine import checks, creation, trees
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, kept, packed, passing
from optax_rms._numerics import real_scalar, round_down, within, working_dtype
from optax_rms._paths import spread
from optax_rms._rprop_settings import Settings
from optax_rms._rprop_state import (
    UNKNOWN_LOSS,
    ReturningState,
    State,
    StepsState,
    UndoingState,
    size_codes,
)
from optax_rms._rules import rprop as formulas
from optax_rms._storage import STEPS, TRENDS, WHOLE
from optax_rms._types import Scalar, Transformation, Tree, Trend

_FAMILIES = {
    StepsState: (formulas.trend, formulas.step_size, formulas.update),
    UndoingState: (formulas.undoing_trend, formulas.undoing_step_size, formulas.undoing_update),
    ReturningState: (formulas.returning_trend, formulas.step_size, formulas.returning_update),
}
_GRADIENTS = {
    "ours": formulas.gradient,
    "torch": formulas.torch_gradient,
    "torch, maximized": formulas.torch_ascent,
}


def _family(settings: Settings) -> type[State]:
    if settings.retreat or (settings.undoes and settings.bounds is not None):
        return ReturningState
    return UndoingState if settings.undoes else StepsState


def _rule(settings: Settings) -> Rule[formulas.Values, formulas.Settings]:
    family, codecs = _family(settings), STEPS[settings.storage]
    trend, step_size, update = _FAMILIES[family]
    signs = kept("signs", trend, TRENDS, field="trend")
    sizes = kept("step_sizes", step_size, codecs.size, field="step_size")
    if family is ReturningState:
        buffers = [
            passing(formulas.way_back),
            kept("origins", formulas.origin, WHOLE),
            signs,
            sizes,
        ]
    elif codecs.packed:
        buffers = [packed("step_sizes", signs, sizes, codecs.packed)]
    else:
        buffers = [signs, sizes]
    gradient = _GRADIENTS[settings.gradient]
    # An infinite gradient has a sign, which is all that Rprop needs.
    return Rule(formulas.Values, tuple(buffers), update, gradient, is_guarded=False)


def _scalar_dtype(tree: Tree) -> jnp.dtype:
    is_wide = any(working_dtype(leaf) == jnp.float64 for leaf in jax.tree.leaves(tree))
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def _shrink(settings: Settings, like: Tree, dtype: jnp.dtype) -> formulas.Shrink:
    """This step's η⁻ and Δmin. `like` gives the floor's structure, if it is not one number."""
    floor_at = settings.size_for("min_step_size", like)

    def floor(path: KeyPath, leaf: Array) -> Array:
        dtype = working_dtype(leaf)
        return creation.filled_like(leaf, settings.limits(floor_at[path], 0, dtype)[0], dtype)

    factor = within(settings.sizes.eta_minus, dtype, 0, 1)
    return formulas.Shrink(factor, jax.tree.map_with_path(floor, like))


def _has_one_floor(settings: Settings) -> bool:
    floor = settings.sizes.min_step_size
    return jax.tree_util.all_leaves([floor]) and not np.ndim(floor)


def _init(settings: Settings, params: Tree) -> State:
    for path, leaf in jax.tree.leaves_with_path(params):
        if jnp.result_type(leaf).kind == "c":
            raise TypeError(
                f"params{keystr(path)} has dtype {jnp.result_type(leaf)}, and complex numbers "
                "have no sign. Wrap Rprop in optax.contrib.split_real_and_imaginary."
            )
    settings.check_sizes(params)
    settings.bounds_for(params)
    first_at, family = settings.size_for("learning_rate", params), _family(settings)
    codecs, dtype = STEPS[settings.storage], _scalar_dtype(params)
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
        like = jnp.zeros((), dtype) if _has_one_floor(settings) else params
        return UndoingState(_shrink(settings, like, dtype), *shared)
    return StepsState(*shared)


def _assert_globals(settings: Settings, state: State, dtype: jnp.dtype) -> None:
    checks.assert_array("last_value", state.last_value, (), [dtype])
    if isinstance(state, UndoingState):
        checks.assert_array("shrink.factor", state.shrink.factor, (), [dtype])
        like = jax.ShapeDtypeStruct((), dtype) if _has_one_floor(settings) else size_codes(state)
        checks.assert_same_leaves("State shrink.floor", state.shrink.floor, like)
        for (path, floor), peer in zip(
            jax.tree.leaves_with_path(state.shrink.floor), jax.tree.leaves(like), strict=True
        ):
            name = f"shrink.floor{keystr(path)}"
            checks.assert_array(name, floor, peer.shape, [working_dtype(peer)])


@compiled()
def _step(
    settings: Settings, grads: Tree, state: State, weights: Tree, value: Scalar | None
) -> tuple[Tree, State]:
    rule = _rule(settings)
    layouts = {buffer.name: buffer.codec.layout for buffer in rule.buffers if buffer.codec}
    like = checks.assert_buffers(layouts, state._asdict())
    dtype = _scalar_dtype(like)
    _assert_globals(settings, state, dtype)

    has_failed = None
    if settings.retreat:
        has_failed = ~trees.all_of(jax.tree.map(jnp.isfinite, (grads, value)))
    may_undo, last_value = jnp.bool_(settings.undoes), state.last_value
    if settings.variant == "irprop+" and value is not None:
        loss = jnp.asarray(value, dtype)
        may_undo = loss > last_value
        last_value = loss if has_failed is None else jnp.where(has_failed, last_value, loss)

    low_at, high_at = (settings.size_for(name, like) for name in ("min_step_size", "max_step_size"))
    bounds_at, weight_at = settings.bounds_for(like), dict(jax.tree.leaves_with_path(weights))
    owed = state.shrink if isinstance(state, UndoingState) else None
    owed_floor_at = {} if owed is None else spread("shrink.floor", owed.floor, like)
    shared: dict[tuple[object, ...], formulas.Settings] = {}

    def work_out(path: KeyPath, dtype: jnp.dtype) -> formulas.Settings:
        low, high = settings.limits(low_at[path], high_at[path], dtype)
        eta_minus = within(settings.sizes.eta_minus, dtype, 0, 1)
        shrink = formulas.Shrink(eta_minus, low)
        if owed is not None:
            shrink = formulas.Shrink(
                owed.factor.astype(dtype), jnp.asarray(owed_floor_at[path], dtype)
            )
        return formulas.Settings(
            direction=real_scalar(-1 if settings.descends else 1, dtype),
            eta_minus=eta_minus,
            eta_plus=within(settings.sizes.eta_plus, dtype, 1),
            min_step_size=low,
            max_step_size=high,
            forgets_sign=jnp.bool_(settings.variant != "rprop-"),
            may_undo=may_undo,
            owed=shrink,
            bounds=_inward(*bounds_at[path], weight_at[path].dtype) if path in bounds_at else None,
            has_failed=has_failed,
        )

    def settings_for(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> formulas.Settings:
        if path in bounds_at:
            return work_out(path, leaf.dtype)
        key = leaf.dtype, id(low_at[path]), id(high_at[path]), id(owed_floor_at.get(path))
        if key not in shared:
            shared[key] = work_out(path, leaf.dtype)
        return shared[key]

    updates, held = trees.run(rule, grads, state._asdict(), settings_for, weights)
    if owed is not None:
        held["shrink"] = _shrink(settings, owed.floor, dtype)
    return updates, state._replace(last_value=last_value, **held)


def _inward(low: ArrayLike, high: ArrayLike, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Bounds moved inward onto finite numbers that a weight of `dtype` can hold."""
    wide, largest = working_dtype(dtype), float(jnp.finfo(dtype).max)
    low, high = (within(bound, wide, -largest, largest) for bound in (low, high))
    return -round_down(-low, dtype), round_down(high, dtype)


def build(settings: Settings) -> Transformation:
    """Rprop with `settings`."""
    settings.check()
    family = _family(settings)
    reads_value = settings.retreat or settings.variant == "irprop+"

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        **extra_args: object,
    ) -> tuple[Tree, State]:
        checks.assert_stages(state, [family])
        if value is None and settings.variant == "irprop+":
            raise TypeError(
                'variant="irprop+" compares losses, but got no value. '
                "Call update(grads, state, params, value=loss)."
            )
        if reads_value and value is not None and np.ndim(value):
            raise ValueError(
                f"value must be the scalar loss, got shape {np.shape(value)}. Reduce it."
            )
        weights = None
        if settings.retreat or settings.bounds is not None:
            weights = checks.weights_for(
                updates, params, "retreat" if settings.retreat else "bounds"
            )
        return _step(settings, updates, state, weights, value if reads_value else None)

    return Transformation(lambda params: _init(settings, params), update)
