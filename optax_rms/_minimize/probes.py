"""Tests a quadratic model against the loss itself."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import length
from optax_rms._minimize.control import fold, while_loop
from optax_rms._minimize.model import Model
from optax_rms._minimize.neighbourhood import Neighbourhood, reach
from optax_rms._minimize.problem import Point

RISE = 16  # margins: a change of the loss that noise cannot explain
MOST_NOISE = 1e-4  # as a share of the loss, beyond what its rounding shows
ACCURACY = 0.01  # of a curvature that is fit for derivatives and standard errors


def measure_noise(near: Neighbourhood, at: Point, count: int) -> Array:
    """How far the loss strays from its tangent, at `count` places within two roundings of `at`.

    `at` may be many points. One whose loss is not finite gets the least noise that there can be.
    """
    xp, roundings = near.xp, near.random(count, near.scale.size) * near.eps * near.is_free

    def measure(noise: Array, index: Array) -> Array:
        weights = at.weights + roundings[index] * at.weights
        found = near.problem.evaluate_each(weights, xp.isfinite(at.value))
        strays = abs(found.value - at.value - ((found.weights - at.weights) * at.gradient).sum(-1))
        return xp.maximum(noise, xp.where(xp.isfinite(strays), strays, 0))

    # The terms of a loss that is smaller than this underflow.
    least = xp.full_like(at.value, np.finfo(at.weights.dtype).tiny / near.eps)
    return fold(measure, least, np.arange(count))


class Profile(NamedTuple):
    """Where each move ended, the rise of the loss there, and what one more step would take off."""

    moves: Array
    rises: Array
    remainders: Array
    first_rises: Array  # before any profiling


def profile(
    near: Neighbourhood, model: Model, moves: Array, is_wanted: Array, along: Array, most: Array
) -> Profile:
    """The rise of the loss at each move. The moves come in two halves, one for each side.

    Where that is above `most`, two Newton steps `along` other directions follow a bent valley down.
    """
    xp = near.xp

    def step(carry: tuple[Array, Array, Array, Profile]) -> tuple[Array, Array, Array, Profile]:
        count, is_wanted, moves, lowest = carry
        moves, rises, gradient_changes = near.probe(moves, is_wanted)
        newton = model.newton_step(gradient_changes, along)
        is_lower = (count == 0) | (rises < lowest.rises)
        lowest = Profile(
            xp.where(is_lower[..., None], moves, lowest.moves),
            xp.where(is_lower, rises, lowest.rises),
            xp.where(is_lower, -(newton * gradient_changes).sum(-1) / 2, lowest.remainders),
            xp.where(count == 0, rises, lowest.first_rises),
        )
        is_wanted = is_wanted & (lowest.first_rises > most).any(0) & along.any(-1) & (count < 2)
        # A bend is the same to both sides, while the error of a Hessian from elsewhere is opposite.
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


def find_curved(near: Neighbourhood, model: Model, margin: Array) -> tuple[Array, Array]:
    """Whether the loss rises to both sides of each direction as the model says, and its margin.

    If it does so only further out, the loss is noisier than it seemed, as an adaptive solver's is.
    """
    xp, firmness = near.xp, model.firmness(near)

    def attempt(old: _Trial) -> _Trial:
        expected = RISE * old.margins
        distances = xp.sqrt(2 * expected / xp.where(old.is_pending, model.curvatures, 1))
        is_near = distances <= reach(model.directions)
        moves = distances[:, None] * xp.stack([model.directions, -model.directions])
        is_wanted = xp.stack(2 * [old.is_pending])
        tilts = moves @ near.gradient  # what the slope adds to one side and takes from the other
        # A move that changes the terms of the loss by some share spoils the model along any
        # direction that is less firm than that.
        share = xp.fmin(length(model.roots * moves[0]) / model.terms(near), 0.1)
        is_firmer = firmness > xp.maximum(firmness, share)[:, None]
        found = profile(near, model, moves, is_wanted, is_firmer, tilts + 2 * expected)
        rises = found.rises - tilts
        # The wall of a bent valley must not stand in for the rise of its floor.
        is_as_expected = (rises - 2 * found.remainders >= expected / 4) & (rises <= 2 * expected)
        is_curved = old.is_pending & (is_as_expected | (is_near & (near.room(moves) < 1))).all(0)
        # Inside the loss a weight near 0 may be rounded like its scale, as in exp(w) − 1. And
        # 1 − cos(w) shows no noise until it changes.
        is_unmoved = (found.first_rises == 0).any(0) & is_near
        ceilings = xp.maximum(old.ceilings, is_unmoved * expected * RISE**2)
        is_pending = old.is_pending & ~is_curved & (RISE * expected <= ceilings)
        # Where the loss is shallower than the model, Newton's step gains more than it predicts.
        shares = xp.where(is_curved, xp.fmax(xp.minimum(rises.mean(0) / expected, 1), 1 / 4), 1)
        margins = xp.where(is_pending, expected, shares * old.margins)
        return _Trial(is_pending, old.is_curved | is_curved, margins, ceilings)

    rounding = (near.eps * reach(model.directions)) ** 2 * abs(model.curvatures) / 2
    # The noise belongs to the loss, so all directions share the limit on how large it may be.
    ceiling = xp.maximum(MOST_NOISE * abs(near.point.value), RISE**3 * rounding.max())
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
    near: Neighbourhood, model: Model, is_curved: Array, margin: Array
) -> tuple[Array, Array]:
    """The model's error against a difference of gradients, and its length along each direction.

    A custom derivative can be right while its own is wrong, and in a bent valley the curvature can
    differ at Newton's point, which is the answer.
    """
    xp, directions = near.xp, model.directions
    distances = xp.sqrt(2 * RISE * margin / abs(model.curvatures))
    nearby = xp.minimum(distances, near.eps ** (1 / 3) * reach(directions))
    distances = xp.where(is_curved, distances, nearby)
    signed = xp.sign(near.random(len(is_curved))) * distances
    middle = near.point.weights + near.scale * model.newton_step(near.gradient, is_curved)
    # A longer difference gets above the noise, and a shorter one stays within the quadratic.
    factors = xp.asarray([1, 3, 1 / 4, 10, 1 / 16, 50, 300], signed.dtype)

    def attempt(old: _Comparison) -> _Comparison:
        factor = factors[old.tries]
        found = directions @ near.differences(factor * signed @ directions, middle) / factor
        errors = distances * (found - signed * model.curvatures) / (2 * RISE * margin)
        # Two differences that agree are right. A longer one could only match the model by chance.
        is_settled = xp.fmin(abs(errors).max(), abs(errors - old.errors).max()) <= ACCURACY
        return _Comparison(old.tries + 1, errors, xp.fmin(old.least, abs(errors).max()), is_settled)

    unknown = xp.full_like(margin, np.inf)
    first = _Comparison(xp.int32(0), unknown + 0 * signed, unknown, xp.asarray(False))
    end = while_loop(lambda now: ~now.is_settled & (now.tries < len(factors)), attempt, first)
    return xp.where(model.is_complete, end.least, np.inf), factors[end.tries - 1] * distances
