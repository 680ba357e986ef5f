import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import CLASSICS, rosenbrock
from support import (
    VARIANTS,
    assert_close,
    compilations,
    noise,
    versioned,
)

from optax_rms import minimize, step_sizes


def test_a_call_compiles_its_fit_whole_and_reads_its_data_afresh():
    def fun(w):
        return jnp.sum((w - data) ** 2)

    for data in noise(2, 43):
        with compilations() as events:
            result = minimize(fun, np.zeros(43, np.float32))
        assert_close(result.params, data, atol=1e-4)
        assert len(events) <= 2  # the fit, and a cast of its input


@pytest.mark.parametrize(
    ("fun", "start", "options", "status", "end"),
    [
        (lambda w: w, 0, {}, "unbounded", None),
        (lambda w: -jnp.log(w), 1, {}, "unbounded", None),
        (lambda w: -jnp.exp(w), 1, {}, "unbounded", None),
        (jnp.log, -1, {}, "non-finite start", -1),
        (jnp.sqrt, 0, {}, "non-finite start", 0),
        (lambda w: (w - 9) ** 2, 0, {"max_steps": 5}, "out of steps", 0.05368),
        (jnp.cos, 0, {}, "stalled", 0),
        (lambda w: w, 0, {"bounds": (0, 1)}, "converged", 0),
        (lambda w: -w, 0, {"bounds": (0, 1)}, "converged", 1),
        (lambda w: (w - 1) ** 2, 1, {}, "converged", 1),
        (lambda w: (w - 1e9) ** 2, 0, {}, "converged", 1e9),
        (lambda w: (w - 1e9) ** 2, 1e6, {"learning_rate": 1e-6}, "converged", 1e9),
        (lambda w: 1 + (1e9 * w - 1) ** 2, 0, {}, "converged", 1e-9),
        (lambda w: w * jnp.log(w) + 10 * w, 1, {}, "converged", np.exp(-11)),
    ],
)
@versioned
def test_each_way_to_end(fun, start, options, status, end):
    result = minimize(fun, start, **options)
    assert str(result.status) == status and result.converged == (status == "converged")
    assert end is None or result.params == pytest.approx(end, rel=2e-3, abs=0)


def line(params, x, y):
    residuals = params["slope"] * x + params["rest"][0] - y
    return residuals @ residuals, residuals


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


def test_a_fit_goes_on_from_its_state():
    def fun(w):
        return (w - 1e6) ** 2

    first = minimize(fun, 0.0, max_steps=80)
    assert first.status == "out of steps" and step_sizes(first.state) > 1e4
    resumed, afresh = (minimize(fun, first.params, state=s) for s in (first.state, None))
    assert resumed.converged and resumed.steps < afresh.steps - 50
    assert minimize(
        lambda w: (w + 5) ** 2, resumed.params, state=resumed.state
    ).params == pytest.approx(-5)


@pytest.mark.parametrize(
    "options", [*({"variant": v} for v in VARIANTS), {"storage": "16bit"}], ids=str
)
def test_it_takes_rprop_s_settings(options):
    fun, start, _ = CLASSICS["booth"]
    result = minimize(fun, np.float32(start), learning_rate=np.float32([0.1, 1]), **options)
    assert result.converged and result.params.tolist() == pytest.approx([1, 3], abs=1e-4)


def test_progress(capsys):
    jax.vmap(lambda n: minimize(rosenbrock, jnp.zeros(2), max_steps=n, progress_every=10))(
        jnp.array([9, 25])
    )
    jax.effects_barrier()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Step 10", "Step 20"]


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
