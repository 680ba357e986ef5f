"""Carries forward what rounding takes from the updates of half-precision weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.trees import has_none
from optax_rms._base.types import Transformation, Tree
from optax_rms._engine import checks, creation
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, intermediate, stored
from optax_rms._engine.run import run
from optax_rms._engine.skipping import update_skipping_none
from optax_rms._optimizers.compensation import formulas
from optax_rms._storage import SIGNED16
from optax_rms._storage.codec import wrap


class CompensationState(NamedTuple):
    """The part of each weight's updates that rounding has so far kept from it."""

    residual: Tree


_RULE = Rule(
    formulas.Values,
    (intermediate(formulas.move), stored("residual", formulas.residual, SIGNED16)),
    formulas.update,
    is_guarded=False,
)


@compiled()
def _update(updates: Tree, state: CompensationState, weights: Tree) -> tuple[Tree, Tree]:
    moves, buffers = run(_RULE, updates, state._asdict(), lambda _: None, weights=weights)
    return moves, CompensationState(**buffers)


def _is_half(path: KeyPath, param: Array) -> bool:
    dtype = jnp.result_type(param)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 2:
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, but compensate_rounding is for bfloat16 and "
            "float16. Train a copy in one of those, and cast it to compute with it."
        )
    return dtype in (jnp.bfloat16, jnp.float16)


def compensate_rounding() -> Transformation:
    """Keeps steps that are too small for a bfloat16 or float16 weight, until they add up.

    ```text
    t = u + r      u = round(w + t) − w      r = t − u
    ```

    It goes last in a chain, and its `update` needs `params`. The residual r takes 2 bytes for
    each parameter, and is rounded stochastically. Updates to wider leaves pass through, and
    weights of fewer than 16 bits are an error.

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

    References:
      Kahan (1965), "Further remarks on reducing truncation errors".
    """

    def init(params: Tree) -> CompensationState:
        # Wider leaves get a residual too, since a state has to be shaped like the parameters.
        jax.tree.map_with_path(_is_half, params)
        zeros = jax.tree.map(lambda param: creation.filled_like(param, 0, jnp.uint16), params)
        layout = SIGNED16.layout
        return CompensationState(wrap(layout, zeros, creation.first_phase(layout, "residual")))

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [CompensationState])
        weights = checks.weights_for(updates, params, "compensate_rounding")
        halves, weights = (
            jax.tree.map_with_path(lambda at, x, w: x if _is_half(at, w) else None, tree, weights)
            for tree in (updates, weights)
        )
        if has_none(updates):
            moves, new = update_skipping_none(
                lambda halves, weights: _update(halves, state, weights),
                halves,
                state,
                state.residual,
                weights=weights,
            )
        else:
            moves, new = _update(halves, state, weights)
        return jax.tree.map(lambda u, move: u if move is None else move, updates, moves), new

    return Transformation(init, update)
