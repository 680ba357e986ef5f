"""`minimize` on real fits and on classic test functions."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from problems import CLASSICS, FITS, unscaled_cancer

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


BEYOND_RPROP = {"rosenbrock-far", "wood", "powell", "powell-badly-scaled", "bukin", "easom-far"}


@pytest.mark.parametrize("name", CLASSICS)
def test_it_arrives_or_says_that_it_did_not(name, each_precision):
    fun, start, least = CLASSICS[name]
    result = minimize(fun, jnp.array(start))
    assert result.converged == (name not in BEYOND_RPROP)
    if result.converged:
        assert result.value == pytest.approx(least, rel=1e-5, abs=1e-9)


def test_it_runs_out_of_steps_on_thirty_unscaled_features(each_precision):
    assert minimize(unscaled_cancer, np.zeros(31)).status == "out of steps"
