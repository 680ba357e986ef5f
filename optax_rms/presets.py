"""Other frameworks' optimizers, with their own argument names and defaults.

Each preset takes the same steps as its original, except where that gives NaN or stalls. Arguments
that only choose how the original runs, such as `foreach` or `name`, are accepted so that a
configuration can be pasted. Any other that a preset lacks is an error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_rms import _rmsprop, _stages
from optax_rms._rprop import rprop
from optax_rms._settings import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Rate,
    Scalar,
    check_number,
    check_rate,
    is_off,
    known,
)

__all__ = [
    "keras_rmsprop",
    "legacy_keras_rmsprop",
    "tf1_rmsprop",
    "timm_rmsprop",
    "torch_rmsprop",
    "torch_rprop",
]


def _mapped(
    rate: tuple[str, Rate],
    decay: tuple[str, Scalar],
    eps: tuple[str, Scalar],
    momentum: Scalar,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """RMSprop from (name, value) pairs, so that an error speaks in the framework's names."""
    check_rate(*rate)
    check_number(*decay, FRACTION)
    check_number(*eps, NON_NEGATIVE)
    buffered = None if is_off(momentum) else momentum
    return _rmsprop.build(rate[1], decay[1], eps[1], momentum=buffered, **options)


def _refuse(name: str, value: Any, instead: str) -> None:
    if not is_off(value):
        raise ValueError(f"{name}={value} is not supported. Leave it out, and {instead}.")


def torch_rmsprop(
    lr: Rate = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    *,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.RMSprop`. A complex number counts as two reals.

    ```text
    g += wd·w      v = α·v + (1−α)·g²      b = μ·b + g/(√v + ε)      w −= lr·b
    ```

    Args:
      lr: A number or a schedule.
      alpha: α.
      eps: ε.
      weight_decay: wd. Unless it is 0, `update` needs `params`.
      momentum: μ.
      centered: Whether to use the variance in place of v.
      capturable: Has no effect.
      foreach: Has no effect.
      maximize: Whether to negate the gradient first.
      differentiable: Has no effect: the step always is.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.torch_rmsprop(lr=0.01, momentum=0.9)
      >>> print(f"{tx.update(2.0, tx.init(0.0))[0]:.4f}")
      -0.1000
    """
    rule = _mapped(
        ("lr", lr),
        ("alpha", alpha),
        ("eps", eps),
        momentum,
        initial_scale=0.0,
        eps_in_sqrt=False,
        centered=centered,
        lr_in_momentum=False,
        storage=storage,
    )
    before = [optax.scale(-1.0)] if maximize else []
    return _stages.surround(_stages.on_real_pairs(rule), before, weight_decay=weight_decay)


def torch_rprop(
    lr: Scalar = 1e-2,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50.0),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Rprop`: iRprop− from Δ = clip(lr, Δmin, Δmax). A complex number is two reals.

    Args:
      lr: The first step size.
      etas: η⁻ and η⁺.
      step_sizes: Δmin and Δmax.
      capturable: Has no effect.
      foreach: Has no effect.
      maximize: Whether to negate the gradient first.
      differentiable: Has no effect.
      storage: As for `rprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.torch_rprop(lr=100.0)
      >>> print(tx.update(2.0, tx.init(0.0))[0])
      -50.0
    """
    for name, pair in {"etas": etas, "step_sizes": step_sizes}.items():
        if jnp.shape(jnp.asarray(pair)) != (2,):
            raise ValueError(f"{name} must be a pair, the smaller first; got {pair!r}.")
    (eta_minus, eta_plus), (low, high) = etas, step_sizes
    if not callable(lr):  # rprop explains why a schedule will not do
        check_rate("lr", lr, NON_NEGATIVE)
        is_traced = None in (known(lr), known(low), known(high))
        lr = jnp.clip(lr, low, high) if is_traced else min(max(float(lr), low), high)
    rule = rprop(lr, eta_minus, eta_plus, low, high, storage=storage)
    return _stages.surround(_stages.on_real_pairs(rule), [optax.scale(-1.0)] if maximize else [])


def timm_rmsprop(
    lr: Rate = 1e-2,
    alpha: Scalar = 0.9,
    eps: Scalar = 1e-10,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    decoupled_decay: bool = False,
    corrected_weight_decay: bool = False,
    lr_in_momentum: bool = True,
    caution: bool = False,
    foreach: bool | None = None,
    *,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """timm's `RMSpropTF`. v starts at 1.

    ```text
    g += wd·w      v = α·v + (1−α)·g²      b = μ·b + lr·g/√(v + ε)      w −= b
    ```

    Args:
      lr: A number or a schedule.
      alpha: α.
      eps: ε.
      weight_decay: wd. Unless it is 0, `update` needs `params`.
      momentum: μ.
      centered: Whether to use the variance in place of v.
      decoupled_decay: If True, w −= lr·wd·w, and g is left alone.
      corrected_weight_decay: Not supported with decoupled decay, and has no effect without.
      lr_in_momentum: If False, lr multiplies b and not what is added to it.
      caution: Not supported with momentum, and has no effect without.
      foreach: Has no effect.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.timm_rmsprop(lr=0.1, weight_decay=0.5, decoupled_decay=True)
      >>> print(f"{tx.update(1.0, tx.init(2.0), 2.0)[0]:.4f}")
      -0.2000
    """
    if decoupled_decay and not is_off(weight_decay):
        _refuse(
            "corrected_weight_decay",
            corrected_weight_decay,
            "in place of weight_decay chain "
            "optax.add_decayed_weights(lambda t: -wd * lr(t) ** 2 / max_lr) after this preset",
        )
    if not is_off(momentum):
        _refuse(
            "caution",
            caution,
            "chain after this preset an optax.GradientTransformationExtraArgs that is given the "
            "gradients, zeroes each uphill update and rescales the rest",
        )
    rule = _mapped(
        ("lr", lr),
        ("alpha", alpha),
        ("eps", eps),
        momentum,
        initial_scale=1.0,
        eps_in_sqrt=True,
        centered=centered,
        lr_in_momentum=lr_in_momentum,
        storage=storage,
    )
    rate = lr if decoupled_decay else None
    return _stages.surround(rule, weight_decay=weight_decay, decoupled_at=rate)


def tf1_rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
    *,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """TensorFlow 1's `tf.train.RMSPropOptimizer`. v starts at 1.

    ```text
    v = ρ·v + (1−ρ)·g²      b = μ·b + lr·g/√(v + ε)      w −= b
    ```

    Args:
      learning_rate: lr, a number or a schedule.
      decay: ρ.
      momentum: μ.
      epsilon: ε.
      use_locking: Has no effect.
      centered: Whether to use the variance in place of v.
      name: Has no effect.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.tf1_rmsprop(0.1)
      >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
      -0.1000
    """
    return _mapped(
        ("learning_rate", learning_rate),
        ("decay", decay),
        ("epsilon", epsilon),
        momentum,
        initial_scale=1.0,
        eps_in_sqrt=True,
        centered=centered,
        storage=storage,
    )


def keras_rmsprop(
    learning_rate: Rate = 1e-3,
    rho: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-7,
    centered: bool = False,
    weight_decay: Scalar | None = None,
    clipnorm: Scalar | None = None,
    clipvalue: Scalar | None = None,
    global_clipnorm: Scalar | None = None,
    use_ema: bool = False,
    ema_momentum: Scalar = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: Scalar | None = None,
    gradient_accumulation_steps: int | None = None,
    name: str | None = None,
    *,
    weight_decay_mask: Any = None,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """Keras 3's `keras.optimizers.RMSprop`, and `tf_keras.optimizers.RMSprop`.

    ```text
    g = clip(g)      v = ρ·v + (1−ρ)·g²      b = μ·b + lr·g/√(v + ε)      w −= b + lr·wd·w
    ```

    Args:
      learning_rate: lr, a number or a schedule.
      rho: ρ.
      momentum: μ.
      epsilon: ε.
      centered: Whether to use the variance in place of v.
      weight_decay: wd. If it is set, `update` needs `params`.
      clipnorm: The greatest norm of each leaf's gradient.
      clipvalue: The greatest magnitude of each element. Set one clipping option at most.
      global_clipnorm: The greatest norm of the whole gradient.
      use_ema: Not supported.
      ema_momentum: Has no effect without `use_ema`.
      ema_overwrite_frequency: Has no effect without `use_ema`.
      loss_scale_factor: Not supported.
      gradient_accumulation_steps: Not supported.
      name: Has no effect.
      weight_decay_mask: In place of `exclude_from_weight_decay`: a tree that is False where
        there is to be no decay, or a function from the parameters to such a tree.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.keras_rmsprop(learning_rate=0.1, clipvalue=1.0)
      >>> print(f"{tx.update(30.0, tx.init(0.0))[0]:.4f}")
      -0.3162
    """
    _refuse("use_ema", use_ema, "average the weights with optax.ema or optax.incremental_update")
    _refuse(
        "loss_scale_factor",
        loss_scale_factor,
        "if you scale the loss, chain optax.scale(1 / factor) before this preset",
    )
    _refuse(
        "gradient_accumulation_steps",
        gradient_accumulation_steps,
        "wrap this preset in optax.MultiSteps",
    )
    limits = {"clipnorm": clipnorm, "clipvalue": clipvalue, "global_clipnorm": global_clipnorm}
    if sum(limit is not None for limit in limits.values()) > 1:
        raise ValueError(f"Keras allows one clipping option at most, got {limits}. Keep one.")
    rule = _mapped(
        ("learning_rate", learning_rate),
        ("rho", rho),
        ("epsilon", epsilon),
        momentum,
        initial_scale=0.0,
        eps_in_sqrt=True,
        centered=centered,
        storage=storage,
    )
    return _stages.surround(
        rule,
        _stages.clipping(NON_NEGATIVE, **limits),
        weight_decay=weight_decay,
        decoupled_at=learning_rate,
        mask=weight_decay_mask,
    )


def legacy_keras_rmsprop(
    learning_rate: Rate = 1e-3,
    rho: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar | None = 1e-7,
    centered: bool = False,
    name: str = "RMSprop",
    *,
    lr: Rate | None = None,
    decay: Scalar = 0.0,
    clipnorm: Scalar | None = None,
    clipvalue: Scalar | None = None,
    global_clipnorm: Scalar | None = None,
    storage: str = "full",
) -> optax.GradientTransformationExtraArgs:
    """`tf.keras.optimizers.legacy.RMSprop`, where ε's place depends on the momentum.

    ```text
    v = ρ·v + (1−ρ)·g²      μ = 0:  w −= lr·g/(√v + ε)
                            μ > 0:  b = μ·b + lr·g/√(v + ε)      w −= b
    ```

    Args:
      learning_rate: lr, a number or a schedule.
      rho: ρ.
      momentum: μ.
      epsilon: ε. 0 and None mean 1e-7.
      centered: Whether to use the variance in place of v.
      name: Has no effect.
      lr: The older name of `learning_rate`, which it overrides.
      decay: Divides the rate by 1 + decay·t, after t steps. It is not ρ.
      clipnorm: The greatest norm of each leaf's gradient.
      clipvalue: The greatest magnitude of each element, applied before either norm.
      global_clipnorm: The greatest norm of the whole gradient. Not with `clipnorm`.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.legacy_keras_rmsprop(lr=0.1, decay=1e-6)
      >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
      -0.3162
    """
    if clipnorm is not None and global_clipnorm is not None:
        raise ValueError(
            f"Keras refuses clipnorm={clipnorm} with global_clipnorm={global_clipnorm}. Keep one."
        )
    rate = learning_rate if lr is None else lr
    epsilon = 0.0 if epsilon is None else epsilon
    check_rate("learning_rate", rate)
    check_number("decay", decay, NON_NEGATIVE)
    check_number("momentum", momentum, FRACTION)
    check_number("epsilon", epsilon, NON_NEGATIVE)

    def decayed(count: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            return (rate(count) if callable(rate) else rate) / (1 + decay * count.astype(float))

    rule = _mapped(
        ("learning_rate", rate if is_off(decay) else decayed),
        ("rho", rho),
        ("epsilon", jnp.where(epsilon == 0, 1e-7, epsilon)),
        momentum,
        initial_scale=0.0,
        eps_in_sqrt=momentum > 0,
        centered=centered,
        storage=storage,
    )
    limits = {"clipvalue": clipvalue, "clipnorm": clipnorm, "global_clipnorm": global_clipnorm}
    return _stages.surround(rule, _stages.clipping(POSITIVE, **limits))
