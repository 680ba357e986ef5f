"""RMSprop's state and factories. The arithmetic is in `_rmsprop_rule`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax._src.transform import ScaleByRmsWithCountState  # not exported; checkpoints name it

from optax_rms import _buffers, _checks, _rate
from optax_rms._rmsprop_rule import Scalars, rule, work_out
from optax_rms._settings import (
    FRACTION,
    NON_NEGATIVE,
    Rate,
    Scalar,
    check_choice,
    check_number,
    check_rate,
    known,
)
from optax_rms._storage import Full, Log8, Signed16, Unsigned16


class ScaleByVarianceState(NamedTuple):
    """Centered RMSprop's running mean and variance. optax keeps the mean square instead."""

    mu: Any
    variance: Any


class VelocityState(NamedTuple):
    """Momentum that has not been multiplied by the learning rate, as optax's `trace` has."""

    velocity: Any


# For each storage, the formats of buffers that are never negative and of those that can be.
_FORMATS = {"full": (Full, Full), "16bit": (Unsigned16, Signed16), "8bit": (Log8, Signed16)}
_SQUARES = ("nu", "variance")


def build(
    learning_rate: Rate | None,
    decay: Scalar,
    eps: Scalar,
    initial_scale: Scalar,
    eps_in_sqrt: bool | Array,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    lr_in_momentum: bool = True,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """RMSprop, or with no learning rate its scaling stage alone.

    The state has optax's stages, but one rule runs them all, so that a half-precision update is
    rounded once.
    """
    _check(decay, eps, initial_scale, centered, momentum, nesterov, bias_correction, storage)
    scaling = ScaleByRmsWithCountState if bias_correction else optax.ScaleByRmsState
    stages: list[Any] = [ScaleByVarianceState if centered else scaling]
    if learning_rate is not None:
        with_momentum = optax.TraceState if lr_in_momentum else VelocityState
        stages += [
            _rate.state_kind(learning_rate),
            optax.EmptyState if momentum is None else with_momentum,
        ]
    unsigned, signed = _FORMATS[storage]
    formats = {
        name: unsigned if name in _SQUARES else signed
        for stage in stages
        for name in stage._fields
        if name != "count"
    }

    def start(name: str, params: Any) -> Any:
        if name == "count":
            return jnp.zeros((), jnp.int32)
        value = initial_scale if name in _SQUARES else 0.0
        return _buffers.constant(formats[name], name, params, value)

    def init(params: Any) -> Any:
        state = tuple(stage(*(start(name, params) for name in stage._fields)) for stage in stages)
        return state[0] if learning_rate is None else state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        _checks.assert_stages(state, stages)
        parts = [state] if learning_rate is None else list(state)
        rate, correction = None, 1.0
        if bias_correction:
            parts[0] = parts[0]._replace(count=_rate.next_count(parts[0].count))
            with jax.numpy_dtype_promotion("standard"):
                correction = 1 / optax.tree.bias_correction(1.0, decay, parts[0].count)
        if learning_rate is not None:
            rate, parts[1] = _rate.advance(learning_rate, parts[1])

        def scalars_for(dtype: Any) -> Scalars:
            return work_out(
                dtype,
                rate,
                decay,
                eps,
                eps_in_sqrt,
                momentum,
                correction,
                centered=centered,
                rate_comes_last=stages[-1] is VelocityState,
            )

        held = {name: value for part in parts for name, value in part._asdict().items()}
        buffers = {name: _buffers.opened(kind, name, held[name]) for name, kind in formats.items()}
        step = partial(rule, nesterov=nesterov)
        updates, held = _buffers.apply_rule(step, updates, buffers, scalars_for)
        parts = [p._replace(**{n: held[n] for n in p._fields if n in held}) for p in parts]
        return updates, parts[0] if learning_rate is None else tuple(parts)

    return optax.GradientTransformationExtraArgs(init, update)


def _check(
    decay: Scalar,
    eps: Scalar,
    initial_scale: Scalar,
    centered: bool,
    momentum: Scalar | None,
    nesterov: bool,
    bias_correction: bool,
    storage: str,
) -> None:
    check_number("decay", decay, FRACTION)
    check_number("eps", eps, NON_NEGATIVE)
    check_number("initial_scale", initial_scale, NON_NEGATIVE)
    check_choice("storage", storage, _FORMATS)
    if momentum is not None:
        check_number("momentum", momentum, FRACTION)
    elif nesterov:
        raise ValueError(
            "nesterov=True looks ahead along the momentum, but momentum is None. "
            "Set momentum (0.9 is usual), or drop nesterov."
        )
    if bias_correction and centered:
        raise ValueError(
            "bias_correction=True cannot be used with centered RMSprop: the first corrected "
            "variance is exactly 0, so the first step would be g/√eps. Drop one of the two."
        )
    if bias_correction and known(initial_scale):
        raise ValueError(
            "bias_correction=True assumes an average that starts at 0, and would inflate "
            f"initial_scale={initial_scale}. Drop one of the two."
        )


def rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    lr_in_momentum: bool = True,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """RMSprop: divides each gradient by the root of its running mean square.

    ```text
    v = ρ·v + (1−ρ)·g²      m = ρ·m + (1−ρ)·g if centered, else 0
    u = g / √(v − m² + ε)
    b = μ·b + lr·u          w −= b
    ```

    Args:
      learning_rate: lr, a number or a schedule.
      decay: ρ, in [0, 1).
      eps: ε, at least 0.
      initial_scale: The first v.
      eps_in_sqrt: If False, u = g / (√(v − m²) + ε), as in PyTorch.
      centered: Whether to divide by the standard deviation.
      momentum: μ, in [0, 1), or None for no momentum buffer.
      nesterov: If True, w −= lr·u + μ·b. Needs `momentum`.
      bias_correction: Whether to divide v by 1 − ρᵗ at step t. Not with `centered` or
        `initial_scale`.
      lr_in_momentum: If False, b = μ·b + u and w −= lr·b, as in PyTorch. The two differ only
        when the rate changes.
      storage: `"full"`, `"16bit"` or `"8bit"`: the size of v. Both compact storages keep m and b
        in 16 bits.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax.numpy as jnp, optax_rms
      >>> tx = optax_rms.rmsprop(0.1)
      >>> updates, state = tx.update(jnp.array([100.0, -1.0]), tx.init(jnp.zeros(2)))
      >>> print(jnp.round(updates, 3))
      [-0.316  0.316]
    """
    check_rate("learning_rate", learning_rate)
    return build(
        learning_rate,
        decay,
        eps,
        initial_scale,
        eps_in_sqrt,
        centered,
        momentum,
        nesterov,
        bias_correction,
        lr_in_momentum=lr_in_momentum,
        storage=storage,
    )


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """The scaling stage of `rmsprop`, with no learning rate and no minus sign.

    ```text
    v = ρ·v + (1−ρ)·g²      u = g / √(v + ε)
    ```

    Args:
      decay: ρ, in [0, 1).
      eps: ε, at least 0.
      initial_scale: The first v.
      eps_in_sqrt: If False, u = g / (√v + ε).
      bias_correction: Whether to divide v by 1 − ρᵗ at step t. Not with `initial_scale`.
      storage: `"full"`, `"16bit"` or `"8bit"`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.scale_by_rms(bias_correction=True)
      >>> print(f"{tx.update(5.0, tx.init(0.0))[0]:.3f}")
      1.000
    """
    return build(
        None,
        decay,
        eps,
        initial_scale,
        eps_in_sqrt,
        bias_correction=bias_correction,
        storage=storage,
    )


def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """The scaling stage of centered `rmsprop`, with no learning rate and no minus sign.

    ```text
    s = ρ·(s + (1−ρ)·(g − m)²)      m = ρ·m + (1−ρ)·g      u = g / √(s + ε)
    ```

    s equals v − m², but is never negative.

    Args:
      decay: ρ, in [0, 1).
      eps: ε, at least 0.
      initial_scale: The first s.
      eps_in_sqrt: If False, u = g / (√s + ε).
      bias_correction: Must be False, because the first corrected variance is exactly 0.
      storage: `"full"`, `"16bit"` or `"8bit"`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.scale_by_stddev()
      >>> print(f"{tx.update(5.0, tx.init(0.0))[0]:.3f}")
      3.333
    """
    return build(
        None,
        decay,
        eps,
        initial_scale,
        eps_in_sqrt,
        centered=True,
        bias_correction=bias_correction,
        storage=storage,
    )
