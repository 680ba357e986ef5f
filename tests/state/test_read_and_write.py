"""`read_state` and `write_state`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    ALL,
    KINDS,
    MATRIX,
    assert_close,
    each,
    quick,
    scan,
    tree,
)

from optax_rms import read_state, rmsprop, rprop, smorms3, write_state


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (rmsprop(0.1, decay=0.75), {"mean_square": 1}),
        (rmsprop(0.1, decay=0.75, bias_correction=True, storage="8bit"), {"mean_square": 1}),
        (rmsprop(0.1, decay=0.75, centered=True), {"mean": -0.5, "variance": 0.75}),
        (rmsprop(0.1, 0.75, momentum=0.9), {"mean_square": 1, "momentum": -0.2}),
        (
            rmsprop(0.1, 0.75, momentum=0.9, lr_in_momentum=False),
            {"mean_square": 1, "momentum": -2},
        ),
        (rprop(0.25, storage="16bit"), {"step_size": 0.25, "sign": -1}),
        (smorms3(0.1), {"mean": -1, "mean_square": 2, "memory": 1.5}),
        (optax.chain(optax.trace(0.9), rmsprop(0.1, decay=0.75)), {"mean_square": 1}),
    ],
)
def test_what_each_name_means(tx, expected):
    read = read_state(tx.update(-2.0, tx.init(0.0))[1])
    assert read == pytest.approx(expected, rel=1e-4)
    assert {value.dtype for value in read.values()} == {np.dtype("float32")}


@each(ALL)
@quick(
    "rmsprop-centered-momentum", "rmsprop-nesterov-debiased", "rmsprop-coupled", "matrix-bounded"
)
def test_writing_is_the_inverse_of_reading(make):
    tx = optax.apply_if_finite(optax.chain(optax.clip(9.0), make(0.1)), 3)
    state, other = (scan(tx, tree(), tree(5, seed=seed))[1] for seed in (2, 4))
    chex.assert_trees_all_equal(write_state(state, **read_state(state)), state)
    written = write_state(other, **read_state(state))
    chex.assert_trees_all_equal_shapes_and_dtypes(written, state)
    assert_close(
        read_state(written), read_state(state), rtol=1e-6 * (make in MATRIX.values()), atol=0
    )
    if make in KINDS.values():
        compiled = jax.jit(lambda old, new: write_state(old, **read_state(new)))
        assert_close(compiled(other, state), written, rtol=1e-5 * (make in MATRIX.values()), atol=0)


@pytest.mark.parametrize("storage", ["full", "16bit"])
def test_writing_one_of_rprop_s_buffers_keeps_the_other(storage):
    tx = rprop(0.5, variant="rprop+", storage=storage)
    _, state = scan(tx, 0.0, jnp.array([1.0, -1.0]))  # Δ is about to shrink
    assert tx.update(1.0, write_state(state, step_size=2.0))[0] == -2
    assert read_state(write_state(state, sign=1.0)) == {"step_size": 0.25, "sign": 1}


def test_partitions_are_merged_even_by_branches():
    params = {"a": tree(), "b": tree(), "c": tree()}
    txs = {"a": rmsprop(0.1), "b": rmsprop(0.1, momentum=0.5), "c": optax.sgd(0.1, 0.9)}
    tx = optax.partition(txs, {name: name for name in params})
    squares, masked = jax.tree.map(np.square, params), optax.MaskedNode()
    state = write_state(tx.init(params), mean_square=squares, momentum=params | {"a": None})
    expected = {
        "mean_square": squares | {"c": masked},
        "momentum": {"a": masked, "b": params["b"], "c": masked},
    }
    chex.assert_trees_all_equal(read_state(state), expected)


def test_none_leaves_a_leaf_as_it_is():
    state = rmsprop(0.1, initial_scale=3.0).init({"a": 0.0, "b": 0.0})
    written = write_state(state, mean_square={"a": None, "b": 5.0})
    assert read_state(written) == {"mean_square": {"a": 3, "b": 5}}


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ({"momentum": tree()}, "no 'momentum' to write. It has mean_square"),
        ({"mean_square": {"bias": -np.ones(3), "kernel": None}}, "at least 0, but holds -1"),
        ({"mean_square": {"bias": np.full(3, np.nan), "kernel": None}}, "holds nan"),
        ({"mean_square": {"bias": np.ones(4), "kernel": None}}, r"bias has shape \(4,\).*\(3,\)"),
        (
            {"mean_square": {"bias": None, "other": 1.0}},
            r"Missing: kernel. Extra: other",
        ),
    ],
)
def test_what_cannot_be_written(trees, message):
    with pytest.raises(ValueError, match=message):
        write_state(rmsprop(0.1).init(tree()), **trees)


def test_a_sign_must_be_one():
    with pytest.raises(ValueError, match=r"sign of params must be −1, 0 or 1, but holds 0\.5"):
        write_state(rprop(0.1).init(0.0), sign=0.5)


def test_a_traced_negative_square_becomes_zero():
    state = jax.jit(write_state)(rmsprop(0.1, storage="16bit").init(0.0), mean_square=-1.0)
    assert read_state(state) == {"mean_square": 0}


def test_another_optimizer_s_state_is_refused():
    with pytest.raises(ValueError, match="no state of an optax_rms rule"):
        read_state(optax.sgd(0.1, 0.9).init(tree()))


def test_with_bias_correction_a_mean_square_must_be_as_old_as_the_count():
    tx = rmsprop(1.0, decay=0.999, bias_correction=True)
    _, state = scan(tx, 0.0, jnp.ones(50))
    with pytest.raises(ValueError, match="Write a typical value"):
        write_state(state, mean_square=0.0)
    with pytest.raises(ValueError, match="Set the count of the run first"):
        write_state(tx.init(0.0), **read_state(state))
    placed = write_state(optax.tree.set(tx.init(0.0), count=jnp.int32(50)), **read_state(state))
    assert tx.update(1.0, placed)[0] == tx.update(1.0, state)[0]
