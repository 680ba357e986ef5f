import jax
import jax.numpy as jnp
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    noise,
    scan,
    steps,
    versioned,
)

import optax_rms
from optax_rms import smorms3


@jax.jit
def run(grads, rate, eps):
    return -scan(optax_rms.smorms3(rate, eps), grads[0], grads)[0]


@given(
    st.floats(1e-4, 2), st.sampled_from([0.0, 1e-16, 1e-3]), st.floats(-2, 2), st.integers(0, 99)
)
def test_follows_the_formula(rate, eps, signal, seed):
    grads = signal + noise(60, 4, seed=seed).astype(float)
    with jax.enable_x64(True):
        actual = run(grads, rate, eps)
    assert_close(actual, reference.smorms3(grads, rate, eps), rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_takes_a_schedule_in_single_precision(dtype):
    rate = optax.linear_schedule(0.5, 0.01, 20)
    grads = noise(30, 3) + (1j * noise(30, 3, seed=1) if dtype == jnp.complex64 else 0)
    actual = steps(optax_rms.smorms3(rate), grads, dtype)
    assert_close(actual, reference.smorms3(grads, rate), rtol=1e-4, atol=1e-6)


@versioned
def test_smorms3_recovers_from_a_huge_gradient():
    assert steps(smorms3(0.1), [1e30] + [1e17] * 3000)[-1] == pytest.approx(0.1, rel=1e-3)


def test_the_derivative_of_smorms3_at_zero_is_zero():
    tx = smorms3(1.0)
    assert jax.grad(lambda g: tx.update(g, tx.init(0.0))[0])(0.0) == 0
