"""State is element by element and means what it seems to, in every rule and storage."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RULES, VARIANTS, assert_close, each, noise, options_of, scan, steps

import optax_rms
from optax_rms import read_state, rmsprop, rprop, smorms3

SIZE = 16
seeds = given(st.integers(0, 2**16))
few = settings(max_examples=5)
FULL = {name: make for name, make in RULES.items() if "storage" not in options_of(make)}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_step_storage = pytest.mark.parametrize("storage", ["full", "16bit"])


@cache
def runner(make):
    return partial(scan, make(0.01))


def two_leaves(seed, *leading):
    """Their scales are far apart, as are those of the elements in each."""
    scales = np.logspace(-3, 0, SIZE, dtype="f")
    return {
        k: s * scales * noise(*leading, SIZE, seed=seed + s) for k, s in [("a", 1), ("b", 1000)]
    }


def rearranged(state, change):
    """`state` with `change` applied to each of its trees that is shaped like the parameters."""
    trees = lambda node: isinstance(node, dict) and node.keys() == {"a", "b"}  # noqa: E731
    return jax.tree.map(lambda n: change(n) if trees(n) else n, state, is_leaf=trees)


def on_leaves(function):
    return lambda tree, seed: jax.tree.map(partial(function, seed=seed), tree)


CHANGES = {
    "permute": on_leaves(lambda x, seed: x[..., np.random.default_rng(seed).permutation(SIZE)]),
    "rename": lambda tree, seed: {"a": tree["b"], "b": tree["a"]},
    "slice": lambda tree, seed: {"b": tree["b"][..., seed % 8 :][..., :8]},
    "pad": on_leaves(lambda x, seed: np.concatenate([x, np.zeros_like(x)], -1)),
}


@each(RULES)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@few
@seeds
def test_rearranging_commutes_with_a_step(make, change, seed):
    run, change = runner(make), partial(change, seed=seed)
    params, before, after = (two_leaves(seed + i, *n) for i, n in enumerate([(), (6,), (6,)]))
    params = jax.tree.map(np.tanh, params)
    _, state = jax.device_get(run(params, before))
    expected = change(jax.device_get(run(params, after, state)[0]))
    actual, _ = run(change(params), change(after), rearranged(state, change))
    assert_close(actual, expected, rtol=2e-6, atol=1e-7)


@each(RULES)
@few
@seeds
def test_one_element_never_affects_another(make, seed):
    run = runner(make)
    params, grads, rng = two_leaves(seed), two_leaves(seed + 1, 6), np.random.default_rng(seed)
    spoilt = jax.tree.map(np.copy, grads)
    spoilt["a"][:, 0] = rng.choice([1e30, -1e12, 1e-30, np.inf, np.nan], 6)
    actual, expected = (jax.device_get(run(params, g)[0]) for g in (spoilt, grads))
    np.testing.assert_array_equal(actual["a"][:, 1:], expected["a"][:, 1:])
    np.testing.assert_array_equal(actual["b"], expected["b"])


def test_members_under_pmap_are_independent():
    tx = optax.apply_if_finite(rmsprop(1.0, storage="8bit"), 3)
    grads = noise(4, 20, SIZE)
    grads[0, 3], grads[1, 5] = 1e12, np.nan
    members = jax.pmap(lambda g: scan(tx, jnp.zeros(SIZE), g)[0], devices=jax.devices("cpu"))
    updates = members(grads)
    assert_close(-np.asarray(updates)[3], steps(tx, grads[3]))


@each(RULES)
def test_zero_means_empty(make):
    """A zeroed state reads as zeros, and steps as the zeroed state in full storage does."""

    def after_zeroing(tx):
        params, grads = np.zeros(SIZE, "f"), noise(5, SIZE)
        state = optax.tree_map_params(tx, np.zeros_like, scan(tx, params, grads)[1])
        assert not any(map(np.any, jax.device_get(jax.tree.leaves(read_state(state)))))
        return scan(tx, params, np.ones_like(grads), state)[0][:3]

    actual = after_zeroing(make(0.01))
    assert np.isfinite(actual).all()
    if "storage" in options_of(make):
        assert_close(actual, after_zeroing(make(0.01, storage="full")), rtol=0.15, atol=0)


SETTINGS = {
    rmsprop: {"learning_rate": 0.1, "decay": 0.8, "eps": 0.01},
    rprop: {
        "learning_rate": 0.1,
        "eta_minus": 0.6,
        "eta_plus": 1.3,
        "min_step_size": 0.05,
        "max_step_size": 0.15,
    },
    smorms3: {"learning_rate": 0.3, "eps": 0.01},
}


@each(FULL)
def test_derivatives_match_finite_differences(x64, make):
    numbers = SETTINGS[getattr(make, "func", make)] | {
        name: value for name, value in options_of(make).items() if isinstance(value, float)
    }

    @jax.jit
    @jax.value_and_grad
    def total(at, grads):
        tx = make(**dict(zip(numbers, at[1:], strict=True)))
        return jnp.sum(scan(tx, 2.9 * jnp.tanh(grads[0]), at[0] * grads)[0] * jnp.cos(grads))

    at = np.array([1.5, *numbers.values()])
    for seed in range(3):
        grads = 0.3 + np.float64(noise(12, 8, seed=seed))
        nudges = 1e-7 * np.eye(len(at))
        expected = [(total(at + h, grads)[0] - total(at - h, grads)[0]) / 2e-7 for h in nudges]
        assert np.count_nonzero(expected) >= len(at) - 1
        assert_close(total(at, grads)[1], np.array(expected), rtol=1e-5, atol=1e-6)


@each_variant
def test_the_derivatives_of_three_rprop_steps(variant):
    def total(rate, up):
        return scan(rprop(rate, eta_plus=up, variant=variant), 0.0, -jnp.ones(3))[0].sum()

    assert jax.grad(total, (0, 1))(0.1, 1.2) == pytest.approx((3.64, 0.34))


def on_floats(function, state):
    return jax.tree.map(lambda x: function(x) if x.dtype.kind == "f" else x, state)


@each(RULES)
@pytest.mark.parametrize(
    ("change", "rtol"),
    [(lambda x: (x + x + x) / 3, 1e-4), (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), 0.1)],
    ids=["averaged", "cast"],
)
def test_floats_in_the_state_are_only_numbers(make, change, rtol):
    tx = make(0.01)
    changing = optax.GradientTransformationExtraArgs(
        tx.init, lambda g, state, *args, **kw: tx.update(g, on_floats(change, state), *args, **kw)
    )
    actual, expected = (steps(t, noise(8, SIZE)) for t in (changing, tx))
    assert_close(actual, expected, rtol=rtol, atol=rtol * 0.01)


def test_optax_finds_the_step_sizes():
    _, state = scan(rprop(0.01), 0.0, jnp.array([1.0, 1.0, -1.0]))
    assert (
        optax.tree.get(state, "step_sizes") == optax_rms.step_sizes(state) == pytest.approx(0.006)
    )


@each_variant
@each_step_storage
def test_a_ceiling_that_anneals_past_zero_wins(variant, storage):
    ceiling = lambda count: optax.linear_schedule(1.0, 0.0, 1000)(count) - 5e-8  # noqa: E731
    tx = optax.inject_hyperparams(rprop)(
        0.01, max_step_size=ceiling, variant=variant, storage=storage
    )
    actual = steps(tx, 1 + noise(1010, 4))
    assert np.isfinite(actual).all() and actual[:999].any() and not actual[1000:].any()


@pytest.mark.parametrize(
    ("make", "name", "end", "past"),
    [
        (rmsprop, "eps", 0.0, -5e-8),
        (partial(rmsprop, eps_in_sqrt=False), "eps", 0.0, -5e-8),
        (rmsprop, "decay", 0.0, -5e-8),
        (partial(rmsprop, centered=True), "decay", 0.0, -5e-8),
        (partial(rmsprop, storage="8bit"), "decay", 1.0, 1 + 2e-7),
        (rmsprop, "initial_scale", 0.0, -5e-8),
        (rprop, "min_step_size", 0.0, -5e-8),
        (partial(rprop, variant="rprop+"), "eta_minus", 0.0, -5e-8),
        (smorms3, "eps", 0.0, -5e-8),
        (smorms3, "learning_rate", 0.0, -5e-8),
    ],
)
def test_a_traced_setting_past_its_range_acts_as_at_its_end(make, name, end, past):
    @jax.jit
    def run(value):
        grads = noise(8, 4) * np.float32([1, 1e-5, 1e-9, 0])
        return scan(make(**{"learning_rate": 0.1, name: value}), grads[0], grads)[0]

    assert np.isfinite(run(past)).all()
    np.testing.assert_array_equal(run(past), run(end))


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


@each(RULES)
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
def test_momentum_survives_a_bad_gradient(storage, options, bad):
    tx = optax.chain(rmsprop(0.1, momentum=0.9, storage=storage, **options), optax.zero_nans())
    expected = np.insert(steps(tx, [1, 2, 3, 2]), 3, 0)
    assert_close(steps(tx, [1, 2, 3, bad, 2]), expected, rtol=1e-6 if storage == "full" else 0.01)
