"""Rprop's bounds, its retreat, and settings for each parameter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    each_rprop_storage,
    each_variant,
    following,
    noise,
    quick,
    scan,
    steps,
    versioned,
    walk,
)

from optax_rms import matrix_rprop, rprop, step_sizes

each_rprop = pytest.mark.parametrize("make", [rprop, matrix_rprop])


@partial(jax.jit, static_argnames="variant")
def bounded_walk(start, grads, low, high, first, variant):
    tx = rprop(first, variant=variant, bounds=(low, high), max_step_size=np.inf)
    return walk(tx, start, following(grads), len(grads))[0]


@pytest.mark.parametrize("variant", ["irprop-", "rprop+"])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(d, d) for d in ("float32", "bfloat16", "float16", "float64")]
    + [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")],
)
@given(st.integers(0, 2**16))
@versioned
@quick(
    "float32-float32-rprop+",
    "bfloat16-bfloat16-rprop+",
    "bfloat16-float32-irprop-",
    "bfloat16-float32-rprop+",
)
def test_weights_stay_within_their_bounds_exactly(variant, dtype, grad_dtype, seed):
    with jax.enable_x64(dtype == "float64"):
        rng, wide = np.random.default_rng(seed), "float64" if dtype == "float64" else "float32"
        ends = rng.choice([-1, 1], (3, 256)) * 10 ** rng.uniform(-9, 3, (3, 256))
        low, start, high = np.sort(ends, axis=0)
        start = jnp.asarray(start, dtype)
        low, high = np.minimum(low, np.float64(start)), np.maximum(high, np.float64(start))
        low, high = low.astype(wide), high.astype(wide)
        grads = jnp.asarray(rng.standard_normal((30, 256)) + rng.standard_normal(256), grad_dtype)
        path = np.float64(bounded_walk(start, grads, low, high, 10 ** rng.uniform(-3, 3), variant))
    assert (low <= path).all() and (path <= high).all()


@each_variant
@each_rprop_storage
def test_a_held_weight_does_not_grow_its_step(variant, storage):
    tx = rprop(0.25, eta_plus=2.0, variant=variant, bounds=(0.0, 1.0), storage=storage)
    path, sizes = walk(tx, 0.0, following([-1.0] * 100 + [1.0]), 101)
    assert path[:3].tolist() == [0.25, 0.75, 1] and (path[2:100] == 1).all()
    assert sizes.max() == 1


@pytest.mark.parametrize("variant", ["rprop+", "irprop+"])
@each_rprop_storage
def test_an_undo_takes_back_what_was_really_moved(variant, storage):
    tx = rprop(0.5, variant=variant, bounds=(None, 1.0), storage=storage)
    path, sizes = walk(tx, 0.875, following([-1.0, 1.0, 1.0]), 3)
    assert path.tolist() == [1, 0.875, 0.625] and sizes.tolist() == [0.5, 0.25, 0.25]


@each_variant
@pytest.mark.parametrize("options", [{"bounds": (-99.0, 99.0)}, {"retreat": True}], ids=str)
@quick(
    "{'bounds': (-99.0, 99.0)}-rprop-",
    "{'bounds': (-99.0, 99.0)}-irprop-",
    "{'retreat': True}-irprop+",
)
def test_options_that_never_act_change_no_step(x64, variant, options):
    grads, values = np.float64(noise(40, 6)), noise(40)
    actual = steps(rprop(0.1, variant=variant, **options), grads, float, values)
    assert_close(actual, reference.rprop(grads, 0.1, variant=variant, values=values)[0], 0, 1e-14)


def test_bounds_may_be_a_prefix_with_arrays_lists_and_none():
    params = {"a": {"x": 0.0, "y": jnp.zeros(2)}, "b": jnp.zeros(2), "c": jnp.zeros(2), "d": 0.0}
    high = {"a": 0.5, "b": np.array([0.25, np.inf]), "c": [0, 1], "d": None}
    tx = rprop(2.0, bounds=(None, high))
    updates, _ = tx.update(jax.tree.map(lambda p: p - 1, params), tx.init(params), params)
    assert np.hstack(jax.tree.leaves(updates)).tolist() == [0.5, 0.5, 0.5, 0.25, 2, 0, 1, 2]


@each_variant
@each_rprop_storage
@quick("full-irprop+", "16bit-rprop-", "16bit-irprop+")
def test_each_parameter_may_have_its_own_sizes(variant, storage):
    first, low = {"a": 2.0**-20, "b": np.float32([1, 4])}, {"a": 2.0**-21, "b": 0.5}
    high = {"a": 2.0**-18, "b": np.float32([2, 16])}
    tx = rprop(first, 0.5, 2.0, low, high, variant=variant, storage=storage)
    grads, values = 0.5 + noise(60, 3), noise(60)
    params = {"a": 0.0, "b": jnp.zeros(2)}
    updates, state = scan(tx, params, {"a": grads[:, 0], "b": grads[:, 1:]}, values=values)
    rows = zip(*(np.hstack([t["a"], t["b"] * np.ones(2)]) for t in (first, low, high)), strict=True)
    for i, (size, *limits) in enumerate(rows):
        moves, sizes = reference.rprop(grads[:, [i]], size, 0.5, 2.0, *limits, variant, values)
        np.testing.assert_array_equal(-np.column_stack(list(updates.values()))[:, [i]], moves)
        assert np.hstack(list(step_sizes(state).values()))[i] == sizes[-1, 0]


def barrier(w, _):
    """Its minimum is at 1e-6, and it is NaN below 0."""
    return jax.value_and_grad(lambda w: jnp.sum(1e6 * w - jnp.log(w)))(w)


@each_variant
@each_rprop_storage
def test_a_run_comes_back_from_outside_its_domain(variant, storage):
    make = partial(rprop, 10.0, min_step_size=0, variant=variant, storage=storage)
    path, _ = walk(make(retreat=True), jnp.array([1.0, 1e-7]), barrier, 400)
    assert (np.asarray(path) < 0).any()
    assert_close(path[-1], np.full(2, 1e-6), rtol=1e-3, atol=0)


@each_variant
@pytest.mark.parametrize("bad", [(np.nan, -1.0), (np.inf, -1.0), (0.0, np.nan), (0.0, -np.inf)])
def test_each_failure_halves_the_last_move_of_every_weight(variant, bad):
    rows = jnp.array([(1.0, -1.0), bad, bad, (0.5, -1.0)])
    gradient = lambda _, t: (rows[t, 0], jnp.array([rows[t, 1], 1.0, 0.0]))  # noqa: E731
    path, sizes = walk(rprop(1.0, variant=variant, retreat=True), jnp.zeros(3), gradient, 4)
    assert path.T.tolist() == [[1, 0.5, 0.25, 0.5], [-1, -0.5, -0.25, -0.5], [0, 0, 0, 0]]
    assert sizes[-1].tolist() == [0.25, 0.25, 1]


@versioned
@each_rprop
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@quick("float32-rprop", "bfloat16-matrix_rprop")
def test_a_retreat_ends_at_the_good_point_exactly(make, dtype):
    start = jnp.array([1e-9, 1.01, -3.3], dtype)
    gradient = lambda w, t: (jnp.where(t > 0, jnp.nan, 1.0), jnp.ones_like(w))  # noqa: E731
    path = np.float32(walk(make(1.0, retreat=True), start, gradient, 99)[0])
    np.testing.assert_array_equal(path[np.isfinite(path).all(1)][-1], np.float32(start))


@each_rprop
@quick("rprop")
def test_with_nowhere_to_go_back_to_the_failure_shows(make):
    tx = make(1.0, retreat=True)
    assert np.isnan(tx.update(np.nan, tx.init(5.0), 5.0)[0])
    _, state = tx.update([0.0, 1.0], tx.init([5.0, 5.0]), [5.0, 5.0])
    assert np.isnan(tx.update([np.nan, None], state, [5.0, 4.0])[0][0])
    # One bad micro-batch stays in the mean of `MultiSteps` for good.
    grads = np.float32([1, 1, np.nan] + [1] * 99)
    assert np.isnan(scan(optax.MultiSteps(tx, 2), 5.0, grads)[0][-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "cross: the lower is 1 and the upper is 0"),
        ({"bounds": (0, {"w": np.array([1, -1])})}, r"params\['w'\] cross"),
        (
            {"bounds": (np.zeros(3), None)},
            r"bounds\[0\] has shape \(3,\).*\['w'\] has shape \(2,\)",
        ),
        ({"bounds": ({"v": 0}, None)}, r"bounds\[0\] has nothing for params\['w'\]"),
        ({"bounds": ({"w": (0, 1)}, None)}, r"bounds\[0\] has nothing for params\['w'\]"),
        ({"bounds": [(0, 1)] * 3}, r"must be a pair \(low, high\)"),
        ({"bounds": (np.nan, 1)}, r"bounds\[0\] must be a number below infinity"),
        ({"max_step_size": {"w": np.array([1, 1e-9])}}, "is above max_step_size"),
        ({"min_step_size": {"w": -1}}, r"min_step_size\['w'\] must be finite and at least 0"),
        ({"max_step_size": None}, "max_step_size must be a real number"),
        ({"bounds": (0, 1)}, "bounds needs the weights"),
        ({"retreat": True}, "retreat needs the weights"),
    ],
)
def test_bad_options(options, message):
    params = {"w": jnp.zeros(2)}
    with pytest.raises((ValueError, TypeError), match=message):
        tx = rprop(0.1, **options)
        tx.update(params, tx.init(params))


@pytest.mark.parametrize("variant", ["irprop-", "rprop+"])
@pytest.mark.parametrize(
    "options",
    [
        {"min_step_size": {"a": 0.25, "b": 0.125}},
        {"max_step_size": {"a": 0.75, "b": 1.5}},
        {"bounds": ({"a": -1.0, "b": -2.0}, 9.0)},
        {"bounds": (-1.0, {"a": 0.0, "b": 0.25})},
    ],
    ids=str,
)
@quick(
    "{'max_step_size': {'a': 0.75, 'b': 1.5}}-irprop-",
    "{'bounds': (-1.0, {'a': 0.0, 'b': 0.25})}-irprop-",
    "{'bounds': (-1.0, {'a': 0.0, 'b': 0.25})}-rprop+",
)
def test_leaves_that_differ_in_one_option_do_not_share_it(variant, options):
    grads = np.float32([1] * 5 + [-1, 1] * 6 + [-1] * 20)
    both, _ = scan(
        rprop(0.5, variant=variant, **options), {"a": 0.0, "b": 0.0}, {"a": grads, "b": grads}
    )
    assert not np.array_equal(both["a"], both["b"])
    for name in both:
        own = jax.tree.map(
            lambda x, name=name: x[name] if isinstance(x, dict) else x,
            list(options.values()),
            is_leaf=lambda x: isinstance(x, dict),
        )
        alone = rprop(0.5, variant=variant, **dict(zip(options, own, strict=True)))
        np.testing.assert_array_equal(both[name], scan(alone, 0.0, grads)[0])


def test_leaves_of_two_dtypes_do_not_share_their_rounded_bounds():
    params, tx = [jnp.float32(0), jnp.bfloat16(0)], rprop(1.0, bounds=(None, 0.3))
    updates, _ = tx.update([jnp.float32(-1)] * 2, tx.init(params), params)
    assert updates == [np.float32(0.3), 0.298828125]
