"""Runs recorded from the real frameworks, and our counterpart to each."""

import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from support import scan

import optax_rms
from optax_rms import presets

ROOT = Path(__file__).parents[1]


RUNS = json.loads((ROOT / "tests/data/trajectories.json").read_text())


KERAS_SCHEDULES = json.loads((ROOT / "tests/data/keras_schedules.json").read_text())
PRESETS = {
    "torch.RMSprop": presets.torch_rmsprop,
    "torch.Rprop": lambda rates, **settings: presets.torch_rprop(float(rates(0)), **settings),
    "timm.RMSpropTF": presets.timm_rmsprop,
    "sb3.RMSpropTFLike": presets.sb3_rmsprop,
    "tf1.RMSPropOptimizer": presets.tf1_rmsprop,
    "keras3.RMSprop": presets.keras_rmsprop,
    "tf_keras.RMSprop": presets.keras_rmsprop,
    "tf_keras.legacy.RMSprop": presets.legacy_keras_rmsprop,
}


def from_the_manual(framework):
    """The manual's row for a framework: its arguments with their defaults, and our expression."""
    rows = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
    name = framework.replace("mlx.", "mlx.optimizers.").replace("mxnet.", "mxnet.optimizer.")
    name = name.replace("sonnet.", "sonnet.optimizers.").replace(
        "libraries.", "libraries.optimizers."
    )
    row = re.search(rf"\| `{re.escape(name)}\((.*?)\)` \| `(.*?)` \|", rows)
    return eval(f"lambda {row[1]}: {row[2]}", vars(optax) | {"rmsprop": optax_rms.rmsprop})


def replay(framework, settings, rates, start, grads):
    """The weights after each step of our counterpart to a framework's optimizer."""
    make = PRESETS.get(framework) or from_the_manual(framework)
    rates, start, grads = map(jnp.array, (rates, start, grads))
    updates, _ = scan(make(lambda count: rates[count], **settings), start, grads)
    return np.cumsum([start, *np.asarray(updates)], axis=0)[1:]
