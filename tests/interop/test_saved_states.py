"""State saved by each release opens, whole, and takes the known next steps.

The files never change. `saved_runs.py` saves those of a new format version.
"""

import pickle
import shutil
import zipfile

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference
from flax import serialization
from saved_runs import DATA, RUNS, SCHEDULE, inputs
from support import (
    STORAGES,
    assert_close,
    assert_is_a_refusal,
    quick,
    scan,
    versioned,
)

from optax_rms import (
    compensate_rounding,
    kronecker_rprop,
    presets,
    read_state,
    rmsprop,
    rprop,
    smorms3,
)
from optax_rms.interop import convert_state, saved_layout

DIRECTORY = DATA / "saved_states"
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


def tolerance(name):
    """Of a later step, relative to the largest. Compact state now rounds otherwise than it did."""
    return 0.25 if "8bit" in name else 0.01 if "16bit" in name else 1e-5


def assert_known_steps(tx, params, grads, state, expected, rtol):
    def is_right(state):
        actual, known = jax.tree.map(np.complex64, (scan(tx, params, grads, state)[0], expected))
        fits = jax.tree.map(lambda a, b: abs(a - b).max() <= rtol * abs(b).max(), actual, known)
        return all(jax.tree.leaves(fits))

    assert all(np.isfinite(x).all() for x in jax.tree.leaves(read_state(state)))
    assert is_right(state)
    assert not is_right(tx.init(params))  # or the known steps would say nothing about the state


@pytest.mark.parametrize("name", TXS)
@quick("rmsprop-16bit", "irprop-minus-16bit", "irprop-plus-full", "irprop-plus-16bit")
def test_flax_files_of_format_1(name):
    saved = serialization.msgpack_restore((DIRECTORY / f"{name}.msgpack").read_bytes())
    tx, params = TXS[name], saved["params"]
    template = saved_layout(tx.init(params), 1)
    state = serialization.from_state_dict(template, saved["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, template)
    order = " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(template))
    assert order == saved["leaf_order"]
    state = convert_state(state, tx.init(params))
    assert_known_steps(tx, params, saved["grads"], state, saved["updates"], tolerance(name))


def test_no_saved_state_is_forgotten():
    assert {path.stem for path in DIRECTORY.iterdir()} == set(TXS)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for archive in DATA.glob("format*.zip"):
        shutil.unpack_archive(archive, root / archive.stem.partition("-")[0])
    return root


def restore(library, directory, template):
    if library == "flax":
        return serialization.from_bytes(template, (directory / "flax").read_bytes())
    if library == "equinox":
        return eqx.tree_deserialise_leaves(directory / "equinox.eqx", template)
    if library == "pickle":
        return pickle.loads((directory / "pickle").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(directory / "orbax", template)


def assert_steps_of_release_0_4(state, grads, expected):
    """Kronecker Rprop's formula has changed, so the old one runs from the migrated state."""
    factors = [[np.float64(x[0]) for x in own] for own in state.factors.values()]
    last, grads = ([np.array(x, float) for x in jax.tree.leaves(t)] for t in (state[1], grads))
    steps = reference.kronecker_rprop(list(zip(*grads, strict=True)), start=(factors, last))
    assert_close([-x for x in steps], jax.tree.leaves(expected), rtol=1e-4)


WRAPPED = ("chain", "chain-8bit", "partition", "partition-8bit")  # these hold optax's states too
SAVED = [
    (int(archive.stem.partition("-")[0].removeprefix("format")), path.name)
    for archive in sorted(DATA.glob("format*.zip"))
    for path in zipfile.Path(archive).iterdir()
]


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(version, name, marks=[versioned] * (name in WRAPPED))
        for version, name in sorted(SAVED)
    ],
)
@quick("1-rprop-plus", "2-centered-16bit", "2-rprop-retreating-16bit")
def test_every_library_s_file_opens_or_fails(archives, version, name):
    directory, tx = archives / f"format{version}" / name, RUNS[name]()
    params, _, grads = inputs(name)
    like = tx.init(params)
    expected = serialization.from_bytes(grads, (directory / "updates").read_bytes())
    template = saved_layout(like, version)
    is_unchanged = jax.tree.structure(template) == jax.tree.structure(like)
    saved = restore("flax", directory, template)
    first, rtol = convert_state(saved, like), tolerance(name) if version < 2 else 1e-5
    if version == 2 and name.startswith("kronecker"):
        assert_steps_of_release_0_4(first, grads, expected)
    else:
        assert_known_steps(tx, params, grads, saved if is_unchanged else first, expected, rtol)

    for library in ("flax", "orbax", "equinox", "pickle"):
        restored = restore(library, directory, template)
        chex.assert_trees_all_equal(convert_state(restored, like), first)
        if is_unchanged:  # so the template was the state from init
            chex.assert_trees_all_equal(restored, restore("pickle", directory, None))
        elif library == "pickle":
            with pytest.raises(AssertionError, match="convert_state"):
                scan(tx, params, grads, restored)
        else:
            with pytest.raises(Exception) as refusal:
                restore(library, directory, like)
            assert_is_a_refusal(library, refusal.value)


def test_the_template_may_be_mere_shapes():
    like = RUNS["partition-8bit"]().init(inputs("partition-8bit")[0])
    shapes = saved_layout(jax.eval_shape(lambda: like), 1)
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, saved_layout(like, 1))
    with pytest.raises(ValueError, match=r"version must be 1 .* got 4"):
        saved_layout(like, 4)


def test_the_nan_that_format_1_left_in_the_momentum_means_0():
    tx = rmsprop(0.1, momentum=0.9)
    fresh = tx.init(0.0)
    state = (*fresh[:2], optax.TraceState(jnp.float32(np.nan)))
    assert tx.update(1.0, state)[0] == tx.update(1.0, fresh)[0]
    assert read_state(state)["momentum"] == 0


def test_format_1_in_float64_is_not_cast_before_it_is_decoded():
    like = rprop(0.1).init(0.0)
    unsigned = (np.float64(0.25).view(np.int64) | 1).view(np.float64)
    old = type(saved_layout(like, 1))(unsigned, np.ones(2), np.float64(0))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        convert_state(old, like)
    with jax.enable_x64(True):
        assert read_state(convert_state(old, like)) == {"step_size": 0.25, "sign": 0}


def test_kronecker_rprop_s_diagonals_of_format_2_open_for_each_of_many_runs():
    params = {"long": np.zeros((600, 2), "f"), "short": np.zeros(3, "f")}
    like = jax.vmap(lambda _: kronecker_rprop().init(params))(np.arange(2))
    old = saved_layout(like, 2)
    assert old.step_factors.shape == (2, 600 + 4 + 9)
    numbers = 1 + np.arange(2 * 613, dtype="f").reshape(2, 613)
    new = convert_state(old._replace(step_factors=numbers), like).factors
    (rows, columns), (short,) = new.values()
    assert (rows[1].diagonal(0, 1, 2).ravel() == numbers[1, :600]).all()
    assert np.count_nonzero(rows) == 2 * 600
    assert (np.c_[columns.reshape(2, 4), short.reshape(2, 9)] == numbers[:, 600:]).all()
    with pytest.raises(ValueError, match=r"612 step_factors.*need 613"):
        convert_state(old._replace(step_factors=numbers[:, 1:]), like)
