"""Derivatives through a fit, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise, slow, versioned

from optax_rms import minimize

each_mode = pytest.mark.parametrize(
    "derivative", [pytest.param(jax.jacfwd, marks=slow), jax.jacrev]
)
A, Y = np.float64(noise(12, 3)), np.float64(noise(12, seed=1))


def ridge(w, y, penalty):
    return jnp.sum((A @ w - y) ** 2) + penalty * w @ w, A[0] @ w


def exact_ridge(y, penalty):
    w = jnp.linalg.solve(A.T @ A + penalty * jnp.eye(3), A.T @ y)
    return w, *ridge(w, y, penalty)


@versioned
@each_mode
def test_in_the_data_and_in_what_the_loss_closes_over(derivative, x64):
    def fitted(y, penalty):
        result = minimize(lambda w, y: ridge(w, y, penalty), np.ones(3), y, has_aux=True)
        return result.params, result.value, result.aux

    actual, expected = (derivative(f, (0, 1))(Y, 0.5) for f in (fitted, exact_ridge))
    assert_close(actual, expected, atol=1e-5)


def test_second_derivatives_under_jit_and_vmap(x64):
    def fitted(a):
        result = minimize(lambda x: jnp.exp(x) - a * x, 1.0)
        return jnp.stack([result.params, result.value])  # log(a), and a − a·log(a)

    a = jnp.array([2.0, 5.0])
    assert_close(jax.jit(jax.vmap(jax.hessian(fitted)))(a), np.transpose([-1 / a**2, -1 / a]))


@each_mode
def test_in_the_bounds(derivative):
    def fitted(low, high):
        def fun(w):
            return (w[0] + 1) ** 2 + (w[1] - 9) ** 2 + (w[2] - 2 * w[0] - 3 * w[1]) ** 2

        result = minimize(fun, [1.0, 1.0, 1.0], bounds=([low, low, None], [high, high, None]))
        return jnp.stack([*result.params, result.value])

    expected = np.array([1, 0, 2, 3]), np.array([0, 1, 3, -14])
    assert_close(derivative(fitted, (0, 1))(0.5, 2.0), expected, rtol=1e-3, atol=1e-3)


@each_mode
def test_they_are_nan_where_the_fit_did_not_converge(derivative):
    def fitted(a, start, steps):
        result = minimize(lambda x: 1 + (x - a) ** 2, start, max_steps=steps)
        return jnp.stack([result.params, result.value])

    slopes = jax.vmap(derivative(fitted, (0, 1)), (None, None, 0))(9.0, 1.0, jnp.array([3, 999]))
    for slope, expected in zip(slopes, ([1, 0], [0, 0]), strict=True):
        assert np.isnan(slope[0]).all()
        assert_close(slope[1], np.array(expected), atol=2e-3)


@slow
def test_an_unused_weight_has_a_derivative_of_zero_and_a_flat_minimum_has_none():
    def slope(fun):
        return jax.jacrev(lambda a: minimize(fun, jnp.zeros(2), a).params)(0.0)

    assert slope(lambda w, a: (w[0] - 2 * a) ** 2).tolist() == pytest.approx([2, 0])
    assert np.isnan(slope(lambda w, a: (w[0] - a) ** 4 + w[1] ** 2)[0])


@each_mode
def test_through_a_callback(derivative, x64):
    @jax.custom_vjp
    def exp(x):
        return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")

    exp.defvjp(lambda x: 2 * (exp(x),), lambda y, bar: (bar * y,))

    def fitted(a):
        result = minimize(lambda x: exp(x) - a * x, 1.0)
        return jnp.stack([result.params, result.value])

    assert_close(derivative(fitted)(2.0), np.array([0.5, -np.log(2)]), rtol=1e-3)


@each_mode
def test_above_the_matrix_size(derivative):
    y = np.cumsum(noise(600))

    def smoothed(penalty):
        def fun(w):
            return jnp.sum((w - y) ** 2) + penalty * jnp.sum(jnp.diff(w) ** 2)

        return minimize(fun, jnp.zeros(600)).params

    differences = np.diff(np.eye(600), axis=0)
    roughness = differences.T @ differences
    inverse = np.linalg.inv(np.eye(600) + 2 * roughness)
    assert_close(derivative(smoothed)(2.0), -inverse @ roughness @ inverse @ y, atol=2e-3)
