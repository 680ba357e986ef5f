"""A second call uses the first one's compiled fit if it may, and is never stale."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, compilations, noise, slow, versioned

from optax_rms import minimize
from optax_rms._minimize.loss.function import loss_of
from optax_rms._minimize.loss.program import trace
from optax_rms._minimize.loss.tracing import traced

pytestmark = versioned


def test_new_data_needs_no_new_program():
    def fun(w, shift):
        smooth = jax.lax.fori_loop(0, 2, lambda _, x: jax.nn.softplus(x), w - data - shift)
        return jnp.sum((smooth - np.log(3)) ** 2)

    data, start = np.zeros(5, "f"), np.zeros(5, "f")
    for seed in range(3):
        data[:], shift = noise(5, seed=seed), noise(5, seed=9 - seed)
        with compilations() as events:
            result = minimize(fun, start, shift, bounds=(-9.0 - seed, None), max_steps=999 + seed)
        assert_close(result.params, data + shift, atol=1e-4)
        assert not (seed and events)


def with_slope(slope):
    fun = jax.custom_jvp(lambda w: w)
    fun.defjvp(lambda w, dot: (w[0], slope * dot[0]))
    return fun


def with_reverse_slope(slope):
    fun = jax.custom_vjp(lambda w: w)
    fun.defvjp(lambda w: (w, None), lambda _, bar: (slope * bar,))
    return fun


def with_curvature(curvature):
    fun = jax.custom_jvp(lambda w: w)
    fun.defjvp(lambda w, dot: (w[0], with_slope(curvature)(w[0]) * dot[0]))
    return fun


LOSSES = {
    "a number": lambda k: lambda w: (w - k) ** 2,
    "a power": lambda k: lambda w: w ** int(k),
    "a branch": lambda k: lambda w: jnp.sin(w) if k == 2 else jnp.cos(w),
    "an order": lambda k: lambda w: jnp.exp(w) - w if k == 2 else w - jnp.exp(w),
    "a number in a loop": lambda k: lambda w: jax.lax.fori_loop(0, 2, lambda _, x: k * x, w),
    "a number in a cond": lambda k: lambda w: jax.lax.cond(w > 0, lambda: k * w, lambda: w),
    "an array in a jit": lambda k: jax.jit(lambda w: jnp.sum(w * np.full(2, k))),
    "a custom_jvp": with_slope,
    "a custom_vjp": with_reverse_slope,
    "a second derivative": with_curvature,
    "an array in a rule": lambda k: lambda w: with_slope(np.full(2, k))(w * jnp.ones(2)).sum(),
    "a rule in a jit": lambda k: jax.jit(with_slope(k)),
    "a rule in a checkpoint": lambda k: jax.checkpoint(with_slope(k)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_change_makes_another_program(name):
    def program(fun):
        return trace(lambda w: (fun(w), None), np.float32(1))

    same = LOSSES[name](2.0)
    (first, data), (again, _), (other, new) = map(program, (same, same, LOSSES[name](3.0)))
    assert first == again and hash(first) == hash(again)
    assert first != other or not all(map(np.array_equal, data, new))


@slow
def test_a_rule_that_reads_a_changed_variable():
    fun = jax.custom_jvp(lambda w: (w - 1) ** 2)
    fun.defjvp(lambda w, dot: ((w[0] - 1) ** 2, sign * 2 * (w[0] - 1) * dot[0]))
    for sign in (1.0, -1.0):
        assert (minimize(fun, 3.0, max_steps=20).params < 2.9) == (sign > 0)


@slow
def test_the_cache_keeps_no_data():
    data = jnp.arange(3.0)
    minimize(lambda w, y: jnp.sum((w - y) ** 2), jnp.ones(3), data).params.block_until_ready()
    data = weakref.ref(data)
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("solve", [jax.scipy.sparse.linalg.cg, jax.scipy.sparse.linalg.gmres])
def test_an_iterative_solve_is_the_same_program_each_time(solve):
    def program(shift):
        def loss(w):
            return solve(lambda v: shift * v + w * v, jnp.ones(3))[0].sum(), None

        return trace(loss, np.ones(3, "f"))[0]

    assert program(2.0) == program(2.0) != program(3.0)


def test_every_product_in_the_derivative_of_a_compiled_fit_has_the_highest_precision():
    def fit(y):
        return minimize(lambda w: jnp.sum((noise(5, 2) @ w - y) ** 2), np.zeros(2)).params[0]

    text = jax.jit(jax.grad(jax.jit(fit))).lower(noise(5)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_loss_that_has_left_the_cache_is_freed_with_its_programs():
    def fun(w):
        return (w - 2) ** 2

    assert minimize(fun, 1.0).converged
    with jax.default_matmul_precision("highest"):
        loss, _ = traced(fun, np.float32(1), (), has_aux=False)
    assert loss.compiled.cache_info().currsize > 3  # so it is the loss that the fit used
    loss = weakref.ref(loss)
    loss_of.cache_clear()
    gc.collect()
    assert loss() is None
