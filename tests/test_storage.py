"""Compact state gives nearly the steps of full state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compact_accuracy import STREAMS, step_ratios
from support import assert_close, noise, scan, steps

from optax_rms import rmsprop

BOUNDS = {"16bit": (0.92, 1.08), "8bit": (0.75, 1.35)}
each_compact = pytest.mark.parametrize("storage", BOUNDS)


def assert_within_bounds(storage, percentiles):
    assert BOUNDS[storage][0] <= percentiles[0]
    assert percentiles[1] <= BOUNDS[storage][1]


@each_compact
@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1.0, 1e4])
def test_accuracy_at_any_scale(storage, scale):
    assert_within_bounds(storage, step_ratios(storage, "Three decades", scale)[-1])


@each_compact
@pytest.mark.parametrize(
    "stream", sorted(STREAMS.keys() - {"Three decades", "An outlier, 10⁶ times"})
)
def test_accuracy_on_awkward_streams(storage, stream):
    assert_within_bounds(storage, step_ratios(storage, stream)[-1])


@each_compact
@pytest.mark.parametrize("options", [{"centered": True}, {"bias_correction": True}], ids=str)
def test_accuracy_with_options(storage, options):
    assert_within_bounds(storage, step_ratios(storage, "Three decades", **options)[-1])


def test_a_far_outlier_costs_8_bits_precision_but_not_range():
    low, high = step_ratios("8bit", "An outlier, 10⁶ times")[-1]
    assert 0.5 < low < high < 3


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
def test_rounding_differs_between_leaves_and_steps(storage):
    grads = noise(20, 64)
    tx = rmsprop(1.0, storage=storage)
    (first, second), state = scan(tx, [grads[0]] * 2, [grads] * 2)
    assert not np.array_equal(first, second)
    assert state[0].nu.dither != tx.init([grads[0]] * 2)[0].nu.dither


def test_rounding_differs_between_buffers():
    scaling, _, momentum = rmsprop(1.0, centered=True, momentum=0.9, storage="16bit").init(0.0)
    assert len({int(b.dither) for b in (scaling.mu, scaling.variance, momentum.trace)}) == 3


def test_a_bad_gradient_does_not_move_a_large_leaf_s_peak():
    grads = noise(3, 256, 128)
    grads[1, 0, 0] = np.inf
    actual, exact = (steps(rmsprop(1.0, storage=s), grads)[:, 1:] for s in ("8bit", "full"))
    assert_close(actual, exact, rtol=0.2)


@each_compact
def test_empty_leaves(storage):
    tx, params = rmsprop(1.0, storage=storage), jnp.ones((0, 3))
    assert jax.jit(tx.update)(params, tx.init(params))[0].shape == (0, 3)
