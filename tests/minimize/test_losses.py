"""Whatever `jax.grad` takes can be fitted, and what it does not take gets a way out."""

import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, noise, quick, slow, versioned

from optax_rms import minimize

pytestmark = versioned


def test_a_callback_that_vmap_cannot_take():
    @jax.custom_jvp
    def exp(x):
        return jax.pure_callback(np.exp, x, x)

    exp.defjvp(lambda x, dot: (exp(*x), exp(*x) * dot[0]))
    result = minimize(lambda w: jnp.sum(exp(w) - 2 * w), jnp.zeros(2))
    assert result.converged
    assert_close(result.params, np.log([2, 2]))


@slow
def test_a_loss_that_reads_a_reference():
    target = jax.new_ref(jnp.array([1.0, 2.0]))
    for expected in ([1, 2], [2, 4]):
        result = minimize(lambda w: jnp.sum((w - target[...]) ** 2), jnp.zeros(2))
        assert result.converged and result.params.tolist() == pytest.approx(expected)
        target[...] *= 2


def test_a_loss_that_writes_a_reference_is_refused():
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w):
        calls[...] += 1
        return w**2

    with pytest.raises(ValueError, match=r"writes to a jax\.Ref.*has_aux"):
        minimize(loss, 1.0)


@pytest.mark.parametrize("compile_", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_a_callback_with_no_hash(compile_):
    class Log(list):
        def __call__(self, step, loss, params):
            self.append(step)

    log = Log()
    steps = compile_(lambda w: minimize(lambda w: (w - 3) ** 2, w, callback=log).steps)(1.0)
    jax.effects_barrier()
    assert log == list(range(1, steps + 1))


def test_a_while_loop_gets_a_way_out_that_works():
    def loss(w, loop):
        return (loop(lambda x: (x + w / x) / 2, w) - 3) ** 2  # Heron's square root

    def until_done(step, x):
        return lax.while_loop(lambda x: jnp.abs(step(x) - x) > 1e-6, step, x)

    with pytest.raises(ValueError, match=r"needs jax\.grad of fun.*lax\.fori_loop"):
        minimize(loss, 4.0, until_done)
    result = minimize(loss, 4.0, lambda step, x: lax.fori_loop(0, 9, lambda _, x: step(x), x))
    assert result.converged and result.params == pytest.approx(9)


@pytest.mark.parametrize("chosen", [None, "bfloat16"])
@quick("None")
def test_products_are_traced_at_the_highest_precision_unless_one_was_chosen(chosen):
    a, y = noise(40, 3), noise(40, seed=1)

    def loss(w):
        (product,) = jax.make_jaxpr(lambda w: a @ w)(w).eqns
        is_coarse = product.params["precision"] != 2 * (lax.Precision.HIGHEST,)
        assert is_coarse == (chosen is not None)
        return jnp.sum((a @ (lax.reduce_precision(w, 8, 7) if is_coarse else w) - y) ** 2)

    with jax.default_matmul_precision(chosen):
        assert minimize(loss, np.zeros(3)).converged or chosen


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.vmap, marks=slow)])
def test_a_buffer_that_is_refilled_before_the_result_is_read(transform):
    aligned = np.zeros(2**20 + 16, "f")  # JAX reads such an array in place
    buffer = aligned[-aligned.ctypes.data % 64 // 4 :][: 2**20]

    def fit(start):
        return minimize(lambda w: (jnp.mean((w - buffer) ** 2), buffer + w), start, has_aux=True)

    results = []
    for value in range(1, 5):
        buffer[:] = value
        results.append(transform(fit)(jnp.zeros(1)))
    for value, result in enumerate(results, 1):
        assert_close((result.params, result.aux.max()), (value, 2 * value), rtol=1e-4)


def test_debug_nans_does_not_mind_the_check():
    with jax.debug_nans(True):
        assert minimize(lambda w: 1 + jnp.exp(-jnp.sqrt(w)), 1.0).status == "stalled"


SLOW_FIT = """
import signal, sys, jax, jax.numpy as jnp, optax_rms

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background has none

def loss(w):
    x = jax.lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x) + w.mean(), jnp.ones(5000))
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2) + x.mean()

print(flush=True)
optax_rms.minimize(loss, jnp.zeros(500), max_steps=int(sys.argv[1]))
"""


@slow
@pytest.mark.parametrize("steps", ["1", "10000"], ids=["in the check", "in the rule"])
def test_ctrl_c_ends_a_plain_call(steps):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SLOW_FIT, steps], **pipes) as process:
        process.stdout.readline()
        time.sleep(6)
        process.send_signal(signal.SIGINT)
        try:
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


@pytest.fixture
def decay():
    """The loss of a rate and a level, from an adaptive solver."""
    diffrax = pytest.importorskip("diffrax", exc_type=ImportError)
    t = np.linspace(0, 6, 25)
    y = 10 / (1 + 9 * np.exp(-1.3 * t)) + 0.1 * np.float64(noise(25))
    term = diffrax.ODETerm(lambda _, x, p: p[0] * x * (1 - x / p[1]))

    def loss(p, adjoint):
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        settings = {"stepsize_controller": controller, "adjoint": getattr(diffrax, adjoint)()}
        saved = diffrax.SaveAt(ts=t)
        path = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 6, 0.1, 1.0, p, saveat=saved, throw=False, **settings
        )
        return jnp.sum((path.ys - y) ** 2)

    return loss


@slow
@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "BacksolveAdjoint"])
def test_an_adaptive_solver(decay, adjoint, each_precision):
    for start in ([1.0, 8.0], [2.0, 12.0], [0.5, 20.0]):
        result = minimize(decay, np.array(start), adjoint)
        assert result.converged and result.params.tolist() == pytest.approx([1.3, 10], rel=0.02)


@slow
def test_a_solver_in_forward_mode_gets_a_way_out(decay):
    with pytest.raises(ValueError, match="give diffrax its default adjoint"):
        minimize(decay, np.ones(2), "ForwardMode")
