"""Matrix and Kronecker Rprop, on all the parameters as one vector, with B as its `blocks`."""

from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.numerics import at_least, at_most, root
from optax_rms._base.vectors import inverse, largest, product, times_each, unit
from optax_rms._optimizers.matrix_rprop.blocks import Block, fold, for_each, split, unfold

Terms: TypeAlias = list[tuple[Array, Array]]


class _Shared(NamedTuple):
    """What a step works out once, over all the blocks."""

    gains: tuple[Array, Array]  # η⁺ − 1 and η⁻ − 1
    log_gamma: Array
    retreat: Array
    floor: float  # added to a block's e for each of its weights


def first_step_sizes(weights: Array) -> Array:
    """1% of each |w|, or 0.01 where w is 0."""
    sizes = 0.01 * jnp.abs(weights)
    return jnp.where(sizes >= jnp.finfo(sizes.dtype).tiny, sizes, 0.01)


def step(
    blocks: list[Block],
    g: Array,
    last_g: Array,
    eta_minus: Array,
    eta_plus: Array,
    retreat: Array,
    is_kronecker: bool,
) -> tuple[list[Block], Array]:
    """B, lengthened along what held and shortened along what flipped, and its move.

    `retreat` is 1, or else g is 0 and it shrinks all of B.
    """
    g, last_g = (x / largest(x) for x in (g, last_g))  # or the products could overflow
    pairs = for_each(_transpose_times, blocks, split(blocks, g), split(blocks, last_g))
    u, last_u = (unit(jnp.concatenate(parts)) for parts in zip(*pairs, strict=True))
    c, held, flipped = (u * last_u).sum(), (u + last_u) / 2, (u - last_u) / 2
    adapts = (u.any() & last_u.any()).astype(g.dtype)
    # Whatever the bracket shrinks beyond a half, γ gives back while the direction holds.
    shrink = at_least(eta_minus, 0.5)
    log_gamma = jnp.log(jnp.where(c > 0, eta_plus + shrink - eta_minus, shrink)) * jnp.abs(c) / 2
    gains = adapts * (eta_plus - 1), adapts * (eta_minus - 1)
    # Without the floor, a leaf whose part of u has become tiny would shrink until it froze.
    shared = _Shared(gains, log_gamma, retreat, 0.1 * is_kronecker / g.size)
    parts = (split(blocks, x) for x in (g, held, flipped))
    stepped = for_each(partial(_step_block, shared), blocks, *parts)
    blocks, squares, moves = map(list, zip(*stepped, strict=True))
    move = -jnp.concatenate(moves) * inverse(root(sum(squares)))
    # A Kronecker product cannot leave out one weight, so a pruned one has to be held.
    return blocks, jnp.where(g == 0, 0, move) if is_kronecker else move


def _is_one_matrix(block: Block) -> bool:
    """A vector's factor is far larger than the vector, so each pass over it counts."""
    return [factor.ndim for factor in block] == [2]


def _times(factors: Block, x: Array) -> Array:
    """The Kronecker product of the factors, times x."""
    for axis, factor in enumerate(factors):
        columns = unfold(x, axis)
        columns = factor[:, None] * columns if factor.ndim == 1 else product(factor, columns)
        x = fold(columns, axis, x.shape)
    return x


def _transpose_times(block: Block, *gradients: Array) -> list[Array]:
    if _is_one_matrix(block):
        return times_each(block[0], list(gradients), transposed=True)
    return [_times([factor.T for factor in block], g).ravel() for g in gradients]


def _step_block(
    shared: _Shared, block: Block, g: Array, held: Array, flipped: Array
) -> tuple[Block, Array, Array]:
    """The new block, with its parts of ‖Bᵀg‖² and of B·Bᵀg for the new B, up to a common factor.

    A factor's bracket is I plus a sum, over what held and what flipped, of weight·part·partᵀ. The
    new Bᵀg is the brackets times the old one.
    """
    share = inverse((held * held).sum() + (flipped * flipped).sum() + shared.floor * g.size)
    grow, shrink = shared.gains
    terms = [(grow * share, held), (shrink * share, flipped)]
    adapt = _adapt_in_one_pass if _is_one_matrix(block) else _adapt
    gamma = jnp.exp(shared.log_gamma / len(block))
    block, square, move = adapt(block, terms, gamma, shared, g)
    return block, square, move.ravel()


def _scales(g: Array, gamma: Array, rest: Array | int, sizes: Array) -> tuple[Array, Array]:
    """For each row: whether it adapts, and what it is multiplied by.

    A row whose gradients are all 0 takes only `rest`. One that is about to underflow or overflow,
    and never to return, is scaled back.
    """
    adapts, info = (g != 0).any(1), jnp.finfo(g.dtype)
    sizes = jnp.where(sizes >= info.tiny, sizes, 1)
    in_range = jnp.clip(sizes, info.tiny / info.eps, info.max * info.eps) / sizes
    return adapts, jnp.where(adapts, gamma, rest) * in_range


def _adapt(
    block: Block, terms: Terms, gamma: Array, shared: _Shared, g: Array
) -> tuple[Block, Array, Array]:
    """γ·L·bracket for each factor L, the new direction's square, and the new block times it."""
    ((grow, held), (shrink, flipped)), brackets, new = terms, [], []
    stacks = jnp.stack([grow * held, shrink * flipped]), jnp.stack([held, flipped])
    for axis, factor in enumerate(block):
        weighted, parts = (unfold(stack, axis + 1) for stack in stacks)
        if factor.ndim == 1:
            brackets.append(1 + (weighted * parts).sum(1))
        else:
            brackets.append(jnp.eye(len(factor), dtype=g.dtype) + product(weighted, parts.T))
        rows, adapted = unfold(factor, 0), _times([factor], unfold(brackets[-1], 0))
        adapts, scales = _scales(
            unfold(g, axis), gamma, 1 if axis else shared.retreat, largest(rows)
        )
        new.append(
            (scales[:, None] * jnp.where(adapts[:, None], adapted, rows)).reshape(factor.shape)
        )
    direction = _times(brackets, held + flipped)
    return new, jnp.square(direction).sum(), _times(new, direction)


def _adapt_in_one_pass(
    block: Block, terms: Terms, gamma: Array, shared: _Shared, g: Array
) -> tuple[Block, Array, Array]:
    """The same without forming the bracket, which differs from I in only two directions."""
    (matrix,), ((grow, h), (shrink, f)) = block, terms
    # The direction is a·h + b·f, so these three sums give all its products.
    hh, hf, ff = (h * h).sum(), (h * f).sum(), (f * f).sum()
    a, b = 1 + grow * (hh + hf), 1 + shrink * (hf + ff)
    overlaps = a * hh + b * hf, a * hf + b * ff
    direction = a * h + b * f
    # A row's product with a jumble of numbers tells about how long it is.
    jumble = jnp.asarray(np.cos(np.arange(len(g)) ** 2.0), g.dtype)
    *changes, move, sizes = times_each(matrix, [grow * h, shrink * f, direction, jumble])
    adapts, scales = _scales(g[:, None], gamma, shared.retreat, abs(sizes) + abs(move))
    for change, part, overlap in zip(changes, (h, f), overlaps, strict=True):
        change = jnp.where(adapts, change, 0)
        matrix, move = matrix + jnp.outer(change, part), move + change * overlap
    # The three sums would give this square too, but could round it below 0.
    return [scales[:, None] * matrix], jnp.square(direction).sum(), scales * move


def capped(block: Block, max_step_size: Array) -> Block:
    """The factors with the same largest entry, and the product of those held to the ceiling."""
    sizes = [jnp.abs(factor).max() for factor in block]
    tiny, power = float(jnp.finfo(sizes[0].dtype).tiny), 1 / len(block)
    each = reduce(jnp.multiply, (at_least(size, tiny) ** power for size in sizes))
    each = at_most(each, max_step_size**power)
    return [factor * (each * inverse(size)) for factor, size in zip(block, sizes, strict=True)]
