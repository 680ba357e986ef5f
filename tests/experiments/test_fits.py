"""`minimize` on real fits and on classic test functions."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from problems import CLASSICS, FITS, X, Y, absolute_deviations, least_squares, unscaled_cancer

from optax_rms import minimize


@cache
def scipy_minimum(name):
    fun, start, _, bounds = FITS[name]
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(fun))
        options = {"ftol": 1e-15, "gtol": 1e-10}
        return scipy.optimize.minimize(
            lambda w: jax.device_get(both(w)),
            start,
            (),
            "L-BFGS-B",
            True,
            bounds=bounds,
            options=options,
        ).fun


@pytest.mark.parametrize("name", FITS)
def test_it_finds_scipy_s_optimum(name, each_precision):
    fun, start, bounds, _ = FITS[name]
    result = minimize(fun, start, bounds=bounds)
    assert result.converged and result.params.dtype == each_precision
    with jax.enable_x64(True):
        assert fun(np.float64(result.params)) == pytest.approx(scipy_minimum(name), abs=1e-6)


MAY_FAIL = {"bukin", "easom-far"}  # a kinked ridge, and a plateau


@pytest.mark.parametrize("name", CLASSICS)
def test_it_arrives_or_says_that_it_did_not(name, each_precision):
    fun, start, least = CLASSICS[name]
    result = minimize(fun, jnp.array(start))
    assert result.converged or name in MAY_FAIL
    if result.converged:
        expected = pytest.approx(least, rel=1e-5, abs=1e-9)
        with jax.enable_x64(True):
            assert fun(np.float64(result.params)) == expected
        # On a GPU, Goldstein-Price's value in float32 is rounded by more than the tolerance.
        if (name, each_precision, jax.default_backend()) != ("goldstein-price", "float32", "gpu"):
            assert result.value == expected


def test_the_verdict_does_not_depend_on_the_loss_s_scale(each_precision):
    n, scales = len(Y), np.array([1e-12, 1.0, 1e12])
    equations = np.hstack([X, np.eye(n), -np.eye(n)])
    costs = np.r_[np.zeros(10), np.ones(2 * n) / n]
    limits = [(None, None)] * 10 + [(0, None)] * 2 * n
    least = scipy.optimize.linprog(costs, A_eq=equations, b_eq=Y, bounds=limits).fun

    def at_each_scale(fun, start):
        return jax.lax.map(lambda scale: minimize(lambda w: scale * fun(w), start), scales)

    kinked = at_each_scale(absolute_deviations, np.zeros(10))
    assert (kinked.status == "stalled").all() and (kinked.value / scales < least + 1e-3).all()
    assert at_each_scale(least_squares, np.zeros(10)).converged.all()
    assert at_each_scale(lambda w: w @ w, np.ones(3)).converged.all()


def test_thirty_unscaled_features(each_precision):
    result = minimize(unscaled_cancer, np.zeros(31))
    with jax.enable_x64(True):
        both, hessian = jax.value_and_grad(unscaled_cancer), jax.hessian(unscaled_cancer)
        options = {"method": "trust-exact", "jac": True, "hess": jax.jit(hessian), "tol": 1e-9}
        least = scipy.optimize.minimize(jax.jit(both), np.zeros(31), **options).fun
    assert result.converged and result.value == pytest.approx(least, abs=1e-6)
