"""Judges whether a point is a minimum, polishes it, and chooses where to go on from.

It takes one measured noise, one quadratic model that the loss itself must bear out, and one ladder
for whatever the model cannot vouch for. No test changes if the loss or a weight is rescaled.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, namespace
from optax_rms._minimize import ladder, probes
from optax_rms._minimize.conjugate_gradients import DIRECTIONS, by_conjugate_gradients
from optax_rms._minimize.control import select, when
from optax_rms._minimize.model import Model, by_eigenvectors
from optax_rms._minimize.neighbourhood import Neighbourhood, reach
from optax_rms._minimize.problem import Point

TOLERANCE = 2.0**-39  # by default, or 8 roundings of the loss where that is more


class Tested(NamedTuple):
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

    tested: Tested
    findings: ladder.Findings
    is_still: Array
    has_converged: Array

    @property
    def margin(self) -> Array:
        return self.tested.margins.max()


def judge(near: Neighbourhood, is_dense: bool) -> Verdict:
    """The verdict on a point. `is_dense` says whether to take the whole Hessian."""
    xp, size, tolerance = near.xp, abs(near.point.value), near.problem.task.tolerance
    # A loose tolerance must not send the probes so far that the loss is no longer quadratic.
    finest = xp.minimum(tolerance, max(TOLERANCE, 8 * near.eps))
    margin = probes.measure_noise(near, near.point, 8) + finest * size
    slack = (tolerance - finest) * size
    tested = _tested_model(near, is_dense, margin, slack)
    model, _, is_curved, margins, *_ = tested

    findings = when(
        (model.directions.any(1) & ~is_curved).any() & near.point.is_finite,
        lambda _: ladder.climb(near, model, is_curved, margins.max()),
        unchecked(near.scale, is_dense).findings,
    )
    is_near = (_predicted_reductions(near, tested) / (margins + slack)).sum() <= 1
    is_still = near.point.is_finite & is_near & ~findings.way_on.any()
    # Of a few directions that stand for all, a curved one besides Newton's may hide flat ones.
    is_complete = model.is_complete & (is_dense | ~is_curved[1:].any())
    has_doubts = findings.is_flat.any() | findings.is_at_kink.any() | findings.is_misled
    return Verdict(tested, findings, is_still, is_still & is_complete & ~has_doubts)


def _tested_model(near: Neighbourhood, is_dense: bool, margin: Array, slack: Array) -> Tested:
    """The model from JAX's Hessian, unless only the one from differences fits the gradients."""
    xp = near.xp

    def test(is_exact: Any) -> Tested:
        if is_dense:
            model = by_eigenvectors(near, is_exact)
        else:
            model = by_conjugate_gradients(near, is_exact, probes.RISE**2 * margin + slack)
        is_curved, margins = probes.find_curved(near, model, margin)
        error, distances = probes.compare_gradients(near, model, is_curved, margins.max())
        return Tested(model, xp.asarray(is_exact), is_curved, margins, error, distances)

    if not near.problem.loss.has_hessian:
        return test(xp.asarray(False))

    def again(exact: Tested) -> Tested:
        other = test(xp.asarray(False))
        return select(other.is_accurate, other, exact)

    exact = test(np.True_)
    # Differences are the coarser, so they can mend a wrong Hessian but not a rough one.
    return when((exact.error > 0.25) & (is_dense | exact.model.is_complete), again, exact)


def _predicted_reductions(near: Neighbourhood, tested: Tested) -> Array:
    """What Newton's step would gain along each curved direction."""
    slopes = tested.model.directions @ near.gradient
    return slopes * (slopes * inverse(tested.is_curved * tested.model.curvatures)) / 2


def polish(near: Neighbourhood, verdict: Verdict) -> Point:
    """The lowest rung if the ladder fell, or else Newton's point, unless the loss is higher there.

    Newton's step adds digits to the weights that the loss is too coarse to ask for.
    """
    xp, point, way_on = near.xp, near.point, verdict.findings.way_on
    newton = verdict.tested.model.newton_step(near.gradient, verdict.tested.is_curved)
    weights = point.weights + near.scale * xp.where(way_on.any(), way_on, newton)
    found = near.problem.evaluate_each(weights, point.is_finite)
    is_sound = found.is_finite | (found.value == -np.inf)
    return select(is_sound & (found.value <= point.value + verdict.margin), found, point)


def restart_steps(near: Neighbourhood, verdict: Verdict, is_matrix: bool) -> Array:
    """Steps that suit the curvature: a size for each weight, or a step in each row."""
    xp, model = near.xp, verdict.tested.model
    decrement = xp.sqrt(2 * _predicted_reductions(near, verdict.tested).sum() + verdict.margin)
    if not is_matrix:
        return 0.1 * xp.minimum(decrement / model.roots, 0.1) * near.scale
    lengths = xp.where(model.firmness(near) > 0, decrement / xp.sqrt(abs(model.curvatures)), np.inf)
    # Along a direction that the loss ignores, the rule would only follow rounding errors.
    lengths = xp.where(verdict.findings.is_unused, 0, lengths)
    return (
        0.1 * xp.minimum(lengths, reach(model.directions))[:, None] * model.directions * near.scale
    )


def unchecked(weights: Array, is_dense: bool) -> Verdict:
    """What stands for a verdict until there is one."""
    xp, size = namespace(weights), weights.size
    rows = xp.zeros((size if is_dense else DIRECTIONS, size), weights.dtype)
    zeros, no, none = rows[:, 0], xp.asarray(False), xp.zeros(size, bool)
    tested = Tested(
        Model(rows, zeros, rows[0], zeros, no), no, zeros > 0, zeros, zeros[0] + 1, zeros
    )
    return Verdict(tested, ladder.Findings(rows[0], zeros > 0, none, none, no), no, no)
