"""How a minimum moves with the data and the bounds, by the implicit function theorem.

At a minimum the free weights' gradient is 0, and it stays 0 as the data change. So H·ẇ is minus
the change that the data, and the weights that move with their bounds, make to that gradient.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.numerics import nan_where, one_with_no_slope
from optax_rms._base.vectors import inverse, length
from optax_rms._minimize import conjugate_gradients
from optax_rms._minimize.control import when
from optax_rms._minimize.loss import Loss
from optax_rms._minimize.model import Model
from optax_rms._minimize.neighbourhood import Neighbourhood, reach
from optax_rms._minimize.probes import ACCURACY
from optax_rms._minimize.problem import Box, Problem, Task
from optax_rms._minimize.program import can_run
from optax_rms._minimize.rounds import Outcome


def tangents(
    loss: Loss,
    data: list[Array],
    task: Task,
    outcome: Outcome,
    data_dots: dict[int, Array],
    box_dots: Box | None,
) -> tuple[Array, Array]:
    """The changes in the weights and in the loss. The first mean nothing unless it is regular.

    Args:
      loss: The loss.
      data: Its data.
      task: The fit's task.
      outcome: The fit.
      data_dots: The change in each of the arrays that change, by its place in `data`.
      box_dots: The changes in the bounds, or None if they do not change.
    """
    fixed, still_data, still_task = lax.stop_gradient((outcome, data, task))
    near = Neighbourhood(Problem(loss, still_data, still_task), fixed.checked)
    model, is_exact, is_curved, *_, distances = fixed.tested
    if fixed.inverse_root is not None:
        model = model._replace(directions=_clear_of_unused(model, is_curved))
    # It is the inner point in value, and moves as the answer does, for derivatives of higher order.
    moving, held_dots = fixed.inner + (outcome.weights - fixed.weights), 0 * fixed.weights
    if box_dots is not None:
        is_low = loss.evaluate(still_data, fixed.inner)[1:] > 0
        held_dots = jnp.where(near.is_free, 0, jnp.where(is_low, *box_dots))

    def slopes(data: list[Array], weights: Array) -> list[Array]:
        """In all that changes. They are in reverse mode, which is all that a `custom_vjp` has."""

        def value(changing: list[Array], weights: Array) -> Array:
            new = dict(zip(data_dots, changing, strict=True))
            return loss([new.get(index, array) for index, array in enumerate(data)], weights)

        in_data, in_weights = jax.grad(value, (0, 1))([data[i] for i in data_dots], weights)
        return in_data + [jnp.where(near.is_free, 0, in_weights)] * (box_dots is not None)

    dots = [*data_dots.values(), held_dots]

    def change(data: list[Array], weights: Array, dots: list[Array] = dots) -> Array:
        pairs = zip(slopes(data, weights), dots, strict=False)
        return jnp.asarray(sum((slope * dot).sum().real for slope, dot in pairs), weights.dtype)

    def exactly() -> Array:
        def times(vector: Array) -> Array:
            product = loss.hessian_times(data, moving, near.is_free * near.scale * vector)
            return jnp.where(near.is_free, near.scale * product, 0)

        def solve(times: Callable[[Array], Array], target: Array) -> Array:
            if fixed.inverse_root is not None:
                return -model.newton_step(target, is_curved)
            return _solve_large(times, model.roots, target, loss.eps)

        pushes = jnp.where(near.is_free, near.scale * jax.grad(change, 1)(data, moving), 0)
        return lax.custom_linear_solve(times, -pushes, solve, symmetric=True)

    def from_differences() -> Array:
        if fixed.inverse_root is None:
            return jnp.nan * change(still_data, fixed.inner) * near.scale
        lengths = is_curved * distances
        ends, spans = near.straddling(lengths[:, None] * model.directions, fixed.inner)

        def at_ends(dots: list[Array]) -> Array:
            # Without the checkpoint, reverse mode would keep a copy of the data for each direction.
            at = jax.checkpoint(lambda weights, dots: change(still_data, weights, dots))
            return lax.map(lambda weights: at(weights, dots), ends.reshape(-1, moving.size))

        # This equals at_ends(dots), but JAX 0.8 can transpose only a loop that it knows is linear.
        changes = jax.jvp(at_ends, ([jnp.zeros(x.shape, x.dtype) for x in dots],), (dots,))[1]
        pushes = jnp.subtract(*changes.reshape(2, -1)) * inverse(lengths * spans[:, 0])
        moves = -(pushes * inverse(is_curved * model.curvatures)) @ model.directions
        return moves * one_with_no_slope(outcome.value)

    def can_be_trusted() -> Array:
        """The check has confirmed the Hessian, but not yet the mixed second derivatives."""
        move = (near.random(len(distances)) * is_curved * distances) @ model.directions
        ends, _ = near.straddling(move, fixed.inner)
        found = lax.map(partial(slopes, still_data), ends)
        _, expected = jax.jvp(partial(slopes, still_data), (ends.mean(0),), (ends[0] - ends[1],))
        return is_exact & jnp.stack([jnp.bool_(True), *map(agree, found, expected)]).all()

    def agree(ends: Array, expected: Array) -> Array:
        most = partial(jnp.max, initial=0)
        allowed = ACCURACY * most(abs(expected)) + 8 * loss.eps * most(abs(ends))
        return most(abs(ends[0] - ends[1] - expected)) <= allowed

    if loss.has_hessian and can_run(lambda: (can_be_trusted(), exactly())):
        free_dots = lax.cond(can_be_trusted(), exactly, from_differences)
    else:
        free_dots = from_differences()
    return near.scale * free_dots + held_dots, change(data, moving)


def _clear_of_unused(model: Model, is_curved: Array) -> Array:
    """The model's directions, with no part along those that the loss ignores.

    Any such part would give an equally good minimum, so rounding alone would decide it. Parts are
    measured with each weight in units of its own curvature.
    """
    others = ~is_curved[:, None] * model.directions
    others = inverse(length(others * model.roots))[:, None] * others
    weighted = others * model.roots

    def cleared(directions: Array) -> Array:
        gram = weighted @ weighted.T + jnp.diag(~weighted.any(1))
        parts = jnp.linalg.solve(gram, weighted @ (directions * model.roots).T).T
        return directions - parts @ others

    return when(weighted.any(), cleared, model.directions)


def _solve_large(times: Callable[[Array], Array], roots: Array, target: Array, eps: float) -> Array:
    """H⁻¹·target over the curved directions, or NaN if conjugate gradients do not get there."""
    times, target = conjugate_gradients.preconditioned(times, roots), inverse(roots) * target
    factor = reach(target)
    flat = conjugate_gradients.flat_part(times, factor * target, eps)
    found = conjugate_gradients.solve(times, factor * target - flat.x, 10 * eps, eps)
    return nan_where(~found.is_solved(eps), inverse(roots) * found.x / factor)
