"""Tests a quadratic model against the loss itself."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import length
from optax_rms._minimize.check.model import Model
from optax_rms._minimize.check.neighbourhood import Neighbourhood, unit_distance
from optax_rms._minimize.loss.control import for_loop, while_loop
from optax_rms._minimize.loss.problem import Point

RISE = 16  # margins: a change of the loss that noise cannot explain
MOST_NOISE = 1e-4  # the share of the loss that may be noise from other causes than rounding
ACCURACY = 0.01  # of a curvature that is fit for derivatives and standard errors


def measure_noise(neighbourhood: Neighbourhood, at: Point, count: int, roundings: int = 1) -> Array:
    """How far the loss strays from its tangent, at `count` places very near to `at`.

    Each weight is changed by up to `roundings` times ε of its size. `at` may be many points. One
    whose loss is not finite gets the least noise that there can be.
    """
    xp, size = neighbourhood.xp, neighbourhood.scale.size
    shares = (
        neighbourhood.random(count, size) * (roundings * neighbourhood.eps) * neighbourhood.is_free
    )

    def measure(noise: Array, index: Array) -> Array:
        weights = at.weights + shares[index] * at.weights
        found = neighbourhood.problem.evaluate_each(weights, xp.isfinite(at.value))
        strays = abs(found.value - at.value - ((found.weights - at.weights) * at.gradient).sum(-1))
        return xp.maximum(noise, xp.where(xp.isfinite(strays), strays, 0))

    # The terms of a loss that is smaller than this underflow.
    least = xp.full_like(at.value, np.finfo(at.weights.dtype).tiny / neighbourhood.eps)
    return for_loop(measure, least, np.arange(count))


class Profile(NamedTuple):
    """The lowest point that was found for each move.

    Attributes:
      moves: The move to that point.
      rises: How far the loss there is above the loss at the neighbourhood's point.
      remainders: How much lower one more Newton step would take it, by the model.
      first_rises: The rise at the move as it was given.
    """

    moves: Array
    rises: Array
    remainders: Array
    first_rises: Array


def profile(
    neighbourhood: Neighbourhood,
    model: Model,
    moves: Array,
    is_wanted: Array,
    along: Array,
    most: Array,
) -> Profile:
    """The rise of the loss at each move. The moves come in two halves, one for each side.

    A straight move along a bent valley runs up its wall. So where the rise is above `most`, up to
    two Newton steps `along` other directions go back down to its floor, as in a profile likelihood.
    """
    xp = neighbourhood.xp

    def step(carry: tuple[Array, Array, Array, Profile]) -> tuple[Array, Array, Array, Profile]:
        count, is_wanted, moves, lowest = carry
        moves, rises, gradient_changes = neighbourhood.probe(moves, is_wanted)
        newton = model.newton_step(gradient_changes, along)
        is_lower = (count == 0) | (rises < lowest.rises)
        lowest = Profile(
            xp.where(is_lower[..., None], moves, lowest.moves),
            xp.where(is_lower, rises, lowest.rises),
            xp.where(is_lower, -(newton * gradient_changes).sum(-1) / 2, lowest.remainders),
            xp.where(count == 0, rises, lowest.first_rises),
        )
        is_wanted = is_wanted & (lowest.first_rises > most).any(0) & along.any(-1) & (count < 2)
        # A bend calls for the same correction on both sides. An error in the model calls for
        # opposite ones, and must not be hidden. So the first correction is the mean of the two.
        is_paired = (count == 0) & is_wanted.all(0)[:, None]
        newton = xp.where(is_paired, (newton[0] + newton[1]) / 2, newton)
        return count + 1, is_wanted, moves + newton, lowest

    unknown = xp.full(is_wanted.shape, np.nan, moves.dtype)
    first = xp.int32(0), is_wanted, moves, Profile(moves, unknown, unknown, unknown)
    return while_loop(lambda carry: carry[1].any(), step, first)[3]


class _Trial(NamedTuple):
    is_pending: Array
    is_curved: Array
    margins: Array
    ceilings: Array


def find_curved(neighbourhood: Neighbourhood, model: Model, margin: Array) -> tuple[Array, Array]:
    """Whether the loss rises to both sides of each direction as the model says, and its margin.

    Each direction is probed where the model predicts a rise of RISE margins. If the loss disagrees,
    it may be noisier than it seemed, as the result of an adaptive solver is. The margin is then
    raised and the direction is probed further out, until the margin would pass a ceiling.
    """
    xp, firmness = neighbourhood.xp, model.firmness(neighbourhood)

    def attempt(old: _Trial) -> _Trial:
        expected = RISE * old.margins
        distances = xp.sqrt(2 * expected / xp.where(old.is_pending, model.curvatures, 1))
        is_near = distances <= unit_distance(model.directions)
        moves = distances[:, None] * xp.stack([model.directions, -model.directions])
        is_wanted = xp.stack(2 * [old.is_pending])
        tilts = (
            moves @ neighbourhood.gradient
        )  # what the slope adds to one side and takes from the other
        # Newton's steps may go only along directions for which the model still holds at the probe.
        # A move that changes the loss's terms by some share changes the Hessian by about as much,
        # and that swamps the curvature of any direction whose firmness is below that share.
        share = xp.fmin(length(model.diagonal_root * moves[0]) / model.terms(neighbourhood), 0.1)
        is_firmer = firmness > xp.maximum(firmness, share)[:, None]
        found = profile(neighbourhood, model, moves, is_wanted, is_firmer, tilts + 2 * expected)
        rises = found.rises - tilts
        # A rise that more Newton steps would remove is only the wall of a bent valley.
        is_as_expected = (rises - 2 * found.remainders >= expected / 4) & (rises <= 2 * expected)
        is_curved = old.is_pending & (
            is_as_expected | (is_near & (neighbourhood.room(moves) < 1))
        ).all(0)
        # A loss that did not change at all is rounded more coarsely than its noise showed. That
        # happens near 0 in exp(w) − 1 and in 1 − cos(w). Such a direction may be tried further out.
        is_unmoved = (found.first_rises == 0).any(0) & is_near
        ceilings = xp.maximum(old.ceilings, is_unmoved * expected * RISE**2)
        is_pending = old.is_pending & ~is_curved & (RISE * expected <= ceilings)
        # If the loss rose less than predicted, it could also fall more than the model predicts. The
        # margin that this prediction must meet is lowered in proportion.
        shares = xp.where(is_curved, xp.fmax(xp.minimum(rises.mean(0) / expected, 1), 1 / 4), 1)
        margins = xp.where(is_pending, expected, shares * old.margins)
        return _Trial(is_pending, old.is_curved | is_curved, margins, ceilings)

    rounding = (
        (neighbourhood.eps * unit_distance(model.directions)) ** 2 * abs(model.curvatures) / 2
    )
    # The noise belongs to the loss, so all directions share the limit on how large it may be.
    ceiling = xp.maximum(MOST_NOISE * abs(neighbourhood.point.value), RISE**3 * rounding.max())
    ones = xp.ones_like(firmness)
    first = _Trial(firmness > 0, firmness < 0, margin * ones, ceiling * ones)
    end = while_loop(lambda trial: trial.is_pending.any(), attempt, first)
    return end.is_curved, xp.where(end.is_curved, end.margins, margin)


class _Comparison(NamedTuple):
    tries: Array
    errors: Array  # of the latest, along each direction
    least: Array
    is_settled: Array


def compare_gradients(
    neighbourhood: Neighbourhood, model: Model, is_curved: Array, margin: Array
) -> tuple[Array, Array]:
    """The model's error against a difference of gradients, and its length along each direction.

    A custom derivative can give the right gradient and still the wrong Hessian. The difference is
    taken around Newton's point, because that is the answer, and in a bent valley the curvature
    there may not be the model's.
    """
    xp, directions = neighbourhood.xp, model.directions
    distances = xp.sqrt(2 * RISE * margin / abs(model.curvatures))
    nearby = xp.minimum(distances, neighbourhood.eps ** (1 / 3) * unit_distance(directions))
    distances = xp.where(is_curved, distances, nearby)
    signed = xp.sign(neighbourhood.random(len(is_curved))) * distances
    middle = neighbourhood.point.weights + neighbourhood.scale * model.newton_step(
        neighbourhood.gradient, is_curved
    )
    # Lengths to try in turn. A longer difference rises further above the noise, and a shorter one
    # is less disturbed by the third derivative.
    factors = xp.asarray([1, 3, 1 / 4, 10, 1 / 16, 50, 300], signed.dtype)

    def attempt(old: _Comparison) -> _Comparison:
        factor = factors[old.tries]
        found = (
            directions @ neighbourhood.differences(factor * signed @ directions, middle) / factor
        )
        errors = distances * (found - signed * model.curvatures) / (2 * RISE * margin)
        # If two lengths give the same error, the error is real. Trying more could then match the
        # model only by chance.
        is_settled = xp.fmin(abs(errors).max(), abs(errors - old.errors).max()) <= ACCURACY
        return _Comparison(old.tries + 1, errors, xp.fmin(old.least, abs(errors).max()), is_settled)

    unknown = xp.full_like(margin, np.inf)
    first = _Comparison(xp.int32(0), unknown + 0 * signed, unknown, xp.asarray(False))
    end = while_loop(lambda now: ~now.is_settled & (now.tries < len(factors)), attempt, first)
    return xp.where(model.is_complete, end.least, np.inf), factors[end.tries - 1] * distances
