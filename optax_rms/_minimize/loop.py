"""A fit, in rounds: the rule runs until it is still, and then its point is checked."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_rms._base.types import Tree
from optax_rms._base.vectors import total
from optax_rms._minimize.curvature import Survey
from optax_rms._minimize.problem import Point, Problem
from optax_rms._minimize.result import Status
from optax_rms._minimize.rules import Stepper
from optax_rms._minimize.verdict import Verdict, is_at_kink, judge
from optax_rms._state.api import step_sizes

_IDLE_STEPS = 30  # with no gain, and one more for each eight that it has taken, end a round
_IDLE_ROUNDS = 3  # with no gain end the fit
_MOST_ROUNDS = 50  # since a check costs evaluations that are not counted as steps

# It gets whether the fit is running, the number of steps and the best point.
Report: TypeAlias = Callable[[Array, Array, Point], None]


class _Round(NamedTuple):
    weights: Array
    state: Tree
    steps: Array  # of the whole fit
    best: Point  # of the whole fit
    last: Point  # the latest that the rule did not retreat from
    ceiling: Array  # the loss above which it retreats
    quiet_steps: Array
    last_gain: Array  # the step at which the loss last fell


class _Fit(NamedTuple):
    round: _Round
    survey: Survey
    verdict: Verdict
    rounds: Array
    idle_rounds: Array
    has_converged: Array


class Outcome(NamedTuple):
    """How a fit ended.

    Attributes:
      weights: The answer.
      inner: The same, but just inside any bounds, where the derivatives are finite.
      survey: The curvature there, with 0 along any direction that the loss does not depend on.
      is_regular: Whether that curvature determines how the answer moves with the data.
    """

    weights: Array
    value: Array
    steps: Array
    status: Status
    state: Tree
    inner: Point
    survey: Survey
    is_regular: Array


def fit(
    whole: Problem,
    stepper: Stepper,
    first_steps: Array,
    survey_at: Callable[[Problem, Point], Survey],
    max_steps: Array,
    report: Report | None,
) -> Outcome:
    """Minimizes `whole`. The stepper keeps within the bounds of `whole.just_inside()`."""
    problem = whole.just_inside()
    is_inside = jnp.all(whole.clip(whole.start) == whole.start) | jnp.isnan(whole.start).any()

    def can_go_on(now: _Round) -> Array:
        is_sound = now.best.is_finite & ~_has_run_off(whole, now.best)
        return is_inside & (now.steps < max_steps) & (is_sound | (now.steps == 0))

    def goes_on(now: _Fit) -> Array:
        has_given_up = (now.idle_rounds >= _IDLE_ROUNDS) | (now.rounds >= _MOST_ROUNDS)
        return can_go_on(now.round) & ~now.has_converged & ~has_given_up

    def check(now: _Round) -> tuple[Survey, Verdict]:
        # Rounding can make a loss the best by luck. The last point has the smaller gradient.
        is_as_good = now.last.value <= now.best.value + problem.eps**0.5 * jnp.abs(now.best.value)
        point = optax.tree.where(is_as_good, now.last, now.best)
        survey = survey_at(problem, point)
        return survey, judge(problem, point, survey)

    def one_round(old: _Fit) -> _Fit:
        is_running = goes_on(old)  # under vmap, a fit that has ended is run again and ignored
        end = _run(problem, stepper, old.round, lambda now: is_running & can_go_on(now), report)
        survey, verdict = check(end)
        has_gained = end.best.value < old.round.best.value - verdict.margin
        # A pass that is in doubt stands only if a further round finds nothing better.
        is_confirmed = verdict.passes & ~has_gained & (end.steps < max_steps)
        idle_rounds = jnp.where(has_gained, 0, old.idle_rounds + 1)
        start = jnp.clip(
            verdict.start, end.best.weights - stepper.most, end.best.weights + stepper.most
        )
        state = stepper.state_for(problem, start, verdict.steps)
        new = _Fit(
            end, survey, verdict, old.rounds + 1, idle_rounds, verdict.is_firm | is_confirmed
        )
        restarted = _first(start, state, end.steps, end.best)
        return new._replace(round=optax.tree.where(goes_on(new), restarted, end))

    start, zero = problem.clip(whole.start), jnp.int32(0)
    nowhere = Point(whole.start, jnp.full((), jnp.inf, start.dtype), jnp.zeros_like(start))
    first = _first(start, stepper.state_for(problem, start, first_steps), zero, nowhere)
    unchecked: tuple[Survey, Verdict] = optax.tree.zeros_like(jax.eval_shape(check, first))
    end = lax.while_loop(goes_on, one_round, _Fit(first, *unchecked, zero, zero, jnp.bool_(False)))

    best, steps = end.round.best, end.round.steps
    point = optax.tree.where(end.has_converged, end.verdict.answer, best)
    weights, value, is_on_course = _onto_bounds(whole, problem, point, end.verdict.margin)
    has_converged = end.has_converged & is_on_course
    status = Status.first_of(
        {
            "start outside bounds": ~is_inside,
            "non-finite start": ~best.is_finite & (steps == 1),
            "converged": has_converged,
            "unbounded": _has_run_off(whole, best),
            "out of steps": (steps >= max_steps) | (end.rounds >= _MOST_ROUNDS),
            "stalled at a kink": is_at_kink(problem, best, end.verdict.margin, ~has_converged),
            "stalled": jnp.bool_(True),
        }
    )
    curvatures = jnp.where(end.verdict.is_flat, 0, end.survey.curvatures)
    survey = end.survey._replace(curvatures=curvatures)
    is_regular = has_converged & end.verdict.is_regular
    return Outcome(weights, value, steps, status, end.round.state, point, survey, is_regular)


def _first(weights: Array, state: Tree, steps: Array, best: Point) -> _Round:
    return _Round(
        weights, state, steps, best, best, jnp.full_like(best.value, jnp.inf), 0 * steps, steps
    )


def _run(
    problem: Problem,
    stepper: Stepper,
    first: _Round,
    can_go_on: Callable[[_Round], Array],
    report: Report | None,
) -> _Round:
    """Runs the rule until its steps have stopped mattering."""
    resolution = problem.eps * (jnp.abs(first.weights) + step_sizes(first.state))

    def goes_on(now: _Round) -> Array:
        is_idle = now.steps - now.last_gain > _IDLE_STEPS + (now.steps - first.steps) // 8
        is_overdue = now.steps - first.steps >= jnp.maximum(stepper.longest_round, first.steps)
        return can_go_on(now) & (now.quiet_steps < stepper.patience) & ~is_idle & ~is_overdue

    def step(now: _Round) -> _Round:
        point = problem.evaluate(now.weights)
        value, size = point.value, jnp.abs(point.value)
        # A first step can leave a narrow well altogether, so no round may rise above its start.
        is_good = point.is_finite & (value <= now.ceiling)
        ceiling = jnp.where(now.steps == first.steps, value + problem.eps**0.5 * size, now.ceiling)
        updates, state = stepper.step(point, now.state, is_good)
        is_better = (point.is_finite | (value == -jnp.inf)) & (value <= now.best.value)
        best = optax.tree.where(is_better | (now.steps == 0), point, now.best)
        is_tiny = jnp.abs(updates) <= 2 * problem.eps * jnp.abs(now.weights) + 1e-2 * resolution
        promise = jnp.abs(total(point.gradient * updates))
        is_quiet = is_good & (is_tiny.all() | (promise <= problem.tolerance * size))
        is_lost = ~jnp.isfinite(updates).all()
        has_gained = value < now.best.value - problem.tolerance * size
        if report is not None:
            report(goes_on(now), now.steps + 1, best)
        return _Round(
            now.weights + updates,
            state,
            now.steps + 1,
            best,
            optax.tree.where(is_good, point, now.last),
            ceiling,
            jnp.where(is_lost, stepper.patience, jnp.where(is_quiet, now.quiet_steps + 1, 0)),
            jnp.where(has_gained, now.steps, now.last_gain),
        )

    return lax.while_loop(goes_on, step, first)


def _has_run_off(problem: Problem, point: Point) -> Array:
    """Whether the loss is minus infinity, or a weight is on its way to overflow."""
    largest = float(jnp.finfo(point.weights.dtype).max)
    is_huge = jnp.abs(point.weights) > jnp.maximum(largest**0.75, 1e3 * jnp.abs(problem.start))
    if problem.box is not None:
        is_huge &= jnp.where(point.weights > 0, problem.box[1], -problem.box[0]) > largest / 2
    return (point.value == -jnp.inf) | is_huge.any()


def _onto_bounds(
    whole: Problem, inner: Problem, point: Point, margin: Array
) -> tuple[Array, Array, Array]:
    """The weights on the true bounds, their loss, and whether it fell as the slope promised."""
    if whole.box is None or inner.box is None:
        return point.weights, point.value, jnp.bool_(True)
    weights = jnp.where(point.weights == inner.box[0], whole.box[0], point.weights)
    weights = jnp.where(point.weights == inner.box[1], whole.box[1], weights)
    value = whole.loss(weights)
    promise = jnp.maximum((point.gradient * (point.weights - weights)).sum(), 0)
    is_no_worse = jnp.isfinite(value) & (value <= point.value + margin)
    weights, value = optax.tree.where(is_no_worse, (weights, value), point[:2])
    return weights, value, value <= point.value - promise / 2 + margin
