"""RMSprop's public factories."""

import optax

from optax_rms._base.arguments import FINITE, NON_NEGATIVE, SHARE, check_number
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._storage import Storage


def _in_range(options: Options) -> Options:
    """`options`, checked against our ranges. The presets have their frameworks' own."""
    check_number("decay", options.decay, SHARE)
    check_number("eps", options.eps, NON_NEGATIVE)
    check_number("initial_scale", options.initial_scale, NON_NEGATIVE)
    if options.momentum is not None:
        check_number("momentum", options.momentum, FINITE)
    return options


def _first_stage(tx: Transformation) -> Transformation:
    """RMSprop with no rate and no momentum, without the two empty stages of its state."""

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        stages: Tree = state, optax.EmptyState(), optax.EmptyState()
        updates, stages = tx.update(updates, stages, params)
        return updates, stages[0]

    def init(params: Tree) -> Tree:
        stages: Tree = tx.init(params)
        return stages[0]

    return Transformation(init, update)


def rmsprop(
    learning_rate: Rate | None,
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
    storage: Storage = "full",
    weight_decay: Scalar | None = None,
    weight_decay_mask: Tree = None,
    decoupled_decay: bool = True,
) -> Transformation:
    """RMSprop: divides each gradient by the root of its running mean square.

    ```text
    v = ρ·v + (1−ρ)·g²      m = ρ·m + (1−ρ)·g if centered, else 0
    u = g / √(v − m² + ε)
    b = μ·b + lr·u          w −= b
    ```

    Args:
      learning_rate: lr: a number, a schedule, or an array that broadcasts to every leaf. As in
        optax, None leaves out the rate and the minus sign.
      decay: ρ, from 0 to 1.
      eps: ε, at least 0.
      initial_scale: The first v.
      eps_in_sqrt: If False, u = g / (√(v − m²) + ε), as in PyTorch.
      centered: Whether to divide by the standard deviation.
      momentum: μ, or None for no momentum buffer.
      nesterov: If True, w −= lr·u + μ·b. Without `momentum` it does nothing.
      bias_correction: Whether to divide v by 1 − ρᵗ at step t. Not with `centered` or
        `initial_scale`.
      lr_in_momentum: If False, b = μ·b + u and w −= lr·b, as in PyTorch. The two differ only
        when the rate changes.
      storage: `"full"`, `"16bit"` or `"8bit"`: the size of v. Both compact storages keep m and b
        in 16 bits.
      weight_decay: wd, or None for no decay. With it, `update` needs `params`.
      weight_decay_mask: A tree, or a prefix of one, that is False where there is to be no decay,
        or a function from the parameters to such a tree.
      decoupled_decay: If True, w −= lr·wd·w outside the momentum, as in `optax.adamw`. If False,
        g += wd·w before anything else, as in PyTorch.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax.numpy as jnp, optax_rms
      >>> tx = optax_rms.rmsprop(0.1)
      >>> updates, state = tx.update(jnp.array([100.0, -1.0]), tx.init(jnp.zeros(2)))
      >>> print(jnp.round(updates, 3))
      [-0.316  0.316]

    References:
      Tieleman and Hinton (2012), "Lecture 6.5-rmsprop: Divide the gradient by a running average of
      its recent magnitude". Centering is from Graves (2013), "Generating sequences with recurrent
      neural networks".
    """
    options = Options(
        decay=decay,
        eps=eps,
        initial_scale=initial_scale,
        eps_in_sqrt=eps_in_sqrt,
        centered=centered,
        momentum=momentum,
        nesterov=nesterov,
        bias_correction=bias_correction,
        lr_in_momentum=lr_in_momentum,
        storage=storage,
        weight_decay=weight_decay,
        decoupled_decay=decoupled_decay,
    )
    return build(_in_range(options), learning_rate, weight_decay_mask)


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    storage: Storage = "full",
) -> Transformation:
    """The scaling stage of `rmsprop`, with no learning rate and no minus sign.

    ```text
    v = ρ·v + (1−ρ)·g²      u = g / √(v + ε)
    ```

    Args:
      decay: ρ, from 0 to 1.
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
    options = Options(decay, eps, initial_scale, eps_in_sqrt, bias_correction, storage)
    return _first_stage(build(_in_range(options), None))


def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    storage: Storage = "full",
) -> Transformation:
    """The scaling stage of centered `rmsprop`, with no learning rate and no minus sign.

    ```text
    s = ρ·(s + (1−ρ)·(g − m)²)      m = ρ·m + (1−ρ)·g      u = g / √(s + ε)
    ```

    s equals v − m², but is never negative.

    Args:
      decay: ρ, from 0 to 1.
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
    options = Options(
        decay, eps, initial_scale, eps_in_sqrt, bias_correction, storage, centered=True
    )
    return _first_stage(build(_in_range(options), None))
