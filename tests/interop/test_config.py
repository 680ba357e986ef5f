"""An import can be built again from plain data."""

import json

import chex
import jax
import numpy as np
import optax
import pytest
from support import assert_close, noise, scan, tree

from optax_rms import read_state
from optax_rms.interop import config_of, convert_state, from_config, from_torch

PARAMS = tree() | {"frozen": noise(2)}
GRADS = tree(4, seed=2) | {"frozen": noise(4, 2)}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)


def imported(**options):
    """Two groups with state, and between them one that is frozen."""
    shared = {"alpha": 0.9, "eps": 1e-3, "momentum": 0.9, "centered": False, "foreach": None}
    groups = [
        shared | {"params": [index], "param_names": [name], "lr": 0.1 * (index + 1)}
        for index, name in enumerate(["kernel", "frozen", "bias"])
    ]
    state = {
        index: {"step": 5, "square_avg": PARAMS[name] ** 2, "momentum_buffer": PARAMS[name]}
        for index, name in [(0, "kernel"), (2, "bias")]
    }
    return from_torch({"param_groups": groups, "state": state}, dict, names=PARAMS, **options)


def through_json(tx):
    return json.loads(json.dumps(config_of(tx)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate": SCHEDULE},
        {"learning_rate": [SCHEDULE, 0.0, np.float32(0.25)]},
        {"momentum": lambda count: 0.5 + SCHEDULE(count)},
    ],
    ids=["saved rates", "a schedule", "a list", "a momentum schedule"],
)
def test_it_gives_the_same_optimizer(options):
    tx, state = imported(**options)
    again = from_config(through_json(tx), **options)
    assert config_of(again) == config_of(tx) == through_json(tx)
    chex.assert_trees_all_equal_shapes_and_dtypes(again.init(PARAMS), state)
    chex.assert_trees_all_equal(scan(again, PARAMS, GRADS, state), scan(tx, PARAMS, GRADS, state))
    for name in options:
        with pytest.raises(ValueError, match=f"Pass it again as {name}="):
            from_config(through_json(tx))


def test_one_schedule_cannot_stand_for_a_list():
    tx, state = imported(learning_rate=[SCHEDULE] * 3)
    with pytest.raises(ValueError, match="Pass a list"):
        from_config(config_of(tx), learning_rate=SCHEDULE)
    again = from_config(config_of(tx), learning_rate=[SCHEDULE] * 3)
    chex.assert_trees_all_equal(scan(again, PARAMS, GRADS, state), scan(tx, PARAMS, GRADS, state))


def test_a_number_in_place_of_a_schedule_keeps_the_structure():
    tx, state = imported(learning_rate=SCHEDULE)
    again = from_config(config_of(tx), learning_rate=0.1)
    plain, plain_state = imported()
    assert_close(scan(again, PARAMS, GRADS, state)[0], scan(plain, PARAMS, GRADS, plain_state)[0])


def test_an_import_becomes_compact():
    tx, state = imported()
    compact = from_config(config_of(tx), storage="16bit")
    small = convert_state(state, compact.init(PARAMS))
    assert_close(read_state(small), read_state(state), rtol=0.004)
    assert {leaf.itemsize for leaf in jax.tree.leaves(small) if leaf.ndim} == {2}
    assert_close(scan(compact, PARAMS, GRADS, small)[0], scan(tx, PARAMS, GRADS, state)[0], 0, 0.02)


def test_what_has_no_config_and_what_is_none():
    tx, _ = imported()
    with pytest.raises(TypeError, match=r"before any optax\.chain"):
        config_of(optax.chain(tx))
    with pytest.raises(ValueError, match=r"json\.loads"):
        from_config(json.dumps(config_of(tx)))


def test_a_saved_config_of_version_1_opens():
    group = {"preset": "keras_rmsprop", "leaves": [["a"], ["b"]]}
    group["options"] = {"learning_rate": 0.5, "rho": 0.0, "epsilon": 0.0, "weight_decay": 0.5}
    config = {"version": 1, "groups": [group], "frozen": [["c"]], "undecayed": [["b"]]}
    tx, ones = from_config(config | {"rate_shares": [1.0]}), dict.fromkeys("abc", 1.0)
    assert tx.update(ones, tx.init(ones), ones)[0] == {"a": -0.75, "b": -0.5, "c": 0}
