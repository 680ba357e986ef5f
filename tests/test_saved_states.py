"""State saved by earlier releases opens, whole, and takes the known next step.

Never rewrite the files. To save one for a new row, run this file as a script.
"""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from support import STORAGES, assert_close, scan, tree

from optax_rms import compensate_rounding, presets, rmsprop, rprop, smorms3

DIRECTORY = Path(__file__).parent / "data/saved_states"
SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)
RMSPROPS = {
    "rmsprop": {"bias_correction": True, "momentum": 0.9, "lr_in_momentum": False},
    "centered": {"centered": True, "momentum": 0.9},
}
TXS = {
    **{
        f"{name}-{storage}": rmsprop(SCHEDULE, storage=storage, **options)
        for name, options in RMSPROPS.items()
        for storage in STORAGES
    },
    **{
        f"{name}-{storage}": rprop(0.1, variant=variant, storage=storage)
        for name, variant in {"irprop-minus": "irprop-", "irprop-plus": "irprop+"}.items()
        for storage in STORAGES[:2]
    },
    "smorms3": smorms3(0.1),
    "preset": presets.keras_rmsprop(SCHEDULE, weight_decay=0.1, clipnorm=1.0),
    "compensated": optax.chain(rmsprop(1e-3), compensate_rounding()),
}


def leaf_order(state):
    """Equinox restores by position, as Flax and Orbax do by name."""
    return " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state))


@pytest.mark.parametrize("name", TXS)
def test_saved_state_takes_the_known_steps(name):
    saved = serialization.msgpack_restore((DIRECTORY / f"{name}.msgpack").read_bytes())
    like = TXS[name].init(saved["params"])
    state = serialization.from_state_dict(like, saved["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
    assert leaf_order(like) == saved["leaf_order"]
    assert_close(scan(TXS[name], saved["params"], saved["grads"], state)[0], saved["updates"])
    with pytest.raises(AssertionError):  # or the known steps would say nothing about the state
        assert_close(scan(TXS[name], saved["params"], saved["grads"])[0], saved["updates"])


def test_no_saved_state_is_forgotten():
    assert {path.stem for path in DIRECTORY.iterdir()} == set(TXS)


if __name__ == "__main__":
    for name, tx in TXS.items():
        params = optax.tree.cast(tree(), jnp.bfloat16 if name == "compensated" else jnp.float32)
        state, grads = scan(tx, params, tree(7, seed=2))[1], tree(2, seed=4)
        saved = {"params": params, "state": state, "grads": grads, "leaf_order": leaf_order(state)}
        saved["updates"] = scan(tx, params, grads, state)[0]
        if not (path := DIRECTORY / f"{name}.msgpack").exists():
            path.write_bytes(serialization.to_bytes(saved))
