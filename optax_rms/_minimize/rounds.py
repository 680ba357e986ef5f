"""A fit, in rounds: the rule runs until it is still, and then its point is checked."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._base.vectors import inverse, length, namespace
from optax_rms._minimize import descent
from optax_rms._minimize.control import on_host, select, when, while_loop
from optax_rms._minimize.descent import Progress, Round
from optax_rms._minimize.neighbourhood import Neighbourhood
from optax_rms._minimize.probes import MOST_NOISE
from optax_rms._minimize.problem import Point, Problem
from optax_rms._minimize.rules import SearchRule
from optax_rms._minimize.status import Mark, first_code
from optax_rms._minimize.verdict import Tested, Verdict, judge, polish, restart_steps, unchecked


class _Fit(NamedTuple):
    round: Round
    best: Point
    checked: Point
    verdict: Verdict
    polished: Point
    goes_on: Array


class Outcome(NamedTuple):
    """How a fit ended.

    Attributes:
      weights: The answer.
      code: Of its status.
      marks: For each weight, the sum of the `Mark`s that it has.
      inverse_root: R, where RᵀR is the inverse of the Hessian over the curved directions.
      inner: The answer, but just inside any bounds, where the derivatives are finite.
      checked: The point of the last check, which is one Newton step from that.
      tested: The model there.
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
    tested: Tested
    is_regular: Array


def fit(
    problem: Problem, rule: SearchRule, first: Round, is_dense: bool, progress: Progress | None
) -> Outcome:
    """Minimizes from the first round on. `is_dense` says whether to take the whole Hessian."""
    loss, _, task = problem
    seen = problem._replace(task=on_host(task))
    xp = namespace(seen.task.start)

    def one_round(old: _Fit) -> _Fit:
        end = descent.descend(problem, rule, old.round, progress)
        steps, best, last = on_host((end.steps, end.best, end.last))
        # Noise can make a loss the best by luck, so the last point, with its smaller gradient, is
        # checked first.
        is_as_good = last.value <= best.value + MOST_NOISE * abs(best.value)
        is_as_good &= best.value < old.best.value - old.verdict.margin
        near = Neighbourhood(seen, select(is_as_good, last, best))
        verdict, polished = when(
            descent.is_sound(seen.task, best),
            lambda _: (verdict := judge(near, is_dense), polish(near, verdict)),
            (old.verdict._replace(is_still=no, has_converged=no), best),
        )
        has_gained = xp.minimum(best.value, polished.value) < old.best.value - verdict.margin
        # A model that is too rough for derivatives gets one more try, from Newton's point.
        goes_on = has_gained & ~(verdict.has_converged & verdict.tested.is_accurate)
        goes_on &= descent.is_sound(seen.task, best) & (steps < seen.task.max_steps)

        def restart(_: Round) -> Round:
            sizes = restart_steps(near, verdict, rule.has_matrix)
            return loss.compiled(descent.restarted)(rule, task, end, polished.weights, sizes)

        new = when(goes_on, restart, end)
        return _Fit(new, best, near.point, verdict, polished, goes_on)

    no, nowhere, is_inside = xp.asarray(False), *on_host((first.best, first.goes_on))
    start = _Fit(first, nowhere, nowhere, unchecked(nowhere.weights, is_dense), nowhere, is_inside)
    return _outcome(seen, while_loop(lambda now: now.goes_on, one_round, start), is_dense)


def _outcome(problem: Problem, end: _Fit, is_dense: bool) -> Outcome:
    near, best, verdict = Neighbourhood(problem, end.checked), end.best, end.verdict
    xp, task, findings, steps = near.xp, problem.task, verdict.findings, on_host(end.round.steps)
    point = select(verdict.has_converged, end.polished, best)
    weights, value, is_on_course = _onto_bounds(problem, point, verdict.margin)
    has_converged = verdict.has_converged & is_on_course
    is_unbounded = descent.has_run_off(task, best)
    is_flat, is_at_kink = findings.is_flat.any(), findings.is_at_kink.any()
    is_stuck = verdict.is_still & (is_flat | is_at_kink)
    code = first_code(
        xp,
        {
            "start outside bounds": steps == 0,
            "non-finite start": ~best.is_finite & (steps == 1),
            "converged": has_converged,
            "unbounded": is_unbounded | (value == -np.inf),
            "out of steps": (steps >= task.max_steps) & ~is_stuck,
            "stalled at a kink": is_at_kink,
            "stalled where flat": is_flat,
            "stalled": xp.asarray(True),
        },
    )

    model, _, is_curved, *_ = verdict.tested
    growth = abs(weights - task.start) / task.typical
    is_undetermined = _takes_part(near, ~is_curved[:, None] * model.directions, model.roots)
    marks = (
        Mark.ON_BOUND * ((weights <= task.box.low) | (weights >= task.box.high))
        + Mark.HELD * ~near.is_free
        + Mark.FLAT * findings.is_flat
        + Mark.AT_KINK * findings.is_at_kink
        + Mark.RUNNING_OFF * (growth >= 0.1 * growth.max())
        + Mark.UNDETERMINED * is_undetermined
    ).astype(np.int8)
    is_confirmed = has_converged & verdict.tested.is_accurate
    inverse_root = None
    if is_dense:
        factors = xp.where(is_confirmed, inverse(xp.sqrt(is_curved * model.curvatures)), np.nan)
        inverse_root = factors[:, None] * model.directions * near.scale
    is_regular = is_confirmed & (is_curved | findings.is_unused | ~model.directions.any(1)).all()
    return Outcome(
        weights,
        value,
        steps,
        code,
        marks,
        inverse_root,
        end.round.state,
        point.weights,
        end.checked,
        verdict.tested,
        is_regular,
    )


def _takes_part(near: Neighbourhood, directions: Array, roots: Array) -> Array:
    """Whether each weight has more of a share in some direction than rounding would give it."""
    parts = abs(roots * directions)
    has_share = parts > near.eps**0.5 * length(parts)[:, None]
    return (has_share | ((roots == 0) & (directions != 0))).any(0)


def _onto_bounds(problem: Problem, point: Point, margin: Array) -> tuple[Array, Array, Array]:
    """The weights on the true bounds, their loss, and whether it fell as the slope said."""
    xp, task = namespace(point.weights), problem.task
    weights = xp.where(point.weights == task.box.low, task.bounds.low, point.weights)
    weights = xp.where(point.weights == task.box.high, task.bounds.high, weights)

    def moved(old: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        whole = problem._replace(task=task._replace(box=task.bounds))
        value = whole.evaluate_each(weights, xp.asarray(True)).value
        predicted = xp.maximum(point.gradient @ (point.weights - weights), 0)
        there, value = select(value <= point.value + margin, (weights, value), old[:2])
        return there, value, xp.isfinite(value) & (value <= point.value - predicted / 2 + margin)

    has_moved = (weights != point.weights).any() & point.is_finite
    return when(has_moved, moved, (point.weights, point.value, xp.asarray(True)))
