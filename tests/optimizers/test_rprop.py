from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import (
    VARIANTS,
    assert_close,
    each_rprop_storage,
    each_variant,
    noise,
    quick,
    scan,
    steps,
    tree,
    versioned,
)

import optax_rms
from optax_rms import read_state, rprop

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
@quick("full-rprop-", "full-irprop+", "16bit-irprop-")
def test_step_sizes_stay_within_bounds(variant, storage, grads, values, settings):
    _, sizes = run(grads, values, settings, variant, storage)
    assert np.float32(settings["min_step_size"]) <= sizes.min()
    assert sizes.max() <= np.float32(settings["max_step_size"])


@each_variant
@quick("rprop-", "irprop+")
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


def test_rprop_is_not_a_step_late():
    assert steps(rprop(0.1), [1, 1, 1, -1, 1]) == pytest.approx([0.1, 0.12, 0.144, 0, 0.072])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("grads", [[1e-23] * 4, [np.inf, 1, 1, 1], [3e38, 1e-37, 3e38, np.inf]])
def test_rprop_forms_no_product_of_gradients(variant, grads):
    actual = steps(rprop(0.01, variant=variant), grads)
    assert actual == pytest.approx([0.01, 0.012, 0.0144, 0.01728])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("storage", ["full", "16bit"])
def test_a_step_size_returns_from_a_lower_bound_of_zero(variant, storage):
    tx = rprop(0.01, min_step_size=0, variant=variant, storage=storage)
    assert steps(tx, [1, -1] * 200 + [1] * 1000)[-1] == 50


def test_a_step_size_returns_from_an_upper_bound_of_infinity():
    actual = steps(rprop(0.01, max_step_size=np.inf), [1] * 600 + [-1, 1] * 200)
    assert np.isfinite(actual).all()
    assert abs(actual[-2:]).max() < 1


@each_variant
@versioned
def test_the_derivatives_of_three_rprop_steps(variant):
    def total(rate, up):
        return scan(rprop(rate, eta_plus=up, variant=variant), 0.0, -jnp.ones(3))[0].sum()

    assert jax.grad(total, (0, 1))(0.1, 1.2) == pytest.approx((3.64, 0.34))


def test_optax_finds_the_step_sizes():
    _, state = scan(rprop(0.01), 0.0, jnp.array([1.0, 1.0, -1.0]))
    assert (
        optax.tree.get(state, "step_sizes") == optax_rms.step_sizes(state) == pytest.approx(0.006)
    )


@each_variant
@each_rprop_storage
@quick("full-rprop+", "16bit-irprop-", "16bit-irprop+")
def test_a_ceiling_that_anneals_past_zero_wins(variant, storage):
    ceiling = lambda count: optax.linear_schedule(1.0, 0.0, 1000)(count) - 5e-8  # noqa: E731
    tx = optax.inject_hyperparams(rprop)(
        0.01, max_step_size=ceiling, variant=variant, storage=storage
    )
    actual = steps(tx, 1 + noise(1010, 4))
    assert np.isfinite(actual).all() and actual[:999].any() and not actual[1000:].any()


@each_variant
@pytest.mark.parametrize("grad", [0.0, None])
def test_16_bit_step_sizes_do_not_depend_on_the_limits(variant, grad):
    ceiling = optax.linear_schedule(50.0, 1.0, 2000)
    tx = optax.inject_hyperparams(rprop)(
        0.01, max_step_size=ceiling, variant=variant, storage="16bit"
    )
    first = tx.init({"w": 0.0})
    last = jax.lax.fori_loop(0, 2000, lambda _, s: tx.update({"w": grad}, s, value=0.0)[1], first)
    chex.assert_trees_all_equal(read_state(last), read_state(first))


def test_complex_parameters_for_rprop():
    with pytest.raises(TypeError, match=r"\['z'\].*split_real_and_imaginary"):
        rprop(0.1).init({"z": jnp.array([1j])})


def test_irprop_plus_without_one_loss():
    tx = rprop(0.1, variant="irprop+")
    with pytest.raises(TypeError, match="value=loss"):
        tx.update(1.0, tx.init(0.0))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        tx.update(1.0, tx.init(0.0), value=jnp.ones(2))


def test_injected_limits_that_cross():
    with pytest.raises(ValueError, match="Swap them"):
        optax.inject_hyperparams(rprop)(0.1, min_step_size=100.0).init(tree())


def test_an_injected_limit_that_16_bits_cannot_hold():
    with pytest.raises(ValueError, match="min_step_size must be between"):
        optax.inject_hyperparams(rprop)(0.1, min_step_size=1e-20, storage="16bit").init(tree())
