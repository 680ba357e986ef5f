"""State is element by element and means what it seems to, in every rule and storage."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    RULES,
    assert_close,
    each,
    noise,
    options_of,
    quick,
    scan,
    steps,
)

from optax_rms import read_state, rmsprop

SIZE = 16
seeds = given(st.integers(0, 2**16))
few = settings(max_examples=5)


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
@quick(
    "permute-irprop+",
    "permute-rprop-bounded",
    "slice-rprop-minus-16bit",
    "pad-rmsprop-outside",
    "pad-rmsprop-8bit",
)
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
@quick(
    "rmsprop",
    "rmsprop-centered-momentum",
    "rmsprop-nesterov-debiased",
    "rmsprop-8bit",
    "rprop-",
    "irprop+",
)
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
@quick("rmsprop", "rmsprop-16bit", "rmsprop-coupled", "rprop-16bit", "rprop-minus-16bit")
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


def on_floats(function, state):
    return jax.tree.map(lambda x: function(x) if x.dtype.kind == "f" else x, state)


@each(RULES)
@pytest.mark.parametrize(
    ("change", "rtol"),
    [(lambda x: (x + x + x) / 3, 1e-4), (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), 0.1)],
    ids=["averaged", "cast"],
)
@quick(
    "averaged-rmsprop-nesterov-debiased",
    "averaged-rmsprop-8bit",
    "cast-rmsprop-centered-momentum",
    "cast-rmsprop-8bit",
    "cast-rprop-minus-16bit",
    "cast-smorms3",
)
def test_floats_in_the_state_are_only_numbers(make, change, rtol):
    tx = make(0.01)
    changing = optax.GradientTransformationExtraArgs(
        tx.init, lambda g, state, *args, **kw: tx.update(g, on_floats(change, state), *args, **kw)
    )
    actual, expected = (steps(t, noise(8, SIZE)) for t in (changing, tx))
    assert_close(actual, expected, rtol=rtol, atol=rtol * 0.01)
