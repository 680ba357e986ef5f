"""How a fit ended: its answer, its status, and what can be said of each weight."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._base.vectors import inverse, length, namespace
from optax_rms._minimize.check.neighbourhood import Neighbourhood
from optax_rms._minimize.check.status import Mark, first_code
from optax_rms._minimize.check.verdict import (
    ValidatedModel,
    Verdict,
)
from optax_rms._minimize.loss.control import on_host, select, when
from optax_rms._minimize.loss.problem import Point, Problem
from optax_rms._minimize.search import descent
from optax_rms._minimize.search.descent import Round


class Outcome(NamedTuple):
    """How a fit ended.

    Attributes:
      weights: The answer.
      code: Of its status.
      marks: For each weight, the sum of the `Mark`s that it has.
      inverse_root: R, where RᵀR is the inverse of the Hessian over the curved directions.
      inner: The answer, but just inside any bounds, where the derivatives are finite.
      checked: The point of the last check, which is one Newton step from that.
      validated: The model there.
      is_regular: Whether that model determines how the answer moves with the data.
    """

    weights: Array
    value: Array
    steps: Array
    code: Array
    marks: Array
    inverse_root: Array | None
    state: Tree
    inner: Array
    checked: Point
    validated: ValidatedModel
    is_regular: Array


def outcome_of(
    problem: Problem, end: Round, best: Point, checked: Point, verdict: Verdict, polished: Point
) -> Outcome:
    """The outcome after the last round, whose check gave `verdict` on the point `checked`."""
    neighbourhood = Neighbourhood(problem, checked)
    xp, findings, steps = neighbourhood.xp, verdict.findings, on_host(end.steps)
    point = select(verdict.has_converged, polished, best)
    weights, value, is_on_course = _onto_bounds(problem, point, verdict.margin)
    has_converged = verdict.has_converged & is_on_course
    is_unbounded = descent.has_run_off(problem, best)
    is_flat, is_at_kink = findings.is_flat.any(), findings.is_at_kink.any()
    is_stuck = verdict.is_still & (is_flat | is_at_kink)
    code = first_code(
        xp,
        {
            "start outside bounds": steps == 0,
            "non-finite start": ~best.is_finite & (steps == 1),
            "converged": has_converged,
            "unbounded": is_unbounded | (value == -np.inf),
            "out of steps": (steps >= problem.max_steps) & ~is_stuck,
            "stalled at a kink": is_at_kink,
            "stalled where flat": is_flat,
            "stalled": xp.asarray(True),
        },
    )

    model, _, is_curved, *_ = verdict.validated
    growth = abs(weights - problem.start) / problem.typical
    is_undetermined = _takes_part(
        neighbourhood, ~is_curved[:, None] * model.directions, model.diagonal_root
    )
    marks = (
        Mark.ON_BOUND * ((weights <= problem.box.low) | (weights >= problem.box.high))
        + Mark.HELD * ~neighbourhood.is_free
        + Mark.FLAT * findings.is_flat
        + Mark.AT_KINK * findings.is_at_kink
        + Mark.RUNNING_OFF * (growth >= 0.1 * growth.max())
        + Mark.UNDETERMINED * is_undetermined
    ).astype(np.int8)
    is_confirmed = has_converged & verdict.validated.is_accurate
    inverse_root = None
    if model.is_dense:
        factors = xp.where(is_confirmed, inverse(xp.sqrt(is_curved * model.curvatures)), np.nan)
        inverse_root = factors[:, None] * model.directions * neighbourhood.scale
    is_regular = is_confirmed & (is_curved | findings.is_unused | ~model.directions.any(1)).all()
    return Outcome(
        weights,
        value,
        steps,
        code,
        marks,
        inverse_root,
        end.state,
        point.weights,
        checked,
        verdict.validated,
        is_regular,
    )


def _takes_part(neighbourhood: Neighbourhood, directions: Array, diagonal_root: Array) -> Array:
    """Whether each weight is a larger part of some direction than rounding could make it."""
    parts = abs(diagonal_root * directions)
    has_share = parts > neighbourhood.eps**0.5 * length(parts)[:, None]
    return (has_share | ((diagonal_root == 0) & (directions != 0))).any(0)


def _onto_bounds(problem: Problem, point: Point, margin: Array) -> tuple[Array, Array, Array]:
    """Moves the weights from just inside their bounds onto the bounds themselves.

    It gives the weights, their loss, and whether that changed as the gradient predicts. If it did
    not, the loss has a pole or a jump on the bound, and the point is no minimum.
    """
    xp = namespace(point.weights)
    weights = xp.where(point.weights == problem.box.low, problem.bounds.low, point.weights)
    weights = xp.where(point.weights == problem.box.high, problem.bounds.high, weights)

    def moved(old: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        whole = problem._replace(box=problem.bounds)
        value = whole.evaluate_each(weights, xp.asarray(True)).value
        predicted = xp.maximum(point.gradient @ (point.weights - weights), 0)
        there, value = select(value <= point.value + margin, (weights, value), old[:2])
        return there, value, xp.isfinite(value) & (value <= point.value - predicted / 2 + margin)

    has_moved = (weights != point.weights).any() & point.is_finite
    return when(has_moved, moved, (point.weights, point.value, xp.asarray(True)))
