"""Carries forward what rounding takes from the updates of half-precision weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_rms import _buffers, _checks
from optax_rms._storage import Signed16


class CompensationState(NamedTuple):
    """What each weight is still owed."""

    residual: Signed16


def _round_to(x: Array, dtype: Any) -> Array:
    """A float32 rounded as a cast would round it. XLA may skip a cast there and back."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if dtype != jnp.float16:
        return rounded
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


@_buffers.leaf_rule
def _rule(
    update: Array, cells: dict[str, Signed16], _: None, param: Array
) -> tuple[Array, dict[str, Signed16]]:
    weight, residual = param.astype(jnp.float32), cells["residual"].load()
    owed = update.astype(jnp.float32) + residual
    move = _round_to(_round_to(weight + owed, param.dtype) - weight, update.dtype)
    left = owed - (_round_to(weight + move, param.dtype) - weight)
    left = jnp.where(jnp.isfinite(left), left, residual)
    return move.astype(update.dtype), {"residual": cells["residual"].store(left)}


def compensate_rounding() -> optax.GradientTransformationExtraArgs:
    """Keeps steps that are too small for a bfloat16 or float16 weight, until they add up.

    ```text
    t = u + r      u = round(w + t) − w      r = t − u
    ```

    It goes last in a chain, and its `update` needs `params`. The residual r takes 2 bytes for
    each parameter, and is rounded stochastically. Updates to wider leaves pass through.

    Returns:
      A gradient transformation.

    Examples:
      >>> import jax.numpy as jnp, optax, optax_rms
      >>> tx = optax.chain(optax.sgd(1e-3), optax_rms.compensate_rounding())
      >>> w = grad = jnp.ones((), jnp.bfloat16)
      >>> state = tx.init(w)
      >>> for _ in range(100):
      ...     update, state = tx.update(grad, state, w)
      ...     w = optax.apply_updates(w, update)
      >>> print(f"{float(w):.2f}")
      0.90
    """

    def init(params: Any) -> CompensationState:
        # Wider leaves get a residual too, since a state has to be shaped like the parameters.
        zeros = jax.tree.map(lambda p: _buffers.filled_like(p, 0, jnp.bfloat16), params)
        return CompensationState(_buffers.constant(Signed16, "residual", zeros, 0.0))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise _checks.missing_params("compensate_rounding")
        _checks.assert_stages(state, [CompensationState])
        residual = _buffers.opened(Signed16, "residual", state.residual)
        halves = jax.tree.map(
            lambda u, p: u if jnp.result_type(p) in (jnp.bfloat16, jnp.float16) else None,
            updates,
            _checks.params_for(updates, params),
        )
        moves, held = _buffers.apply_rule(
            _rule, halves, {"residual": residual}, lambda _: None, params
        )
        updates = jax.tree.map(lambda u, move: u if move is None else move, updates, moves)
        return updates, CompensationState(**held)

    return optax.GradientTransformationExtraArgs(init, update)
