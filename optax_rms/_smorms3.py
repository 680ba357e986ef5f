"""SMORMS3: its state, its rule and its factory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_rms import _buffers, _checks, _rate
from optax_rms._numerics import abs_sq, divide, narrow, off_zero, real_scalar, root, saturate
from optax_rms._settings import NON_NEGATIVE, Rate, Scalar, check_number, check_rate
from optax_rms._storage import Full


class Smorms3State(NamedTuple):
    """The length n of each weight's memory, and its gradient's mean m and mean square v."""

    memory: Any
    mean: Any
    mean_square: Any


@_buffers.leaf_rule
def _rule(
    grad: Array, cells: dict[str, Full], scalars: tuple[Array, Array]
) -> tuple[Array, dict[str, Full]]:
    rate, eps = scalars
    n, m, v = (cells[name].load() for name in Smorms3State._fields)
    g, finite = saturate(grad, m.dtype), jnp.isfinite(grad)

    # r and x are each spelled twice: XLA would give a shared quotient a temporary.
    m = jnp.where(finite, m + (g - m) / (n + 1), m)
    v = jnp.where(finite, v + (abs_sq(g) - v) / (n + 1), v)
    n = jnp.where(finite, 1 + n * (1 - divide(abs_sq(m), v.real + eps)), n)
    capped = divide(jnp.minimum(rate * (v.real + eps), abs_sq(m)), v.real + eps)
    update = jnp.where(finite, -divide(capped * g, root(v.real) + eps), jnp.nan)
    return narrow(update, grad.dtype), Smorms3State(Full(n), Full(m), Full(v))._asdict()


def smorms3(learning_rate: Rate, eps: Scalar = 1e-16) -> optax.GradientTransformationExtraArgs:
    """SMORMS3: an RMSprop whose memory and rate adapt for each weight.

    ```text
    r = 1/(n+1)      m += r·(g − m)      v += r·(g² − v)      x = m²/(v + ε)
    w −= g·min(lr, x) / (√v + ε)         n = 1 + n·(1 − x)
    ```

    It starts from n = 1 and m = v = 0. x is the share of a gradient that is signal, so noisy
    weights slow down and remember longer. That forgives a rate that is too large, but does nothing
    for one that is too small. The state is three buffers.

    Args:
      learning_rate: lr, the cap on each weight's rate: a number or a schedule.
      eps: ε, at least 0.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.smorms3(0.1)
      >>> print(f"{tx.update(3.0, tx.init(0.0))[0]:.4f}")
      -0.1414
    """
    check_rate("learning_rate", learning_rate, NON_NEGATIVE)
    check_number("eps", eps, NON_NEGATIVE)

    def init(params: Any) -> Any:
        first = Smorms3State(memory=1.0, mean=0.0, mean_square=0.0)._asdict()
        held = {name: _buffers.constant(Full, name, params, first[name]) for name in first}
        return Smorms3State(**held), _rate.init(learning_rate)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        _checks.assert_stages(state, [Smorms3State, _rate.state_kind(learning_rate)])
        rate, rate_state = _rate.advance(learning_rate, state[1])
        held = state[0]._asdict()
        buffers = {name: _buffers.opened(Full, name, held[name]) for name in held}
        updates, held = _buffers.apply_rule(
            _rule, updates, buffers, lambda dtype: (real_scalar(rate, dtype), off_zero(eps, dtype))
        )
        return updates, (Smorms3State(**held), rate_state)

    return optax.GradientTransformationExtraArgs(init, update)
