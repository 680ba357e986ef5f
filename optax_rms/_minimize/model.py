"""The quadratic model of the loss at a point, from the whole Hessian."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, length
from optax_rms._minimize.control import fold
from optax_rms._minimize.neighbourhood import Neighbourhood


class Model(NamedTuple):
    """Directions along which the curvature is independent.

    Attributes:
      directions: One in each row. A row that is not needed is 0.
      curvatures: The second derivative along each.
      roots: D, the root of the size of each entry on the Hessian's diagonal.
      drift: How far the fit has come from its start along each direction.
      is_complete: Whether no other direction can offer a reduction that these do not show.
    """

    directions: Array
    curvatures: Array
    roots: Array
    drift: Array
    is_complete: Array

    def firmness(self, near: Neighbourhood) -> Array:
        """The root of each curvature, over what it would be if the weights did not cancel.

        It is 0 where the curvature is negative, or so small that it may be rounding.
        """
        xp = near.xp
        ratios = xp.sqrt(abs(self.curvatures)) / length(self.roots * self.directions)
        return xp.where((self.curvatures > 0) & (ratios > 30 * near.eps), ratios, 0)

    def terms(self, near: Neighbourhood) -> Array:
        """‖D·w‖, the root of what the weights would add to the loss if none of them cancelled."""
        return length(self.roots * near.point.weights / near.scale)

    def newton_step(self, gradients: Array, along: Array) -> Array:
        """The step that cancels each gradient along the chosen directions."""
        return (
            -((gradients @ self.directions.T) * inverse(along * self.curvatures)) @ self.directions
        )


def drift_of(near: Neighbourhood) -> Array:
    return near.is_free * (near.point.weights - near.problem.task.start) / near.scale


def by_eigenvectors(near: Neighbourhood, is_exact: Array) -> Model:
    """A direction for each free weight."""
    xp, size, dtype = near.xp, near.scale.size, near.scale.dtype
    # With equal diagonals, the eigenvectors would mix weights that have nothing in common.
    spread = np.sqrt(np.arange(size, 2 * size, dtype=dtype) / size)

    def refine(old: Model, floor: Array) -> Model:
        products = near.products(is_exact, old.directions)
        roots, is_apart = xp.sqrt(abs((old.directions * products).sum(1))), ~products.any(1)
        floored = xp.maximum(roots, floor)
        factors = spread / xp.where(floored > 0, floored, xp.where(roots.any(), roots.max(), 1))
        rows = factors[:, None] * old.directions
        hessian = rows @ (factors[:, None] * products).T
        is_finite = xp.isfinite(hessian).all()
        hessian = xp.where(is_finite & ~is_apart[:, None], (hessian + hessian.T) / 2, 0) * ~is_apart
        # A row of zeros stays a direction of its own, since it gets an eigenvalue like no other.
        apart = is_apart * spread * (1 + 2 * abs(hessian).sum(1).max())
        curvatures, vectors = xp.linalg.eigh(hessian + xp.diag(apart))
        is_own = xp.arange(size) >= size - is_apart.sum()
        vectors = xp.where(is_own[:, None] | is_apart, xp.round(vectors.T * is_apart), vectors.T)
        return Model(
            vectors @ rows,
            xp.where(is_own, 0, curvatures),
            xp.where(floor > 0, old.roots, roots),
            vectors @ (old.drift / factors),
            old.is_complete & is_finite,
        )

    # The first pass loses any curvature under ε times the largest. Products along its eigenvectors
    # keep the digits that it lost, so a second pass goes down to about ε².
    axes, zeros = xp.diag(near.is_free.astype(dtype)), xp.zeros_like(near.scale)
    first = Model(axes, zeros, zeros, drift_of(near), xp.asarray(True))
    return fold(refine, first, np.array([0, near.eps**0.5], dtype))
