"""Kronecker RMSprop's step, in the symbols of `kronecker_rmsprop`'s docstring.

The loss may be of any size, and the square of a gradient may then overflow or underflow. So each
gradient is divided by its largest entry, and the state keeps the roots of v and r.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import at_most, clamp, root
from optax_rms._base.vectors import flatten, inverse, largest
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers.factors.leaf import Factors, contract, diagonal, gram, times
from optax_rms._optimizers.factors.tree import after, for_each_array

_SHARED_DECAY = 0.9  # of r, which must follow a change of the loss's size sooner than v does
_LOOK_AHEAD = 0.05  # the share of E that comes from this step's U alone
_LARGEST_CHANGE = 0.25  # of a factor in one step, which keeps I − C positive definite
_SPREAD = 3.0  # how much further than the rest one array may step


class Hyperparams(NamedTuple):
    decay: Array
    momentum: Array
    damping: Array


class Leaf(NamedTuple):
    """One leaf's state: its factors, √v and b. A √v of 0 means that it has had no gradient yet."""

    factors: Factors
    scale: Array
    momentum: Array


class _Sizes(NamedTuple):
    """What the whole tree needs to know of one array before it steps.

    Attributes:
      largest: G's largest entry.
      of_g: ms(G), once G has been divided by that.
      of_w: ms(W), likewise.
      v: The old √v, or the first if the array has none yet.
      relative: √(ms(W)/v), which is 0 if the gradient is all 0.
    """

    largest: Array
    of_g: Array
    of_w: Array
    v: Array
    relative: Array


class _Shared(NamedTuple):
    """What every array's step needs. `r` is the new √r, before it is multiplied by `median`."""

    h: Hyperparams
    r: Array
    median: Array
    is_good: Array


def step(
    h: Hyperparams, grads: list[Array], leaves: list[Leaf], old_r: Array
) -> tuple[list[Array], list[Leaf], Array, Array]:
    """The moves, each leaf's next state, the next √r, and whether every gradient is finite.

    An array whose gradient is all 0 takes no part in the step, and so its state stays as it is.
    """
    pairs, dtype = list(zip(grads, leaves, strict=True)), old_r.dtype
    whitened = [for_each_array(_whiten, old_r, x.factors, x.scale, g) for g, x in pairs]

    # These vectors have one number for each array in the tree.
    sizes = _Sizes(*(flatten(x, dtype) for x in zip(*(own for _, own in whitened), strict=True)))
    counts = flatten([jnp.full(x.scale.shape, g.size / x.scale.size) for g, x in pairs], dtype)
    is_good = jnp.isfinite(sizes.of_g).all()
    counts *= is_good & (sizes.relative > 0)
    shares = counts * inverse(counts.sum())
    shared = _Shared(h, *_next_r(h, old_r, shares, sizes), is_good)

    stepped = []
    for (g, leaf), own in zip(pairs, whitened, strict=True):
        stepped.append(for_each_array(_step_array, shared, *leaf, g, *own))
        shared = shared._replace(is_good=after(stepped[-1][-1], is_good))
    leaves, directions, e_squares, d_squares = map(list, zip(*stepped, strict=True))
    v = flatten([leaf.scale for leaf in leaves], dtype)
    totals = [
        root((shares * squares).sum())
        for squares in (flatten(e_squares, dtype), _boost(v) ** 2 * flatten(d_squares, dtype))
    ]
    moves = [
        for_each_array(_move, totals, leaf.factors, leaf.scale, *own)
        for leaf, *own in zip(leaves, directions, d_squares, strict=True)
    ]
    new_r = clamp(shared.r * shared.median, _tiny(old_r), _huge(old_r))
    return moves, leaves, jnp.where(counts.any(), new_r, old_r), is_good


def _tiny(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny)


def _huge(like: Array) -> float:
    """The reciprocal of a much larger number would underflow."""
    return 0.25 / _tiny(like)


@compiled()
def _whiten(old_r: Array, factors: Factors, old_v: Array, g: Array) -> tuple[Array, _Sizes]:
    """W = LᵀGR, divided by G's largest entry."""
    most = at_most(largest(g.ravel()), _huge(g))
    w = times(factors, g / most, transposed=True)
    of_w = jnp.square(w).mean()
    # An array that joins a run late, as a new layer does, starts from the size that it has.
    first_v = jnp.where(old_r > 0, most * root(of_w) * inverse(old_r).astype(g.dtype), 1)
    v = clamp(jnp.where(old_v > 0, old_v, first_v), _tiny(g) ** 0.5, _huge(g) ** 0.5)
    relative = at_most(most * root(of_w) / v, _huge(g))
    return w, _Sizes(most, jnp.square(g / most).mean(), of_w, v, relative)


def _growth(h: Hyperparams, r: Array, sizes: _Sizes) -> Array:
    """The new √v over the old one."""
    return root(h.decay + (1 - h.decay) * (sizes.relative * inverse(r)) ** 2)


def _next_r(h: Hyperparams, old_r: Array, shares: Array, sizes: _Sizes) -> tuple[Array, Array]:
    """The new √r, and the root of the median of the new v, over the arrays that have a share."""
    is_active = shares > 0
    relative = jnp.where(is_active, sizes.relative, 0)
    unit, kept = largest(jnp.append(relative, old_r)), jnp.where(old_r > 0, _SHARED_DECAY, 0)
    mean = (shares * (relative / unit) ** 2).sum()
    r = unit * root(kept * (old_r / unit) ** 2 + (1 - kept) * mean)
    # Only the products v·r matter, so v and r could drift apart until one of them overflowed.
    count, v = is_active.sum(), jnp.where(is_active, sizes.v * _growth(h, r, sizes), jnp.inf)
    middle = jnp.where(count > 0, jnp.sort(v)[jnp.stack([(count - 1) // 2, count // 2])], 1)
    return r, jnp.hypot(*middle) / 2**0.5


@compiled()
def _step_array(
    shared: _Shared, factors: Factors, old_v: Array, b: Array, g: Array, w: Array, sizes: _Sizes
) -> tuple[Leaf, Array, Array, Array]:
    """One array's next state, its direction L·E·Rᵀ, and the mean squares of E and of L·E·Rᵀ."""
    h, r, median = jax.tree.map(lambda x: x.astype(g.dtype), shared[:3])
    is_active, growth = shared.is_good & (sizes.relative > 0), _growth(h, r, sizes)
    gain = jnp.where(is_active, sizes.relative * inverse(r) * inverse(growth * root(sizes.of_w)), 0)
    u = jnp.where(is_active, gain * w, 0)
    f = u - (1 - h.momentum) * b
    ridge, u_square = h.damping * gain**2 * sizes.of_g, gain**2 * sizes.of_w
    mean_diagonal = jnp.square(f).mean() + ridge  # along every axis, given the length of L's rows

    def adapted(axis: int, factor: Array) -> Array:
        n = g.shape[axis]
        # This is C·ms(U). The division by ms(U), which may be tiny, is part of the rate.
        c = gram(f, axis, factor.shape) * (n / g.size)
        c += contract("kji,kjl->kil", ridge * factor, factor)
        c -= diagonal(jnp.full(n, mean_diagonal), factor.shape)
        norms = root(jnp.square(c).sum((1, 2), keepdims=True))
        limit = jnp.maximum(2 * u_square, (1 - h.decay) * norms / _LARGEST_CHANGE)
        new = factor - (1 - h.decay) * inverse(limit) * contract("kij,kjl->kil", factor, c)
        return jnp.where(is_active, new / root(jnp.square(new).sum() / n), factor)

    factors = tuple(adapted(axis, factor) for axis, factor in enumerate(factors))
    b = jnp.where(is_active, b + f, b)  # this is μ·b + U
    e = (1 - _LOOK_AHEAD) * b + _LOOK_AHEAD / (1 - h.momentum) * u
    # The factors mix the weights, so one that is pruned has to be held.
    direction = jnp.where(g == 0, 0, times(factors, e))
    leaf = Leaf(factors, jnp.where(is_active, sizes.v * growth / median, old_v), b)
    return leaf, direction, jnp.square(e).mean(), jnp.square(direction).mean()


def _boost(v: Array) -> Array:
    return clamp(inverse(v), 1 / _SPREAD, _SPREAD)


@compiled()
def _move(totals: list[Array], _: Factors, v: Array, direction: Array, square: Array) -> Array:
    """D, at the length that RMSprop's move would have. `totals` are √ms(all E) and √ms(all D)."""
    e_size, d_size = (total.astype(v.dtype) for total in totals)
    own_size = _boost(v) * root(square)
    return direction * (_boost(v) * e_size * inverse(jnp.maximum(d_size, own_size / _SPREAD)))
