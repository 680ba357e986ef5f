"""Judges whether a point is a minimum, polishes it, and chooses where to go on from.

It takes one measured noise, one quadratic model that the loss itself must bear out, and one ladder
for whatever the model cannot vouch for. No test changes if the loss or a weight is rescaled.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, namespace
from optax_rms._minimize.check import ladder, probes
from optax_rms._minimize.check.conjugate_gradients import (
    DIRECTIONS,
    MAY_BE_CURVED,
    by_conjugate_gradients,
)
from optax_rms._minimize.check.model import Model, by_eigenvectors
from optax_rms._minimize.check.neighbourhood import Neighbourhood, unit_distance
from optax_rms._minimize.loss.control import for_loop, select, when
from optax_rms._minimize.loss.problem import Point

TOLERANCE = 2.0**-39  # by default, or 8 roundings of the loss where that is more


class ValidatedModel(NamedTuple):
    """A quadratic model, and how the loss bore it out.

    Attributes:
      is_exact: Whether the model is from JAX's second derivatives, and not from differences.
      is_curved: For each direction, whether the loss rises as the model says.
      margins: For each direction, the least change of the loss that counts.
      error: How far the model is from a difference of gradients, as a share of its curvature.
      distances: Over which that difference was taken, along each direction.
    """

    model: Model
    is_exact: Array
    is_curved: Array
    margins: Array
    error: Array
    distances: Array

    @property
    def is_accurate(self) -> Array:
        return self.error <= probes.ACCURACY


class Verdict(NamedTuple):
    """What the check of a point found.

    Attributes:
      is_still: Whether neither Newton's step nor the ladder can lower the loss.
      has_converged: Whether the point is also a minimum.
    """

    validated: ValidatedModel
    findings: ladder.Findings
    is_still: Array
    has_converged: Array

    @property
    def margin(self) -> Array:
        return self.validated.margins.max()


def judge(neighbourhood: Neighbourhood, is_dense: bool) -> Verdict:
    """The verdict on a point. `is_dense` says whether to take the whole Hessian."""
    xp, size, tolerance = (
        neighbourhood.xp,
        abs(neighbourhood.point.value),
        neighbourhood.problem.tolerance,
    )
    # The margin sets how far the probes go, and far away the loss is not quadratic. So it takes at
    # most the default tolerance. The rest of a looser one is slack, which only eases the verdict.
    finest = xp.minimum(tolerance, max(TOLERANCE, 8 * neighbourhood.eps))
    margin = probes.measure_noise(neighbourhood, neighbourhood.point, 8) + finest * size
    slack = (tolerance - finest) * size
    validated = _validated_model(neighbourhood, is_dense, margin, slack)
    model, _, is_curved, margins, *_ = validated

    findings = when(
        (model.directions.any(1) & ~is_curved).any() & neighbourhood.point.is_finite,
        lambda _: ladder.climb(neighbourhood, model, is_curved, margins.max()),
        unchecked(neighbourhood.scale, is_dense).findings,
    )
    is_near = (_predicted_reductions(neighbourhood, validated) / (margins + slack)).sum() <= 1
    is_still = neighbourhood.point.is_finite & is_near & ~findings.descent_step.any()
    # Most of the directions from conjugate gradients should be flat, and each is a mixture of many.
    # If one of those is curved after all, its rise could hide a plateau in the mixture.
    is_complete = model.is_complete & (is_dense | ~is_curved[MAY_BE_CURVED:].any())
    has_doubts = findings.is_flat.any() | findings.is_at_kink.any() | findings.is_misled
    return Verdict(validated, findings, is_still, is_still & is_complete & ~has_doubts)


def _validated_model(
    neighbourhood: Neighbourhood, is_dense: bool, margin: Array, slack: Array
) -> ValidatedModel:
    """The model from JAX's Hessian, unless only the one from differences fits the gradients."""
    xp = neighbourhood.xp

    def validate(is_exact: Array) -> ValidatedModel:
        if is_dense:
            model = by_eigenvectors(neighbourhood, is_exact)
        else:
            model = by_conjugate_gradients(neighbourhood, is_exact, probes.RISE**2 * margin + slack)
        is_curved, margins = probes.find_curved(neighbourhood, model, margin)
        error, distances = probes.compare_gradients(neighbourhood, model, is_curved, margins.max())
        return ValidatedModel(model, xp.asarray(is_exact), is_curved, margins, error, distances)

    if not neighbourhood.problem.loss.has_hessian:
        return validate(xp.asarray(False))

    def attempt(old: ValidatedModel, is_exact: Array) -> ValidatedModel:
        def replaced(old: ValidatedModel) -> ValidatedModel:
            new = validate(is_exact)
            return select(is_exact | new.is_accurate, new, old)

        # Differences have fewer digits than JAX's Hessian. They can help if that is plainly wrong,
        # but not if it is only spoiled by rounding.
        is_wrong = (old.error > 0.25) & (is_dense | old.model.is_complete)
        return when(is_exact | is_wrong, replaced, old)

    # As a loop, this puts only one copy of the model and its tests into a traced fit.
    first = unchecked(neighbourhood.scale, is_dense).validated
    return for_loop(attempt, first, np.array([True, False]))


def _predicted_reductions(neighbourhood: Neighbourhood, validated: ValidatedModel) -> Array:
    """What Newton's step would gain along each curved direction."""
    slopes = validated.model.directions @ neighbourhood.gradient
    return slopes * (slopes * inverse(validated.is_curved * validated.model.curvatures)) / 2


def polish(neighbourhood: Neighbourhood, verdict: Verdict) -> Point:
    """The lowest rung if the ladder fell, or else Newton's point, unless the loss is higher there.

    The gradient locates a minimum more precisely than the loss does, so Newton's step adds digits.
    """
    xp, point, descent_step = neighbourhood.xp, neighbourhood.point, verdict.findings.descent_step
    newton = verdict.validated.model.newton_step(
        neighbourhood.gradient, verdict.validated.is_curved
    )
    weights = point.weights + neighbourhood.scale * xp.where(
        descent_step.any(), descent_step, newton
    )
    found = neighbourhood.problem.evaluate_each(weights, point.is_finite)
    is_sound = found.is_finite | (found.value == -np.inf)
    return select(is_sound & (found.value <= point.value + verdict.margin), found, point)


def restart_steps(neighbourhood: Neighbourhood, verdict: Verdict, is_matrix: bool) -> Array:
    """Steps that suit the curvature: a size for each weight, or a step in each row."""
    xp, model = neighbourhood.xp, verdict.validated.model
    decrement = xp.sqrt(
        2 * _predicted_reductions(neighbourhood, verdict.validated).sum() + verdict.margin
    )
    if not is_matrix:
        return 0.1 * xp.minimum(decrement / model.diagonal_root, 0.1) * neighbourhood.scale
    lengths = xp.where(
        model.firmness(neighbourhood) > 0, decrement / xp.sqrt(abs(model.curvatures)), np.inf
    )
    # Along a direction that the loss ignores, the rule would only follow rounding errors.
    lengths = xp.where(verdict.findings.is_unused, 0, lengths)
    return (
        0.1
        * xp.minimum(lengths, unit_distance(model.directions))[:, None]
        * model.directions
        * neighbourhood.scale
    )


def unchecked(weights: Array, is_dense: bool) -> Verdict:
    """A verdict that claims nothing, in the shapes that a traced loop needs from its start."""
    xp, size = namespace(weights), weights.size
    rows = xp.zeros((size if is_dense else DIRECTIONS, size), weights.dtype)
    zeros, no, none = rows[:, 0], xp.asarray(False), xp.zeros(size, bool)
    validated = ValidatedModel(
        Model(rows, zeros, rows[0], zeros, no), no, zeros > 0, zeros, zeros[0] + 1, zeros
    )
    return Verdict(validated, ladder.Findings(rows[0], zeros > 0, none, none, no), no, no)
