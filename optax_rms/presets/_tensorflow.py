"""TensorFlow 1's RMSprop."""

from optax_rms._base.arguments import SHARE
from optax_rms._base.types import Rate, Scalar, Transformation
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._storage import Storage
from optax_rms.presets._arguments import number, optional, rate


def tf1_rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    epsilon: Scalar = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
    *,
    storage: Storage = "full",
) -> Transformation:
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
      storage: As for `rmsprop`. With 8 bits, steps can be far too long while v falls from 1.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.tf1_rmsprop(0.1)
      >>> print(f"{tx.update(1.0, tx.init(0.0))[0]:.4f}")
      -0.1000
    """
    options = Options(
        decay=number("decay", decay, SHARE),
        eps=number("epsilon", epsilon),
        initial_scale=1.0,
        centered=centered,
        momentum=optional("momentum", momentum),
        storage=storage,
    )
    return build(options, rate("learning_rate", learning_rate))
