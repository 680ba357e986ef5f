"""timm's `RMSpropTF`."""

from optax_rms._base.arguments import SHARE
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._storage import Storage
from optax_rms.presets._arguments import number, optional, rate, refuse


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
    max_lr_snapshot: Scalar | None = None,
    differentiable: bool = False,
    weight_decay_mask: Tree = None,
    storage: Storage = "full",
) -> Transformation:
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
      max_lr_snapshot: Has no effect. It is in `optimizer.defaults`.
      differentiable: Has no effect. `load_state_dict` adds it there.
      weight_decay_mask: As for `rmsprop`.
      storage: As for `rmsprop`. With 8 bits, steps can be far too long while v falls from 1.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.timm_rmsprop(lr=0.1, weight_decay=0.5, decoupled_decay=True)
      >>> print(f"{tx.update(1.0, tx.init(2.0), 2.0)[0]:.4f}")
      -0.2000
    """
    options = Options(
        decay=number("alpha", alpha, SHARE),
        eps=number("eps", eps),
        initial_scale=1.0,
        centered=centered,
        momentum=optional("momentum", momentum),
        lr_in_momentum=lr_in_momentum,
        weight_decay=optional("weight_decay", weight_decay),
        decoupled_decay=decoupled_decay,
        storage=storage,
    )
    if decoupled_decay and options.weight_decay is not None:
        refuse(
            "corrected_weight_decay",
            corrected_weight_decay,
            "in place of weight_decay chain "
            "optax.add_decayed_weights(lambda t: -wd * lr(t) ** 2 / max_lr) after this preset",
        )
    if options.momentum is not None:
        refuse(
            "caution",
            caution,
            "in each leaf multiply the update u by m / max(mean(m), 1e-3), where m is u * g < 0. "
            "Here g includes any coupled weight decay, and decoupled decay is applied afterwards",
        )
    return build(options, rate("lr", lr), weight_decay_mask)
