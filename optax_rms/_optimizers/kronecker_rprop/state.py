"""Kronecker Rprop's state, and the view of it as step sizes."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_rms._base.numerics import at_least
from optax_rms._base.types import Tree
from optax_rms._engine.creation import placed_like
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.factors import tree
from optax_rms._optimizers.factors.leaf import Factors, for_rows, in_blocks, other_axes, row_lengths
from optax_rms._optimizers.factors.tree import ByName
from optax_rms._optimizers.matrix_rules.formulas import with_row_lengths
from optax_rms._optimizers.matrix_rules.origins import read_origins as read_origins
from optax_rms._optimizers.matrix_rules.origins import shapes as shapes
from optax_rms._optimizers.matrix_rules.origins import with_origins, without_origins


class KroneckerRpropState(NamedTuple):
    """The last two fields are None unless the run retreats.

    Attributes:
      factors: L, R and so on, under each leaf's name.
      last_gradients: g′.
      has_origins: Whether there has been a good point.
      origins: The last good point, from which the weights made their last move.
    """

    factors: ByName
    last_gradients: Tree
    has_origins: Array | None
    origins: Tree


def _step_sizes(axes: tuple[int, ...], factors: Factors) -> Array:
    """The length of each weight's row of B, which is the furthest that one step can move it."""
    return reduce(jnp.multiply.outer, map(row_lengths, factors, axes))


def _with_step_sizes(_: None, factors: Factors, sizes: Array) -> Factors:
    """A step size is a product of one number for each axis. These are the nearest in logarithms."""
    if sizes.ndim == 1:
        lengths = [sizes]
    else:
        logs = jnp.log(at_least(sizes, float(jnp.finfo(sizes.dtype).tiny)))
        logs -= (1 - 1 / sizes.ndim) * logs.mean()
        lengths = [jnp.exp(logs.mean(other_axes(logs, axis))) for axis in range(sizes.ndim)]
    pairs = zip(factors, lengths, strict=True)
    return tuple(with_row_lengths(x, in_blocks(own, x.shape)) for x, own in pairs)


def _restarted(_: None, factors: Factors, fresh: Factors, mask: Array) -> Factors:
    """The step sizes of `fresh` where `mask` holds, and its rows for the slices that it covers."""
    mixed = tuple(
        jnp.where(for_rows(mask.all(other_axes(mask, axis)), old.shape), new, old)
        for axis, (old, new) in enumerate(zip(factors, fresh, strict=True))
    )
    sizes = jnp.where(mask, _step_sizes(mask.shape, fresh), _step_sizes(mask.shape, factors))
    return optax.tree.where(mask.any(), _with_step_sizes(None, mixed, sizes), factors)


@compiled()
def _read_leaf(factors: Factors, like: Array) -> Array:
    axes = tree.layout_of(like, factors).axes
    sizes = tree.for_each_array(lambda _, own: _step_sizes(axes, own), None, factors)
    return tree.as_leaf(sizes, like)


@compiled()
def _write_leaf(factors: Factors, sizes: Array, old: Array) -> Factors:
    new = tree.for_each_array(_with_step_sizes, None, factors, tree.as_arrays(sizes, factors))
    # Writing back what was read must change nothing, not even by rounding.
    return optax.tree.where((sizes == old).all(), factors, new)


@compiled()
def _reset_leaf(factors: Factors, fresh: Factors, mask: Array) -> Factors:
    return tree.for_each_array(_restarted, None, factors, fresh, tree.as_arrays(mask, factors) > 0)


def _factors(state: KroneckerRpropState, name: str) -> Factors:
    return tuple(jax.tree.leaves(state.factors[name]))  # Flax NNX boxes each one


def _with_factors(state: KroneckerRpropState, news: dict[str, Factors]) -> KroneckerRpropState:
    boxed = {
        n: jax.tree.unflatten(jax.tree.structure(state.factors[n]), x) for n, x in news.items()
    }
    return state._replace(factors=state.factors | boxed) if news else state


def read(state: KroneckerRpropState) -> dict[str, Tree]:
    sizes = {n: _read_leaf(_factors(state, n), x) for n, x in tree.named(shapes(state)).items()}
    return {"step_size": tree.with_named(shapes(state), sizes)}


def write(
    state: KroneckerRpropState, values: Callable[[str], list[Array | None]]
) -> KroneckerRpropState:
    """`state` with `values(name)` in the leaves of each buffer, except where a value is None."""
    olds, news = jax.tree.leaves_with_path(read(state)["step_size"]), {}
    for (path, old), new in zip(olds, values("step_size"), strict=True):
        if new is not None and old.size:
            name = tree.name_of(path)
            news[name] = _write_leaf(_factors(state, name), placed_like(old, new), old)
    state = _with_factors(state, news)
    return state if state.origins is None else with_origins(state, values("origin"))


def reset(
    state: KroneckerRpropState, like: KroneckerRpropState, masks: Tree
) -> KroneckerRpropState:
    """`state` with the steps of `like` where `masks` hold. It then has no last good point."""
    news = {
        name: _reset_leaf(_factors(state, name), _factors(like, name), mask)
        for name, mask in tree.named(masks).items()
    }
    return without_origins(_with_factors(state, news), masks)
