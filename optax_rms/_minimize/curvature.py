"""Measures the loss's curvature at a point, over the weights that no bound holds.

A curvature can leave the range of a float where its root does not, so roots are what is kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_rms._base.numerics import nan_where
from optax_rms._base.vectors import inverse, largest, product, times
from optax_rms._minimize.problem import Point, Problem, for_each

_MOST_PRODUCTS = 2000  # for each solve by conjugate gradients


class Survey(NamedTuple):
    """Directions along which the loss's curvature is independent.

    Attributes:
      directions: One in each row. A row that is not needed is 0.
      curvatures: The second derivative along each.
      stiffness: The root of the size of each weight's own second derivative.
      is_complete: Whether no other direction can offer a gain that these do not show.
    """

    directions: Array
    curvatures: Array
    stiffness: Array
    is_complete: Array


def by_eigenvectors(problem: Problem, point: Point) -> Survey:
    """A direction for each free weight, from the whole Hessian."""
    is_free = problem.is_free(point)
    hessian_times = problem.hessian_at(point.weights, is_free)
    size, dtype = is_free.size, point.weights.dtype
    # Equal diagonals would let the eigenvectors mix directions that have nothing to do with each
    # other, and a steep one would then hide a flat one from the probes.
    diagonal = jnp.sqrt(jnp.linspace(1, 2, size, dtype=dtype))

    def refine(directions: Array, floor: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        products, sizes = for_each(hessian_times, directions), largest(directions)
        roots = jnp.sqrt(sizes[:, 0]) * jnp.sqrt(jnp.abs((directions / sizes * products).sum(1)))
        floored = jnp.maximum(roots, floor)
        factors = (diagonal / jnp.where(floored > 0, floored, largest(roots)))[:, None]
        scaled = product(factors * directions, (factors * products).T)
        is_finite, is_used = jnp.isfinite(scaled).all(), directions.any(1)
        scaled = jnp.where(is_finite, scaled, 0)
        # The rows that are not needed get the largest eigenvalue, which keeps them apart and last.
        scaled += jnp.diag(jnp.where(is_used, 0, 1 + 2 * jnp.abs(scaled).sum(1).max()))
        curvatures, vectors = jnp.linalg.eigh(scaled)
        is_used = jnp.arange(size) < is_used.sum()
        directions = jnp.where(is_used[:, None], product(vectors.T, factors * directions), 0)
        return directions, (jnp.where(is_used, curvatures, 0), roots, is_finite)

    # The first pass loses any curvature under eps times the largest. Products along its
    # eigenvectors keep the digits that it lost, so a second pass goes down to about eps².
    axes = jnp.where(is_free, problem.scale(point.weights), 0)
    floors = jnp.array([0, problem.eps**0.5], dtype)
    directions, passes = lax.scan(refine, jnp.diag(axes), floors)
    curvatures, roots, is_finite = passes
    return Survey(directions, curvatures[1], roots[0] * inverse(axes), is_finite.all())


def by_conjugate_gradients(problem: Problem, point: Point) -> Survey:
    """Two directions that stand for all, for a Hessian that is too large to hold.

    One is Newton's step. The other solves for a random vector, which has a part along every
    eigenvector, and so cannot be solved for unless every curvature is positive.
    """
    hessian_times, size = (
        problem.hessian_at(point.weights, problem.is_free(point)),
        point.weights.size,
    )
    noise = jax.random.normal(jax.random.key(0), (13, size), point.weights.dtype)

    def balance(widths: Array, vectors: Array) -> tuple[Array, Array]:
        """A step toward widths that give each row of the scaled Hessian a length of 1."""
        rows = jnp.abs(lax.map(lambda z: hessian_times(widths * z), vectors)).mean(0)
        roots = jnp.sqrt(widths) * jnp.sqrt(rows)
        return widths / jnp.where(roots > 0, roots, 1), roots > 0

    first = problem.scale(point.weights)
    widths, is_curved = lax.scan(balance, first, noise[1:].reshape(4, 3, size))
    is_curved = is_curved[-1]
    widths = jnp.where(is_curved, widths, 0)

    def direction_for(target: Array) -> tuple[Array, Array, Array]:
        way, is_solved = _solve(hessian_times, widths, target / largest(target), problem.eps)
        return way, hessian_times(way), is_solved

    targets = jnp.stack([widths * point.gradient, jnp.where(is_curved, noise[0], 0)])
    ways, products, is_solved = lax.map(direction_for, targets)
    overlap = (ways[1] * products[0]).sum() * inverse((ways[0] * products[0]).sum())
    directions, products = (x.at[1].add(-overlap * x[0]) for x in (ways, products))
    curvatures = (directions * products).sum(1)
    has_bare_slope = (problem.is_free(point) & ~is_curved & (point.gradient != 0)).any()
    return Survey(directions, curvatures, inverse(widths), is_solved.all() & ~has_bare_slope)


def _solve(
    hessian_times: Callable[[Array], Array], widths: Array, target: Array, eps: float
) -> tuple[Array, Array]:
    """Solves widths·H·x = target, and says whether it did.

    If it meets a direction with no positive curvature, it returns that, as JAX's `cg` cannot.
    """
    # A part along any one eigenvector is about 1/√n of a random target, and must not go unnoticed.
    enough = min(1e-6 / target.size, eps**0.75) * jnp.square(target).sum()

    def goes_on(carry: tuple[Array, ...]) -> Array:
        count, is_convex, _, residual, _ = carry
        return is_convex & (jnp.square(residual).sum() > enough) & (count < _MOST_PRODUCTS)

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, x, residual, way = carry
        bent, square = widths * hessian_times(widths * way), jnp.square(residual).sum()
        curvature = (way * bent).sum()
        is_convex = curvature > 10 * eps * jnp.square(way).sum()
        rate = square / jnp.where(is_convex, curvature, jnp.inf)
        x, residual = jnp.where(is_convex, x + rate * way, way), residual - rate * bent
        return (
            count + 1,
            is_convex,
            x,
            residual,
            residual + jnp.square(residual).sum() / square * way,
        )

    first: tuple[Array, ...] = jnp.int32(0), jnp.bool_(True), 0 * target, target, target
    _, is_convex, x, residual, _ = lax.while_loop(goes_on, step, first)
    return widths * x, is_convex & (jnp.square(residual).sum() <= enough)


def from_slopes(survey: Survey, slopes: Array) -> Array:
    """H⁻¹·g, from g's slope along each direction. Those with a curvature of 0 are left out."""
    return times(survey.directions.T, inverse(survey.curvatures) * slopes)


def solve(
    hessian_times: Callable[[Array], Array], survey: Survey, target: Array, eps: float
) -> Array:
    """H⁻¹·target, at the point of the survey."""
    if len(survey.directions) == target.size:
        return from_slopes(survey, times(survey.directions, target))
    widths = inverse(survey.stiffness)
    size = largest(widths * target)
    x, is_solved = _solve(hessian_times, widths, widths * target / size, eps)
    return nan_where(~is_solved, size * x)
