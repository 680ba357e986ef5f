"""Kronecker Rprop's step, in the symbols of `kronecker_rprop`'s docstring.

The steps may be of any size, so each array's parts of Bᵀg and Bᵀg′ are kept divided by their
largest entries. Their squares then neither overflow nor underflow.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import at_least, clamp, root
from optax_rms._base.vectors import inverse, largest
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.factors.leaf import Factors, contract, times, unfolded
from optax_rms._optimizers.factors.tree import after, for_each_array
from optax_rms._optimizers.matrix_rules.formulas import (
    Gains,
    Hyperparams,
    gains_for,
    into_range,
    normalized,
    step_range,
)

# e is at least this times the array's share of all the weights. Without that, an array whose part
# of u had become tiny would still shrink at the full rate, until it froze.
_FLOOR = 0.1


class _Parts(NamedTuple):
    """One array's parts of Bᵀg and Bᵀg′. Each field has a leading axis for the two.

    Attributes:
      arrays: The parts, each divided by its largest entry.
      sizes: Those entries.
      products: The sums of the arrays' products with each other, as a 2×2 matrix.
    """

    arrays: Array
    sizes: Array
    products: Array


class _Shared(NamedTuple):
    """What every array's step needs.

    Attributes:
      largest: The largest entry of g.
      tops: The largest entries of Bᵀg and Bᵀg′.
      norms: Their lengths, in units of those entries.
      floor: What each weight adds to its array's e.
    """

    gains: Gains
    retreat: Array
    largest: Array
    tops: Array
    norms: Array
    floor: Array


def step(
    h: Hyperparams,
    factors: list[Factors],
    grads: list[Array],
    last_grads: list[Array],
    ceilings: list[Array],
) -> tuple[list[Array], list[Factors]]:
    """Each leaf's move, and its new factors."""
    dtype, scales, parts = h.eta_minus.dtype, h.largest, []
    for own, g, last_g in zip(factors, grads, last_grads, strict=True):
        parts.append(for_each_array(_parts, scales, own, g, last_g))
        scales = after(parts[-1].sizes, h.largest)
    # These have a row for each array in the tree.
    sizes = jnp.concatenate([own.sizes.reshape(-1, 2) for own in parts], dtype=dtype)
    products = jnp.concatenate([own.products.reshape(-1, 2, 2) for own in parts], dtype=dtype)
    tops = largest(sizes.T)
    sizes /= tops[None]
    totals = (sizes[:, :, None] * sizes[:, None] * products).sum(0)
    norms = root(jnp.diag(totals))
    gains = gains_for(h, totals[0, 1] * inverse(norms.prod()), (norms > 0).all())
    floor = jnp.asarray(_FLOOR / sum(g.size for g in grads), dtype)
    shared = _Shared(gains, h.retreat, after(norms, h.largest[0]), tops, norms, floor)

    stepped = []
    for own, g, part, ceiling in zip(factors, grads, parts, ceilings, strict=True):
        stepped.append(for_each_array(_step_array, (shared, ceiling), own, g, part))
        shared = shared._replace(
            largest=after(stepped[-1][-1], h.largest[0]), tops=after(stepped[-1][-1], tops)
        )
    factors, moves, squares = map(list, zip(*stepped, strict=True))
    scale = -inverse(root(jnp.concatenate(list(map(jnp.ravel, squares)), dtype=dtype).sum()))
    return [move * scale.astype(move.dtype) for move in moves], factors


@compiled()
def _parts(largest: Array, factors: Factors, g: Array, last_g: Array) -> _Parts:
    pair = jnp.stack(list(map(normalized, (g, last_g), largest)))
    pair = jax.vmap(partial(times, factors, transposed=True))(pair).reshape(2, -1)
    sizes = jax.lax.stop_gradient(abs(pair).max(1))
    pair *= inverse(sizes)[:, None]
    return _Parts(pair, sizes, contract("ai,bi->ab", pair, pair))


@compiled()
def _step_array(
    given: tuple[_Shared, Array], factors: Factors, g: Array, parts: _Parts
) -> tuple[Factors, Array, Array]:
    """One array's new factors, and its parts of B·Bᵀg and ‖Bᵀg‖², for the new B."""
    (gains, retreat, most, tops, norms, floor), ceiling = given
    g = normalized(g, most)
    units = (parts.sizes / tops * inverse(norms)).astype(g.dtype)
    (grow, shrink, log_gamma), retreat, floor = jax.tree.map(
        lambda x: x.astype(g.dtype), (gains, retreat, floor)
    )
    u, last_u = (units[n] * parts.arrays[n].reshape(g.shape) for n in range(2))
    both = jnp.stack([(u + last_u) / 2, (u - last_u) / 2])  # H and F
    e = (units**2 * jnp.diag(parts.products)).sum() / 2 + floor * g.size
    weights = jnp.stack([grow, shrink]) / e

    def adapted(axis: int, factor: Array) -> tuple[Array, Array]:
        """The new factor, and its largest entry."""
        rows = unfolded(both, axis + 1, factor.shape)
        weighted = rows * jnp.repeat(weights, rows.shape[-1] // 2)[None, None]
        # `contract` takes these products in the cheaper order, which matters for a long vector.
        new = factor + contract("kij,kjr,klr->kil", factor, weighted, rows)
        # A row whose gradients are all 0 learns nothing from this step, and stays as it is.
        adapts = unfolded(g != 0, axis, factor.shape).any(-1, keepdims=True)
        new = jnp.where(
            adapts, jnp.exp(log_gamma / g.ndim) * new, (1 if axis else retreat) * factor
        )
        sizes = abs(new).max(-1, keepdims=True)
        scales = into_range(sizes)
        return scales * new, (scales * sizes).max()

    factors, sizes = zip(*(adapted(axis, x) for axis, x in enumerate(factors)), strict=True)
    # In the units of the old Bᵀg, the new one has a length of about 1.
    direction = (times(factors, g, transposed=True) / tops[0] * inverse(norms[0])).astype(g.dtype)
    # The factors mix the weights, so one that is pruned has to be held.
    move = jnp.where(g == 0, 0, times(factors, direction))
    return _capped(factors, sizes, ceiling), move, jnp.square(direction).sum()


def _capped(factors: Factors, sizes: tuple[Array, ...], ceiling: Array) -> Factors:
    """The factors with the same largest entry, and the product of those held to the ceiling."""
    tiny, (least, _) = float(jnp.finfo(ceiling.dtype).tiny), step_range(ceiling.dtype)
    power = 1 / len(factors)
    each = reduce(jnp.multiply, (at_least(size, tiny) ** power for size in sizes))
    # Steps that had underflowed could never grow again, even after a ceiling of 0 had been raised.
    each = clamp(each, least**power, at_least(ceiling, least) ** power)
    return tuple(x * (each * inverse(size)) for x, size in zip(factors, sizes, strict=True))
