from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import VARIANTS, assert_close, noise, scan, steps, tree

import optax_rms

each_variant = pytest.mark.parametrize("variant", VARIANTS)
signs = arrays(np.float32, (30, 4), elements=st.sampled_from([-1, 0, 1, 1]), fill=st.nothing())
losses = arrays(np.float32, 30, elements=st.sampled_from([0, 1, 2]), fill=st.nothing())
settings = st.fixed_dictionaries(
    {
        "learning_rate": st.floats(0.01, 0.1),
        "eta_minus": st.floats(0.1, 0.9),
        "eta_plus": st.floats(1.05, 3),
        "min_step_size": st.floats(1e-4, 0.01),
        "max_step_size": st.floats(0.1, 1),
    }
)


@partial(jax.jit, static_argnames=["variant", "storage"])
def run(grads, values, settings, variant, storage="full"):
    """The steps, and the step sizes after each."""
    tx = optax_rms.rprop(**settings, variant=variant, storage=storage)

    def step(state, item):
        update, state = tx.update(item[0], state, value=item[1])
        return state, (-update, state)

    steps, states = jax.lax.scan(step, tx.init(grads[0]), (grads, values))[1]
    return steps, optax_rms.step_sizes(states)


@each_variant
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@given(signs, losses, settings)
def test_follows_the_formula(variant, dtype, rtol, grads, values, settings):
    with jax.enable_x64(dtype == np.float64):
        actual = run(grads.astype(dtype), values, settings, variant)
    expected = reference.rprop(grads, **settings, variant=variant, values=values)
    assert_close(actual, expected, rtol=rtol, atol=0)


@each_variant
@given(signs, losses, settings, st.integers(-35, 35))
def test_ignores_the_scale_of_the_gradient(variant, grads, values, settings, exponent):
    scaled = grads * np.float32(10.0**exponent) * (1 + np.abs(noise(30, 4)))
    actual, expected = (run(g, values, settings, variant) for g in (scaled, grads))
    assert_close(actual, expected, rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize("storage", ["full", "16bit"])
@given(signs, losses, settings)
def test_step_sizes_stay_within_bounds(variant, storage, grads, values, settings):
    _, sizes = run(grads, values, settings, variant, storage)
    assert np.float32(settings["min_step_size"]) <= sizes.min()
    assert sizes.max() <= np.float32(settings["max_step_size"])


@each_variant
def test_16_bits_keep_the_signs_and_each_adaptation(variant):
    rises = np.random.default_rng(0).random((400, 64)) < np.linspace(0.3, 1, 64)
    grads, values = np.where(rises, 1, -1).astype(np.float32), noise(400)
    (moves, sizes), (exact, _) = (
        run(grads, values, {"learning_rate": 0.01}, variant, s) for s in ("16bit", "full")
    )
    np.testing.assert_array_equal(np.sign(moves), np.sign(exact))
    options = np.clip(sizes[:-1, :, None] * np.array([0.5, 1, 1.2]), 1e-6, 50)
    assert (
        np.abs(sizes[1:, :, None] / options - 1).min(axis=-1).max() < 0.004
    )  # half a place, or one at a limit
    assert_close((sizes.min(), sizes.max()), (1e-6, 50), rtol=0.004, atol=0)


@pytest.mark.parametrize("storage", ["full", "16bit"])
def test_an_undo_is_exact_even_at_the_lower_bound(storage):
    tx = optax_rms.rprop(0.013, 0.3, min_step_size=0.01, variant="rprop+", storage=storage)
    _, move, undo, after = steps(tx, [1, 1, -1, -1])
    assert undo == -move
    assert after == pytest.approx(-0.01, rel=1e-3)


def test_scale_by_rprop_has_the_opposite_sign():
    grads = noise(10, 3)
    np.testing.assert_array_equal(
        steps(optax_rms.scale_by_rprop(0.1), grads), -steps(optax_rms.rprop(0.1), grads)
    )


@pytest.mark.parametrize("storage", ["full", "16bit"])
def test_the_upper_bound_can_anneal_past_the_first_step(storage):
    cap = optax.linear_schedule(1.0, 0.01, 3)
    tx = optax.inject_hyperparams(optax_rms.rprop)(0.5, max_step_size=cap, storage=storage)
    state, moves = tx.init(jnp.zeros(())), []
    for _ in range(5):
        update, state = tx.update(jnp.ones(()), state)
        moves.append(-update)
    assert_close(np.array(moves), np.array([0.5, 0.6, 0.34, 0.01, 0.01]), rtol=0.004)


def test_step_sizes_merges_a_partition():
    txs = {"a": optax_rms.rprop(0.25), "b": optax_rms.rprop(0.5), "c": optax.sgd(1.0)}
    tx = optax.MultiSteps(optax.partition(txs, {"x": "a", "y": "b", "z": "c"}), 2)
    sizes = optax_rms.step_sizes(tx.init({"x": 0.0, "y": 0.0, "z": 0.0}))
    assert sizes == {"x": 0.25, "y": 0.5, "z": optax.MaskedNode()}


def test_step_sizes_needs_one_rprop():
    with pytest.raises(ValueError, match="convert_state"):
        optax_rms.step_sizes(optax.rprop(0.1).init(tree()))
    twice = optax.chain(optax_rms.rprop(0.1), optax_rms.rprop(0.1))
    with pytest.raises(ValueError, match=r"two of step_size for params\['bias'\]"):
        optax_rms.step_sizes(twice.init(tree()))


def test_complex_leaves_work_as_the_error_advises():
    tx = optax.contrib.split_real_and_imaginary(optax_rms.rprop(0.5))
    updates, _ = scan(tx, jnp.zeros((), jnp.complex64), jnp.array([3 - 1j]))
    assert updates[0] == -0.5 + 0.5j
