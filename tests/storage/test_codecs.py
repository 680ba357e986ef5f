"""Compact state gives nearly the steps of full state."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import noise, quick, scan, steps

from benchmarks.compact_accuracy import gaussian, step_ratios
from optax_rms import read_state, rmsprop, write_state

each_compact = pytest.mark.parametrize("storage", ["16bit", "8bit"])


@pytest.mark.parametrize("scale", [1e-8, 1e-4, 1.0, 500.0])
@quick("0.0001", "1.0")
def test_8_bits_keep_their_promise_at_each_scale(scale):
    low, high = step_ratios("8bit", 0.99, partial(gaussian, scale, 2 * scale))[-1]
    assert 0.7 <= low < high <= 1.5


@pytest.mark.parametrize("scale", [1e3, 1e5, 5e7])
def test_8_bits_stay_within_a_factor_of_4_for_large_gradients(scale):
    low, high = step_ratios("8bit", 0.99, partial(gaussian, scale, 2 * scale))[-1]
    assert 0.25 <= low < high <= 4


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_outside_their_range_8_bits_step_no_further_than_a_first_step(scale):
    actual = steps(rmsprop(1.0, eps=0, storage="8bit"), np.float32(scale) * noise(100, 16))
    assert np.abs(actual).max() <= 10**0.5 * 1.0001


def test_every_8_bit_code_means_a_larger_value_and_comes_back():
    scaling, *rest = rmsprop(1.0, storage="8bit").init(jnp.zeros(254))
    codes = np.uint8([0, *range(3, 256)])
    state = (scaling._replace(nu=scaling.nu._replace(grid8=codes)), *rest)
    values = read_state(state)["mean_square"]
    assert values[0] == 0 and (np.diff(values) > 0).all()
    assert np.log2(values[np.array([1, 232, -1])]) == pytest.approx([-56, 21, 63], abs=1e-4)
    np.testing.assert_array_equal(write_state(state, mean_square=values)[0].nu.grid8, codes)


@each_compact
def test_momentum_follows_full_storage(storage):
    grads = 0.3 + noise(300, 256)
    actual, exact = (
        steps(rmsprop(1.0, momentum=0.99, storage=s), grads) for s in (storage, "full")
    )
    assert np.linalg.norm(actual - exact) < 0.04 * np.linalg.norm(exact)


@each_compact
def test_a_small_mean_square_is_never_stored_as_zero(storage):
    grads = np.tile(np.float32([1e12, 1e-18]), (50, 1))
    grads[-1, 1] = 1e-20  # with no memory of the rest, this step would be 3.16
    actual = steps(rmsprop(1.0, eps=0, storage=storage), grads)[-1, 1]
    assert 0 < actual < 0.012


@each_compact
def test_rounding_differs_between_steps(storage):
    tx = rmsprop(1.0, decay=0.0, storage=storage)  # so only the rounding has a memory
    updates, _ = scan(tx, 0.0, jnp.full(50, 1.1, jnp.float32))
    assert len(np.unique(updates)) == 2


def test_rounding_differs_between_buffers():
    scaling, _, momentum = rmsprop(1.0, centered=True, momentum=0.9, storage="16bit").init(0.0)
    assert len({int(b.dither) for b in (scaling.mu, scaling.variance, momentum.trace)}) == 3


@each_compact
def test_empty_leaves(storage):
    tx, params = rmsprop(1.0, storage=storage), jnp.ones((0, 3))
    assert jax.jit(tx.update)(params, tx.init(params))[0].shape == (0, 3)
