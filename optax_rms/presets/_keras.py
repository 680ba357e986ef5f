"""Keras's RMSprop, in Keras 3 and in legacy `tf.keras`."""

import jax
import jax.numpy as jnp

from optax_rms._base.arguments import LIMIT, SHARE, Range, is_off
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._optimizers.clipping import Limits
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._storage import Storage
from optax_rms.presets._arguments import number, optional, refuse
from optax_rms.presets._keras_schedules import KerasRate, keras_rate

# What to do in place of each option that we lack.
AVERAGING = (
    "after each step average the weights themselves: "
    "average = optax.incremental_update(params, average, 1 - ema_momentum)"
)
LOSS_SCALING = "if you scale the loss, chain optax.scale(1 / factor) before the optimizer"
ACCUMULATION = (
    "wrap the preset in optax.MultiSteps(tx, k). Keras's schedules count micro-batches and ours "
    "count updates, so in place of a schedule s pass lambda t: s(k * t + k - 1)"
)


def _clipping(allowed: Range, **limits: Scalar | None) -> Limits | None:
    """`limits` are Keras's options, in the order of the fields of `Limits`."""
    checked = Limits(*(optional(name, limit, allowed) for name, limit in limits.items()))
    return checked if jax.tree.leaves(checked) else None


def keras_rmsprop(
    learning_rate: KerasRate = 1e-3,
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
    jit_compile: bool | None = None,
    is_legacy_optimizer: bool = False,
    weight_decay_mask: Tree = None,
    storage: Storage = "full",
) -> Transformation:
    """Keras 3's `keras.optimizers.RMSprop`, and `tf_keras.optimizers.RMSprop`.

    ```text
    g = clip(g)      v = ρ·v + (1−ρ)·g²      b = μ·b + lr·g/√(v + ε)      w −= b + lr·wd·w
    ```

    Args:
      learning_rate: lr: a number, a schedule, a function of no arguments, or one of Keras's own
        schedules as `get_config()` gives it.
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
      jit_compile: Has no effect. It is in the configuration of `tf_keras`.
      is_legacy_optimizer: Must be False. For True, use `legacy_keras_rmsprop`.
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
    refuse("is_legacy_optimizer", is_legacy_optimizer, "call legacy_keras_rmsprop")
    refuse("use_ema", use_ema, AVERAGING)
    refuse("loss_scale_factor", loss_scale_factor, LOSS_SCALING)
    refuse("gradient_accumulation_steps", gradient_accumulation_steps, ACCUMULATION)
    limits = {"clipvalue": clipvalue, "clipnorm": clipnorm, "global_clipnorm": global_clipnorm}
    if sum(limit is not None for limit in limits.values()) > 1:
        raise ValueError(f"Keras allows one clipping option at most, got {limits}. Keep one.")
    options = Options(
        decay=number("rho", rho, SHARE),
        eps=number("epsilon", epsilon),
        centered=centered,
        momentum=optional("momentum", momentum, SHARE),
        weight_decay=optional("weight_decay", weight_decay),
        clipping=_clipping(LIMIT, **limits),
        storage=storage,
    )
    return build(options, keras_rate(learning_rate), weight_decay_mask)


def legacy_keras_rmsprop(
    learning_rate: KerasRate = 1e-3,
    rho: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar | None = 1e-7,
    centered: bool = False,
    name: str = "RMSprop",
    *,
    lr: KerasRate | None = None,
    decay: Scalar = 0.0,
    clipnorm: Scalar | None = None,
    clipvalue: Scalar | None = None,
    global_clipnorm: Scalar | None = None,
    storage: Storage = "full",
) -> Transformation:
    """`tf.keras.optimizers.legacy.RMSprop`, where ε's place depends on the momentum.

    ```text
    v = ρ·v + (1−ρ)·g²      μ = 0:  w −= lr·g/(√v + ε)
                            μ > 0:  b = μ·b + lr·g/√(v + ε)      w −= b
    ```

    Args:
      learning_rate: lr: a number, a schedule, a function of no arguments, or one of Keras's own
        schedules as `get_config()` gives it.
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
    rate, decay = keras_rate(learning_rate if lr is None else lr), number("decay", decay)
    eps, buffered = optional("epsilon", epsilon), optional("momentum", momentum, SHARE)
    if isinstance(eps, jax.Array):
        eps = jnp.where(eps == 0, 1e-7, eps)

    def decayed(count: jax.Array) -> Tree:
        with jax.numpy_dtype_promotion("standard"):
            return (rate(count) if callable(rate) else rate) / (1 + decay * count.astype(float))

    limits = {"clipvalue": clipvalue, "clipnorm": clipnorm, "global_clipnorm": global_clipnorm}
    options = Options(
        decay=number("rho", rho, SHARE),
        eps=1e-7 if eps is None else eps,
        eps_in_sqrt=buffered is not None and buffered > 0,
        centered=centered,
        momentum=buffered,
        clipping=_clipping(Range("above 0", lambda x: x > 0), **limits),
        storage=storage,
    )
    return build(options, rate if is_off(decay) else decayed)
