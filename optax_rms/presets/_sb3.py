"""Stable-Baselines3's `RMSpropTFLike`."""

from optax_rms._base.arguments import SHARE
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._storage import Storage
from optax_rms.presets._arguments import number, optional, rate


def sb3_rmsprop(
    lr: Rate = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    *,
    differentiable: bool = False,
    weight_decay_mask: Tree = None,
    storage: Storage = "full",
) -> Transformation:
    """Stable-Baselines3's `RMSpropTFLike`. v starts at 1.

    ```text
    g += wd·w      v = α·v + (1−α)·g²      b = μ·b + g/√(v + ε)      w −= lr·b
    ```

    Its A2C uses this only when asked to through `policy_kwargs`, and otherwise `torch_rmsprop`.

    Args:
      lr: A number or a schedule.
      alpha: α.
      eps: ε.
      weight_decay: wd. Unless it is 0, `update` needs `params`.
      momentum: μ.
      centered: Whether to use the variance in place of v.
      differentiable: Has no effect. `load_state_dict` adds it to `optimizer.defaults`.
      weight_decay_mask: As for `rmsprop`.
      storage: As for `rmsprop`. With 8 bits, steps can be far too long while v falls from 1.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.sb3_rmsprop(lr=7e-4, eps=1e-5)
      >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
      -0.0007
    """
    options = Options(
        decay=number("alpha", alpha, SHARE),
        eps=number("eps", eps),
        initial_scale=1.0,
        centered=centered,
        momentum=optional("momentum", momentum),
        lr_in_momentum=False,
        weight_decay=optional("weight_decay", weight_decay),
        decoupled_decay=False,
        storage=storage,
    )
    return build(options, rate("lr", lr), weight_decay_mask)
