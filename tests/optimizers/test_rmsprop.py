from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import (
    assert_close,
    each_storage,
    noise,
    quick,
    scan,
    steps,
    tree,
    versioned,
)

import optax_rms
from optax_rms import presets, rmsprop


def falling(count):
    return 0.125 / 2 ** (count // 4)


OPTIONS = [
    {},
    {"decay": 0.999, "eps": 1e-3},
    {"decay": 0.0},
    {"eps_in_sqrt": False, "eps": 1e-2},
    {"initial_scale": 1.0},
    {"centered": True},
    {"centered": True, "eps_in_sqrt": False, "initial_scale": 0.5, "momentum": 0.5},
    {"momentum": 0.9},
    {"momentum": 0.9, "nesterov": True},
    {"bias_correction": True, "decay": 0.99},
]
GRADS = noise(40, 6) * np.logspace(-4, 1, 6, dtype=np.float32)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_steps_equal_optax(options):
    ours, theirs = (steps(m.rmsprop(falling, **options), GRADS) for m in (optax_rms, optax))
    assert_close(ours, theirs)


@given(
    decay=st.floats(0.05, 0.999),
    eps=st.sampled_from([0, 1e-10, 1e-3]),
    eps_in_sqrt=st.booleans(),
    scaling=st.sampled_from(
        [{}, {"bias_correction": True}, {"initial_scale": 2}, {"centered": True}]
    ),
    momentum=st.sampled_from([{}, {"momentum": 0.8}, {"momentum": 0.6, "nesterov": True}]),
    lr_in_momentum=st.booleans(),
)
def test_follows_the_formula(scaling, momentum, **options):
    options |= scaling | momentum
    with jax.enable_x64(True):
        actual = steps(optax_rms.rmsprop(falling, **options), GRADS, jnp.float64)
    assert_close(actual, reference.rmsprop(GRADS, falling, **options), rtol=1e-9, atol=1e-14)


def test_centered_with_no_memory_has_no_variance():
    options = {"decay": 0.0, "centered": True, "eps": 0.25}
    assert_close(steps(optax_rms.rmsprop(1.0, **options), GRADS), 2 * GRADS)


@pytest.mark.parametrize("name", ["scale_by_rms", "scale_by_stddev"])
def test_scaling_stages_equal_optax(name):
    ours, theirs = (getattr(m, name)(0.8, 1e-4, 0.5, False) for m in (optax_rms, optax))
    assert_close(steps(ours, GRADS), steps(theirs, GRADS))


@pytest.mark.parametrize("options", [{}, {"centered": True, "momentum": 0.9}], ids=str)
def test_complex_leaves_scale_by_their_magnitude(options):
    grads = noise(20, 3) + 1j * noise(20, 3, seed=1)
    with jax.numpy_dtype_promotion("strict"):
        actual = steps(optax_rms.rmsprop(0.1, **options), grads, jnp.complex64)
    assert_close(actual, reference.rmsprop(grads, 0.1, **options))


def test_the_quadratic_takes_59_iterations():
    tx, x = optax_rms.rmsprop(0.1, decay=0.9, eps=1e-6), jnp.zeros(2)
    state, iterations, grad = tx.init(x), 0, jnp.ones(2)
    while jnp.abs(grad).max() >= 1e-4 and iterations < 100:
        grad = 2 * (x - jnp.array([2.0, 3.0]))
        update, state = tx.update(grad, state)
        x, iterations = x + update, iterations + 1
    assert iterations == 59
    assert_close(x, np.array([2.0, 2.999983]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rate", [0.1, falling])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"bias_correction": True}], ids=str)
@quick("{'bias_correction': True}-0.1", "{'bias_correction': True}-falling")
def test_an_optax_checkpoint_opens_unchanged(rate, options):
    ours, theirs = (m.rmsprop(rate, **options) for m in (optax_rms, optax))
    _, saved = scan(theirs, tree(), tree(6))
    restored = serialization.from_bytes(ours.init(tree()), serialization.to_bytes(saved))
    grads = tree(seed=5)
    assert_close(ours.update(grads, restored), theirs.update(grads, saved))


@given(arrays(np.float32, (12, 4), elements=st.floats(2**-20, 2**20, width=32)))
def test_a_step_is_at_most_the_rate_over_the_root_of_the_gain(grads):
    assert np.all(_default_steps(grads) <= 10**0.5 * (1 + 1e-6))


@jax.jit
def _default_steps(grads):
    return -scan(optax_rms.rmsprop(1.0), grads[0], grads)[0]


@pytest.mark.parametrize("centered", [False, True])
@quick("True")
def test_derivatives_match_finite_differences(x64, centered):
    def total(settings, function):
        options = {"centered": centered, "eps": 1e-3, "eps_in_sqrt": False}
        return function(decay=settings[1], momentum=settings[2], **options)(settings[0]).sum()

    grads, at = noise(6, 2).astype(float), np.array([1.5, 0.8, 0.5])

    def ours(**options):
        return lambda k: -scan(optax_rms.rmsprop(0.1, **options), grads[0], k * grads)[0]

    def exact(**options):
        return lambda k: reference.rmsprop(k * grads, 0.1, **options)

    expected = [(total(at + h, exact) - total(at - h, exact)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_close(jax.grad(total)(at, ours), np.array(expected))


@pytest.mark.parametrize(
    "rate", [None, np.float32([0.1, 0.2, 0.3]), lambda t: jnp.ones(3) / (1 + t)]
)
@pytest.mark.parametrize("momentum", [None, 0.5])
def test_any_rate_that_optax_takes(rate, momentum):
    ours, theirs = (
        scan(m.rmsprop(rate, momentum=momentum), tree(), tree(5)) for m in (optax_rms, optax)
    )
    assert_close(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("options", OPTIONS[5:], ids=str)
@pytest.mark.parametrize("decoupled", [False, True])
def test_weight_decay_follows_the_formula(x64, options, decoupled):
    tx = optax_rms.rmsprop(falling, weight_decay=0.3, decoupled_decay=decoupled, **options)
    start, grads = np.float64(noise(6)), np.float64(GRADS)
    updates = np.asarray(scan(tx, start, grads)[0])
    weights = start + np.cumsum(updates, 0) - updates
    if decoupled:
        decay = falling(np.arange(40))[:, None] * 0.3 * weights
        expected = reference.rmsprop(grads, falling, **options) + decay
    else:
        expected = reference.rmsprop(grads + 0.3 * weights, falling, **options)
    assert_close(-updates, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(
    "mask",
    [
        {"layer": {"bias": False, "kernel": True}, "norm": False},
        lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
    ],
    ids=["prefix", "function"],
)
def test_the_mask_is_read_as_optax_reads_it(mask):
    params = {"layer": tree(), "norm": {"scale": noise(3)}}
    grads = {"layer": tree(4, seed=2), "norm": {"scale": noise(4, 3)}}
    ours = optax_rms.rmsprop(0.1, weight_decay=0.5, weight_decay_mask=mask)
    decay = optax.add_decayed_weights(0.5, mask)
    theirs = optax.chain(optax.scale_by_rms(), decay, optax.scale(-0.1))
    parted = optax.partition({0: ours, 1: ours}, {"layer": 0, "norm": 1})
    for tx in (ours, parted):
        assert_close(scan(tx, params, grads)[0], scan(theirs, params, grads)[0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"kernel": True}, r"nothing for params\['bias'\]"),
        ({"kernel": True, "bias": False, "typo": True}, r"\['typo'\] matches no parameter"),
        ({"kernel": True, "bias": np.ones(3, bool)}, "needs one True or False"),
    ],
)
def test_a_mask_that_does_not_fit(mask, message):
    tx = optax_rms.rmsprop(0.1, weight_decay=0.5, weight_decay_mask=mask)
    with pytest.raises((ValueError, TypeError), match=message):
        tx.update(tree(), tx.init(tree()), tree())


TOLERANCE = {"full": 1e-4, "16bit": 0.01, "8bit": 0.1}


@each_storage
@versioned
def test_a_huge_gradient_does_not_freeze_rmsprop(storage):
    actual = steps(rmsprop(1.0, storage=storage), [1e20] + [1] * 1000)
    assert actual[[0, -1]] == pytest.approx([3.1623, 1], rel=TOLERANCE[storage])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("eps_in_sqrt", [False, True])
def test_a_square_that_underflows_gives_the_right_first_step(centered, eps_in_sqrt):
    options = {"eps": 0, "centered": centered, "eps_in_sqrt": eps_in_sqrt}
    actual = steps(rmsprop(1.0, **options), [1e-23])
    assert actual == pytest.approx(reference.rmsprop([1e-23], 1.0, **options))


@each_storage
def test_bfloat16_does_not_stall_the_average(storage):
    actual = steps(rmsprop(1.0, decay=0.999, storage=storage), [1] * 5000, jnp.bfloat16)
    assert actual[-1] == pytest.approx(1.003, rel=max(0.004, TOLERANCE[storage]))


def test_float16_does_not_lose_eps():
    assert steps(rmsprop(1.0), [0, 1e-4], jnp.float16) == pytest.approx([0, 0.9536], rel=1e-3)


@versioned
def test_centered_does_not_cancel():
    assert steps(rmsprop(1.0, centered=True), [5.3] * 136)[-1] == pytest.approx(1292.35, rel=1e-5)
    original = presets.torch_rmsprop(1.0, alpha=0.9, centered=True)
    assert steps(original, [5.3] * 136)[-1] == pytest.approx(1292.73, rel=1e-5)


def test_centered_resolves_small_noise_on_a_large_mean():
    grads = np.float32(5.3) * (1 + 1e-4 * noise(500, 8))
    expected = reference.rmsprop(grads, 1.0, eps=1e-16, centered=True)
    assert_close(steps(rmsprop(1.0, eps=1e-16, centered=True), grads), expected, rtol=0.01)


@each_storage
@pytest.mark.parametrize("eps_in_sqrt", [False, True])
@versioned
def test_zero_over_zero_is_zero(storage, eps_in_sqrt):
    actual = steps(rmsprop(1.0, eps=0, eps_in_sqrt=eps_in_sqrt, storage=storage), [0, 1])
    assert actual == pytest.approx([0, 3.1623], rel=TOLERANCE[storage])


@each_storage
@pytest.mark.parametrize("centered", [False, True])
@quick("False-full", "True-16bit")
def test_the_derivative_at_zero_is_one_over_eps(storage, centered):
    tx = rmsprop(1.0, eps_in_sqrt=False, centered=centered, storage=storage)
    assert jax.grad(lambda g: -tx.update(g, tx.init(0.0))[0])(0.0) == pytest.approx(1e8)


@versioned
def test_a_huge_gradient_leaves_an_average_that_never_forgets_alone():
    tx = presets.tf1_rmsprop(1.0, decay=1.0)
    assert steps(tx, [1e30, 2.0]) == pytest.approx([1e30, 2.0])


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("select", [lambda p: p.ndim > 1, lambda p: p.ndim != 1])
def test_a_mask_is_not_taken_for_a_schedule(compile_, select):
    def first_step(**options):
        tx = optax.inject_hyperparams(rmsprop, **options)(
            0.1, weight_decay=0.5, weight_decay_mask=partial(jax.tree.map, select)
        )
        return compile_(lambda p: tx.update(optax.tree.zeros_like(p), tx.init(p), p)[0])(tree())

    with pytest.raises(TypeError, match='static_args="weight_decay_mask"'):
        first_step()
    expected = {"bias": np.zeros(3), "kernel": -0.05 * tree()["kernel"]}
    assert_close(first_step(static_args="weight_decay_mask"), expected)


def test_a_count_that_is_set_to_0_restarts_the_corrected_average():
    tx = rmsprop(1.0, decay=0.999, bias_correction=True)
    _, state = scan(tx, 0.0, jnp.ones(5000))
    assert tx.update(1.0, optax.tree.set(state, count=jnp.int32(0)))[0] == pytest.approx(-1, 1e-3)
