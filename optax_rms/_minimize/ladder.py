"""Walks the directions that the quadratic model cannot vouch for, in ever longer rungs."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, length
from optax_rms._minimize.control import for_each, when, while_loop
from optax_rms._minimize.model import Model
from optax_rms._minimize.neighbourhood import Neighbourhood, reach
from optax_rms._minimize.probes import RISE, measure_noise, profile


class Findings(NamedTuple):
    """What the ladder found. A direction with none of these is a minimum, like that of x⁴.

    Attributes:
      way_on: The move to the lowest rung, if the loss fell, and otherwise 0.
      is_unused: For each of the model's directions, whether the loss never changes along it.
      is_flat: For each weight, whether it is part of a plateau or of a valley with a level floor.
      is_at_kink: For each weight, whether the loss rises from it in a straight line.
      is_misled: Whether the gradient showed a way down that the loss did not take.
    """

    way_on: Array
    is_unused: Array
    is_flat: Array
    is_at_kink: Array
    is_misled: Array


class _Walk(NamedTuple):
    """All but the last two have an entry for each side of each direction."""

    is_walking: Array
    distance: Array  # of the latest rung
    rise: Array  # there
    rise_before: Array
    margin: Array  # at the latest rung
    has_risen: Array
    has_fallen: Array
    is_bent: Array  # whether the rise may be the wall of a bent valley, and not its floor
    lowest: Array
    way_on: Array


def climb(near: Neighbourhood, model: Model, is_curved: Array, margin: Array) -> Findings:
    """Walks each direction that is not curved, a random mix of them, and the way the fit came."""
    xp, others = near.xp, ~is_curved[:, None] * model.directions
    mix = near.random(len(others)) * reach(others)
    directions = xp.concatenate([others, xp.stack([mix, model.drift]) @ others])
    directions = reach(directions)[:, None] * directions
    walk = _walk(near, model, directions, is_curved, margin)

    # A side that met a bound early counts as one that rose.
    furthest = xp.where(walk.has_risen, walk.distance, 0).max(0)
    nearest = xp.where(walk.has_risen, walk.distance, np.inf).min(0)
    is_enclosed = walk.has_risen.any(0) & (walk.distance <= xp.minimum(furthest, 1)).all(0)
    is_straight = (walk.has_risen & (walk.rise < 6 * walk.rise_before)).any(0)
    is_enclosed &= ~(walk.has_risen & walk.is_bent).any(0)
    is_at_kink = is_enclosed & is_straight
    is_minimum = is_enclosed & (furthest <= 4 * nearest)
    # A rung that left the loss's domain may have stepped over a rise.
    has_changed = (walk.has_risen | xp.isnan(walk.rise)).any(0)
    # Where columns nearly repeat, the rise and the noise grow together. The rise then never reaches
    # RISE margins, but it stays above the noise on both sides.
    has_changed |= (walk.rise > walk.margin).all(0)
    is_unused = directions.any(1) & ~has_changed & ~walk.has_fallen.any()
    is_flat = has_changed & ~is_minimum & ~is_at_kink
    promised = abs(directions @ near.gradient) * nearest
    is_misled = walk.has_risen.any(0) & (
        promised > 4 * xp.where(walk.has_risen, walk.rise, 0).max(0)
    )

    takes_part = abs(directions) > 0.1
    has_no_effect = (takes_part & is_unused[:, None])[:-2].any(0)
    return Findings(
        walk.way_on,
        is_unused[:-2],
        (takes_part & is_flat[:, None]).any(0) | _is_lost(near, model, has_no_effect),
        (takes_part & is_at_kink[:, None]).any(0),
        is_misled.any(),
    )


def _walk(
    near: Neighbourhood, model: Model, directions: Array, is_curved: Array, margin: Array
) -> _Walk:
    xp, sides = near.xp, near.xp.stack([directions, -directions])
    room = near.room(sides)
    terms, root = length(model.roots * directions), xp.sqrt(abs(near.point.value))
    far = 8 * (length(model.roots) + root) / terms
    # The first rung must not step over a fall that the slope shows, nor the last stop short of it.
    fall = RISE * margin * inverse(abs(directions @ near.gradient))
    first = xp.where(fall > 0, xp.minimum(near.eps**0.5, fall), near.eps**0.5)
    last = xp.fmin(far, xp.maximum(1e12, fall))

    def rung(old: _Walk) -> _Walk:
        distance = xp.minimum(xp.maximum(4 * old.distance, first), room)
        moves = distance[..., None] * sides
        # Rounding errors grow with the weights, so each rung has its own noise.
        there = near.problem.evaluate_each(near.point.weights + near.scale * moves, old.is_walking)
        margins = xp.maximum(margin, measure_noise(near, there, 4))
        found = profile(near, model, moves, old.is_walking, is_curved, margins)
        has_fallen = found.rises < -4 * margins
        # It takes two rungs to see how fast the loss rises.
        has_risen = (found.rises > RISE * margins) & (old.distance >= first)
        is_over = (distance == room) | (distance >= last)
        is_over |= has_risen | xp.isnan(found.rises) | (old.has_fallen & (found.rises >= old.rise))
        falls = xp.where(has_fallen, found.rises, 0).reshape(-1)
        way_on = found.moves.reshape(falls.size, -1)[falls.argmin()]
        new = (
            ~is_over & (has_fallen | ~has_fallen.any()),
            distance,
            found.rises,
            old.rise,
            margins,
            has_risen,
            old.has_fallen | has_fallen,
            8 * found.remainders > found.rises,
        )
        return _Walk._make(
            [
                *(xp.where(old.is_walking, *pair) for pair in zip(new, old, strict=False)),
                xp.minimum(falls.min(), old.lowest),
                xp.where(falls.min() < old.lowest, way_on, old.way_on),
            ]
        )

    zeros, no = xp.zeros_like(room), xp.zeros(room.shape, bool)
    is_wanted = ~no & directions.any(1)
    start = _Walk(is_wanted, zeros, zeros, zeros, zeros, no, no, no, 0 * margin, 0 * near.scale)
    return while_loop(lambda walk: walk.is_walking.any(), rung, start)


def _is_lost(near: Neighbourhood, model: Model, has_no_effect: Array) -> Array:
    """Which weights are lost in a tail, like that of exp(−x²), whose peak the rungs may step over.

    Their derivatives are 0, like those of a weight that is never read or is multiplied by 0. But
    they are squared before they vanish, so the second derivative along a huge vector overflows.
    """
    xp, (loss, data, _) = near.xp, near.problem
    is_idle = has_no_effect & (model.roots == 0)

    def test(is_lost: Array) -> Array:
        if loss.second_derivative is None:
            return is_lost
        huge = np.array([[0], [np.finfo(loss.dtype).max ** 0.6]], loss.dtype) * is_idle * near.scale
        along = partial(loss.second_derivative, data, near.point.weights)
        found = for_each(along, huge, xp.ones(2, bool), 1)[:, 0]
        return xp.isnan(found[1]) & ~xp.isnan(found[0])

    # A loss that no weight changes is a plateau too.
    return is_idle & (is_idle.all() | when(is_idle.any(), test, xp.asarray(False)))
