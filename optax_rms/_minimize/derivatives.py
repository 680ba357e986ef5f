"""How a minimum moves with the data and the bounds, by the implicit function theorem.

At a minimum the free weights' gradient is 0, and it stays 0 as the data change. So H·ẇ is minus
the change that the data, and the weights that move with their bounds, make to that gradient.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from optax_rms._base.numerics import nan_where, one_with_no_slope
from optax_rms._base.types import Tree
from optax_rms._base.vectors import inverse, length
from optax_rms._minimize.check import conjugate_gradients
from optax_rms._minimize.check.model import Model
from optax_rms._minimize.check.neighbourhood import Neighbourhood, unit_distance
from optax_rms._minimize.check.probes import ACCURACY
from optax_rms._minimize.check.status import Status
from optax_rms._minimize.loss.control import is_traced, when
from optax_rms._minimize.loss.function import Loss
from optax_rms._minimize.loss.problem import Box, Problem
from optax_rms._minimize.loss.program import can_run
from optax_rms._minimize.search.descent import Round
from optax_rms._minimize.search.outcome import Outcome
from optax_rms._minimize.search.progress import Progress
from optax_rms._minimize.search.rounds import search
from optax_rms._minimize.search.rules import SearchRule


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable_search(
    loss: Loss, progress: Progress | None, arrays: Tree, rule: SearchRule, first: Round
) -> Outcome:
    """`search`, with the derivative of the minimum in place of that of the steps that found it."""
    problem = arrays._replace(loss=loss)
    if is_traced((arrays, rule, first)):
        return problem.run(search, progress, rule, first)
    return jax.tree.map(jnp.asarray, search(problem, progress, rule, first))


@partial(differentiable_search.defjvp, symbolic_zeros=True)
def _search_jvp(
    loss: Loss, progress: Progress | None, primals: Tree, dots: Tree
) -> tuple[Outcome, Tree]:
    problem, dot = primals[0]._replace(loss=loss), dots[0]
    data_dots = {i: x for i, x in enumerate(dot.data) if not isinstance(x, SymbolicZero)}
    box_dots = None
    if _nonzero(dot.bounds):
        zeros = jnp.zeros_like(problem.start)
        box_dots = Box(*(zeros if isinstance(x, SymbolicZero) else x for x in dot.bounds))
    # Under jit, JAX calls this after `minimize` has returned, so the precision must be set again.
    with jax.default_matmul_precision(loss.program.precision):
        outcome = differentiable_search(loss, progress, *primals)
        weights_dot, value_dot = problem.run(_tangents, outcome, data_dots, box_dots)
    # A minimum does not depend on the start or the options. Any other end does, so its derivatives
    # in them must be NaN too. Adding 0 times their changes gives that NaN a way to reach them.
    nothing = sum((0 * x).sum().real.astype(loss.dtype) for x in _nonzero(dots))
    one = jnp.ones((), loss.dtype)
    return outcome, jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), outcome)._replace(
        weights=(weights_dot + nothing) * nan_where(~outcome.is_regular, one),
        value=(value_dot + nothing) * nan_where(Status(outcome.code) != "converged", one),
    )


def _nonzero(dots: Tree) -> list[Array]:
    return [dot for dot in jax.tree.leaves(dots) if not isinstance(dot, SymbolicZero)]


def _tangents(
    problem: Problem, outcome: Outcome, data_dots: dict[int, Array], box_dots: Box | None
) -> tuple[Array, Array]:
    """The changes in the weights and in the loss. The weights' hold only if the outcome is regular.

    Args:
      problem: What was fitted.
      outcome: How the fit ended.
      data_dots: The change in each of the arrays that change, by its place in the data.
      box_dots: The changes in the bounds, or None if they do not change.
    """
    loss, data = problem.loss, problem.data
    fixed, still = lax.stop_gradient((outcome, problem.arrays))
    neighbourhood, still_data = Neighbourhood(still._replace(loss=loss), fixed.checked), still.data
    model, is_exact, is_curved, *_, distances = fixed.validated
    if model.is_dense:
        model = model._replace(directions=_clear_of_unused(model, is_curved))
    # `moving` equals the inner point, where the gradient is finite, but has the derivative of the
    # answer. Everything below is evaluated there, so it can be differentiated once more.
    moving, held_dots = fixed.inner + (outcome.weights - fixed.weights), 0 * fixed.weights
    if box_dots is not None:
        is_low = loss.evaluate(still_data, fixed.inner)[1:] > 0
        held_dots = jnp.where(neighbourhood.is_free, 0, jnp.where(is_low, *box_dots))

    def slopes(data: list[Array], weights: Array) -> list[Array]:
        """The loss's gradient in each array that changes, and in the weights that bounds hold.

        It is taken in reverse mode, because a `custom_vjp` has no other.
        """

        def value(changing: list[Array], weights: Array) -> Array:
            new = dict(zip(data_dots, changing, strict=True))
            return loss([new.get(index, array) for index, array in enumerate(data)], weights)

        in_data, in_weights = jax.grad(value, (0, 1))([data[i] for i in data_dots], weights)
        return in_data + [jnp.where(neighbourhood.is_free, 0, in_weights)] * (box_dots is not None)

    dots = [*data_dots.values(), held_dots]

    def change(data: list[Array], weights: Array, dots: list[Array] = dots) -> Array:
        """The change in the loss, while the free weights stay where they are."""
        pairs = zip(slopes(data, weights), dots, strict=False)
        return jnp.asarray(sum((slope * dot).sum().real for slope, dot in pairs), weights.dtype)

    def exactly() -> Array:
        def times(vector: Array) -> Array:
            product = loss.hessian_times(
                data, moving, neighbourhood.is_free * neighbourhood.scale * vector
            )
            return jnp.where(neighbourhood.is_free, neighbourhood.scale * product, 0)

        def solve(times: Callable[[Array], Array], target: Array) -> Array:
            if model.is_dense:
                return -model.newton_step(target, is_curved)
            return _solve_large(times, model.diagonal_root, target, loss.eps)

        pushes = jnp.where(
            neighbourhood.is_free, neighbourhood.scale * jax.grad(change, 1)(data, moving), 0
        )
        return lax.custom_linear_solve(times, -pushes, solve, symmetric=True)

    def from_differences() -> Array:
        if not model.is_dense:
            return jnp.nan * change(still_data, fixed.inner) * neighbourhood.scale
        lengths = is_curved * distances
        ends, spans = neighbourhood.straddling(lengths[:, None] * model.directions, fixed.inner)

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
        """Whether JAX's second derivatives in both the weights and the data match a difference.

        The check has compared only those in the weights alone.
        """
        move = (neighbourhood.random(len(distances)) * is_curved * distances) @ model.directions
        ends, _ = neighbourhood.straddling(move, fixed.inner)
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
    return neighbourhood.scale * free_dots + held_dots, change(data, moving)


def _clear_of_unused(model: Model, is_curved: Array) -> Array:
    """The model's directions, with no part along those that the loss ignores.

    Moving along an ignored direction gives an equally good minimum, so rounding alone would decide
    how far the answer moves that way. It is projected out, in the inner product that weighs each
    weight by the Hessian's diagonal, so that the weights' units do not matter.
    """
    others = ~is_curved[:, None] * model.directions
    others = inverse(length(others * model.diagonal_root))[:, None] * others
    weighted = others * model.diagonal_root

    def cleared(directions: Array) -> Array:
        gram = weighted @ weighted.T + jnp.diag(~weighted.any(1))
        parts = jnp.linalg.solve(gram, weighted @ (directions * model.diagonal_root).T).T
        return directions - parts @ others

    return when(weighted.any(), cleared, model.directions)


def _solve_large(
    times: Callable[[Array], Array], diagonal_root: Array, target: Array, eps: float
) -> Array:
    """H⁻¹·target over the curved directions, or NaN if conjugate gradients do not get there."""
    times, target = (
        conjugate_gradients.preconditioned(times, diagonal_root),
        inverse(diagonal_root) * target,
    )
    factor = unit_distance(target)
    flat = conjugate_gradients.flat_part(times, factor * target, eps)
    found = conjugate_gradients.solve(times, factor * target - flat.x, 10 * eps, eps)
    return nan_where(~found.is_solved(eps), inverse(diagonal_root) * found.x / factor)
