"""What every rule does with gradients that are huge, tiny, narrow or not finite."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import (
    KINDS,
    RULES,
    assert_close,
    each,
    needs_params,
    noise,
    quick,
    scan,
    steps,
    versioned,
)

import optax_rms
from optax_rms import rmsprop, rprop, smorms3


@pytest.mark.parametrize(
    ("tx", "exact"),
    [
        (rmsprop(1.0, centered=True), partial(reference.rmsprop, centered=True)),
        (smorms3(1.0), reference.smorms3),
    ],
)
@versioned
def test_a_huge_gradient_gives_the_right_first_step(tx, exact):
    assert steps(tx, [-1e30]) == pytest.approx(exact([-1e30], 1.0))


@each(KINDS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@quick(
    "bfloat16-scale_by_rms",
    "float16-rprop-16bit",
    "float16-kronecker-bounded",
    "float16-torch_rmsprop",
)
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


@versioned
def test_zero_over_zero_is_zero_for_the_other_rules():
    assert steps(rmsprop(1.0, eps=0, centered=True), [0, 1]) == pytest.approx([0, 10 / 3])
    assert steps(smorms3(1.0, eps=0), [0, 1]) == pytest.approx([0, 3**-0.5])


@each({name: make for name, make in RULES.items() if not needs_params(make)})  # a NaN weight stays
@pytest.mark.parametrize("at", [0, 3])
@quick(
    "0-rmsprop",
    "0-rmsprop-centered-momentum",
    "0-rmsprop-outside",
    "0-rmsprop-8bit",
    "0-rprop+",
    "3-rmsprop-outside",
)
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
@quick("16-rmsprop", "16-irprop+", "32-rprop+", "32-rprop-16bit", "32-no-eps-8bit")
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


@each(RULES)
@quick("rmsprop-outside", "rprop-bounded")
def test_clean_gradients_make_no_nan_on_the_way(make):
    tx = optax.chain(
        optax_rms.clip_by_global_norm(1.0), make(0.01), optax_rms.compensate_rounding()
    )
    params = jnp.ones(3, jnp.bfloat16)
    with jax.debug_nans(True), jax.disable_jit():
        state = tx.init(params)
        for grad in (0 * params, params.at[0].set(0), -params):
            updates, state = tx.update(grad, state, params, value=1.0)
    assert np.isfinite(np.float32(updates)).all()


@pytest.mark.parametrize("storage", ["full", "16bit"])
@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"centered": True}], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@quick(
    "nan-{'nesterov': True}-16bit",
    "nan-{'centered': True}-full",
    "nan-{'centered': True}-16bit",
    "inf-{'centered': True}-full",
)
def test_momentum_survives_a_bad_gradient(storage, options, bad):
    tx = optax.chain(rmsprop(0.1, momentum=0.9, storage=storage, **options), optax.zero_nans())
    expected = np.insert(steps(tx, [1, 2, 3, 2]), 3, 0)
    assert_close(steps(tx, [1, 2, 3, bad, 2]), expected, rtol=1e-6 if storage == "full" else 0.01)
