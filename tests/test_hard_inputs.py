"""Gradients on which other libraries give a wrong step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import (
    KINDS,
    RULES,
    STORAGES,
    VARIANTS,
    assert_close,
    each,
    needs_params,
    noise,
    scan,
    steps,
)

from optax_rms import presets, rmsprop, rprop, smorms3

each_storage = pytest.mark.parametrize("storage", STORAGES)
TOLERANCE = {"full": 1e-4, "16bit": 0.01, "8bit": 0.1}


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


@each_storage
def test_a_huge_gradient_does_not_freeze_rmsprop(storage):
    actual = steps(rmsprop(1.0, storage=storage), [1e20] + [1] * 1000)
    assert actual[[0, -1]] == pytest.approx([3.1623, 1], rel=TOLERANCE[storage])


@pytest.mark.parametrize(
    ("tx", "exact"),
    [
        (rmsprop(1.0, centered=True), partial(reference.rmsprop, centered=True)),
        (smorms3(1.0), reference.smorms3),
    ],
)
def test_a_huge_gradient_gives_the_right_first_step(tx, exact):
    assert steps(tx, [-1e30]) == pytest.approx(exact([-1e30], 1.0))


def test_smorms3_recovers_from_a_huge_gradient():
    assert steps(smorms3(0.1), [1e30] + [1e17] * 3000)[-1] == pytest.approx(0.1, rel=1e-3)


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


@each(KINDS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_half_precision_update_is_the_float32_one_rounded(make, dtype):
    grads = (300 * noise(8, 3) * np.array([1e-6, 1e-2, 1])).astype(dtype)
    tx, params = make(0.01), jnp.ones(3, dtype)

    def run(grads):
        def step(state, grad):
            return tx.update(grad, state, params, value=1.0)[::-1]

        return jax.lax.scan(step, tx.init(params), grads)[1]

    narrow, wide = run(grads), run(grads.astype(np.float32))
    assert (narrow.dtype, wide.dtype) == (dtype, jnp.float32)
    assert_close(narrow.astype(jnp.float32), wide, rtol=2**-8)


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
def test_zero_over_zero_is_zero(storage, eps_in_sqrt):
    actual = steps(rmsprop(1.0, eps=0, eps_in_sqrt=eps_in_sqrt, storage=storage), [0, 1])
    assert actual == pytest.approx([0, 3.1623], rel=TOLERANCE[storage])


def test_zero_over_zero_is_zero_for_the_other_rules():
    assert steps(rmsprop(1.0, eps=0, centered=True), [0, 1]) == pytest.approx([0, 10 / 3])
    assert steps(smorms3(1.0, eps=0), [0, 1]) == pytest.approx([0, 3**-0.5])


@each_storage
@pytest.mark.parametrize("centered", [False, True])
def test_the_derivative_at_zero_is_one_over_eps(storage, centered):
    tx = rmsprop(1.0, eps_in_sqrt=False, centered=centered, storage=storage)
    assert jax.grad(lambda g: -tx.update(g, tx.init(0.0))[0])(0.0) == pytest.approx(1e8)


def test_the_derivative_of_smorms3_at_zero_is_zero():
    tx = smorms3(1.0)
    assert jax.grad(lambda g: tx.update(g, tx.init(0.0))[0])(0.0) == 0


@each({name: make for name, make in RULES.items() if not needs_params(make)})  # a NaN weight stays
@pytest.mark.parametrize("at", [0, 3])
def test_a_bad_gradient_shows_in_its_element_and_its_step_alone(make, at):
    clean = noise(8, 4)
    grads = clean.copy()
    grads[at, :2] = np.nan, np.inf
    actual, expected = steps(make(0.01), np.stack([grads, clean], 1)).transpose(1, 0, 2)
    is_rprop = getattr(make, "func", None) is rprop  # for which infinity has a sign
    assert np.argwhere(np.isnan(actual)).tolist() == [[at, 0], [at, 1]][: 1 if is_rprop else 2]
    np.testing.assert_array_equal(actual[:, 2:], expected[:, 2:])
    assert_close(expected, steps(make(0.01), clean))


EXTREME = {
    **RULES,
    "no-eps": partial(rmsprop, eps=0, decay=0.0, centered=True, momentum=0.9),
    "no-eps-8bit": partial(rmsprop, eps=0, decay=0.01, centered=True, storage="8bit"),
    "no-eps-smorms3": partial(smorms3, eps=0),
}


@each(EXTREME)
@pytest.mark.parametrize("width", [16, 32])
def test_finite_gradients_give_finite_updates_and_state(make, width):
    run = jax.jit(lambda grads: scan(make(1.0), jnp.zeros_like(grads[0]), grads))
    rng, info = np.random.default_rng(0), np.finfo(f"float{width}")
    ends = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max], info.dtype)
    anything = rng.integers(info.max.view(f"u{width // 8}"), size=(10, 256), dtype=f"u{width // 8}")
    sizes = np.hstack(
        [anything.view(info.dtype), rng.choice(ends, (10, 256)), np.tile(ends, (10, 1))]
    )
    for signs in (1, rng.choice([-1, 1], sizes.shape)):
        grads = (signs * sizes).astype(info.dtype)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run(grads)))


def test_a_huge_gradient_leaves_an_average_that_never_forgets_alone():
    tx = presets.tf1_rmsprop(1.0, decay=1.0)
    assert steps(tx, [1e30, 2.0]) == pytest.approx([1e30, 2.0])
