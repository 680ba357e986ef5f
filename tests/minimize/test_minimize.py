import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from problems import CLASSICS, rosenbrock
from scipy.optimize import Bounds
from support import (
    VARIANTS,
    assert_close,
    noise,
    quick,
    slow,
)

from optax_rms import minimize, read_state, rprop, step_sizes


def line(params, x, y):
    residuals = params["slope"] * x + params["rest"][0] - y
    return residuals @ residuals, residuals


@slow
def test_trees_and_aux_under_jit_and_vmap():
    x, ys, start = noise(20), noise(8, 20, seed=1), {"slope": 0, "rest": (0.0, None)}
    fit = jax.jit(jax.vmap(lambda y: minimize(line, start, x, y, has_aux=True)))
    result = fit(ys)
    assert (result.status == "converged").all() and not (result.status != "converged").any()
    assert str(result.status).count("converged") == 8
    slope, intercept = np.polyfit(x, ys.T, 1)
    assert_close(result.params, {"slope": slope, "rest": (intercept, None)}, atol=1e-3)
    assert_close(
        (result.value, result.aux), jax.vmap(line, (0, None, 0))(result.params, x, ys), atol=1e-6
    )
    assert result.steps[3] == pytest.approx(
        minimize(line, start, x, ys[3], has_aux=True).steps, abs=30
    )


def test_it_returns_the_best_point_that_it_saw():
    seen = []

    def fun(w):
        jax.debug.callback(lambda x: seen.append(float(x)), value := rosenbrock(w))
        return value

    result = minimize(fun, jnp.array([1.1, 1.2]), max_steps=2, learning_rate=1.0)
    assert result.steps == 2 and seen[1] > 100 * seen[0]
    assert float(result.value) == pytest.approx(seen[0], rel=1e-4)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (None, None),
        ("irprop+", None),
        ("kronecker", "kronecker"),
        pytest.param(None, "irprop+", marks=slow),
    ],
)
@quick("irprop+-None")
def test_a_fit_goes_on_from_its_state(first, then):
    def fun(w):
        return (w - 1e3) ** 2

    def fit(start, state, steps):
        return minimize(fun, start, state=state, max_steps=steps, learning_rate=0.01, variant=then)

    start = -10.0 if first == "kronecker" else 0.0  # its ceiling is the size of its start
    first = minimize(fun, start, max_steps=30 if first == "irprop+" else 18, variant=first)
    assert first.status == "out of steps" and step_sizes(first.state) > 1
    resumed, afresh = (fit(first.params, state, 2) for state in (first.state, None))
    assert resumed.params - first.params > 1 > afresh.params - first.params
    ended = fit(first.params, first.state, 999)
    assert ended.converged and ended.params == pytest.approx(1e3)
    assert fit(-5.0, ended.state, 999).params == pytest.approx(1e3)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [(512, "MatrixState"), ((27, 19), "KroneckerRpropState"), (513, "KroneckerRpropState")],
)
@slow
def test_the_default_rule(shape, kind):
    result = minimize(lambda w: jnp.sum((w - 1) ** 2), np.zeros(shape))
    assert result.converged and type(result.state).__name__ == kind


def test_a_state_of_other_parameters_is_refused():
    with pytest.raises(AssertionError, match=r"has dtype float32 and shape \(3,\).*\(2,\)"):
        minimize(rosenbrock, jnp.ones(2), state=rprop(0.1).init(jnp.ones(3)))


@pytest.mark.parametrize(
    "options",
    [*(pytest.param({"variant": v}, marks=slow) for v in VARIANTS), {"storage": "16bit"}],
    ids=str,
)
def test_it_takes_rprop_s_settings(options):
    fun, start, _ = CLASSICS["booth"]
    result = minimize(fun, np.float32(start), learning_rate=np.float32([0.1, 1]), **options)
    assert result.converged and result.params.tolist() == pytest.approx([1, 3], abs=1e-4)
    assert read_state(result.state).keys() == {"step_size", "sign"}


@pytest.mark.parametrize("variant", ["matrix", "kronecker"])
@quick("matrix")
def test_the_answer_does_not_depend_on_the_units(variant):
    x, y = noise(30, 3), noise(30, 2, seed=1)

    def fit(units):
        def loss(p):
            return jnp.sum((x @ (p[0] / units) + p[1] / units[0] - y) ** 2)

        result = minimize(loss, (units * np.ones((3, 2)), units[0] * np.ones(2)), variant=variant)
        assert result.converged
        return np.vstack([result.params[0] / units, result.params[1] / units[0]]), result.steps

    (plain, steps), (scaled, scaled_steps) = map(
        fit, np.float32([[[1], [1], [1]], [[1e-9], [1], [1e9]]])
    )
    for found in (plain, scaled):
        assert_close(found, np.linalg.lstsq(np.c_[x, np.ones(30)], y)[0], atol=1e-5)
    assert scaled_steps < 1.5 * steps


@slow
def test_progress_under_vmap(capsys):
    jax.vmap(lambda n: minimize(rosenbrock, jnp.zeros(2), max_steps=n, progress_every=10))(
        jnp.array([9, 25])
    )
    jax.effects_barrier()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Step 10", "Step 20"]


@slow
def test_a_traced_start_outside_the_bounds_has_a_status():
    result = jax.jit(lambda w: minimize(jnp.square, w, bounds=(0, 1)))(2.0)
    assert result.status == "start outside bounds" and not result.converged


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (jnp.sum, {"bounds": (1, 0)}, "cross"),
        (jnp.sum, {"bounds": (np.zeros(3), None)}, r"has shape \(3,\)"),
        (jnp.sum, {"bounds": (2, 3)}, r"starts at \[1\. 1\.\], outside its bounds"),
        (jnp.square, {}, r"real scalar loss, but returned float32\[2\]"),
        (lambda w: (w.sum(), w), {}, "pass has_aux=True"),
        (jnp.sum, {"has_aux": True}, r"must return \(loss, aux\)"),
        (jnp.sum, {"bounds": [(0, 4), (1, 9)]}, r"a pair for each.*\(\[0, 1\], \[4, 9\]\)"),
        (jnp.sum, {"bounds": Bounds([0, 1], [4, 9])}, r"\(\[0, 1\], \[4, 9\]\) here"),
        (jnp.sum, {"tolerance": -1}, "tolerance must be in"),
        (jnp.sum, {"callback": 3}, "callback must be a function"),
        (jnp.sum, {"variant": "matrix", "storage": "16bit"}, "no use for .*16bit"),
        (jnp.sum, {"variant": "bfgs"}, "variant must be one of 'matrix'"),
        (jnp.sum, {"min_step_size": 2, "max_step_size": 1}, "Swap them"),
        (jnp.sum, {"max_steps": 0}, "max_steps must be at least 1"),
    ],
)
@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_bad_input(fun, options, message, compile_):
    with pytest.raises((ValueError, TypeError), match=message):
        compile_(lambda: minimize(fun, np.ones(2), **options).value)()


def test_a_misspelt_status_and_half_precision_are_errors():
    with pytest.raises(ValueError, match="never 'success'"):
        _ = minimize(jnp.square, 1.0).status == "success"
    with pytest.raises(TypeError, match="bfloat16"):
        minimize(jnp.square, jnp.bfloat16(1))


def test_scipy_s_bounds_in_a_tuple_are_refused_for_a_list():
    with pytest.raises(ValueError, match="a pair for each"):
        minimize(sum, [1.0, 2.0], bounds=((0, 4), (1, 9)))
    assert minimize(sum, [1.0, 2.0], bounds=([0, 1], [4, 9])).params == [0, 1]


def test_a_callback_gets_the_best_so_far():
    seen = []
    result = minimize(
        lambda p: rosenbrock(p["w"]),
        {"w": jnp.zeros(2), "name": "valley"},
        progress_every=10,
        callback=lambda *row: seen.append(row),
    )
    jax.effects_barrier()
    steps, losses, params = zip(*seen, strict=True)
    assert steps == tuple(range(10, result.steps + 1, 10)) and (np.diff(losses) <= 0).all()
    assert params[1]["name"] == "valley" and rosenbrock(params[1]["w"]) == pytest.approx(losses[1])


def test_a_looser_tolerance_ends_sooner_and_is_kept(x64):
    def fit(tolerance):
        return minimize(lambda w: 1 + rosenbrock(w), jnp.zeros(4), tolerance=tolerance)

    loose, tight = fit(1e-3), fit(1e-12)
    assert loose.converged and tight.converged and loose.steps < tight.steps - 10
    assert loose.value - 1 < 1e-3 and tight.value - 1 < 1e-12


class Polynomial(eqx.Module):
    weights: jax.Array
    degree: int
    is_signed: bool


def test_only_parameters_are_fitted():
    def fun(p):
        model = p["model"]
        assert model.degree == 2 and model.is_signed is True and p["flag"] is True
        return jnp.sum((model.weights - 3) ** model.degree) + (p["start"] - 1.5) ** 2

    fitted = minimize(fun, {"model": Polynomial(jnp.ones(2), 2, True), "flag": True, "start": 1})
    assert fitted.converged and fitted.params["start"] == pytest.approx(1.5)
    assert fitted.params["flag"] is True and fitted.params["model"].degree == 2
    with pytest.raises(ValueError, match="no numbers to fit"):
        minimize(fun, {"flag": True})


X = np.linspace(-1, 1, 30, dtype="f")[:, None]


@slow
def test_an_equinox_network():
    model = eqx.nn.MLP(1, 1, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    result = minimize(lambda m: jnp.mean((jax.vmap(m)(X) - X**2) ** 2), model, max_steps=300)
    assert result.value < 1e-4 and result.params(X[0]) == pytest.approx(1, abs=0.03)


@slow
def test_an_nnx_network_with_dropout_and_statistics():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(1, use_running_average=True, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Dropout(0.01, rngs=rngs), nnx.Linear(1, 1, rngs=rngs))
    result = minimize(lambda m: jnp.mean((m(X) - 3) ** 2), model, max_steps=300)
    assert result.value < 1e-6 and result.params.layers[0].mean[...] == 0


def test_pandas_objects_count_as_their_arrays():
    frame, y = pd.DataFrame(noise(20, 2), columns=["a", "b"]), pd.Series(noise(20, seed=1))

    def by_name(w, x, y):
        return jnp.sum((x["a"] * w[0] + x["b"] * w[1] - y) ** 2)

    with pytest.raises(IndexError, match=r"pass dict\(frame\)"):
        minimize(by_name, np.zeros(2), frame, y)
    for fun, x in [
        (lambda w, x, y: jnp.sum((x @ w - y) ** 2), frame),
        (lambda w, x, y: jnp.sum((x[["a", "b"]].to_numpy() @ w - y.to_numpy()) ** 2), frame),
        (by_name, dict(frame)),
    ]:
        assert_close(minimize(fun, np.zeros(2), x, y).params, np.linalg.lstsq(frame, y)[0], 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_a_float32_start_stays_float32_through_a_restart_with_x64_on(x64, wrap):
    fit = wrap(lambda k: minimize(lambda k: (jnp.exp(-1e4 * k) - 0.2) ** 2, k))
    for start in np.float32([1e-4, 2e-4, 5e-5, 1.1e-4]):
        result = fit(start)
        assert result.converged and result.params.dtype == "float32"
        assert result.params == pytest.approx(np.log(5) / 1e4, rel=1e-5)
