"""How a minimum moves with the data and the bounds, by the implicit function theorem.

At a minimum the free weights' gradient is 0, and it stays 0 as the data change. So H·ẇ is minus
the change that the data, and the weights that move with their bounds, make to that gradient.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.types import Tree
from optax_rms._minimize import curvature
from optax_rms._minimize.loop import Outcome
from optax_rms._minimize.problem import Problem, for_each


def tangents(
    problem: Problem,
    loss: Callable[[Array, list[Array]], Array],
    outcome: Outcome,
    data: list[Array],
    data_dots: list[Array],
    box_dots: Tree,
) -> tuple[Array, Array]:
    """The changes in the weights and in the loss.

    Args:
      problem: The problem, with its true bounds.
      loss: The loss as a function of the weights and of `data`.
      outcome: The fit.
      data: The arrays that change.
      data_dots: Their changes.
      box_dots: The changes in the bounds, or None if they do not change.
    """
    inner, point = problem.just_inside(), lax.stop_gradient(outcome.inner)
    is_free, survey = inner.is_free(point), lax.stop_gradient(outcome.survey)
    # It is the inner point in value, and moves as the answer does, for derivatives of higher order.
    moving = point.weights + (outcome.weights - lax.stop_gradient(outcome.weights))
    at, held_dots = inner.for_derivatives(moving), jnp.zeros_like(point.weights)
    if box_dots is not None:
        is_low = jax.grad(loss)(at, data) > 0
        held_dots = jnp.where(is_free, 0, jnp.where(is_low, box_dots[0], box_dots[1]))

    def change(weights: Array) -> Array:
        """In reverse mode, which is all that a `custom_vjp` has."""
        weights_bar, data_bars = jax.grad(loss, (0, 1))(weights, data)
        total = sum((bar * dot).sum().real for bar, dot in zip(data_bars, data_dots, strict=True))
        if box_dots is not None:
            total += (jnp.where(is_free, 0, weights_bar) * held_dots).sum()
        return jnp.asarray(total, weights.dtype)

    if problem.has_hessian:
        pushes = jax.grad(change)(at)
        free_dots = lax.custom_linear_solve(
            inner.hessian_at(moving, is_free),
            jnp.where(is_free, -pushes, 0),
            lambda times, target: curvature.solve(times, survey, target, problem.eps),
            symmetric=True,
        )
    else:
        slopes = for_each(lambda way: inner.slope_along(change, at, way), survey.directions)
        free_dots = -curvature.from_slopes(survey, slopes)
    return free_dots + held_dots, change(at)
