"""Matrix Rprop's public factory."""

from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._optimizers.matrix_rprop.transform import build
from optax_rms._optimizers.matrix_rules.transform import Options


def matrix_rprop(
    learning_rate: Tree = None,
    eta_minus: Scalar = 0.2,
    eta_plus: Scalar = 1.2,
    *,
    bounds: tuple[Tree, Tree] | None = None,
    retreat: bool = False,
) -> Transformation:
    """Rprop with a matrix of steps, which can follow a valley that lies at an angle to the axes.

    ```text
    u = unit(Bᵀg)      u′ = unit(Bᵀg′)      c = u·u′
    h = (u + u′)/2     f = (u − u′)/2       γ = (1.5 if c > 0 else 0.5)^(|c|/2)
    B = γ·B·(I + (η⁺−1)·hhᵀ + (η⁻−1)·ffᵀ)
    w −= B·unit(Bᵀg)
    ```

    All the parameters form one vector, g′ is the gradient before this one, and unit(x) = x/‖x‖.
    With other factors, γ's two bases are η⁺ + s − η⁻ and s = max(η⁻, ½). A row of B stays as it is
    while its weight's gradient is 0. B has n² elements, so `init` refuses more than 4,096
    parameters. Like `rprop`, it is meant for full batches. A gradient that is not finite makes
    every update NaN and leaves the state alone, and a gradient of None counts as 0.

    Args:
      learning_rate: The diagonal of the first B: a number, or a tree prefix of numbers, arrays and
        None. None means 1% of each weight that `init` is given, or 0.01 where that is 0.
      eta_minus: η⁻, above 0 and at most 1.
      eta_plus: η⁺, at least 1.
      bounds: `(low, high)`, as for `rprop`. A weight whose bound is active stands still.
      retreat: If True, a gradient or a `value=` that is not finite sends the weights back toward
        the last good point and shrinks B, as for `rprop`.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax, jax.numpy as jnp, optax_rms
      >>> valley = jax.grad(lambda w: 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2)
      >>> tx, w = optax_rms.matrix_rprop(), jnp.array([-1.2, 1.0])
      >>> state = tx.init(w)
      >>> for _ in range(150):
      ...     update, state = tx.update(valley(w), state)
      ...     w += update
      >>> print(jnp.round(w, 3))
      [1. 1.]

    References:
      We know of no publication of this rule, and of no proof that it converges. Its factors are
      those of Riedmiller and Braun (1993), cited under `rprop`. Shrinking along f is the idea of
      Shor's r-algorithm (Shor and Zhurbenko, 1971).
    """
    return build(Options(learning_rate, eta_minus, eta_plus, bounds, retreat))
