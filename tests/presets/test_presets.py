"""Presets against runs recorded from the real frameworks. `tests/peers` runs them live."""

import inspect
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from recorded_runs import RUNS, replay
from support import assert_close, noise, scan, steps, tree

from optax_rms import presets


@pytest.mark.parametrize("run", RUNS, ids=[f"{run['framework']}-{run['seed']}" for run in RUNS])
def test_recorded_runs_replay(run):
    with jax.enable_x64(run["dtype"] == "float64"):
        path = replay(run["framework"], run["kwargs"], run["lrs"], run["params0"], run["grads"])
    assert_close(path, np.array(run["params_after_each_step"]), rtol=0, atol=run["atol"])


GRADS = 3 * noise(10, 4)


def clipped_to_norm(grads, norm):
    return grads * np.minimum(1, norm / np.linalg.norm(grads, axis=1, keepdims=True))


INERT = {"foreach", "capturable", "differentiable", "use_locking", "name", "max_lr_snapshot"}
INERT |= {"ema_momentum", "ema_overwrite_frequency", "corrected_weight_decay"}  # each on its own
INERT |= {"jit_compile", "is_legacy_optimizer"}
OTHER_VALUES = {"etas": (0.3, 1.7), "step_sizes": (1e-3, 0.011), "storage": "16bit"}


@pytest.mark.parametrize("name", presets.__all__)
def test_no_option_of_a_preset_is_silently_ignored(name):
    """The recorded runs cannot cover them all."""
    make = getattr(presets, name)
    rate, *options = inspect.signature(make).parameters.values()
    base = {rate.name: 0.01 if "rprop" in name else optax.linear_schedule(0.1, 0.01, 9)}
    base |= {option.name: 0.5 for option in options if option.name in ("momentum", "weight_decay")}

    def program(**changed):
        tx = make(**base | changed)
        traced = jax.make_jaxpr(lambda g: tx.update(g, tx.init(g), g))(GRADS[0])
        return str(traced), str(traced.consts)

    for option in options:
        other = not option.default if isinstance(option.default, bool) else 0.3
        if option.name not in INERT | {"weight_decay_mask"} and option.kind != option.VAR_KEYWORD:
            with suppress(ValueError, TypeError):  # a refusal is not silent
                assert (
                    program(**{option.name: OTHER_VALUES.get(option.name, other)}) != program()
                ), option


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
        (presets.keras_rmsprop, {"use_ema": True}, "use_ema=True.*optax.incremental_update"),
        (presets.keras_rmsprop, {"loss_scale_factor": 8.0}, "optax.scale"),
        (presets.keras_rmsprop, {"gradient_accumulation_steps": 2}, "optax.MultiSteps"),
        (presets.keras_rmsprop, {"clipnorm": 1, "clipvalue": 1}, "one clipping option"),
        (presets.keras_rmsprop, {"rho": 2}, "rho must be"),
        (presets.legacy_keras_rmsprop, {"clipnorm": 1, "global_clipnorm": 1}, "Keep one"),
        (presets.legacy_keras_rmsprop, {"clipvalue": 0}, "clipvalue must be"),
        (
            presets.timm_rmsprop,
            {"caution": True, "momentum": 0.9},
            "caution=True.*multiply the update",
        ),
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


def test_torch_rprop_stands_still_on_nan():
    assert steps(presets.torch_rprop(), [1, np.nan, 1]) == pytest.approx([0.01, 0, 0.01])


def test_sb3_rmsprop_starts_at_1_with_eps_inside():
    actual = steps(presets.sb3_rmsprop(7e-4, eps=1e-5), [1e-4] * 3001)
    assert actual[[0, -1]] == pytest.approx([7e-8 / 0.99**0.5, 2.2125e-5], rel=1e-3)


@pytest.mark.parametrize("make", [presets.keras_rmsprop, presets.tf1_rmsprop])
def test_a_rate_may_be_a_function_of_no_arguments(make):
    assert_close(steps(make(lambda: 0.1), GRADS), steps(make(0.1), GRADS))


def test_values_that_the_originals_run_with():
    options = {"eps": 1.0, "eps_in_sqrt": False, "lr_in_momentum": False}
    expected = reference.rmsprop(GRADS, 0.1, decay=1, momentum=1, **options)
    assert_close(steps(presets.torch_rmsprop(0.1, alpha=1, eps=1.0, momentum=1), GRADS), expected)
    unclipped = steps(presets.keras_rmsprop(0.1), GRADS)
    for option in ("clipvalue", "clipnorm", "global_clipnorm"):
        assert_close(steps(presets.keras_rmsprop(0.1, **{option: np.inf}), GRADS), unclipped)


def test_the_configuration_of_tf_keras_can_be_pasted():
    settings = {
        "initial_learning_rate": 0.1,
        "decay_steps": 4,
        "decay_rate": 0.5,
        "staircase": True,
    }
    rate = {"module": "tf_keras.optimizers.schedules", "class_name": "ExponentialDecay"}
    config = {"jit_compile": False, "is_legacy_optimizer": False, "ema_overwrite_frequency": 100}
    tx = presets.keras_rmsprop(rate | {"config": settings | {"name": None}}, **config)
    assert_close(
        steps(tx, GRADS), reference.rmsprop(GRADS, lambda t: 0.1 / 2 ** (t // 4), eps=1e-7)
    )
    with pytest.raises(ValueError, match=r"mine\.ExponentialDecay.*optax schedule"):
        presets.keras_rmsprop(rate | {"module": "mine", "config": settings})


@pytest.mark.parametrize("name", ["torch", "timm", "sb3", "keras"])
def test_every_preset_with_decay_takes_the_mask(name):
    make = partial(getattr(presets, f"{name}_rmsprop"), 0.1)
    masked = make(weight_decay=0.5, weight_decay_mask={"bias": False, "kernel": True})
    actual, plain, decayed = (
        scan(tx, tree(), tree(4, seed=2))[0] for tx in (masked, make(), make(weight_decay=0.5))
    )
    assert_close(actual, {"bias": plain["bias"], "kernel": decayed["kernel"]})


def test_keras_clips_a_gradient_whose_square_overflows():
    tx = presets.keras_rmsprop(0.1, global_clipnorm=1.0)
    assert steps(tx, [1e20]) == pytest.approx([0.1 * 10**0.5])
