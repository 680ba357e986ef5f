"""Rprop's public factories."""

from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._optimizers.rprop.options import Options, StepSizes, Variant
from optax_rms._optimizers.rprop.transform import build
from optax_rms._storage import RpropStorage


def rprop(
    learning_rate: Tree,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Tree = 1e-6,
    max_step_size: Tree = 50.0,
    *,
    variant: Variant = "irprop-",
    storage: RpropStorage = "full",
    bounds: tuple[Tree, Tree] | None = None,
    retreat: bool = False,
) -> Transformation:
    """Rprop: each weight moves by a step size of its own, against its gradient's sign.

    ```text
    same sign as last time:  Δ = min(η⁺·Δ, Δmax)     w −= sign(g)·Δ
    opposite sign:           Δ = max(η⁻·Δ, Δmin)     see `variant`
    either sign is zero:     Δ stays                 w −= sign(g)·Δ
    ```

    It is meant for full batches: it cannot average noisy gradients.

    Args:
      learning_rate: The first Δ, which is held to the limits. It is not a rate, and takes no
        schedule. It and the limits may each be a number, or a tree prefix of numbers and arrays.
      eta_minus: η⁻, from 0 to 1.
      eta_plus: η⁺, at least 1.
      min_step_size: Δmin.
      max_step_size: Δmax. If a schedule takes it under Δmin, Δmax wins.
      variant: What follows a change of sign. `"rprop-"` moves as usual. The others forget the
        sign: `"irprop-"` (PyTorch's) stands still, `"rprop+"` undoes the last move, and
        `"irprop+"` undoes it if the loss rose, for which `update` needs `value=loss`.
      storage: `"full"` or `"16bit"`, which holds step sizes from 2.3e-13 to 2e6.
      bounds: `(low, high)`, between which every weight stays. Each is a number, None, or a tree
        prefix of numbers, arrays and None. `update` then needs `params`, and no later stage of a
        chain may change the updates.
      retreat: If True, a gradient or a `value=` that is not finite sends the weights back toward
        the last good point, with smaller steps. It has the same needs as `bounds`. Once they
        are back at that point, or if there is none, the updates are NaN.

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

    References:
      Riedmiller and Braun (1993), "A direct adaptive method for faster backpropagation learning:
      the RPROP algorithm". The names of the variants, and the two that begin with i, are from Igel
      and Hüsken (2000), "Improving the Rprop learning algorithm".
    """
    sizes = StepSizes(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return build(Options(sizes, variant, storage, bounds, retreat))


def scale_by_rprop(
    learning_rate: Tree,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Tree = 1e-6,
    max_step_size: Tree = 50.0,
    *,
    variant: Variant = "irprop-",
    storage: RpropStorage = "full",
) -> Transformation:
    """`rprop` without the minus sign: u = sign(g)·Δ.

    Args:
      learning_rate: The first Δ, which is held to the limits.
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
    sizes = StepSizes(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return build(Options(sizes, variant, storage, descends=False))
