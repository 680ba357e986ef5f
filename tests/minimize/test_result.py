"""What a result says: its message, its summary and its standard errors."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from support import assert_close, compilations, noise, quick, slow, versioned
from test_verdict import first_derivative_only

from optax_rms import minimize

X = np.c_[np.ones(40), noise(40, 2) * [1, 100] + [0, 500]]
Y = X @ [1, 2, 0.01] + noise(40, seed=1)
COUNTS = np.random.default_rng(0).poisson(np.exp(X @ [0.5, 0.3, 0.002]))


def squares(w, x=X, y=Y):
    return jnp.sum((x @ w - y) ** 2)


def poisson(w):
    return jnp.sum(jnp.exp(X @ w) - COUNTS * (X @ w))


def test_least_squares_as_in_statsmodels(float32_first):
    expected, rtol = sm.OLS(Y, X).fit(), 1e-4 if float32_first == "float32" else 1e-9
    for rows in (1, 40):  # a sum, and a mean
        result = minimize(lambda w, rows: squares(w) / rows, np.zeros(3), np.float32(rows))
        assert_close(result.standard_errors("squares", rows=40), expected.bse, rtol=rtol)
        assert_close(
            result.covariance("squares", rows=40), expected.cov_params(), rtol=rtol, atol=rtol / 100
        )


@pytest.mark.parametrize(
    "wrap", [lambda f: f, first_derivative_only], ids=["plain", "reverse only"]
)
@quick("plain")
def test_a_likelihood_as_in_statsmodels(wrap):
    expected = sm.GLM(COUNTS, X, sm.families.Poisson()).fit()
    result = minimize(wrap(poisson), np.float32([0.1, 0.1, 0.001]))
    assert_close(result.standard_errors("nll"), expected.bse, rtol=0.01)


@versioned
@slow
def test_a_tree_under_vmap_inside_and_out():
    def fit(y):
        def loss(p):
            return jnp.sum((y - p["mean"]) ** 2 / p["spread"][0] ** 2 / 2 + jnp.log(p["spread"][0]))

        result = minimize(loss, {"spread": np.ones(1), "mean": 0.0})
        return result, result.standard_errors("nll")

    ys = noise(4, 50)
    results, inside = jax.vmap(fit)(ys)
    expected = {"mean": ys.std(1) / 50**0.5, "spread": ys.std(1, keepdims=True) / 10}
    assert_close((inside, results.standard_errors("nll")), (expected, expected), rtol=1e-3)
    assert_close(results.covariance("nll")[:, 0, 0], expected["mean"] ** 2, rtol=1e-3)
    assert str(results) == "4 fits: 4 converged"
    assert results.message.shape == (4,) and "converged" in results.message[3]


def test_what_the_loss_does_not_determine_is_infinite_and_the_rest_stay_right(float32_first):
    result = minimize(squares, np.zeros(5), np.c_[X, 3 * X[:, 1], np.zeros(40)])
    expected = np.r_[sm.OLS(Y, X).fit().bse * [1, np.inf, 1], np.inf, np.inf]
    assert_close(result.standard_errors("squares", rows=40), expected, rtol=1e-3)
    covariance = result.covariance("squares", rows=40)
    assert_close(np.diag(covariance), expected**2, rtol=1e-3)
    assert np.isnan(covariance[0, 1]) and np.isfinite(covariance[0, 2])
    assert "does not determine params[1], params[3], params[4]." in result.message


def test_a_hessian_that_traces_but_is_wrong_gives_way_to_differences():
    def loss(w):  # its gradient is right, and JAX takes that for a constant
        fixed = jax.lax.stop_gradient(w)
        return 1 + (fixed - 1) ** 2 + 2 * (fixed - 1) * (w - fixed)

    assert minimize(loss, 3.0).standard_errors("nll") == pytest.approx(0.5**0.5, rel=0.01)


def test_a_bound_gives_nan_and_the_rest_are_as_if_it_were_fixed():
    result = minimize(squares, np.zeros(3), bounds=(None, [np.inf, 1, np.inf]))
    expected = np.insert(sm.OLS(Y - X[:, 1], X[:, ::2]).fit().bse, 1, np.nan)
    assert_close(result.standard_errors("squares", rows=40), expected, rtol=1e-3)
    assert "On a bound: params[1]. A held parameter counts as known" in result.message


def test_a_fit_that_did_not_converge_has_none_until_it_goes_on():
    result = minimize(squares, np.zeros(3), max_steps=5)
    assert (
        np.isnan(result.standard_errors("nll")).all() and np.isnan(result.covariance("nll")).all()
    )
    assert "result.params and state=result.state" in result.message and result.steps == 5
    assert np.isfinite(minimize(squares, result.params, state=result.state).covariance("nll")).all()


@slow
def test_a_bent_valley_gives_the_right_errors_or_nan():
    t, truth = np.linspace(1, 60, 64), np.array([2.6, 5.6e-9, 0.0577])
    temperatures, model = (
        np.tile([180, 225, 250, 275], 16),
        lambda w: w[0] - w[1] * t * jnp.exp(w[2] * temperatures),
    )
    errors = []
    for seed in range(12):
        y, start = model(truth) + 0.2 * noise(64, seed=seed), [2.5, 5e-9, 0.05]
        result = minimize(lambda w, y: jnp.sum((model(w) - y) ** 2), np.array(start), y)
        with jax.enable_x64(True):
            exact = minimize(
                lambda w, y: jnp.sum((model(w) - y) ** 2), np.float64(result.params), y
            )
            assert np.isfinite(exact.covariance("nll")).all()
            errors.append(
                np.float64(result.standard_errors("nll")) / np.float64(exact.standard_errors("nll"))
            )
    assert not (np.abs(np.array(errors) - 1) > 0.03).any()


@slow
def test_they_have_no_derivative_rather_than_one_of_zero():
    def error(y):
        return minimize(squares, np.zeros(3), X, y).standard_errors("nll")[0]

    assert np.isnan(jax.grad(error)(Y)).any()


def test_bad_input():
    result = minimize(squares, np.zeros(3))
    for arguments, message in [
        (("likelihood",), "loss must be one of 'nll', 'chi2', 'squares'"),
        (("squares",), "Pass rows"),
        (("nll", 40), "Pass rows"),
        (("chi2", 40), "Pass rows"),
        (("squares", 3), "rows=3 leaves nothing"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.standard_errors(*arguments)


@slow
def test_with_no_whole_hessian_the_error_says_how_to_get_one():
    def fit(**options):
        return minimize(lambda w: 2 * jnp.sum((w - 1) ** 2), np.zeros(513), **options)

    with pytest.raises(ValueError, match=r'whole Hessian.*variant="matrix"'):
        fit().standard_errors("nll")
    assert_close(fit(variant="matrix").standard_errors("nll"), 0.5, rtol=1e-4)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (lambda b: -b[1], "ran off: params['b'][1]."),
        (lambda b: 1 + jnp.abs(b[0] - 0.3) + b[1] ** 2, "slope jumps, in params['b'][0]."),
        (lambda b: 1 + jnp.exp(-b).sum(), "flat, in params['b']."),
    ],
)
@quick("<lambda>-slope jumps, in params['b'][0].")
def test_the_message_names_the_parameters(rest, words):
    result = minimize(lambda p: (p["a"] - 2) ** 2 + rest(p["b"]), {"a": 1.0, "b": np.ones(2)})
    assert words in result.message


def test_it_prints_a_short_summary_and_keeps_its_seven_fields():
    start = {"a": 0.0, "b": np.zeros(30), "c": np.zeros((4, 5))}
    result = minimize(lambda p: 1 + distance_from_two(p), start)
    assert len(result) == 7 and len(str(result)) < 300
    assert str(result).splitlines()[:3] == [
        "The fit converged to a local minimum.",
        f"value = 1, after {result.steps} steps",
        "params['a'] = 2.0",
    ]
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def distance_from_two(params):
    return sum(jnp.sum((leaf - 2) ** 2) for leaf in jax.tree.leaves(params))


def test_known_sigmas_as_in_statsmodels():
    sigmas = np.linspace(0.5, 3, 40)
    expected = sm.WLS(Y, X, sigmas**-2).fit(cov_type="fixed scale")
    result = minimize(squares, np.zeros(3), X / sigmas[:, None], Y / sigmas)
    assert_close(result.standard_errors("chi2"), expected.bse, rtol=1e-4)
    assert_close(result.covariance("chi2"), expected.cov_params(), rtol=1e-3)


def test_standard_errors_compile_one_program():
    result = minimize(squares, np.zeros(3))
    with compilations() as events:
        result.standard_errors("squares", rows=np.float32(40))
    assert len(events) <= 1
