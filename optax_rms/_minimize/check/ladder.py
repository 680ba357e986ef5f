"""Walks the directions along which the loss does not follow the quadratic model.

Each is probed to both sides, on a ladder of distances whose rungs are each four times the last,
until the loss has clearly risen or fallen there.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, length
from optax_rms._minimize.check.model import Model
from optax_rms._minimize.check.neighbourhood import Neighbourhood, unit_distance
from optax_rms._minimize.check.probes import RISE, measure_noise, profile
from optax_rms._minimize.loss.control import map_rows, when, while_loop


class Findings(NamedTuple):
    """What the ladder found. A direction with none of these is a minimum, like that of x⁴.

    Attributes:
      descent_step: The move to the lowest rung, if the loss fell, and otherwise 0.
      is_unused: For each of the model's directions, whether the loss never changes along it.
      is_flat: For each weight, whether it is part of a plateau or of a valley with a level floor.
      is_at_kink: For each weight, whether the loss rises from it in a straight line.
      is_misled: Whether the gradient showed a way down that the loss did not take.
    """

    descent_step: Array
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
    descent_step: Array


def climb(neighbourhood: Neighbourhood, model: Model, is_curved: Array, margin: Array) -> Findings:
    """Walks each direction that is not curved, a random mix of them, and the way the fit came."""
    xp, others = neighbourhood.xp, ~is_curved[:, None] * model.directions
    mix = neighbourhood.random(len(others)) * unit_distance(others)
    directions = xp.concatenate([others, xp.stack([mix, model.drift]) @ others])
    directions = unit_distance(directions)[:, None] * directions
    walk = _walk(neighbourhood, model, directions, is_curved, margin)

    # A minimum is enclosed: the loss rises on both sides, within one scale of the point. A side
    # that meets a bound before the other has risen counts as enclosed too.
    furthest = xp.where(walk.has_risen, walk.distance, 0).max(0)
    nearest = xp.where(walk.has_risen, walk.distance, np.inf).min(0)
    is_enclosed = walk.has_risen.any(0) & (walk.distance <= xp.minimum(furthest, 1)).all(0)
    # From one rung to the next, a kink's rise grows fourfold, and a smooth one's at least 16-fold.
    is_straight = (walk.has_risen & (walk.rise < 6 * walk.rise_before)).any(0)
    is_enclosed &= ~(walk.has_risen & walk.is_bent).any(0)
    is_at_kink = is_enclosed & is_straight
    # If one side rises much later than the other, the point is at the edge of a plateau.
    is_minimum = is_enclosed & (furthest <= 4 * nearest)
    # Where the loss is NaN the rung has left its domain, and may have stepped over a rise.
    has_changed = (walk.has_risen | xp.isnan(walk.rise)).any(0)
    # Where columns nearly repeat, the rise and the noise grow together. The rise then never reaches
    # RISE times its rung's margin, but it stays above that margin, and far outgrows the point's.
    has_changed |= (walk.rise > xp.maximum(walk.margin, RISE * margin)).all(0)
    is_unused = directions.any(1) & ~has_changed & ~walk.has_fallen.any()
    is_flat = has_changed & ~is_minimum & ~is_at_kink
    # A gradient that promises a far larger change than the loss made is wrong.
    promised = abs(directions @ neighbourhood.gradient) * nearest
    is_misled = walk.has_risen.any(0) & (
        promised > 4 * xp.where(walk.has_risen, walk.rise, 0).max(0)
    )

    takes_part = abs(directions) > 0.1
    has_no_effect = (takes_part & is_unused[:, None])[:-2].any(0)
    return Findings(
        walk.descent_step,
        is_unused[:-2],
        (takes_part & is_flat[:, None]).any(0) | _is_lost(neighbourhood, model, has_no_effect),
        (takes_part & is_at_kink[:, None]).any(0),
        is_misled.any(),
    )


def _walk(
    neighbourhood: Neighbourhood, model: Model, directions: Array, is_curved: Array, margin: Array
) -> _Walk:
    xp, sides = neighbourhood.xp, neighbourhood.xp.stack([directions, -directions])
    room = neighbourhood.room(sides)
    terms, root = length(model.diagonal_root * directions), xp.sqrt(abs(neighbourhood.point.value))
    # At this distance the direction's weights outweigh everything else in the loss.
    far = 8 * (length(model.diagonal_root) + root) / terms
    # By the gradient, the loss should have clearly fallen at this distance. The ladder must start
    # no further out than that, and go at least that far.
    fall = RISE * margin * inverse(abs(directions @ neighbourhood.gradient))
    first = xp.where(fall > 0, xp.minimum(neighbourhood.eps**0.5, fall), neighbourhood.eps**0.5)
    last = xp.fmin(far, xp.maximum(1e12, fall))

    # A direction from conjugate gradients is good to only some tens of roundings, and there are no
    # curved directions along which to correct it. So its rungs' noise is measured over that width.
    roundings = 1 if model.is_dense else 50

    def rung(old: _Walk) -> _Walk:
        distance = xp.minimum(xp.maximum(4 * old.distance, first), room)
        moves = distance[..., None] * sides
        # Rounding errors grow with the weights, so each rung has its own noise.
        there = neighbourhood.problem.evaluate_each(
            neighbourhood.point.weights + neighbourhood.scale * moves, old.is_walking
        )
        margins = xp.maximum(margin, measure_noise(neighbourhood, there, 4, roundings))
        found = profile(neighbourhood, model, moves, old.is_walking, is_curved, margins)
        has_fallen = found.rises < -4 * margins
        # It takes two rungs to see how fast the loss rises.
        has_risen = (found.rises > RISE * margins) & (old.distance >= first)
        is_over = (distance == room) | (distance >= last)
        is_over |= has_risen | xp.isnan(found.rises) | (old.has_fallen & (found.rises >= old.rise))
        falls = xp.where(has_fallen, found.rises, 0).reshape(-1)
        descent_step = found.moves.reshape(falls.size, -1)[falls.argmin()]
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
                xp.where(falls.min() < old.lowest, descent_step, old.descent_step),
            ]
        )

    zeros, no = xp.zeros_like(room), xp.zeros(room.shape, bool)
    is_wanted = ~no & directions.any(1)
    start = _Walk(
        is_wanted, zeros, zeros, zeros, zeros, no, no, no, 0 * margin, 0 * neighbourhood.scale
    )
    return while_loop(lambda walk: walk.is_walking.any(), rung, start)


def _is_lost(neighbourhood: Neighbourhood, model: Model, has_no_effect: Array) -> Array:
    """Which weights are far out in a tail, like that of exp(−x²), where the loss has underflowed.

    The rungs may step over its peak, and every derivative is 0, just as for a weight that the loss
    never reads or multiplies by 0. One thing tells them apart. In a tail the chain rule squares
    the change of x before it multiplies by the 0. So along a huge vector the square overflows, and
    the second derivative is NaN.
    """
    xp, (loss, data, *_) = neighbourhood.xp, neighbourhood.problem
    is_idle = has_no_effect & (model.diagonal_root == 0)

    def test(is_lost: Array) -> Array:
        if loss.second_derivative is None:
            return is_lost
        huge = (
            np.array([[0], [np.finfo(loss.dtype).max ** 0.6]], loss.dtype)
            * is_idle
            * neighbourhood.scale
        )
        along = partial(loss.second_derivative, data, neighbourhood.point.weights)
        found = map_rows(along, huge, xp.ones(2, bool), 1)[:, 0]
        return xp.isnan(found[1]) & ~xp.isnan(found[0])

    # A loss that no weight changes is a plateau too.
    return is_idle & (is_idle.all() | when(is_idle.any(), test, xp.asarray(False)))
