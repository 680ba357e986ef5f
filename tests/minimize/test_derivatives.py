"""Derivatives through a fit, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, noise, quick, slow, versioned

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
@slow
def test_in_the_data_and_in_what_the_loss_closes_over(derivative, x64):
    def fitted(y, penalty):
        result = minimize(lambda w, y: ridge(w, y, penalty), np.ones(3), y, has_aux=True)
        return result.params, result.value, result.aux

    actual, expected = (derivative(f, (0, 1))(Y, 0.5) for f in (fitted, exact_ridge))
    assert_close(actual, expected, atol=1e-5)


@slow
def test_second_derivatives_under_jit_and_vmap(x64):
    def fitted(a):
        result = minimize(lambda x: jnp.exp(x) - a * x, 1.0)
        return jnp.stack([result.params, result.value])  # log(a), and a − a·log(a)

    a = jnp.array([2.0, 5.0])
    assert_close(jax.jit(jax.vmap(jax.hessian(fitted)))(a), np.transpose([-1 / a**2, -1 / a]))


@each_mode
@slow
def test_in_the_bounds(derivative):
    def fitted(low, high):
        def fun(w):
            return (w[0] + 1) ** 2 + (w[1] - 9) ** 2 + (w[2] - 2 * w[0] - 3 * w[1]) ** 2

        result = minimize(fun, [1.0, 1.0, 1.0], bounds=([low, low, None], [high, high, None]))
        return jnp.stack([*result.params, result.value])

    expected = np.array([1, 0, 2, 3]), np.array([0, 1, 3, -14])
    assert_close(derivative(fitted, (0, 1))(0.5, 2.0), expected, rtol=1e-3, atol=1e-3)


@each_mode
@slow
def test_they_are_nan_where_the_fit_did_not_converge(derivative):
    def fitted(a, start, steps):
        result = minimize(lambda x: 1 + (x - a) ** 2, start, max_steps=steps)
        return jnp.stack([result.params, result.value])

    assert np.isnan(derivative(fitted, (0, 1))(9.0, 1.0, 3)).all()
    assert_close(np.array(derivative(fitted, (0, 1))(9.0, 1.0, 999)), np.diag([1, 0]), atol=2e-3)


@slow
def test_an_unused_weight_has_a_derivative_of_zero_and_a_flat_minimum_has_none():
    def slope(fun):
        return jax.jacrev(lambda a: minimize(fun, jnp.zeros(2), a).params)(0.0)

    assert slope(lambda w, a: (w[0] - 2 * a) ** 2).tolist() == pytest.approx([2, 0])
    assert np.isnan(slope(lambda w, a: (w[0] - a) ** 4 + w[1] ** 2)[0])


@pytest.mark.parametrize("size", [3, 600])
@slow
def test_a_direction_that_the_loss_ignores_has_no_part_in_them(size):
    def fitted(p):  # the logits are log(p) plus any constant
        def loss(w):
            return -jnp.sum(p * jax.nn.log_softmax(w))

        logits = minimize(loss, jnp.zeros(size)).params
        return jnp.stack([logits[0] - logits[1], logits[0]])

    p = 1 + np.arange(size, dtype="f") / size
    difference, first = jax.jacrev(fitted)(p)
    assert_close(difference, np.r_[1, -1, np.zeros(size - 2)] / p, atol=2e-3)
    assert not (abs(first) > 2).any() and (size > 512 or np.isfinite(first).all())


def test_weights_that_appear_only_together_share_the_change(float32_first):
    t, factors = np.linspace(0, 4, 40), np.array([0.3, 700, 2])

    def fitted(y):
        return minimize(lambda w: jnp.sum((factors @ w[1:] * t + w[0] - y) ** 2), np.ones(4)).params

    intercept, slope = np.linalg.pinv(np.c_[np.ones(40), t])
    expected = np.vstack([intercept, *3 * [slope / 3]])
    for seed in range(3):
        slopes = jax.jacrev(fitted)(2000 * t + noise(40, seed=seed))
        assert_close(np.r_[1, factors][:, None] * slopes, expected, atol=1e-5)


def test_the_slope_of_a_line_against_years():
    t = np.linspace(2015, 2020, 60)

    def slope(y):
        return minimize(lambda w: jnp.sum((w[0] * t + w[1] - y) ** 2), np.ones(2)).params[0]

    for seed in range(10):
        expected = (t - t.mean()) / ((t - t.mean()) ** 2).sum()
        assert_close(jax.grad(slope)(5 + noise(60, seed=seed)), expected, atol=1e-4)


def bisection(w):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        is_low = middle**3 + middle < w
        return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

    return lax.fori_loop(0, 60, halve, (-9.0 + 0 * w, 9.0 + 0 * w))[0]


def newton(w):
    def step(x):
        return x - (x**3 + x - w) / (3 * x**2 + 1)

    return lax.while_loop(lambda x: abs(step(x) - x) > 1e-6, step, step(w / 2))


@versioned
@pytest.mark.parametrize(
    ("solver", "penalty"),
    [(bisection, 0.1), (bisection, 1000.0), pytest.param(newton, 0.1, marks=slow)],
)
@quick("float32-bisection-1000.0")
def test_through_a_solver_whose_own_derivative_is_wrong_or_missing(solver, penalty, float32_first):
    root = jax.custom_vjp(solver)  # of x³ + x = w
    root.defvjp(lambda w: 2 * (solver(w),), lambda x, bar: (bar / (3 * x**2 + 1),))

    def fitted(y):
        return minimize(lambda w: (root(w) - y) ** 2 + penalty * w**2, 1.0).params

    x = float(solver(fitted(jnp.array(1.0))))
    slope = 3 * x**2 + 1  # as a function of x, the loss is (x − y)² + penalty·(x³ + x)²
    expected = slope / (1 + penalty * (slope**2 + 6 * x * (x**3 + x)))
    assert jax.grad(fitted)(1.0) == pytest.approx(expected, rel=0.01)


@versioned
@slow
def test_a_rule_that_only_the_data_pass_through_is_never_stale():
    through = jax.custom_jvp(lambda a: a)
    through.defjvp(lambda a, dot: (a[0], factor * dot[0]))
    for factor in (2.0, 3.0):
        slope = jax.grad(lambda a: minimize(lambda w: (w - through(a)) ** 2, 0.0).params)(1.0)
        assert slope == pytest.approx(factor)


@each_mode
@slow
def test_through_a_callback(derivative, x64):
    @jax.custom_vjp
    def exp(x):
        return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")

    exp.defvjp(lambda x: 2 * (exp(x),), lambda y, bar: (bar * y,))

    def fitted(a):
        result = minimize(lambda x: exp(x) - a * x, 1.0)
        return jnp.stack([result.params, result.value])

    assert_close(derivative(fitted)(2.0), np.array([0.5, -np.log(2)]), rtol=1e-3)
    assert derivative is jax.jacfwd or np.isnan(derivative(derivative(fitted))(2.0)[0])


@each_mode
@slow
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
