"""One round of a fit: the rule runs until its steps have stopped mattering."""

import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_rms._base.types import Tree
from optax_rms._base.vectors import flatten, namespace
from optax_rms._minimize.loss.control import is_traced, on_host, while_loop
from optax_rms._minimize.loss.function import Loss
from optax_rms._minimize.loss.problem import Point, Problem
from optax_rms._minimize.search.progress import Progress
from optax_rms._minimize.search.rules import NEVER, SearchRule
from optax_rms._state.api import step_sizes

# A round ends after this many steps with no gain, plus an eighth of all the fit's steps so far.
_IDLE_STEPS = 30
_MOMENT = 0.25  # the seconds for which a plain call stays in compiled code, where Ctrl-C must wait


class Round(NamedTuple):
    """Where a round stands.

    Attributes:
      steps: Those of the whole fit.
      best: The best point of the whole fit.
      last: The latest point that the rule did not retreat from.
      first_step: The value of `steps` when this round began.
      last_gain: Its value when the loss last fell by more than the tolerance.
      quiet_steps: How many steps in a row have been too small to matter.
      ceiling: The loss above which the rule retreats.
      resolution: The least update that counts for a weight that is on its way to 0. Such a weight
        would otherwise never be still, since its rounding errors shrink with it.
    """

    weights: Array
    state: Tree
    steps: Array
    best: Point
    last: Point
    first_step: Array
    last_gain: Array
    quiet_steps: Array
    ceiling: Array
    resolution: Array
    goes_on: Array


def begun(loss: Loss, weights: Array, state: Tree, steps: Array, best: Point) -> Round:
    """A round from `weights`."""
    resolution = 1e-2 * loss.eps * (jnp.abs(weights) + flatten(step_sizes(state), loss.dtype))
    ceiling, yes = jnp.full_like(best.value, jnp.inf), jnp.bool_(True)
    return Round(
        weights, state, steps, best, best, steps, steps, 0 * steps, ceiling, resolution, yes
    )


def restarted(
    problem: Problem, rule: SearchRule, end: Round, weights: Array, sizes: Array
) -> Round:
    """The next round, from as near to `weights` as one step may go."""
    loss, like = problem.loss, problem.loss.program.params
    most = rule.limit("max_step_size", like)
    weights = jnp.clip(weights, end.best.weights - most, end.best.weights + most)
    return begun(loss, weights, rule.state_for(problem, like, weights, sizes), end.steps, end.best)


def descend(problem: Problem, rule: SearchRule, first: Round, progress: Progress | None) -> Round:
    """Runs a round in stretches, between which Python can report, or take Ctrl-C."""
    loss = problem.loss

    def stretch(old: Round) -> Round:
        is_plain, began = not is_traced(old.steps), time.perf_counter()
        count: Any = loss.steps_at_once if is_plain else NEVER
        if progress is not None:
            left = progress.every - on_host(old.steps) % progress.every
            count = namespace(left).minimum(count, left)
        new = problem.run(_stretch, rule, old, np.int32(count) if is_plain else count)
        if is_plain:
            pace = (int(new.steps) - int(old.steps)) / (time.perf_counter() - began)
            loss.steps_at_once = max(1, int(_MOMENT * pace))
        if progress is not None:  # under vmap, a fit that has ended still runs, but must not report
            was_running, steps = on_host((old.goes_on, new.steps))
            progress.report(loss, was_running & (steps % progress.every == 0), steps, new.best)
        return new

    return while_loop(lambda now: now.goes_on, stretch, first)


def _stretch(problem: Problem, rule: SearchRule, first: Round, count: Array) -> Round:
    """Up to `count` more steps of a round."""
    loss, eps = problem.loss, problem.loss.eps

    def step(now: Round) -> Round:
        point, steps = problem.evaluate(now.weights), now.steps + 1
        value, size, age = point.value, jnp.abs(point.value), steps - now.first_step
        # A step can jump right out of a narrow well and onto a plateau, from which no gradient
        # leads back. So the rule retreats from any loss above that at the round's start.
        is_good = point.is_finite & (value <= now.ceiling)
        updates, state = rule.step(problem, loss.program.params, point, now.state, is_good)
        is_better = (point.is_finite | (value == -jnp.inf)) & (value <= now.best.value)
        best = optax.tree.where(is_better | (now.steps == 0), point, now.best)
        is_tiny = jnp.abs(updates) <= 2 * eps * jnp.abs(now.weights) + now.resolution
        # The gradient times the update is about what the step gains. The round goes on until that
        # is well under the tolerance, because a few more steps cost less than a check that fails.
        is_slight = jnp.abs((point.gradient * updates).sum()) <= problem.tolerance * size / 32
        quiet_steps = jnp.where(is_good & (is_tiny.all() | is_slight), now.quiet_steps + 1, 0)
        last_gain = jnp.where(
            value < now.best.value - problem.tolerance * size, steps, now.last_gain
        )
        is_over = (
            (quiet_steps >= rule.patience)
            | (steps - last_gain > _IDLE_STEPS + steps // 8)
            | (age >= jnp.maximum(rule.longest_round, now.first_step))
            | ~jnp.isfinite(updates).all()
        )
        return now._replace(
            weights=now.weights + updates,
            state=state,
            steps=steps,
            best=best,
            last=optax.tree.where(is_good, point, now.last),
            last_gain=last_gain,
            quiet_steps=quiet_steps,
            ceiling=jnp.where(age == 1, value + eps**0.5 * size, now.ceiling),
            goes_on=~is_over & (steps < problem.max_steps) & is_sound(problem, best),
        )

    return lax.while_loop(lambda now: now.goes_on & (now.steps - first.steps < count), step, first)


def is_sound(problem: Problem, point: Point) -> Array:
    return point.is_finite & ~has_run_off(problem, point)


def has_run_off(problem: Problem, point: Point) -> Array:
    """Whether the loss is minus infinity, or a weight is on its way to overflow."""
    xp, largest = namespace(point.weights), float(np.finfo(point.weights.dtype).max)
    is_huge = abs(point.weights) > xp.maximum(largest**0.75, 1e3 * problem.typical)
    is_unbounded = xp.where(point.weights > 0, problem.box.high, -problem.box.low) > largest / 2
    return (point.value == -np.inf) | (is_huge & is_unbounded).any()
