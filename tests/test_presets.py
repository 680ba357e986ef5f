"""Presets against runs recorded from the real frameworks. `tests/peers` runs them live."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import assert_close, noise, scan, steps, tree

import optax_rms
from optax_rms import presets

ROOT = Path(__file__).parents[1]
RUNS = json.loads((ROOT / "tests/data/trajectories.json").read_text())
PRESETS = {
    "torch.RMSprop": presets.torch_rmsprop,
    "torch.Rprop": lambda rates, **settings: presets.torch_rprop(float(rates(0)), **settings),
    "timm.RMSpropTF": presets.timm_rmsprop,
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


@pytest.mark.parametrize("run", RUNS, ids=[f"{run['framework']}-{run['seed']}" for run in RUNS])
def test_recorded_runs_replay(run):
    with jax.enable_x64(run["dtype"] == "float64"):
        path = replay(run["framework"], run["kwargs"], run["lrs"], run["params0"], run["grads"])
    assert_close(path, np.array(run["params_after_each_step"]), rtol=0, atol=run["atol"])


GRADS = 3 * noise(10, 4)


def clipped_to_norm(grads, norm):
    return grads * np.minimum(1, norm / np.linalg.norm(grads, axis=1, keepdims=True))


def test_legacy_keras_decay_is_of_the_rate_and_zero_epsilon_is_the_default():
    tx = presets.legacy_keras_rmsprop(lr=0.1, decay=0.5, epsilon=0, clipvalue=2.0, clipnorm=3.0)
    raw = GRADS * np.array([1e-7, 1, 1, 1])
    grads = clipped_to_norm(np.clip(raw, -2, 2), 3)
    expected = reference.rmsprop(grads, lambda t: 0.1 / (1 + t / 2), eps=1e-7, eps_in_sqrt=False)
    assert_close(steps(tx, raw), expected)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_legacy_keras_moves_epsilon_with_a_traced_momentum(momentum):
    tx = optax.inject_hyperparams(presets.legacy_keras_rmsprop)(0.1, momentum=momentum, epsilon=0.3)
    expected = reference.rmsprop(GRADS, 0.1, eps=0.3, eps_in_sqrt=momentum > 0, momentum=momentum)
    assert_close(steps(tx, GRADS), expected)


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
def test_keras_clips_by_leaf_or_by_tree(option):
    tx = presets.keras_rmsprop(0.1, **{option: 2.0})
    updates, _ = scan(tx, [jnp.zeros(2)] * 2, [GRADS[:, :2], GRADS[:, 2:]])
    parts = np.split(GRADS, 2 if option == "clipnorm" else 1, axis=1)
    clipped = np.hstack([clipped_to_norm(part, 2) for part in parts])
    assert_close(-np.hstack(updates), reference.rmsprop(clipped, 0.1, eps=1e-7))


def test_an_injected_zero_turns_keras_clipping_off():
    tx = optax.inject_hyperparams(presets.keras_rmsprop)(0.1, clipnorm=0.0)
    assert_close(steps(tx, GRADS), reference.rmsprop(GRADS, 0.1, eps=1e-7))


@pytest.mark.parametrize("make", [presets.torch_rmsprop, presets.torch_rprop])
def test_torch_treats_a_complex_number_as_two_reals(make):
    pairs = steps(make(maximize=True), GRADS)
    actual = steps(make(), -GRADS[:, :2] - 1j * GRADS[:, 2:], jnp.complex64)
    assert_close(actual, pairs[:, :2] + 1j * pairs[:, 2:])


def test_torch_rprop_clamps_the_first_step():
    assert steps(presets.torch_rprop(9.0, step_sizes=(0.5, 2)), [1]) == 2
    assert steps(presets.torch_rprop(0.0, step_sizes=(0.5, 2)), [1]) == 0.5


@pytest.mark.parametrize("name", [name for name in presets.__all__ if name != "torch_rprop"])
def test_no_buffer_is_kept_for_nothing(name):
    make = getattr(presets, name)
    for storage, size in {"full": 4, "16bit": 2, "8bit": 1}.items():
        state = make(0.1, storage=storage).init(jnp.zeros(1000))
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 1000 == size


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (presets.keras_rmsprop, {"use_ema": True}, "use_ema=True.*optax.ema"),
        (presets.keras_rmsprop, {"loss_scale_factor": 8.0}, "optax.scale"),
        (presets.keras_rmsprop, {"gradient_accumulation_steps": 2}, "optax.MultiSteps"),
        (presets.keras_rmsprop, {"clipnorm": 1, "clipvalue": 1}, "one clipping option"),
        (presets.keras_rmsprop, {"rho": 2}, "rho must be"),
        (presets.legacy_keras_rmsprop, {"clipnorm": 1, "global_clipnorm": 1}, "Keep one"),
        (presets.legacy_keras_rmsprop, {"clipvalue": 0}, "clipvalue must be"),
        (presets.timm_rmsprop, {"caution": True, "momentum": 0.9}, "caution=True.*chain"),
        (
            presets.timm_rmsprop,
            {"corrected_weight_decay": True, "decoupled_decay": True, "weight_decay": 0.1},
            "add_decayed_weights",
        ),
        (presets.tf1_rmsprop, {"epsilon": -1}, "epsilon must be"),
        (presets.torch_rmsprop, {"alpha": 1.5}, "alpha must be"),
        (presets.torch_rmsprop, {"weight_decay": -1}, "weight_decay must be"),
        (presets.torch_rprop, {"etas": 0.5}, "etas must be a pair"),
    ],
)
def test_refused_options(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(0.1, **options)


def test_weight_decay_needs_params():
    tx = presets.torch_rmsprop(weight_decay=0.1)
    with pytest.raises(ValueError, match=r"weight_decay=0\.1 needs the weights"):
        tx.update(tree(), tx.init(tree()))
