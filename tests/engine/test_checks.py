"""Parameters, gradients and states that do not fit are refused by name."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    ALL,
    KINDS,
    KRONECKER_RMS,
    MATRIX,
    RULES,
    STAGES,
    each,
    quick,
    tree,
)

import optax_rms
from optax_rms import rmsprop, rprop


@each(ALL)
def test_integer_parameters(make):
    with pytest.raises(TypeError, match=r"\['count'\] has dtype int32.*Cast.*mask"):
        make(0.1).init({"count": jnp.array([0, 0])})


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex64])
def test_compact_storage_for_a_wide_dtype(x64, dtype):
    with pytest.raises(TypeError, match=r"\['w'\].*storage=\"full\""):
        rmsprop(0.1, storage="16bit").init({"w": jnp.ones(2, dtype)})


def attempt(tx, grads, state):
    return jax.eval_shape(lambda: tx.update(grads, state, tree(), value=0.0))


@each(KINDS)
def test_gradients_that_do_not_fit(make):
    tx = make(0.1)
    state = jax.eval_shape(tx.init, tree())
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
    for grads, message in [
        (tree() | {"bias": np.ones((3, 1), "f")}, r"\['bias'\] has shape \(3, 1\).*\(3,\)"),
        (tree() | {"bias": 1.0}, r"\['bias'\] has shape \(\).*\(3,\)"),
        (tree() | {"bias": np.ones(3, int)}, r"\['bias'\] has dtype int32"),
        (tree() | {"other": 1.0}, "other"),
        ({"bias": tree()["bias"]}, "Missing: .*kernel"),
    ]:
        with pytest.raises(AssertionError, match=message):
            attempt(tx, grads, state)


@each(RULES | STAGES | MATRIX | KRONECKER_RMS)
@pytest.mark.parametrize(
    "spoil", [lambda x: x.astype(jnp.bfloat16), lambda x: x[None]], ids=["dtype", "shape"]
)
@quick(
    "dtype-rmsprop-outside",
    "dtype-irprop-",
    "dtype-irprop+",
    "dtype-smorms3",
    "dtype-matrix",
    "shape-rmsprop-outside",
)
def test_any_spoilt_leaf_of_the_state_is_named(make, spoil):
    tx = make(0.1)
    leaves, structure = jax.tree.flatten_with_path(tx.init(tree()))
    for index, (path, _) in enumerate(leaves):
        spoilt = [spoil(leaf) if i == index else leaf for i, (_, leaf) in enumerate(leaves)]
        with pytest.raises(AssertionError, match=jax.tree_util.keystr(path[-1:], simple=True)):
            attempt(tx, tree(), jax.tree.unflatten(structure, spoilt))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optax.rprop(0.1), rprop(0.1)),
        (optax.rmsprop(0.1, centered=True), rmsprop(0.1, centered=True)),
        (optax.rmsprop(0.1, momentum=0.9), rmsprop(0.1, momentum=0.9, lr_in_momentum=False)),
        (optax.rmsprop(0.1), rmsprop(0.1, storage="16bit")),
        (optax.scale_by_stddev(), optax_rms.scale_by_stddev()),
        (rmsprop(0.1, storage="8bit"), rmsprop(0.1)),
        (rmsprop(0.1, storage="8bit"), rmsprop(0.1, storage="16bit")),
        (rprop(0.1, storage="16bit"), rprop(0.1)),
    ],
)
def test_a_foreign_state_names_convert_state(theirs, ours):
    with pytest.raises(AssertionError, match="convert_state"):
        attempt(ours, tree(), theirs.init(tree()))


def test_a_message_about_many_leaves_stays_short():
    tx, params = rmsprop(0.1), {f"layer{i}": 0.0 for i in range(300)}
    with pytest.raises(AssertionError, match="and 292 more") as error:
        tx.update({f"other{i}": 0.0 for i in range(300)}, tx.init(params))
    assert len(str(error.value)) < 500


@each(RULES)
@quick("rmsprop-coupled", "rprop-", "rprop+", "rprop-16bit", "rprop-bounded")
def test_updates_go_to_their_own_leaves_whatever_order_the_containers_have(make):
    tx, params = make(0.1), OrderedDict(c=1.0, b=1.0, a=1.0)
    grads = {"a": 1.0, "b": None, "c": -1.0}
    updates, _ = tx.update(grads, tx.init(params), params, value=0.0)
    assert updates["a"] < 0 < updates["c"] and updates["b"] is None
