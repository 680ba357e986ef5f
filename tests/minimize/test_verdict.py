"""A fit says "converged" at a minimum, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy
from problems import CLASSICS, X, Y, absolute_deviations, rosenbrock
from support import assert_close, noise, quick, slow, versioned

from optax_rms import minimize

T, DAYS = np.linspace(0, 4, 40), np.arange(100)
WAVELENGTHS = np.linspace(650, 663, 60)


def each_name(table, quick):
    """Every case compiles a fit, so only some are in `make test`."""
    names = [pytest.param(name, marks=[slow] * (name not in quick)) for name in table]
    return pytest.mark.parametrize("name", names)


def squares(model, data):
    return lambda w: jnp.mean((model(*w) - data) ** 2)


def peak(height, centre, width):
    return height * jnp.exp(-(((WAVELENGTHS - centre) / width) ** 2) / 2)


def two_decays(a, j, b, k):
    return a * jnp.exp(-j * T) + b * jnp.exp(-k * T)


def denschna(w):
    return w[0] ** 4 + (w[0] + w[1]) ** 2 + (jnp.exp(w[1]) - 1) ** 2


def poisson(m):
    return jnp.sum(m - xlogy(np.array([0.0, 7.0]), m))


PEAK = 3 * np.exp(-((WAVELENGTHS - 656.3) ** 2) / 2)
DECAYS = 2 * np.exp(-3 * T) + np.exp(-0.3 * T)
FIXED = {"bounds": ([None, 0.0], [None, 0.0])}
# The loss, the start, the options, and the minimum.
MINIMA = {
    "far": (lambda w: (w - 1e9) ** 2, 0, {}, 1e9),
    "far, in tiny steps": (lambda w: (w - 1e9) ** 2, 1e6, {"learning_rate": 1e-6}, 1e9),
    "near": (lambda w: 1 + (1e9 * w - 1) ** 2, 0, {}, 1e-9),
    "near, from 1": (lambda w: 1 + (1e9 * w - 1) ** 2, 1, {}, 1e-9),
    "tiny units": (lambda w: (w / 1e-13 - 3) ** 2, 1e-13, {}, 3e-13),
    "huge units": (lambda w: (w / 1e20 - 3) ** 2, 1e20, {"bounds": (0, 1e21)}, 3e20),
    "a tiny start": (lambda w: (w - 3) ** 2, 1e-30, {}, 3),
    "a fast decay": (lambda k: (jnp.exp(-1e4 * k) - 0.2) ** 2, 1e-4, {}, np.log(5) / 1e4),
    "a narrow peak": (squares(peak, PEAK), [2, 656.8, 1.5], {}, [3, 656.3, 1]),
    "a domain that ends": (lambda w: w * jnp.log(w) + 10 * w, 1, {}, np.exp(-11)),
    "zero": (lambda w: w**2, 1, {}, 0),
    "zero, with no curvature": (lambda w: w**4, 1, {}, 0),
    "far beyond the start's scale": (CLASSICS["brown"][0], [1, 1], {}, [1e6, 2e-6]),
    "zero, where the loss rounds it": (denschna, [1, 1], {}, [0, 0]),
    "zero, by cancelling": (lambda w: 1 - jnp.cos(w), 1, {}, 0),
    "the start": (lambda w: (w - 1) ** 2, 1, {}, 1),
    "the start, on a bound": (lambda w: w**2, 0, {"bounds": (None, 0)}, 0),
    "the lower bound": (lambda w: w, 0, {"bounds": (0, 1)}, 0),
    "the upper bound": (lambda w: -w, 0, {"bounds": (0, 1)}, 1),
    "off a peak on a bound": (lambda w: -(w**2), 0, {"bounds": (-2, 0)}, -2),
    "no gradient on a bound": (poisson, np.ones(2), {"bounds": (0, None)}, [0, 7]),
    "no gradient where fixed": (lambda w: (w[0] - 2) ** 2 + w[1] ** 0.5, [1, 0], FIXED, [2, 0]),
    "the same, coupled": (lambda w: (w[0] - 2 + w[1] ** 0.5) ** 2, [1, 0], FIXED, [2, 0]),
    "an unused weight": (lambda w: 1 + (w[0] - 2) ** 2, [1, 5], {}, [2, 5]),
}


@each_name(
    MINIMA,
    [
        "far, in tiny steps",
        "tiny units",
        "huge units",
        "a narrow peak",
        "the start, on a bound",
        "no gradient on a bound",
        "no gradient where fixed",
    ],
)
@quick("float32-far, in tiny steps", "float32-the start, on a bound")
def test_it_finds_a_minimum_and_says_so(name, float32_first):
    fun, start, options, least = MINIMA[name]
    result = minimize(fun, start, **options)
    assert str(result.status) == "converged" and result.converged
    assert_close(np.array(result.params), np.array(least), rtol=2e-3, atol=1e-6 * ("zero" in name))


# The loss, the start, and the least value.
SADDLES = {
    "a peak": (jnp.cos, 0, -1),
    "a pass": (lambda w: w[0] ** 2 + (w[1] ** 2 - 1) ** 2, [1, 0], 0),
    "no curvature": (lambda w: w**3 + w**4, 0, -27 / 256),
    "no diagonal": (lambda w: (w[0] * w[1] - 1) ** 2, [0, 0], 0),
    "no Hessian": (lambda w: (w[0] * w[1] * w[2] - 1) ** 2, [0, 0, 0], 0),
    "twins": (squares(two_decays, DECAYS), [1, 1, 1, 1], 0),
    "a line of minima": (squares(lambda a, b: (a + b) * T, T**2), [1, 2], None),
    "a curve of minima": (squares(lambda a, b: a * b * T, T**2), [1, 2], None),
}


@each_name(SADDLES, ["twins", "a curve of minima"])
@quick("float32-a curve of minima")
def test_it_leaves_a_saddle_and_settles_among_equal_minima(name, float32_first):
    fun, start, least = SADDLES[name]
    least = np.linalg.lstsq(T[:, None], T**2)[1][0] / len(T) if least is None else least
    result = minimize(fun, start)
    assert result.value == pytest.approx(least, rel=1e-5, abs=1e-10)
    is_a_product = name in ("no diagonal", "no Hessian", "a curve of minima")
    assert str(result.status) == ("stalled where flat" if is_a_product else "converged")


@pytest.mark.parametrize(
    ("fun", "start", "options", "status"),
    [
        (lambda w: w, 0, {}, "unbounded"),
        pytest.param(lambda w: -jnp.log(w), 1, {}, "unbounded", marks=slow),
        pytest.param(lambda w: -jnp.exp(w), 1, {}, "unbounded", marks=slow),
        (jnp.log, -1, {}, "non-finite start"),
        pytest.param(jnp.sqrt, 0, {}, "non-finite start", marks=slow),
        (lambda w: (w - 9) ** 2, 0, {"max_steps": 5}, "out of steps"),
        pytest.param(lambda w: 0 * w + 1, 1, {}, "stalled where flat", marks=slow),
        (lambda w: 1 + jnp.exp(-w), 1, {}, "stalled where flat"),
        (squares(lambda c, b: b + peak(3, c, 1), PEAK), [900, 0], {}, "stalled where flat"),
        (lambda w: 1 + jnp.abs(w[0] - 0.3) + (w[1] - 2) ** 2, [1, 1], {}, "stalled at a kink"),
        pytest.param(absolute_deviations, np.zeros(10), {}, "stalled at a kink", marks=slow),
    ],
)
@quick(
    "log--1-options3-non-finite start",
    "<lambda>-0-options5-out of steps",
    "<lambda>-1-options7-stalled where flat",
    "<lambda>-start9-options9-stalled at a kink",
)
def test_each_other_way_to_end(fun, start, options, status):
    result = minimize(fun, start, **options)
    assert str(result.status) == status and not result.converged
    assert (result.status == "stalled") == status.startswith("stalled")


@versioned
@pytest.mark.parametrize(
    ("first_day", "variant", "float32_first"),
    [(2000, "irprop+", "float32"), (2_460_000, None, "float32"), (2_460_000, None, "float64")],
    indirect=["float32_first"],
)
@quick("2000-irprop+-float32")
def test_a_line_against_dates(first_day, variant, float32_first):
    t, y = first_day + DAYS, 10 + 0.03 * DAYS + 0.1 * np.sin(DAYS**2)
    least = np.mean((np.polyval(np.polyfit(DAYS, y, 1), DAYS) - y) ** 2)
    result = minimize(squares(lambda a, b: a * t + b, y), [1, 1], variant=variant)
    a, b = np.float64(result.params)
    # There one rounding of the intercept costs 2% of the loss.
    is_beyond_float32 = float32_first == "float32" and first_day > 1e6
    assert result.converged or is_beyond_float32
    assert (
        not result.converged
        or np.mean((a * t + b - y) ** 2) <= (1.03 if is_beyond_float32 else 1.001) * least
    )


@slow
def test_going_on_from_a_state_makes_no_false_claim():
    t = np.linspace(0, 1.15, 24)
    y = np.round(0.0951 * np.exp(-t) + 0.8607 * np.exp(-3 * t) + 1.5576 * np.exp(-5 * t), 4)

    def fun(w):
        return jnp.sum((jnp.exp(-t[:, None] * w[1::2]) @ w[::2] - y) ** 2)

    start, state = np.array([1.2, 0.3, 5.6, 5.5, 6.5, 7.6]), None
    with jax.enable_x64(True):
        least = float(minimize(fun, start).value)
    for _ in range(40):
        result = minimize(fun, start, state=state, max_steps=50)
        start, state = result.params, result.state
        with jax.enable_x64(True):
            assert not result.converged or fun(np.float64(start)) < 1.001 * least
    assert result.value < 1.1 * least


def test_a_gain_too_small_for_the_probes_still_counts():
    def fit(start):
        return minimize(lambda w: 1 + (w - 1) ** 2, start, max_steps=1)

    assert fit(1.004).status == "out of steps" and fit(1.0004).converged


def test_the_reductions_along_all_directions_add_up():
    def fit(size):  # each weight offers a third of the margin
        return minimize(lambda w: 1 + jnp.sum((w - 1) ** 2), np.full(size, 1.0006), max_steps=1)

    assert fit(1).converged and fit(9).status == "out of steps"


def first_derivative_only(fun):
    """`fun` as a solver outside JAX would give it."""

    def both(w):
        return jax.pure_callback(
            jax.jit(jax.value_and_grad(fun)), (w[0], w), w, vmap_method="sequential"
        )

    outside = jax.custom_vjp(lambda w: both(w)[0])
    outside.defvjp(both, lambda gradient, bar: (bar * gradient,))
    return outside


@pytest.mark.parametrize(
    ("fun", "start", "least"),
    [(lambda w: 1 + rosenbrock(w), [-1.2, 1], 1), (SADDLES["a pass"][0], [1, 0], 0)],
)
@quick("<lambda>-start1-0")
def test_a_loss_with_only_a_first_derivative(fun, start, least):
    result = minimize(first_derivative_only(fun), np.float32(start))
    assert result.converged and result.value == pytest.approx(least, abs=1e-5)


def test_a_wrong_gradient_is_not_believed():
    fun = jax.custom_vjp(lambda w: (w - 1) ** 2)
    fun.defvjp(lambda w: ((w - 1) ** 2, w), lambda w, bar: (2 * bar * (w - 5),))
    result = minimize(fun, 4.0)
    assert not result.converged


def test_columns_that_are_empty_or_repeat(float32_first):
    features = np.hstack([X, 0 * X[:, :1], X[:, :2]])
    result = minimize(lambda w: jnp.mean((features @ w - Y) ** 2), np.zeros(13))
    assert result.converged and result.value == pytest.approx(np.linalg.lstsq(X, Y)[1][0] / len(Y))
    assert np.abs(result.params).max() < 10


LARGE = 2000
TARGETS, STIFFNESS = noise(LARGE), np.logspace(-3, 3, LARGE)


@pytest.mark.parametrize(
    ("rest", "least"),
    [
        pytest.param(lambda a, b: a**2 + b**2, 0, marks=slow),
        (lambda a, b: (a * b - 1) ** 2 + 1e-2 * (a - b) ** 2, 0),  # it starts on a saddle
        pytest.param(lambda a, b: (a + b - 1) ** 2 + 1e-3 * (a - b - 50) ** 2, 0, marks=slow),
        (lambda a, b: (a + b - 1) ** 2, 0),
        pytest.param(lambda a, b: (a - 1) ** 2, 0, marks=slow),
        (lambda a, b: jnp.exp(-a) + b**2, None),
    ],
)
@pytest.mark.parametrize("variant", [None, pytest.param("kronecker", marks=slow)])
@quick("float32-None-<lambda>-0_1")
def test_above_the_matrix_size(rest, least, variant, float32_first):
    def fun(p):
        return 1 + jnp.sum(STIFFNESS * (p["many"] - TARGETS) ** 2) + rest(*p["two"])

    result = minimize(fun, {"many": np.zeros(LARGE), "two": (0.0, 0.0)}, variant=variant)
    assert result.converged == (least is not None)
    assert result.value == pytest.approx(1, abs=1e-5)
