"""Kronecker Rprop's public factory."""

from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._optimizers.factors.tree import BLOCK_SIZE, Blocking
from optax_rms._optimizers.kronecker_rprop.transform import build
from optax_rms._optimizers.matrix_rules.transform import Options


def kronecker_rprop(
    learning_rate: Tree = 0.01,
    eta_minus: Scalar = 0.2,
    eta_plus: Scalar = 1.2,
    max_step_size: Tree = 1.0,
    *,
    bounds: tuple[Tree, Tree] | None = None,
    retreat: bool = False,
    block_size: int = BLOCK_SIZE,
    batch_axes: Tree = None,
) -> Transformation:
    """Rprop with a small matrix of steps for each axis of each array, for networks on a full batch.

    It is `matrix_rprop` with one block of B for each leaf. For a weight matrix with the gradient G
    and the factors L and R, Bᵀg is LᵀGR. With H and F the leaf's parts of h and f, and d axes:

    ```text
    e = ‖H‖² + ‖F‖² + 0.1·(the leaf's share of all the weights)
    L = γ^(1/d)·L·(I + ((η⁺−1)·HHᵀ + (η⁻−1)·FFᵀ)/e)      and R likewise, with HᵀH and FᵀF
    ```

    It takes any tree of real arrays. The loss must be the same function at every step, so for
    mini-batches or dropout use `kronecker_rmsprop`. A weight whose gradient is exactly 0 does not
    move, and a gradient of None counts as 0. A gradient that is not finite makes every update NaN
    and leaves the state alone.

    Args:
      learning_rate: The diagonal of the first B. It is not a rate, and needs no tuning. It and
        `max_step_size` may each be a number, or a tree prefix of numbers.
      eta_minus: η⁻, above 0 and at most 1.
      eta_plus: η⁺, at least 1.
      max_step_size: The ceiling on the largest entry of each leaf's block. Raise it if your weights
        are far larger than 1.
      bounds: `(low, high)`, as for `rprop`. A weight whose bound is active stands still.
      retreat: If True, a gradient or a `value=` that is not finite sends the weights back toward
        the last good point and shrinks B, as for `rprop`.
      block_size: As for `kronecker_rmsprop`: a longer axis is cut into blocks.
      batch_axes: As for `kronecker_rmsprop`: how many leading axes index separate arrays.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax, jax.numpy as jnp, optax_rms
      >>> x = jnp.array([[1.0, 0.99], [0.99, 1.0]])
      >>> gradient = jax.grad(lambda w: jnp.sum((x @ w - jnp.eye(2)) ** 2))
      >>> tx, w = optax_rms.kronecker_rprop(), jnp.zeros((2, 2))
      >>> state = tx.init(w)
      >>> for _ in range(200):
      ...     update, state = tx.update(gradient(w), state)
      ...     w += update
      >>> print(jnp.round(w))
      [[ 50. -50.]
       [-50.  50.]]

    References:
      We know of no publication of this rule, and of no proof that it converges. Shampoo (Gupta,
      Koren and Singer, 2018) and PSGD (Li, 2018) also keep a factor for each axis.
    """
    if learning_rate is None:
        raise TypeError("learning_rate must be a number, got None. Leave it out to start at 0.01.")
    if max_step_size is None:
        raise TypeError(
            "max_step_size must be a number, got None. For no ceiling, pass float('inf')."
        )
    options = Options(learning_rate, eta_minus, eta_plus, bounds, retreat)
    return build(options, max_step_size, Blocking(block_size, batch_axes))
