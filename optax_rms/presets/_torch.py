"""PyTorch's RMSprop and Rprop."""

import jax
import jax.numpy as jnp
import optax

from optax_rms._base.arguments import NON_NEGATIVE, SHARE, check_number, concrete_or_none
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._optimizers.rmsprop.transform import Options, build
from optax_rms._optimizers.rprop import options as rprop_options
from optax_rms._optimizers.rprop import transform as rprop_transform
from optax_rms._storage import RpropStorage, Storage
from optax_rms.presets._arguments import number, optional, plain, rate


def _on_real_pairs(rule: Transformation) -> Transformation:
    """`rule` with each complex leaf as two real ones, and no wrapper around its state."""
    split: Tree = optax.contrib.split_real_and_imaginary(rule)

    def concrete(leaf: Tree) -> Tree:  # optax cannot split a mere shape
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.dtype.kind == "c"
        return jnp.zeros_like(leaf) if is_shape else leaf

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        if not any(map(jnp.iscomplexobj, jax.tree.leaves(updates))):
            return rule.update(updates, state, params)
        with jax.numpy_dtype_promotion("standard"):
            wrapped = optax.contrib.SplitRealAndImaginaryState(state)
            updates, wrapped = split.update(updates, wrapped, params)
        return updates, wrapped.inner_state

    return Transformation(lambda p: split.init(jax.tree.map(concrete, p)).inner_state, update)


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
    weight_decay_mask: Tree = None,
    storage: Storage = "full",
) -> Transformation:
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
      weight_decay_mask: As for `rmsprop`.
      storage: As for `rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> from optax_rms import presets
      >>> tx = presets.torch_rmsprop(lr=0.01, momentum=0.9)
      >>> print(f"{tx.update(2.0, tx.init(0.0))[0]:.4f}")
      -0.1000
    """
    options = Options(
        decay=number("alpha", alpha, SHARE),
        eps=number("eps", eps),
        eps_in_sqrt=False,
        centered=centered,
        momentum=optional("momentum", momentum),
        lr_in_momentum=False,
        weight_decay=optional("weight_decay", weight_decay),
        decoupled_decay=False,
        maximize=maximize,
        storage=storage,
    )
    return _on_real_pairs(build(options, rate("lr", lr), weight_decay_mask))


def _descent(g: jax.Array, *_: object) -> jax.Array:
    """The gradient as PyTorch's Rprop sees it, for which the sign of NaN is 0."""
    return jnp.where(jnp.isnan(g), 0, g)


def _ascent(g: jax.Array, *_: object) -> jax.Array:
    return _descent(-g)


def torch_rprop(
    lr: Scalar = 1e-2,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50.0),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    storage: RpropStorage = "full",
) -> Transformation:
    """`torch.optim.Rprop`: iRprop− from Δ = clip(lr, Δmin, Δmax). A complex number is two reals.

    As in PyTorch, a gradient of NaN counts as 0.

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
    first, (low, high) = plain(lr), step_sizes
    if not callable(first):  # Rprop's own check explains why a schedule will not do
        check_number("lr", first, NON_NEGATIVE, may_be_rounded=True)
        is_traced = any(concrete_or_none(size) is None for size in (first, low, high))
        first = jnp.clip(first, low, high) if is_traced else min(max(float(first), low), high)
    sizes = rprop_options.StepSizes(first, *etas, low, high)
    gradient = _ascent if maximize else _descent
    options = rprop_options.Options(sizes, "irprop-", storage, gradient=gradient)
    return _on_real_pairs(rprop_transform.build(options))
