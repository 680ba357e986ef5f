"""How `from_torch` lays out and refuses state dicts. `tests/peers` checks its numbers."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

from optax_rms.interop import from_keras, from_torch

SETTINGS = {"lr": 0.1, "alpha": 0.5, "eps": 0.0, "momentum": 0, "centered": False}
SQUARES = {"w": np.abs(noise(3, 3)), "b": np.abs(noise(3))}


def saved(*groups, **settings):
    """A state dict with a group for each string of one-letter names. Only w and b have state."""
    names = "".join(groups or ["wb"])
    return {
        "state": {names.index(n): {"step": 7, "square_avg": SQUARES[n]} for n in SQUARES},
        "param_groups": [
            SETTINGS
            | {"params": list(map(names.index, group)), "param_names": list(group)}
            | settings
            for group in groups or ["wb"]
        ],
    }


def to_params(weights):
    return {"kernel": weights["w"].T, "bias": weights["b"]}


def unit_step(square, rate=0.1):
    return -rate / np.sqrt(0.5 * square + 0.5)


ONES = {"kernel": np.ones((3, 3), "f"), "bias": np.ones(3, "f")}


def test_buffers_follow_the_weights():
    tx, state = from_torch(saved(), to_params)
    assert_close(
        tx.update(ONES, state)[0], {k: unit_step(v) for k, v in to_params(SQUARES).items()}
    )


def test_tensors_may_be_joined_and_cast():
    def join(weights):
        return jnp.vstack([weights["w"], weights["b"]]).astype(jnp.bfloat16)

    tx, state = from_torch(saved(), join)
    expected = unit_step(np.vstack([SQUARES["w"], SQUARES["b"]]))
    assert_close(tx.update(jnp.ones((4, 3)), state)[0], expected, rtol=0.004)


@pytest.mark.parametrize(
    ("learning_rate", "rates"),
    [(None, (0.1, 0.3)), (lambda t: 1 / t, (1 / 7, 3 / 7)), ([0.5, lambda t: t], (0.5, 7))],
)
def test_groups_keep_their_rates(learning_rate, rates):
    state_dict = saved("w", "b")
    state_dict["param_groups"][1]["lr"] = 0.3
    tx, state = from_torch(state_dict, to_params, learning_rate=learning_rate)
    expected = {
        "kernel": unit_step(SQUARES["w"].T, rates[0]),
        "bias": unit_step(SQUARES["b"], rates[1]),
    }
    assert_close(tx.update(ONES, state)[0], expected)


@pytest.mark.parametrize("groups", [["wfb"], ["wb", "f"], ["wb"]], ids=str)
@pytest.mark.parametrize(
    "rearrange", [lambda f: np.moveaxis(f.reshape(2, 2, 1), 0, 2)[0], lambda f: jnp.asarray(f).T]
)
def test_a_tensor_without_state_stays_frozen(groups, rearrange):
    tx, state = from_torch(
        saved(*groups, weight_decay=0.5), lambda w: to_params(w) | {"frozen": rearrange(w["f"])}
    )
    ones = ONES | {"frozen": np.ones((2, 2), "f")}
    updates, _ = tx.update(ones, state, ones)
    assert not updates["frozen"].any()
    assert updates["bias"].all()


def test_names_can_give_a_frozen_tensor_its_shape():
    def reshaping(weights):
        return to_params(weights) | {"frozen": jnp.asarray(weights["f"]).reshape(4)}

    with pytest.raises(ValueError, match=r"\['f'\].*named_parameters"):
        from_torch(saved("wfb"), reshaping)
    names = {"w": SQUARES["w"], "f": np.ones((2, 2)), "b": SQUARES["b"]}
    tx, state = from_torch(saved("wfb"), reshaping, names=names)
    assert not tx.update(ONES | {"frozen": np.ones(4, "f")}, state)[0]["frozen"].any()


@pytest.mark.parametrize(
    ("state_dict", "function", "options", "message"),
    [
        ({"weight": 1}, to_params, {}, "optimizer's state_dict"),
        ({"state": {}, "param_groups": [{"betas": ()}]}, to_params, {}, "another optimizer's"),
        (saved() | {"state": {}}, to_params, {}, "has not taken a step"),
        (saved(param_names=[]), to_params, {}, "2 parameters.*Pass names"),
        (saved(), to_params, {"names": ["w", "w"]}, "1 distinct"),
        (saved(momentum=0.9), to_params, {}, "'w'.*momentum_buffer"),
        (saved(), lambda w: w["w"], {}, "0 elements of the trained tensor 'b'"),
        (saved(), lambda w: [w["w"][1:], w["b"]], {}, "6 elements of the trained tensor 'w'"),
        (saved(), lambda w: [w["w"], w["w"], w["b"]], {}, "18 elements"),
        (saved(), to_params, {"names": ["weight", "b"]}, "trained tensor 'weight'"),
        (saved(), lambda w: [3 * w["w"], w["b"]], {}, r"params\[0\].*not compute"),
        (saved("w", "b"), lambda w: np.vstack([w["w"], w["b"]]), {}, "different settings"),
        (saved("w", "b"), to_params, {"learning_rate": [0.1]}, "one rate or schedule for each"),
        (saved(etas=(0.5, 1.2)), to_params, {"learning_rate": 0.1}, "Rprop has no rate"),
    ],
)
def test_refusals(state_dict, function, options, message):
    with pytest.raises(ValueError, match=message):
        from_torch(state_dict, function, **options)


def test_from_keras_refuses_anything_else():
    with pytest.raises(TypeError, match=r"builtins\.dict"):
        from_keras(saved(), to_params)


def test_the_package_imports_no_other_framework():
    code = "import sys, optax_rms; assert not {'torch', 'keras', 'flax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
