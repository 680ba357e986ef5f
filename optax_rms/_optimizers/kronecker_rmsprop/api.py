"""Kronecker RMSprop's public factories."""

from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._optimizers.factors.tree import BLOCK_SIZE, Blocking
from optax_rms._optimizers.kronecker_rmsprop.transform import Options, build, scaling


def kronecker_rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.98,
    momentum: Scalar = 0.98,
    *,
    damping: Scalar = 1e-5,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Tree = None,
    block_size: int = BLOCK_SIZE,
    batch_axes: Tree = None,
) -> Transformation:
    """RMSprop that divides by a small matrix for each axis of each array, for mini-batches.

    It is centered RMSprop with Nesterov's momentum. For a weight matrix with the gradient G, the
    factors L and R start at I, the momentum b at 0 and the number v at 1. The number r is shared
    by the whole tree, and ms(X) is the mean of X's squares.

    ```text
    W = LᵀGR
    r = 0.9·r + 0.1·(the mean of W²/v over all the weights)
    v = ρ·v + (1−ρ)·ms(W)/r            then the median v is moved into r
    U = W/√(v·r)                       F = U − (1−μ)·b
    C = (FFᵀ/columns + δ·ms(G)/(v·r)·LᵀL)/ms(U), less its mean diagonal entry times I
    L = L − min((1−ρ)/2, 0.25/‖C‖)·L·C, scaled to rows of mean square length 1; R likewise
    b = μ·b + U                        E = 0.95·b + 0.05·U/(1−μ)
    D = L·E·Rᵀ·clip(1/√v, 1/3, 3)
    w −= lr·D·√ms(all E)/max(√ms(all D), √ms(D)/3)
    ```

    Its steps do not depend on the size of the loss. A weight whose gradient is exactly 0 does not
    move. A leaf whose gradient is all 0, or None, keeps its state. A gradient that is not finite
    makes every update NaN and leaves the state alone.

    Args:
      learning_rate: lr: a number, a schedule, or an array that broadcasts to every leaf. Start
        with a schedule that falls from 1e-3 or 3e-3 to 0.
      decay: ρ, from 0 to 1.
      momentum: μ, at least 0 and below 1.
      damping: δ, above 0. It limits how much a factor can magnify a direction with little
        gradient. A noisy loss may prefer 1e-4.
      weight_decay: Each step also takes lr·weight_decay·w from the weight. Unless it is 0,
        `update` needs `params`. If it is traced and they are missing, the updates are NaN.
      weight_decay_mask: As for `rmsprop`.
      block_size: A longer axis is cut into blocks, each with its own factor. So is any axis whose
        factor would have more entries than both its array and 2¹⁸.
      batch_axes: A tree prefix of integers. That many leading axes of a leaf index separate
        arrays, such as layers that are stacked for `scan`. They step as they would in a list.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, optax_rms
      >>> x = jnp.array([[1.0, 0.9], [0.9, 1.0]])
      >>> gradient = jax.jit(jax.grad(lambda w: jnp.sum((x @ w - jnp.eye(2)) ** 2)))
      >>> tx = optax_rms.kronecker_rmsprop(optax.linear_schedule(0.01, 0, 500))
      >>> w = jnp.zeros((2, 2))
      >>> state = tx.init(w)
      >>> for _ in range(500):
      ...     update, state = tx.update(gradient(w), state)
      ...     w += update
      >>> print(jnp.round(w))
      [[ 5. -5.]
       [-5.  5.]]

    References:
      Factors that need no root and no inverse are from inverse-free Shampoo: Lin and others (2024),
      "Can We Remove the Square-Root in Adaptive Gradient Methods?". K-FAC (Martens and Grosse,
      2015), PSGD (Li, 2018) and SOAP (Vyas and others, 2024) also keep a factor for each axis.
    """
    options = Options(decay, momentum, damping, 0.0 if weight_decay is None else weight_decay)
    return build(options, Blocking(block_size, batch_axes), learning_rate, weight_decay_mask)


def scale_by_kronecker_rms(
    decay: Scalar = 0.98,
    momentum: Scalar = 0.98,
    *,
    damping: Scalar = 1e-5,
    block_size: int = BLOCK_SIZE,
    batch_axes: Tree = None,
) -> Transformation:
    """`kronecker_rmsprop` with no learning rate, no minus sign and no weight decay.

    Args:
      decay: ρ, from 0 to 1.
      momentum: μ, at least 0 and below 1.
      damping: δ, above 0.
      block_size: As for `kronecker_rmsprop`.
      batch_axes: As for `kronecker_rmsprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.scale_by_kronecker_rms()
      >>> print(f"{tx.update(5.0, tx.init(0.0))[0]:.2f}")
      3.45
    """
    return scaling(Options(decay, momentum, damping), Blocking(block_size, batch_axes))
