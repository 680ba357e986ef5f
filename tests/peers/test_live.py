"""Presets beside the real frameworks, with random settings and a changing rate."""

import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import run, sample
from record_trajectory import record
from support import assert_close
from test_presets import replay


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
    if framework == "keras3.RMSprop":
        clip = ["clipnorm", "clipvalue", "global_clipnorm"][seed % 3]
        return rmsprop_settings(seed, "rho", "epsilon", **{clip: [None, 0.5, 8.0]})
    etas, sizes = [(0.5, 1.2), (0.3, 2.1)], [(1e-6, 50), (2e-3, 9e-3), (0.1, 1), (0, 1e-4)]
    return choose(seed, etas=etas, step_sizes=sizes, maximize=flag, foreach=flag)


LIVE = ["torch.RMSprop", "torch.Rprop", "timm.RMSpropTF", "keras3.RMSprop"]


@pytest.mark.parametrize("framework", LIVE)
@pytest.mark.parametrize("seed", range(24))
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
