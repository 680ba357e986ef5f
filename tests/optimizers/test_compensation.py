import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import noise

from optax_rms import compensate_rounding, rmsprop


def train(tx, start, grads, unroll=1):
    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return np.float64(jax.lax.scan(step, (start, tx.init(start)), grads, unroll=unroll)[0][0])


@pytest.mark.parametrize("storage", ["full", "16bit"])
@pytest.mark.parametrize("grad_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("unroll", [1, 4])
def test_500_small_steps_arrive(storage, grad_dtype, unroll):
    tx = optax.chain(rmsprop(1e-3, storage=storage), compensate_rounding())
    end = train(tx, jnp.bfloat16(1), jnp.ones(500, grad_dtype), unroll)
    assert end == pytest.approx(1 - reference.rmsprop(np.ones(500), 1e-3).sum(), abs=0.002)
    assert end == pytest.approx(0.491, abs=0.002)


def test_they_arrive_eagerly_and_are_lost_without_it():
    tx = optax.chain(rmsprop(1e-3), compensate_rounding())
    weight = grad = jnp.bfloat16(1)
    state = tx.init(weight)
    for _ in range(500):
        update, state = tx.update(grad, state, weight)
        weight = optax.apply_updates(weight, update)
    assert float(weight) == pytest.approx(0.491, abs=0.002)
    assert train(rmsprop(1e-3), grad, jnp.ones(500, jnp.bfloat16)) > 0.99


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_weight_stays_within_a_rounding_of_the_exact_sum(dtype):
    scales = np.logspace(-6, 2, 64, dtype=np.float32)  # into float16's subnormal range
    start = jnp.asarray(scales * (2 + np.abs(noise(64))), dtype)
    updates = jnp.asarray(scales * 1e-3 * (1 + noise(1000, 64)))
    exact = np.float64(start) + np.float64(updates).sum(0)
    info = jnp.finfo(dtype)
    spacing = np.maximum(float(info.eps) * exact, float(info.smallest_subnormal))
    assert np.all(np.abs(train(compensate_rounding(), start, updates) - exact) <= 0.65 * spacing)


def test_steps_too_small_even_for_the_residual_arrive():
    end = train(compensate_rounding(), jnp.bfloat16(1), jnp.full(100_000, 1e-6, jnp.float32))
    assert end == pytest.approx(1.1, abs=0.008)


def test_wider_leaves_pass_through(x64):
    params = [jnp.ones(2, dtype) for dtype in (jnp.float32, jnp.float64, jnp.complex64)]
    updates, tx = [1e-12 * param for param in params], compensate_rounding()
    passed, _ = tx.update(updates, tx.init(params), params)
    assert all(a is b for a, b in zip(passed, updates, strict=True))


def test_a_nan_shows_and_is_not_kept():
    tx, weight = compensate_rounding(), jnp.bfloat16(1)
    update, state = tx.update(jnp.bfloat16(np.nan), tx.init(weight), weight)
    assert np.isnan(update)
    assert tx.update(jnp.bfloat16(0.5), state, weight)[0] == 0.5


def test_it_needs_params():
    tx = compensate_rounding()
    with pytest.raises(ValueError, match="params is None"):
        tx.update(1.0, tx.init(1.0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_an_infinite_mask_stays_as_it_is(dtype):
    mask = jnp.array([-np.inf, np.inf, 0], dtype)
    np.testing.assert_array_equal(
        train(compensate_rounding(), mask, jnp.zeros((3, 3), dtype)), mask
    )


def test_8_bit_weights_are_refused():
    with pytest.raises(TypeError, match=r"\['w'\] has dtype float8_e4m3fn"):
        compensate_rounding().init({"w": jnp.ones(2, jnp.float8_e4m3fn)})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_was_saved_up_survives_a_bad_update(bad):
    tx, weight = compensate_rounding(), jnp.ones((), jnp.bfloat16)
    _, state = tx.update(jnp.float32(1e-3), tx.init(weight), weight)
    _, after = tx.update(jnp.float32(bad), state, weight)
    assert jax.tree.leaves(state)[0] != 0 and jax.tree.leaves(after)[0] == jax.tree.leaves(state)[0]
