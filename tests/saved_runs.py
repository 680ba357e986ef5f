"""The runs whose state each format version saves, with Flax, Orbax, Equinox and pickle.

`python tests/saved_runs.py N` saves them with the installed package into
`tests/data/format<N>.zip`. Run it once, from the commit that pins version N. A new rule adds to a
format: `python tests/saved_runs.py N-NAME` saves just the runs whose names begin with NAME.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization
from support import noise, scan

from optax_rms import (
    compensate_rounding,
    interop,
    kronecker_rmsprop,
    kronecker_rprop,
    matrix_rprop,
    presets,
    rmsprop,
    rprop,
    smorms3,
)

DATA = Path(__file__).parent / "data"
SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)
FLOORS = {"a": 0.05, "b": 0.0, "c": 0.02}
LABELS = {"a": "first", "b": "second", "c": "third"}


def sample(*leading, seed=0):
    """The shapes (2,) and () are those of global fields, which Equinox could mix up."""
    shapes = {"a": (2,), "b": (), "c": (4, 6)}
    return {
        name: 10.0**index * noise(*leading, *shape, seed=seed + index)
        for index, (name, shape) in enumerate(shapes.items())
    }


def as_complex(tree):
    return jax.tree.map(lambda x: np.complex64(x + 1j * np.cos(9 * x)), tree)


def as_bfloat16(tree):
    return optax.tree.cast(jax.tree.map(jnp.asarray, tree), jnp.bfloat16)


def imported_groups():
    """The optimizer that `from_torch` gives for two groups and a frozen tensor."""
    settings = {"lr": 0.1, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50), "foreach": None}
    weights = sample()
    state_dict = {
        "param_groups": [
            settings | {"params": [0, 2], "param_names": ["a", "b"]},
            settings | {"params": [1], "param_names": ["c"], "etas": (0.4, 1.5)},
        ],
        "state": {
            index: {"step": 1, "prev": weights[name], "step_size": np.abs(weights[name])}
            for index, name in enumerate("ac")
        },
    }
    return interop.from_torch(state_dict, lambda w: {name: w[name] for name in "abc"})[0]


def partition(*txs):
    return optax.partition(dict(zip(LABELS.values(), txs, strict=True)), LABELS)


RUNS = {
    "rprop": lambda: rprop(0.1),
    "rprop-one-array": lambda: rprop(0.1),
    "rprop-minus-16bit": lambda: rprop(0.1, variant="rprop-", storage="16bit"),
    "rprop-plus": lambda: rprop(0.1, 0.3, min_step_size=0.02, variant="rprop+"),
    "irprop-plus-16bit": lambda: rprop(0.1, variant="irprop+", storage="16bit"),
    "rprop-complex": lambda: presets.torch_rprop(0.1),
    "rprop-injected": lambda: optax.inject_hyperparams(rprop)(0.05, max_step_size=SCHEDULE),
    "rprop-imported": imported_groups,
    "rmsprop-8bit": lambda: rmsprop(0.1, storage="8bit"),
    "rmsprop-8bit-one-array": lambda: rmsprop(0.1, storage="8bit"),
    "centered-16bit": lambda: rmsprop(SCHEDULE, centered=True, momentum=0.9, storage="16bit"),
    "timm": lambda: presets.timm_rmsprop(SCHEDULE, weight_decay=0.1, decoupled_decay=True),
    "smorms3": lambda: smorms3(SCHEDULE),
    "compensated-bfloat16": lambda: optax.chain(rprop(0.1), compensate_rounding()),
    "chain": lambda: optax.chain(optax.clip(1.0), rprop(0.1, variant="irprop+"), optax.ema(0.5)),
    "chain-8bit": lambda: optax.apply_if_finite(
        optax.chain(optax.ema(0.5), rmsprop(SCHEDULE, centered=True, storage="8bit")), 3
    ),
    "partition": lambda: partition(optax.adam(0.1), rmsprop(0.1, momentum=0.9), rprop(0.1)),
    "partition-8bit": lambda: partition(
        rprop(0.1, storage="16bit"), optax.sgd(0.1, 0.9), rmsprop(SCHEDULE, storage="8bit")
    ),
    "rprop-retreating": lambda: rprop(0.1, variant="rprop+", bounds=(-1e3, 1e3), retreat=True),
    "rprop-retreating-16bit": lambda: rprop(0.1, retreat=True, storage="16bit"),
    "rprop-own-floors": lambda: rprop(0.1, 0.3, min_step_size=FLOORS, variant="rprop+"),
    "matrix": lambda: matrix_rprop(eta_minus=0.5),
    "matrix-one-array": lambda: matrix_rprop(0.1, 0.5),
    "matrix-retreating": lambda: matrix_rprop(None, 0.5, bounds=(-1e3, 1e3), retreat=True),
    "kronecker": lambda: kronecker_rprop(),
    "kronecker-one-array": lambda: kronecker_rprop(0.1),
    "kronecker-retreating": lambda: kronecker_rprop(bounds=(-1e3, 1e3), retreat=True),
    "kronecker-in-blocks": lambda: kronecker_rprop(
        block_size=4, batch_axes={"a": 1, "b": 0, "c": 0}
    ),
    "factored-rms": lambda: kronecker_rmsprop(SCHEDULE),
    "factored-rms-one-array": lambda: kronecker_rmsprop(0.1),
    "factored-rms-in-blocks": lambda: kronecker_rmsprop(
        0.1, block_size=4, batch_axes={"a": 1, "b": 0, "c": 0}
    ),
    "unused-partition": lambda: optax.partition(
        {"first": rprop(0.1), "second": rmsprop(0.1)}, lambda params: "second"
    ),
    "unused-partition-one-array": lambda: optax.partition(
        {"first": rprop(0.1), "second": rmsprop(0.1)}, lambda params: "second"
    ),
}


def inputs(name):
    """The parameters, the gradients before the save, and those after it."""
    trees = sample(), sample(7, seed=3), sample(4, seed=6)
    if name.endswith("one-array"):
        return [tree["a"] for tree in trees]
    cast = {"complex": as_complex, "bfloat16": as_bfloat16}.get(name.rpartition("-")[2])
    return cast(trees) if cast else trees


def save(name, directory):
    tx, (params, before, after) = RUNS[name](), inputs(name)
    _, state = scan(tx, params, before)
    directory.mkdir()
    (directory / "flax").write_bytes(serialization.to_bytes(state))
    (directory / "pickle").write_bytes(pickle.dumps(jax.device_get(state)))
    eqx.tree_serialise_leaves(directory / "equinox.eqx", state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "orbax", state)
    for note in directory.glob("orbax/commit_success.txt"):
        note.write_text("")  # it names the temporary directory
    (directory / "updates").write_bytes(serialization.to_bytes(scan(tx, params, after, state)[0]))


if __name__ == "__main__":
    archive = DATA / f"format{sys.argv[1]}"
    assert not archive.with_suffix(".zip").exists(), "A saved format never changes."
    with tempfile.TemporaryDirectory() as root:
        for name in RUNS:
            if name.startswith(sys.argv[1].partition("-")[2]):
                save(name, Path(root, name))
        shutil.make_archive(archive, "zip", root)
