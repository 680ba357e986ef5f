"""The quadratic model where the Hessian is too large to hold: it has only a few directions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, namespace
from optax_rms._minimize.check.model import Model, drift_of
from optax_rms._minimize.check.neighbourhood import Neighbourhood, unit_distance
from optax_rms._minimize.loss.control import for_loop, select, when, while_loop

_MOST_PRODUCTS = 2000  # for each solve
# Newton's direction and one among weak weights, which may be curved. Then three among the weights
# with no curvature and two from searches for flat directions, which must not be.
DIRECTIONS, MAY_BE_CURVED = 7, 2


class Search(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    curvature: Array  # the Rayleigh quotient of the last direction that was tried
    products: Array

    def is_solved(self, eps: float) -> Array:
        return (self.curvature > 10 * eps) & (self.products < _MOST_PRODUCTS)


def _started(x: Array, residual: Array) -> Search:
    xp = namespace(x)
    return Search(x, residual, residual, xp.ones_like(x[0]), xp.int32(0))


def _search(times: Callable[[Array], Array], first: Search, enough: Array, eps: float) -> Search:
    """Conjugate gradients, until the residual's square is `enough` or is lost in rounding.

    Unlike JAX's, it stops at a direction with no curvature.
    """
    xp = namespace(first.x)

    def goes_on(now: Search) -> Array:
        least = xp.maximum(enough, eps**2 * (now.x @ now.x))
        return now.is_solved(eps) & (now.residual @ now.residual > least)

    def step(now: Search) -> Search:
        product, square = times(now.direction), now.residual @ now.residual
        rate = square / (now.direction @ product)
        curvature = square / (now.direction @ now.direction) / rate
        residual = now.residual - rate * product
        direction = residual + (residual @ residual) / square * now.direction
        new = Search(now.x + rate * now.direction, residual, direction, curvature, now.products + 1)
        return select(curvature > 10 * eps, new, now._replace(curvature=curvature))

    return while_loop(goes_on, step, first)


def solve(times: Callable[[Array], Array], target: Array, share: float, eps: float) -> Search:
    """Solves H·x = target, to that share of the target. Its largest entry must be about 1."""
    return _search(times, _started(0 * target, target), share**2 * (target @ target), eps)


def flat_part(times: Callable[[Array], Array], vector: Array, eps: float) -> Search:
    """What is left of a vector once its curved part is gone. Its largest entry must be about 1."""
    # About 1/n of a random vector's square lies along any one eigenvector. A remainder counts as
    # nothing only when it is far below that, so that a single flat direction is still found.
    nothing = 1e-6 / vector.size * (vector @ vector)

    def refine(old: Search, _: Array) -> Search:
        """One pass of conjugate gradients on H·x = 0, from the x that the last pass left.

        Each pass stops early and the next takes a fresh residual, as in iterative refinement. A
        longer pass would only fit the rounding errors of its first residual.
        """

        def search(old: Search) -> Search:
            residual = -times(old.x)
            first = _started(old.x, residual)._replace(products=old.products)
            new = _search(times, first, 1e3 * eps * (residual @ residual), eps)
            return new._replace(x=new.x * (new.x @ new.x > nothing))

        return when(old.x.any() & (old.curvature >= -10 * eps), search, old)

    return for_loop(refine, _started(vector, vector), np.arange(4))


def preconditioned(
    times: Callable[[Array], Array], diagonal_root: Array
) -> Callable[[Array], Array]:
    """The product with a Hessian that is scaled to a diagonal of about 1."""
    preconditioner = inverse(diagonal_root)
    return lambda vector: preconditioner * times(preconditioner * vector)


def by_conjugate_gradients(neighbourhood: Neighbourhood, is_exact: Array, margin: Array) -> Model:
    """Newton's step, then the flat parts of a random vector and of the way from the start."""
    xp, eps, random = (
        neighbourhood.xp,
        neighbourhood.eps,
        neighbourhood.random(13, neighbourhood.scale.size),
    )

    def balance(preconditioner: Array, index: Array) -> Array:
        """A step toward giving each row of the scaled Hessian a length of 1."""
        rows = preconditioner * random[1:].reshape(4, 3, -1)[index]
        sizes = abs(neighbourhood.products(is_exact, rows)).mean(0)
        return xp.sqrt(preconditioner) * inverse(xp.sqrt(sizes))

    preconditioner = for_loop(balance, neighbourhood.is_free.astype(random.dtype), np.arange(4))
    diagonal_root, is_idle = inverse(preconditioner), neighbourhood.is_free & (preconditioner == 0)
    times = preconditioned(
        lambda vector: neighbourhood.products(is_exact, vector[None])[0], diagonal_root
    )

    def row_of(end: Search) -> Array:
        return preconditioner * xp.where(end.curvature < -10 * eps, end.direction, end.x)

    target = preconditioner * neighbourhood.gradient
    newton = solve(times, unit_distance(target) * target, 1e-3 / target.size**0.5, eps)
    # Conjugate gradients cannot see the weights that have no curvature at all. The ladder gets
    # three directions among those: the gradient, a random one, and the way from the start.
    vectors = xp.stack([neighbourhood.gradient, random[0], drift_of(neighbourhood)])
    first = unit_distance(row_of(newton)) * row_of(newton)
    # A weight far down a slope such as exp(−w) has a tiny curvature, which the preconditioner makes
    # look like any other. So the weights that barely change the loss get a direction of their own,
    # conjugate to Newton's, along which the loss must bear the model out.
    weak = (diagonal_root**2 < margin) * preconditioner * random[0]
    weak *= unit_distance(weak)
    product = neighbourhood.products(is_exact, first[None])[0]
    weak -= (weak @ product) * inverse(first @ product) * first
    rows = xp.concatenate([xp.stack([first, weak]), is_idle * vectors, 0 * vectors[1:]])

    def add_flat_part(found: tuple[Array, Array], is_drift: Array) -> tuple[Array, Array]:
        vector = xp.where(is_drift, diagonal_root * vectors[2], random[0] * (diagonal_root > 0))
        end = flat_part(times, unit_distance(vector) * vector, eps)
        rows = xp.concatenate([found[0][:-2], found[0][-1:], row_of(end)[None]])
        return rows, found[1] & (end.products < _MOST_PRODUCTS)

    # The search for flat directions costs as much as Newton's step did. If that step would still
    # gain, the point is no minimum anyway, and the search is skipped.
    rows, is_solved = when(
        (newton.products < _MOST_PRODUCTS)
        & (target @ newton.x / unit_distance(target) / 2 <= margin),
        lambda found: for_loop(
            add_flat_part, (found[0], xp.asarray(True)), np.array([False, True])
        ),
        (rows, xp.asarray(False)),
    )
    rows = unit_distance(rows)[:, None] * rows
    curvatures = (rows * neighbourhood.products(is_exact, rows)).sum(1)
    is_finite = xp.isfinite(curvatures).all() & xp.isfinite(diagonal_root).all()
    return Model(rows, curvatures, diagonal_root, xp.zeros_like(curvatures), is_solved & is_finite)
