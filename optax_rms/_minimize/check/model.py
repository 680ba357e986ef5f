"""The quadratic model of the loss at a point, from the whole Hessian."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import inverse, length
from optax_rms._minimize.check.neighbourhood import Neighbourhood
from optax_rms._minimize.loss.control import for_loop


class Model(NamedTuple):
    """Conjugate directions: the Hessian has no term that couples any two of them.

    Attributes:
      directions: One in each row. A row that is not needed is 0.
      curvatures: The second derivative along each.
      diagonal_root: D, the root of the size of each entry on the Hessian's diagonal.
      drift: How far the fit has come from its start along each direction.
      is_complete: Whether the loss can fall along no direction that these leave out.
    """

    directions: Array
    curvatures: Array
    diagonal_root: Array
    drift: Array
    is_complete: Array

    @property
    def is_dense(self) -> bool:
        """Whether it is from the whole Hessian, and so has a direction for each weight."""
        return self.directions.shape[0] == self.directions.shape[1]

    def firmness(self, neighbourhood: Neighbourhood) -> Array:
        """√(dᵀHd / dᵀD²d) for each direction d: its curvature against that of its weights alone.

        It is about 1 for weights that are not coupled, and small along a narrow valley, where their
        effects cancel. It is 0 where the curvature is negative, or small enough to be rounding.
        """
        xp = neighbourhood.xp
        ratios = xp.sqrt(abs(self.curvatures)) / length(self.diagonal_root * self.directions)
        return xp.where((self.curvatures > 0) & (ratios > 30 * neighbourhood.eps), ratios, 0)

    def terms(self, neighbourhood: Neighbourhood) -> Array:
        """‖D·w‖. In least squares, this is the size of the terms that cancel in the residuals."""
        return length(self.diagonal_root * neighbourhood.point.weights / neighbourhood.scale)

    def newton_step(self, gradients: Array, along: Array) -> Array:
        """The step that cancels each gradient along the chosen directions."""
        return (
            -((gradients @ self.directions.T) * inverse(along * self.curvatures)) @ self.directions
        )


def drift_of(neighbourhood: Neighbourhood) -> Array:
    return (
        neighbourhood.is_free
        * (neighbourhood.point.weights - neighbourhood.problem.start)
        / neighbourhood.scale
    )


def by_eigenvectors(neighbourhood: Neighbourhood, is_exact: Array) -> Model:
    """A direction for each free weight."""
    xp, size, dtype = neighbourhood.xp, neighbourhood.scale.size, neighbourhood.scale.dtype
    # The Hessian is scaled to a diagonal that runs from 1 to 2. If it were all ones, uncoupled
    # weights would share an eigenvalue, and the eigenvectors could be any mixture of them.
    spread = np.sqrt(np.arange(size, 2 * size, dtype=dtype) / size)

    def refine(old: Model, floor: Array) -> Model:
        """Diagonalizes the Hessian in the basis of the old directions."""
        products = neighbourhood.products(is_exact, old.directions)
        diagonal_root, is_apart = xp.sqrt(abs((old.directions * products).sum(1))), ~products.any(1)
        floored = xp.maximum(diagonal_root, floor)
        factors = spread / xp.where(
            floored > 0, floored, xp.where(diagonal_root.any(), diagonal_root.max(), 1)
        )
        rows = factors[:, None] * old.directions
        hessian = rows @ (factors[:, None] * products).T
        is_finite = xp.isfinite(hessian).all()
        hessian = xp.where(is_finite & ~is_apart[:, None], (hessian + hessian.T) / 2, 0) * ~is_apart
        # A direction whose product with the Hessian is exactly 0 must not be mixed with any other.
        # So for now it gets an eigenvalue of its own, above all the true ones.
        apart = is_apart * spread * (1 + 2 * abs(hessian).sum(1).max())
        curvatures, vectors = xp.linalg.eigh(hessian + xp.diag(apart))
        is_own = xp.arange(size) >= size - is_apart.sum()
        vectors = xp.where(is_own[:, None] | is_apart, xp.round(vectors.T * is_apart), vectors.T)
        return Model(
            vectors @ rows,
            xp.where(is_own, 0, curvatures),
            xp.where(floor > 0, old.diagonal_root, diagonal_root),
            vectors @ (old.drift / factors),
            old.is_complete & is_finite,
        )

    # The Hessian's entries are rounded, so its eigenvalues are lost below ε times the largest. The
    # second pass takes new products along the eigenvectors of the first. Those products are small
    # where the curvature is, and so are their errors, which resolves it down to about ε².
    axes, zeros = xp.diag(neighbourhood.is_free.astype(dtype)), xp.zeros_like(neighbourhood.scale)
    first = Model(axes, zeros, zeros, drift_of(neighbourhood), xp.asarray(True))
    return for_loop(refine, first, np.array([0, neighbourhood.eps**0.5], dtype))
