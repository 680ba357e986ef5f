"""optax's own states for the two rules, where they differ from ours."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_rms._base.numerics import abs_sq, largest_square, widen
from optax_rms._base.trees import plain_key_path
from optax_rms._base.types import Tree
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.rmsprop.state import ScaleByVarianceState
from optax_rms._optimizers.rprop.state import UNKNOWN_LOSS
from optax_rms.interop._format1 import plain_rprop

_THEIRS = (optax.ScaleByRStdDevState, optax.ScaleByRpropState)


@compiled()
def variance_from_moments(mean_square: ArrayLike, mean: ArrayLike) -> Array:
    """v − m², but no less than v's own rounding error."""
    rounding, v = float(jnp.finfo(jnp.result_type(mean_square)).eps) / 2, widen(mean_square).real
    v = jnp.minimum(v, largest_square(v.dtype))
    return jnp.maximum(v - abs_sq(widen(mean)), rounding * v)


def _check_meaning() -> None:
    """Raises if the installed optax keeps other things under these names than 0.2.9 does."""
    with jax.ensure_compile_time_eval():
        one = jnp.ones((), jnp.float32)
        txs = optax.scale_by_stddev(decay=0.5), optax.rprop(0.25)
        states: list[Tree] = [tx.update(2 * one, tx.init(one))[1] for tx in txs]
        centered, rprop = states[0], states[1][0]
        found = [float(x) for x in (centered.mu, centered.nu, rprop.step_sizes, rprop.prev_updates)]
    if found[:3] != [1, 2, 0.25] or found[3] <= 0:
        raise ValueError(
            f"optax {optax.__version__} has changed what its centered RMSprop or its Rprop keeps. "
            "Convert the state with the version of optax that saved it, if that is 0.2.9 or older."
        )


def as_ours(state: Tree) -> Tree:
    """`state` with optax's centered RMSprop and its Rprop in our layouts."""

    def ours(node: Tree) -> Tree:
        if isinstance(node, _THEIRS):
            _check_meaning()
        if isinstance(node, optax.ScaleByRStdDevState):
            variance = jax.tree.map(variance_from_moments, node.nu, node.mu)
            return ScaleByVarianceState(node.mu, variance)
        if not isinstance(node, optax.ScaleByRpropState):
            return node
        values = {
            (name, plain_key_path(path)): leaf
            for name, tree in {"step_size": node.step_sizes, "sign": node.prev_updates}.items()
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        unknown = jnp.float32(UNKNOWN_LOSS)
        return plain_rprop(node.step_sizes, unknown, lambda slot: values[slot.name, slot.key_path])

    return jax.tree.map(ours, state, is_leaf=lambda node: isinstance(node, _THEIRS))
