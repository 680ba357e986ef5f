"""Optimizers, trees and a short run, for the tests on a mesh of CPU devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import noise

from optax_rms import (
    compensate_rounding,
    presets,
    rmsprop,
    rprop,
    smorms3,
)

heavy = partial(rmsprop, 0.005, centered=True, momentum=0.9)


TXS = {
    "rmsprop": heavy(),
    "rmsprop-16bit": rmsprop(0.03, storage="16bit"),
    "rmsprop-8bit": heavy(storage="8bit"),
    "rprop": rprop(0.1),
    "rprop-16bit": rprop(0.1, variant="irprop+", storage="16bit"),
    "rprop-bounded": rprop(0.1, variant="rprop+", bounds=(-40.0, 40.0)),
    "smorms3": smorms3(0.1),
    "preset": presets.torch_rmsprop(0.02, weight_decay=0.1),
    "compensated": optax.chain(rmsprop(0.03), compensate_rounding()),
}


# For what sees only the layout of a state: bare trees, holders with a dither, and global fields.
LAYOUTS = {name: TXS[name] for name in ("rmsprop-8bit", "rprop", "rprop-16bit", "rprop-bounded")}


SPECS = {"matrix": P("x", "y"), "half": P(None, ("x", "y")), "whole": P()}


SHAPES = {"matrix": (128, 64), "half": (3, 8), "whole": (5,)}


def sample(seed):
    """Noise whose scale differs between shards."""
    tree = {
        k: noise(*s, seed=seed) * np.logspace(-2, 1, s[-1], dtype="f") for k, s in SHAPES.items()
    }
    return tree | {"half": tree["half"].astype(jnp.bfloat16)}


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))


def shard(tree, mesh):
    return jax.device_put(tree, {name: NamedSharding(mesh, SPECS[name]) for name in SPECS})


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params, value=1.0)
    return optax.apply_updates(params, updates), state


def train(step, state, place):
    params = place(sample(0))
    for seed in range(1, 6):
        params, state = step(params, state, place(sample(seed)))
    return params, state
