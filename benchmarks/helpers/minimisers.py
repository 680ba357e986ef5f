"""Other minimisers, each at its default tolerance and at a tight one.

Each takes the residuals as a function of the parameters, and a start. It returns the parameters,
whether it says that it converged, and how many gradients or Jacobians it took.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optax_rms
from examples.helpers.peers import optax_lbfgs, optimistix_bfgs

MOST_STEPS = 10_000


def sum_of_squares(residuals):
    return lambda w: jnp.sum(residuals(w) ** 2)


def ours(residuals, start, **options):
    result = optax_rms.minimize(sum_of_squares(residuals), start, **options)
    return result.params, result.converged, result.steps


def scipy_minimize(method, options, residuals, start):
    both = jax.jit(jax.value_and_grad(sum_of_squares(residuals)))
    result = scipy.optimize.minimize(
        lambda w: tuple(map(np.float64, both(w.astype(start.dtype)))),
        np.float64(start),
        method=method,
        jac=True,
        options=options | {"maxiter": MOST_STEPS},
    )
    return result.x, result.success, result.nfev


def least_squares(options, residuals, start):
    fun, jac = (
        lambda w, f=f: np.float64(f(w.astype(start.dtype)))
        for f in (jax.jit(residuals), jax.jit(jax.jacfwd(residuals)))
    )
    result = scipy.optimize.least_squares(
        fun, np.float64(start), jac, max_nfev=MOST_STEPS, **options
    )
    return result.x, result.success, result.nfev


def of_residuals(minimiser, *settings):
    return lambda residuals, start: minimiser(sum_of_squares(residuals), start, *settings)


_TIGHT = {"ftol": 1e-15, "gtol": 1e-12}
# The two in JAX have no default tolerance. Their usual ones here are a gradient as small as SciPy
# asks for, and a relative change of a hundred-thousandth.
MINIMISERS = {
    "`minimize`": ours,
    '`minimize`, `variant="irprop+"`': partial(ours, variant="irprop+"),
    "SciPy's `least_squares`": partial(least_squares, {}),
    "SciPy's `least_squares`, tight": partial(least_squares, _TIGHT | {"xtol": 1e-15}),
    "SciPy's BFGS": partial(scipy_minimize, "BFGS", {}),
    "SciPy's BFGS, tight": partial(scipy_minimize, "BFGS", {"gtol": 1e-12}),
    "SciPy's L-BFGS-B": partial(scipy_minimize, "L-BFGS-B", {}),
    "SciPy's L-BFGS-B, tight": partial(scipy_minimize, "L-BFGS-B", _TIGHT),
    "`optax.lbfgs`": of_residuals(optax_lbfgs, 1e-5),
    "`optax.lbfgs`, tight": of_residuals(optax_lbfgs, 1e-10),
    "Optimistix's BFGS": of_residuals(optimistix_bfgs, 1e-5, 1e-8),
    "Optimistix's BFGS, tight": of_residuals(optimistix_bfgs, 1e-12, 1e-14),
}
