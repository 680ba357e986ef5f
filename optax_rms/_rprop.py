"""Rprop: its state, its rule and its factories."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from optax_rms import _buffers, _checks
from optax_rms._numerics import narrow, off_zero, real_scalar, working_dtype
from optax_rms._settings import (
    NON_NEGATIVE,
    POSITIVE,
    Range,
    Scalar,
    check_choice,
    check_number,
    known,
)
from optax_rms._step_storage import Step, Steps, Steps16


class RpropState(NamedTuple):
    """Rprop's state, the same for every variant. Read it with `step_sizes`.

    Attributes:
      signed_steps: Each weight's step size and stored sign, in one word.
      shrink: The factor and the floor that still have to be applied to marked sizes. A variant that
        undoes moves marks a change of sign and shrinks Δ one update late, so that the new state
        says how far to go back. The others mark a NaN gradient, and their factor is 1.
      last_value: The loss at the last update, which only iRprop+ keeps up.
    """

    signed_steps: Any
    shrink: Array
    last_value: Array


class _Variant(NamedTuple):
    """What a variant does when a gradient changes sign."""

    forgets_sign: bool
    undoes_move: bool = False
    only_if_loss_rose: bool = False


_VARIANTS = {
    "rprop-": _Variant(forgets_sign=False),
    "irprop-": _Variant(forgets_sign=True),
    "rprop+": _Variant(forgets_sign=True, undoes_move=True),
    "irprop+": _Variant(forgets_sign=True, undoes_move=True, only_if_loss_rose=True),
}
_FORMATS = {"full": Steps, "16bit": Steps16}


class _Settings(NamedTuple):
    eta_minus: Any
    eta_plus: Any
    min_step_size: Any
    max_step_size: Any

    def cast(self, dtype: Any) -> "_Settings":
        """In `dtype`, with the bounds off zero and infinity, from which no size could return."""
        minus, plus, low, high = (real_scalar(value, dtype) for value in self)
        return _Settings(minus, plus, off_zero(low, dtype), jnp.minimum(high, jnp.finfo(dtype).max))


def _settled_size(step: Step, factor: Array, low: Array) -> Array:
    """The step size, after any shrinking that was put off."""
    return jnp.where(step.unsigned & step.negative, jnp.maximum(factor * step.size, low), step.size)


@_buffers.leaf_rule
def _rule(
    grad: Array,
    cells: dict[str, Any],
    scalars: tuple[_Settings, tuple[Array, Array], Array],
    *,
    variant: _Variant,
    descends: bool,
) -> tuple[Array, dict[str, Any]]:
    s, shrink, may_undo = scalars
    old = cells["signed_steps"].load()

    # Signs are compared, never multiplied: a product of gradients can leave the range.
    negative = grad < 0
    signed = negative | (grad > 0)
    compared, differs = signed & ~old.unsigned, negative ^ old.negative
    flipped = compared & differs
    if variant.undoes_move:
        size = _settled_size(old, *shrink)
        size, mark = jnp.where(compared & ~differs, size * s.eta_plus, size), flipped
    else:
        size = jnp.where(compared, old.size * jnp.where(differs, s.eta_minus, s.eta_plus), old.size)
        mark = jnp.isnan(grad)
    unsigned = ~signed | flipped if variant.forgets_sign else ~signed
    step = Step(size, jnp.where(unsigned, mark, negative), unsigned)
    cell = cells["signed_steps"].store(step, s.min_step_size, s.max_step_size)

    new = cell.load()
    if variant.undoes_move:  # undoing a move against the old sign is a move along the new one
        moves = ~new.unsigned | (new.negative & may_undo)
        update = jnp.sign(grad).astype(size.dtype) * jnp.where(moves, new.size, 0)
    else:  # a mark for NaN saves reading the gradient a second time
        update = jnp.where(
            new.negative,
            jnp.where(new.unsigned, jnp.nan, -new.size),
            jnp.where(new.unsigned, 0, new.size),
        )
    return narrow(-update if descends else update, grad.dtype), {"signed_steps": cell}


def unpack(state: RpropState) -> list[Step]:
    """Each leaf's `Step`, with no marks."""
    steps = _buffers.load(_buffers.as_held(state.signed_steps, Steps))
    sizes = [_settled_size(s, *jnp.asarray(state.shrink, s.size.dtype)) for s in steps]
    return [
        Step(size, s.negative & ~s.unsigned, s.unsigned)
        for size, s in zip(sizes, steps, strict=True)
    ]


def _check_first_step(first: Scalar, low: Scalar, high: Scalar) -> None:
    check_number("learning_rate", first, POSITIVE, may_be_rounded=True)
    values = [known(value) for value in (low, first, high)]
    if None not in values and np.any(np.diff(np.array(values, np.float32)) < 0):
        raise ValueError(
            f"learning_rate={first} is Rprop's first step size, and must lie between "
            f"min_step_size={low} and max_step_size={high}. Change it or widen the bounds."
        )


def _check(first: Any, settings: _Settings, variant: str, storage: str) -> None:
    if callable(first):
        raise TypeError(
            f"learning_rate={first!r} is a schedule, but Rprop's learning_rate is only its first "
            "step size. To anneal, schedule max_step_size through optax.inject_hyperparams, or "
            "chain optax.scale_by_schedule after it."
        )
    check_number("eta_minus", settings.eta_minus, Range("in (0, 1)", lambda x: 0 < x < 1))
    check_number(
        "eta_plus", settings.eta_plus, Range("finite and above 1", lambda x: 1 < x < np.inf)
    )
    low, high = settings.min_step_size, settings.max_step_size
    check_number("min_step_size", low, NON_NEGATIVE)
    check_number("max_step_size", high, Range("at least 0", lambda x: x >= 0))
    check_choice("variant", variant, _VARIANTS)
    check_choice("storage", storage, _FORMATS)
    # Injected bounds may anneal past the first step size later, so arrays are checked by init.
    if not any(isinstance(value, jax.Array | np.ndarray) for value in (first, low, high)):
        _check_first_step(first, low, high)


def _scalar_dtype(tree: Any) -> Any:
    return (
        jnp.float64
        if any(working_dtype(x) == "float64" for x in jax.tree.leaves(tree))
        else jnp.float32
    )


def _loss(value: Any, dtype: Any) -> Array:
    if value is None:
        raise TypeError(
            'variant="irprop+" compares losses, but got no value. '
            "Call update(grads, state, params, value=loss)."
        )
    if np.ndim(value):
        raise ValueError(f"value must be the scalar loss, got shape {np.shape(value)}. Reduce it.")
    return jnp.asarray(value, dtype)


def _build(
    first: Scalar, settings: _Settings, variant_name: str, storage: str, *, descends: bool
) -> optax.GradientTransformationExtraArgs:
    _check(first, settings, variant_name, storage)
    kind, variant = _FORMATS[storage], _VARIANTS[variant_name]

    def shrink(dtype: Any) -> Array:
        s = settings.cast(dtype)
        return jnp.array([s.eta_minus if variant.undoes_move else 1, s.min_step_size], dtype)

    def fill(cell: Any, param: Any) -> Any:
        size, s = _buffers.filled_like(param, first), settings.cast(working_dtype(param))
        step = Step(size, jnp.zeros_like(size, bool), jnp.ones_like(size, bool))
        return cell.store(step, s.min_step_size, s.max_step_size)

    def init(params: Any) -> RpropState:
        _check_first_step(first, settings.min_step_size, settings.max_step_size)
        for path, leaf in jax.tree.leaves_with_path(params):
            if jnp.result_type(leaf).kind == "c":
                raise TypeError(
                    f"params{keystr(path)} has dtype {jnp.result_type(leaf)}, and complex numbers "
                    "have no sign. Wrap Rprop in optax.contrib.split_real_and_imaginary."
                )
        steps, dtype = _buffers.create(kind, "signed_steps", params, fill), _scalar_dtype(params)
        return RpropState(steps, shrink(dtype), jnp.asarray(jnp.finfo(dtype).max))

    def update(
        updates: Any, state: Any, params: Any = None, *, value: Any = None, **extra_args: Any
    ) -> tuple[Any, RpropState]:
        _checks.assert_stages(state, [RpropState])
        steps = _buffers.opened(kind, "signed_steps", state.signed_steps)
        dtype = _scalar_dtype(steps[0])
        _checks.assert_array("shrink", state.shrink, (2,), [dtype])
        _checks.assert_array("last_value", state.last_value, (), [dtype])
        last_value, may_undo = state.last_value, variant.undoes_move
        if variant.only_if_loss_rose:
            last_value = _loss(value, dtype)
            may_undo = last_value > state.last_value

        def scalars_for(dtype: Any) -> Any:
            return settings.cast(dtype), tuple(jnp.asarray(state.shrink, dtype)), may_undo

        rule = partial(_rule, variant=variant, descends=descends)
        updates, held = _buffers.apply_rule(rule, updates, {"signed_steps": steps}, scalars_for)
        return updates, RpropState(held["signed_steps"], shrink(dtype), last_value)

    return optax.GradientTransformationExtraArgs(init, update)


def rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
    *,
    variant: str = "irprop-",
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """Rprop: each weight moves by a step size of its own, against its gradient's sign.

    ```text
    same sign as last time:  Δ = min(η⁺·Δ, Δmax)     w −= sign(g)·Δ
    opposite sign:           Δ = max(η⁻·Δ, Δmin)     see `variant`
    either sign is zero:     Δ stays                 w −= sign(g)·Δ
    ```

    It is meant for full batches: it cannot average noisy gradients.

    Args:
      learning_rate: The first Δ, between the bounds. It is not a rate, and takes no schedule.
      eta_minus: η⁻, in (0, 1).
      eta_plus: η⁺, above 1.
      min_step_size: Δmin.
      max_step_size: Δmax.
      variant: What follows a change of sign. `"rprop-"` moves as usual. The others forget the
        sign: `"irprop-"` (PyTorch's) stands still, `"rprop+"` undoes the last move, and
        `"irprop+"` undoes it if the loss rose, for which `update` needs `value=loss`.
      storage: `"full"` or `"16bit"`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.rprop(0.1)
      >>> state = tx.init(0.0)
      >>> for grad in [-1.0, -30.0, -1e-9]:
      ...     update, state = tx.update(grad, state)
      ...     print(f"{update:.3f}")
      0.100
      0.120
      0.144
    """
    settings = _Settings(eta_minus, eta_plus, min_step_size, max_step_size)
    return _build(learning_rate, settings, variant, storage, descends=True)


def scale_by_rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
    *,
    variant: str = "irprop-",
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """`rprop` without the minus sign: u = sign(g)·Δ.

    Args:
      learning_rate: The first Δ, between the bounds.
      eta_minus: What Δ is multiplied by when the sign changes.
      eta_plus: What Δ is multiplied by when the sign stays.
      min_step_size: The least Δ.
      max_step_size: The greatest Δ.
      variant: `"rprop-"`, `"irprop-"`, `"rprop+"` or `"irprop+"`, as for `rprop`.
      storage: `"full"` or `"16bit"`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.scale_by_rprop(0.25)
      >>> print(tx.update(7.0, tx.init(0.0))[0])
      0.25
    """
    settings = _Settings(eta_minus, eta_plus, min_step_size, max_step_size)
    return _build(learning_rate, settings, variant, storage, descends=False)


def step_sizes(state: Any) -> Any:
    """Reads Rprop's step sizes Δ from an optimizer's state.

    Args:
      state: Rprop's state or any that encloses it, such as a chain's. It may have leading axes
        from `vmap` or `scan`.

    Returns:
      A tree of floats, shaped like the parameters. The parts of an `optax.partition` are merged,
      with `optax.MaskedNode` wherever Rprop is not in charge.

    Examples:
      >>> import optax, optax_rms
      >>> tx = optax.chain(optax.clip(1.0), optax_rms.rprop(0.25))
      >>> print(optax_rms.step_sizes(tx.init({"w": 0.0}))["w"])
      0.25
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, RpropState))
    trees = [_sizes(node) for node in nodes if isinstance(node, RpropState)]
    if not trees:
        raise ValueError(
            f"state is {_checks.describe(state)}, which holds no state of optax_rms.rprop. "
            "For optax.rprop's, call optax_rms.interop.convert_state first."
        )

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def merge(path: Any, *sizes: Any) -> Any:
        found = [size for size in sizes if not is_masked(size)]
        if len(found) > 1:
            raise ValueError(
                f"state holds {len(found)} Rprop states for params{keystr(path)}. "
                "Pass the part that you mean, such as state[0]."
            )
        return found[0] if found else optax.MaskedNode()

    return jax.tree.map_with_path(merge, *trees, is_leaf=is_masked)


def _sizes(state: RpropState) -> Any:
    if np.ndim(state.last_value):
        return jax.vmap(_sizes)(state)
    structure = jax.tree.structure(_buffers.as_held(state.signed_steps)[0])
    return jax.tree.unflatten(structure, [step.size for step in unpack(state)])
