"""Fits that a check can easily misjudge: with no minimum, with noise, or with unused directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris
from support import assert_close, quick, slow

from optax_rms import minimize


def draws(count):
    return [np.random.default_rng(seed) for seed in range(count)]


def statuses(results):
    return {str(result.status) for result in results}


def test_it_leaves_a_maximum_that_is_far_below_the_data_s_scale(float32_first):
    def loss(p, y, errors):
        variance = errors**2 + p["scatter"] ** 2
        return jnp.sum((y - p["mean"]) ** 2 / variance + jnp.log(variance)) / 2

    for rng in draws(5):
        errors = 1e4 * rng.uniform(0.8, 1.2, 1000)
        y = rng.normal(0, np.hypot(errors, 1e4))
        result = minimize(loss, {"mean": 0.0, "scatter": 1.0}, y, errors)
        assert result.converged and abs(result.params["scatter"]) == pytest.approx(1e4, rel=0.15)


def test_a_group_with_no_events_is_flat_and_is_named(float32_first):
    design = np.c_[np.ones(40), np.repeat(np.eye(4), 10, 0)[:, 1:], np.tile([-1, 1], 20)]

    def loss(w, counts):
        logs = design @ jnp.append(w["groups"], w["dose"])
        return jnp.sum(jnp.exp(logs) - counts * logs)

    for rng in draws(20):
        counts = rng.poisson(np.repeat([0, 2, 3, 5], 10))
        result = minimize(loss, {"groups": np.zeros(4), "dose": 0.0}, counts)
        assert str(result.status) == "stalled where flat"
        assert "in params['groups']." in result.message


@slow
def test_separated_points_have_no_minimum(float32_first):
    def loss(w, x, labels):
        logits = x @ w[1:] + w[0]
        return jnp.sum(jnp.logaddexp(0, logits) - labels * logits)

    points = [rng.normal(size=(18, 2)) for rng in draws(50 if float32_first == "float32" else 12)]
    results = [minimize(loss, np.zeros(3), x, 1.0 * (x @ [1, 2] > 0.3)) for x in points]
    assert statuses(results) <= {"stalled where flat", "unbounded"}


def test_a_product_is_flat_though_a_sum_is_not(float32_first):
    t = np.linspace(0, 4, 40)
    for rng in draws(20):
        y, start = 5000 * t + rng.normal(size=40), rng.uniform(0.5, 2, 2)
        product = minimize(lambda w, y: jnp.sum((w[0] * w[1] * t - y / 1e3) ** 2), start, y)
        assert str(product.status) == "stalled where flat" and product.status == "stalled"
        assert ("try float64" in product.message) == (float32_first == "float32")
        total = minimize(lambda w, y: jnp.sum(((w[0] + w[1]) * t - y) ** 2), np.ones(2), y)
        assert total.converged and total.params.sum() == pytest.approx(y @ t / (t @ t), rel=1e-6)


def test_a_divergence_whose_terms_cancel(float32_first):
    def loss(logits, p):
        return jnp.sum(p * (jnp.log(p) - jax.nn.log_softmax(logits)))

    for rng in draws(20):
        result = minimize(loss, np.zeros(4), p := rng.dirichlet(3 * np.ones(4)))
        assert result.converged
        assert_close(jax.nn.softmax(result.params), p, rtol=1e-3)


@slow
def test_a_line_against_one_day_of_julian_dates(x64):
    for rng in draws(20):
        t, y = rng.uniform(size=30), rng.normal(5, 1, 30)
        result = minimize(
            lambda w, t, y: jnp.sum((w[0] * t + w[1] - y) ** 2), np.ones(2), 2_460_000 + t, y
        )
        assert result.converged
        assert result.params[0] == pytest.approx(np.polyfit(t, y, 1)[0], abs=1e-4)


def test_a_loss_with_noise_that_its_gradient_lacks(float32_first):
    def loss(w):
        return jnp.sum((w - 3) ** 2) + 1 + 1e-7 * jax.lax.stop_gradient(jnp.sin(1000 * w).sum())

    for rng in draws(10):
        result = minimize(loss, rng.normal(size=3))
        assert result.converged and result.params.tolist() == pytest.approx(3 * [3], abs=1e-4)


def test_entries_that_are_never_read_stay(float32_first):
    x = load_iris().data - load_iris().data.mean(0)

    def loss(entries):
        factor = jnp.tril(entries)
        return jnp.sum((x @ factor) ** 2) / 2 - len(x) * jnp.log(jnp.abs(jnp.diag(factor))).sum()

    start = np.eye(4) + np.triu(np.full((4, 4), 0.5), 1)
    result = minimize(loss, start)
    assert result.converged and (np.triu(result.params, 1) == np.triu(start, 1)).all()
    factor = np.tril(result.params)
    assert_close(factor @ factor.T, np.linalg.inv(x.T @ x / len(x)), rtol=1e-3)


@slow
@pytest.mark.parametrize("pixels", [30, 64])
def test_a_softmax_with_free_intercepts(pixels, float32_first):
    x, labels = load_digits().data[:, :pixels] / 16, load_digits().target

    def fit(penalty):
        def loss(p):
            logs = jax.nn.log_softmax(x @ p["weights"] + p["intercepts"])
            return penalty * jnp.sum(p["weights"] ** 2) / 2 - logs[np.arange(len(x)), labels].sum()

        result = minimize(loss, {"weights": np.zeros((pixels, 10)), "intercepts": np.zeros(10)})
        return jnp.sum(result.params["weights"] ** 2) + result.params["intercepts"].var(), result

    slope, result = jax.grad(fit, has_aux=True)(1.0)
    assert result.converged
    above, below = (float(fit(jnp.array(penalty))[0]) for penalty in (1.05, 0.95))
    assert float(slope) == pytest.approx((above - below) / 0.1, rel=0.01)


@pytest.mark.parametrize("idle", [lambda w: 0, lambda w: 0 * w], ids=["unread", "times zero"])
@quick(1)
def test_the_loss_is_never_called_outside_the_bounds(idle):
    seen = []

    def loss(w):
        jax.debug.callback(seen.append, w)
        return 1 + (w[0] - 2) ** 2 + idle(w[1]) + (w[2] + 1) ** 2 + w[3] ** 0.5

    result = minimize(loss, np.array([1.0, 1, 1, 0]), bounds=(0, np.array([5, 5, 5, 0])))
    jax.effects_barrier()
    assert result.converged and result.params.tolist() == pytest.approx([2, 1, 0, 0])
    assert (np.array(seen) >= 0).all() and (np.array(seen) <= [5, 5, 5, 0]).all()
