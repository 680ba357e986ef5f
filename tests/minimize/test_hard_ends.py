"""Fits that a check can easily misjudge: with no minimum, with noise, or with unused directions."""

import re
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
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
@quick("unread")
def test_the_loss_is_never_called_outside_the_bounds(idle):
    seen = []

    def loss(w):
        jax.debug.callback(seen.append, w)
        return 1 + (w[0] - 2) ** 2 + idle(w[1]) + (w[2] + 1) ** 2 + w[3] ** 0.5

    result = minimize(loss, np.array([1.0, 1, 1, 0]), bounds=(0, np.array([5, 5, 5, 0])))
    jax.effects_barrier()
    assert result.converged and result.params.tolist() == pytest.approx([2, 1, 0, 0])
    assert (np.array(seen) >= 0).all() and (np.array(seen) <= [5, 5, 5, 0]).all()


def squares(w, x, y):
    return jnp.sum((x @ w - y) ** 2)


def against_unix_time(seed):
    rng, ramp = np.random.default_rng(seed), np.arange(40) / 40
    x = np.c_[np.ones(40), 1.7e9 + 24_000 * ramp, ramp + 0.03 * rng.normal(size=40)]
    y = 3 + rng.normal(size=2) @ [3 * ramp, x[:, 2]] + 0.1 * rng.normal(size=40)
    return np.float32(x), np.float32(y)


def cancelling_decay(w, y):
    return jnp.sum((w[0] / 1e9 * jnp.exp(-w[1] * np.linspace(0, 4, 40)) + w[2] - y) ** 2)


def noisy_decay(seed):
    noise = 0.05 * np.random.default_rng(seed).normal(size=40)
    return np.float32(2 * np.exp(-1.5 * np.linspace(0, 4, 40)) + 0.5 + noise)


each_way_to_run = pytest.mark.parametrize(
    "wrap", [lambda f: f, pytest.param(jax.jit, marks=slow)], ids=["plain", "traced"]
)


@each_way_to_run
def test_a_regression_on_unix_time_has_the_least_loss_or_makes_no_claim(wrap):
    fit = wrap(lambda x, y: minimize(squares, np.zeros(3), x, y))
    for x, y in map(against_unix_time, range(40)):
        result, centered = fit(x, y), np.float64(x) - [0, 1.7e9, 0]
        loss = np.sum((np.float64(x) @ np.float64(result.params) - y) ** 2)
        assert not result.converged or loss < 1.05 * np.linalg.lstsq(centered, y)[1][0]
        assert "center them" in result.message
    x[:, 1] -= x[:, 1].mean()
    assert np.isfinite(fit(x, y).standard_errors("squares", rows=40)).all()


@each_way_to_run
def test_a_valley_in_which_two_terms_cancel_is_flat(wrap):
    fit = wrap(lambda y: minimize(cancelling_decay, np.array([0.0, 1, 0]), y))
    for result in map(fit, map(noisy_decay, range(20))):
        assert result.value < 0.2 or result.status == "stalled where flat"


@each_way_to_run
def test_columns_that_repeat_to_the_last_digit_still_converge(wrap):
    fit = wrap(lambda x, y: minimize(squares, np.zeros(5), x, y))
    for rng in draws(30):
        a = rng.normal(size=(40, 2)) * 10 ** rng.uniform(-2, 3, 2) + rng.normal(size=2)
        x = np.c_[a, a.sum(1), 3 * a[:, 0], np.ones(40)]
        assert fit(x, x @ rng.normal(size=5) + rng.normal(size=40)).converged


@slow
def test_a_smooth_loss_that_is_lost_in_rounding_gets_advice_that_works():
    x, longley = np.linspace(0, 10, 60), sm.datasets.longley.load()

    def expected(w):
        return w[0] * jnp.exp(-x / w[1]) + w[2] * jnp.exp(-x / w[3]) + w[4]

    def poisson(w, n):
        return jnp.sum(expected(w) - n * jnp.log(expected(w)))

    def deviance(w, n):  # the same, less a constant in each term
        return jnp.sum(expected(w) - n - n * jnp.log1p(expected(w) / n - 1))

    design, start = np.c_[np.ones(16), longley.exog], np.array([5e3, 0.8, 4e3, 4, 30])
    for rng in draws(6):
        counts, order = rng.poisson(expected([7e3, 1, 3e3, 3, 50])), rng.permutation(16)
        rows = design[order], np.array(longley.endog)[order]
        for fit in [(poisson, start, counts), (squares, np.zeros(7), *rows)]:
            result = minimize(*fit)
            assert result.converged or re.search("Rounding.*float64.*constant", result.message)
            with jax.enable_x64(True):
                assert minimize(*fit).converged
        assert minimize(deviance, start, counts).converged


def test_the_penalty_that_a_flat_fit_advises_gives_it_a_minimum():
    def loss(w, x, labels, penalty):
        return jnp.sum(jnp.logaddexp(0, x @ w) - labels * (x @ w)) + penalty * w @ w

    for rng in draws(10):  # only the points at 0 have both labels
        z = rng.integers(-3, 4, 60)
        data = np.c_[np.ones(60), z], 1.0 * (z + rng.uniform(-0.5, 0.5, 60) > 0)
        message = minimize(loss, np.zeros(2), *data, jnp.float32(0)).message
        assert "a hundredth of the sum of their squares" in message and "bounds" not in message
        assert minimize(loss, np.zeros(2), *data, jnp.float32(0.01)).converged


@slow
def test_a_large_fit_on_unscaled_features_converges_or_is_sent_to_the_whole_hessian():
    x, labels = load_digits(return_X_y=True)

    def loss(p):
        logs = jax.nn.log_softmax(x @ p[0] + p[1])
        return jnp.sum(p[0] ** 2) / 2 - jnp.sum(logs * np.eye(10)[labels])

    result = minimize(loss, (np.zeros((64, 10)), np.zeros(10)))
    if not result.converged:
        assert 'variant="matrix"' in result.message
        result = minimize(loss, (np.zeros((64, 10)), np.zeros(10)), variant="matrix")
    assert result.converged and result.value == pytest.approx(17.0324, abs=1e-3)


def test_a_batch_of_fits_that_end_in_different_ways_is_as_the_plain_calls():
    def fit(start, terms, max_steps):
        def loss(w):
            return terms @ jnp.stack([(w[0] ** 2 - 1) ** 2, -w[0], w[0] ** 2]) + (w[1] - 2) ** 2 + 1

        return minimize(loss, start, max_steps=max_steps)

    cases = {
        "converged": ([0.0, 2], [1.0, 0, 0], 999),  # it starts on a saddle, and so must restart
        "out of steps": ([5.0, 1], [0.0, 0, 1], 6),
        "non-finite start": ([5.0, 1], [np.nan, 0, 1], 999),
        "out of steps on a peak": ([1e-3, 2], [0.0, 0, -1], 1),
        "converged at once": ([1.0, 2], [1.0, 0, 0], 999),
    }
    columns = list(map(jnp.array, zip(*cases.values(), strict=True)))
    batch = jax.vmap(fit)(*columns)
    assert len(set(batch.status.code.tolist())) >= 3
    for index, row in enumerate(zip(*columns, strict=True)):
        own, plain = jax.tree.map(itemgetter(index), batch), fit(*row)
        assert own.status == plain.status and abs(own.steps - plain.steps) <= plain.steps // 5
        assert_close((abs(own.params), own.value), (abs(plain.params), plain.value), atol=1e-4)
        if index:  # after a restart, rounding decides the steps
            assert_close(own.state, plain.state, rtol=1e-3)
