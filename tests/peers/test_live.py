"""Presets beside the real frameworks, with random settings and a changing rate."""

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from frameworks import run, sample, torch_class
from record_trajectory import record
from recorded_runs import KERAS_SCHEDULES, replay
from support import assert_close, on_the_cpu, steps

from optax_rms import presets


def choose(seed, **choices):
    rng = np.random.default_rng(seed)
    return {name: values[rng.integers(len(values))] for name, values in choices.items()}


def rmsprop_settings(seed, decay, eps, **choices):
    rng, flag = np.random.default_rng([seed, 1]), [False, True]
    numbers = {decay: [rng.uniform(0.5, 0.999)], eps: [10 ** rng.uniform(-10, -1)]}
    optional = {"momentum": [0.0, rng.uniform(0, 0.99)], "weight_decay": [0.0, rng.uniform(0, 0.3)]}
    return choose(seed, centered=flag, **numbers, **optional, **choices)


def settings_for(framework, seed):
    flag = [False, True]
    if framework == "torch.RMSprop":
        return rmsprop_settings(seed, "alpha", "eps", maximize=flag, foreach=flag)
    if framework == "timm.RMSpropTF":
        return rmsprop_settings(seed, "alpha", "eps", decoupled_decay=flag, lr_in_momentum=flag)
    if framework == "sb3.RMSpropTFLike":
        return rmsprop_settings(seed, "alpha", "eps")
    if framework == "keras3.RMSprop":
        clip = ["clipnorm", "clipvalue", "global_clipnorm"][seed % 3]
        return rmsprop_settings(seed, "rho", "epsilon", **{clip: [None, 0.5, 8.0]})
    etas, sizes = [(0.5, 1.2), (0.3, 2.1)], [(1e-6, 50), (2e-3, 9e-3), (0.1, 1), (0, 1e-4)]
    return choose(seed, etas=etas, step_sizes=sizes, maximize=flag, foreach=flag)


LIVE = ["torch.RMSprop", "torch.Rprop", "timm.RMSpropTF", "sb3.RMSpropTFLike", "keras3.RMSprop"]


@pytest.mark.parametrize("framework", LIVE)
@pytest.mark.parametrize("seed", range(16))
def test_random_settings(framework, seed, x64):
    settings, inputs = settings_for(framework, seed), sample(seed, steps=40)
    path = replay(framework, settings, *inputs)
    assert_close(path, run(framework, settings, *inputs), rtol=0, atol=1e-10)


@pytest.mark.parametrize("framework", ["torch.RMSprop", "torch.Rprop"])
@pytest.mark.parametrize("seed", range(4))
def test_complex_weights(framework, seed, x64):
    settings, (rates, start, grads) = settings_for(framework, seed), sample(seed)
    inputs = rates, start.view(complex), grads.view(complex)
    path = replay(framework, settings, *inputs)
    assert_close(path, run(framework, settings, *inputs), rtol=0, atol=1e-10)


def test_where_pytorch_gives_nan_the_preset_does_not():
    inputs = [1.0] * 200, np.zeros(1, "f"), np.full((200, 1), 5.3, "f")
    settings = {"centered": True, "alpha": 0.9}
    assert np.isnan(run("torch.RMSprop", settings, *inputs)[-1])
    assert jnp.isfinite(replay("torch.RMSprop", settings, *inputs)).all()


@pytest.mark.parametrize("framework", [*LIVE, "jax.example_libraries.rmsprop_momentum"])
def test_a_new_recording_replays(framework, x64):
    row = record(framework, {}, seed=0, atol=1e-12)
    path = replay(framework, row["kwargs"], row["lrs"], row["params0"], row["grads"])
    assert_close(path, np.array(row["params_after_each_step"]), rtol=0, atol=row["atol"])


def test_pytorch_s_rprop_on_nan():
    inputs = [0.01] * 5, np.zeros(1, "f"), np.float32([[1], [np.nan], [1], [np.inf], [-1]])
    assert_close(replay("torch.Rprop", {}, *inputs), run("torch.Rprop", {}, *inputs))


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("RMSprop", presets.torch_rmsprop),
        ("Rprop", presets.torch_rprop),
        ("RMSpropTF", presets.timm_rmsprop),
        ("RMSpropTFLike", presets.sb3_rmsprop),
    ],
)
def test_defaults_can_be_pasted_with_a_tensor_as_the_rate(name, preset):
    optimizer = torch_class(name)([torch.ones(1)], lr=torch.tensor(0.125))
    optimizer.load_state_dict(optimizer.state_dict())  # which adds to them
    defaults = optimizer.defaults
    assert_close(steps(preset(**defaults), [1, 2, -1]), steps(preset(0.125), [1, 2, -1]))


@pytest.mark.parametrize("row", KERAS_SCHEDULES, ids=lambda row: row["class_name"])
def test_a_keras_configuration_brings_its_schedule(row):
    schedule = getattr(keras.optimizers.schedules, row["class_name"]).from_config(row["config"])
    rates = np.array(row["rates"])
    # A GPU divides roughly, so that there Keras itself starts some cycles a step early.
    with on_the_cpu():
        assert_close(np.array([schedule(count) for count in range(len(rates))]), rates)
    config = keras.optimizers.RMSprop(schedule, rho=0.0, epsilon=1e-30).get_config()
    assert_close(steps(presets.keras_rmsprop(**config), np.ones(len(rates))), rates)
