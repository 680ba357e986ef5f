"""How `from_torch` lays out and refuses state dicts. `tests/peers` checks its numbers."""

import copy
import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise, refused, slow

import optax_rms
from optax_rms.interop import convert_state, from_keras, from_torch

SETTINGS = {"lr": 0.1, "alpha": 0.5, "eps": 0.0, "momentum": 0, "centered": False, "foreach": None}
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


@pytest.mark.parametrize("groups", [["wfb"], ["wb", "f"]], ids=str)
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

    with pytest.raises(ValueError, match=r"\['f'\].*names=model"):
        from_torch(saved("wfb"), reshaping)
    names = {"w": SQUARES["w"], "f": np.ones((2, 2)), "b": SQUARES["b"]}
    tx, state = from_torch(saved("wfb"), reshaping, names=names)
    assert not tx.update(ONES | {"frozen": np.ones(4, "f")}, state)[0]["frozen"].any()


RPROP = saved() | {"param_groups": [{"params": [0, 1], "etas": (0.5, 1.2), "step_sizes": (0, 1)}]}
WITHOUT_FOREACH, UNEVEN = saved(), saved()
del WITHOUT_FOREACH["param_groups"][0]["foreach"]
UNEVEN["state"][0]["step"] = 3
UNIT_STEPS = {name: unit_step(square) for name, square in to_params(SQUARES).items()}


def test_the_rule_and_the_step_can_be_said():
    squares = to_params(SQUARES)
    state_dict = WITHOUT_FOREACH | {
        "param_groups": [WITHOUT_FOREACH["param_groups"][0] | {"eps": 2}]
    }
    tx, state = from_torch(state_dict, to_params, rule="sb3_rmsprop")
    assert_close(tx.update(ONES, state)[0], {k: unit_step(v + 4) for k, v in squares.items()})
    tx, state = from_torch(UNEVEN, to_params, learning_rate=lambda t: 1 / t, step=10)
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


def keyed_by_name():
    group = SETTINGS | {"params": ["b", "w"]}
    return {
        "state": dict(zip("wb", saved()["state"].values(), strict=True)),
        "param_groups": [group],
    }


@pytest.mark.parametrize(
    ("state_dict", "names"),
    [
        (json.loads(json.dumps(saved(), default=np.ndarray.tolist)), None),
        (keyed_by_name(), None),
        (saved(param_names=["module._orig_mod.w", "module._orig_mod.b"]), None),
        (saved(param_names=["module.w", "module.b"]), dict(reversed(SQUARES.items()))),
        (saved(param_names=[]), list(SQUARES.items())),
        (saved(param_names=[]), {"_orig_mod.b": SQUARES["b"], "_orig_mod.w": SQUARES["w"]}),
        (saved(), ["b", "w"]),
        (saved(param_names=["x", "y"]), ["w", "b"]),
        (saved(name="encoder"), None),
        (
            {
                "optimizer_states": [saved(param_names=[])],
                "state_dict": {"w": np.ones((3, 3)), "n.running_var": np.ones(3), "b": np.ones(3)},
            },
            None,
        ),
    ],
)
def test_ordinary_ways_to_save_and_name(state_dict, names):
    tx, state = from_torch(state_dict, to_params, names=names)
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


def test_to_params_may_read_batch_norm_s_buffers():
    def with_statistics(w):
        count = np.asarray(int(w["n.num_batches_tracked"]) + 1, np.float32)
        return to_params(w) | {"scale": 1 / np.sqrt(w["n.running_var"] + 1e-5), "count": count}

    tx, state = from_torch(saved(), with_statistics)
    updates, _ = tx.update(ONES | {"scale": np.ones(3, "f"), "count": 1.0}, state)
    assert_close(updates, UNIT_STEPS | {"scale": np.zeros(3), "count": 0})
    with pytest.raises(ValueError, match=r"^The gradients lack count, scale, .*statistics\.$"):
        tx.update(ONES, state)


@pytest.mark.parametrize("cast", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("back", [False, True])
def test_a_cast_does_not_reach_the_state(cast, back):
    squares = np.float32([1e-4, 300, 1.2345678]) ** 2
    state_dict = saved()
    state_dict["state"][1]["square_avg"] = squares

    def casting(weights):
        return jax.tree.map(
            lambda x: x.astype(cast).astype("f" if back else cast), to_params(weights)
        )

    read = optax_rms.read_state(from_torch(state_dict, casting)[1])["mean_square"]
    chex.assert_trees_all_equal(read, to_params(SQUARES | {"b": squares}))


@pytest.mark.parametrize(
    ("first", "second", "rates"),
    [
        ({"lr": 0.05, "lr_scale": 0.1}, {"lr": 0.5, "lr_scale": 1}, (0.025, 0.25)),  # by timm
        ({"lr": 0.5, "lr_scale": 0.1}, {"lr": 0.5, "lr_scale": 1}, (0.25, 0.25)),  # by PyTorch
        ({"lr": 0.5}, {"lr": 1.5, "initial_lr": 3.0}, (0.25, 0.75)),
        ({"lr": 0.0, "lr_scale": 0.1}, {"lr": 0.0, "lr_scale": 1}, "for each group"),
        ({"lr": 0.5, "lr_scale": 0.1}, {"lr": 5.0, "lr_scale": 1}, "lr=0.5, but .* gives 0.025"),
        ({"lr": 0.5}, {"lr": 0.2}, "for each group"),  # each has a schedule of its own
        ({"lr": 0.5, "initial_lr": 0.5}, {"lr": 1.0}, "for each group"),  # as at a restart
        ({"lr": 0.5, "swa_lr": 0.1}, {"lr": 0.5, "swa_lr": 0.3}, "for each group"),
        ({"lr": 0.9}, {"lr": 0.9}, "lr=0.9, but .* gives 0.25 at step 7.*step="),
    ],
)
def test_one_schedule_for_groups_that_a_scheduler_has_touched(first, second, rates):
    state_dict = saved("w", "b", initial_lr=1.0)
    for group, settings in zip(state_dict["param_groups"], (first, second), strict=True):
        group |= settings
    resume = partial(from_torch, state_dict, to_params, learning_rate=lambda t: 32 / 2.0**t)
    if isinstance(rates, str):
        with pytest.raises(ValueError, match=rates):
            resume()
    else:
        tx, state = resume()
        kernel, bias = unit_step(SQUARES["w"].T, rates[0]), unit_step(SQUARES["b"], rates[1])
        assert_close(tx.update(ONES, state)[0], {"kernel": kernel, "bias": bias})


def test_an_lr_scale_that_no_scheduler_applied_stays_unapplied():
    state_dict = saved("w", "b", lr_scale=1.0)
    state_dict["param_groups"][0]["lr_scale"] = 0.024
    tx, state = from_torch(state_dict, to_params, learning_rate=lambda _: 0.1)
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


def test_with_a_step_the_schedule_may_be_a_new_one():
    tx, state = from_torch(
        saved(initial_lr=1.0, lr=0.7), to_params, learning_rate=lambda t: t / 20, step=2
    )
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


def test_the_order_of_a_plain_dict_shows_nothing():
    state_dict = saved(param_names=[])
    state_dict["state"][1]["square_avg"] = SQUARES["w"].T
    with pytest.raises(ValueError, match="nor the order of names"):
        from_torch(state_dict, dict, names={"a": np.ones((3, 3)), "b": np.zeros((3, 3))})


def test_groups_in_an_equinox_module():
    layer = eqx.nn.MLP(3, 3, 3, 0, key=jax.random.key(0))

    def to_module(w):
        return eqx.tree_at(
            lambda m: (m.layers[0].weight, m.layers[0].bias), layer, (w["w"], w["b"])
        )

    tx, state = from_torch(saved("w", "b"), to_module)
    grads = jax.tree.map(jnp.ones_like, eqx.filter(layer, eqx.is_array))
    chex.assert_trees_all_equal_structs(state, tx.init(grads))
    assert_close(tx.update(grads, state)[0].layers[0].weight, unit_step(SQUARES["w"]))


def test_to_params_cannot_spoil_the_original_nor_the_original_the_state():
    state_dict = copy.deepcopy(saved())
    with pytest.raises(ValueError, match="read-only"):
        from_torch(state_dict, lambda w: [w["w"].__imul__(1), w["b"]])
    tx, state = from_torch(state_dict, to_params)
    state_dict["state"][1]["square_avg"][:] = 99
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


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
        (RPROP, to_params, {"learning_rate": 0.1}, "Rprop has no rate"),
        (RPROP, to_params, {"rule": "sb3_rmsprop"}, "does not fit"),
        (saved(), to_params, {"rule": "adam"}, "rule must be one of"),
        (WITHOUT_FOREACH, to_params, {}, 'rule="sb3_rmsprop" or rule="torch_rmsprop"'),
        (saved(lookahead_k=6, rho=0.05), to_params, {}, r"\['lookahead_k', 'rho'\]"),
        (saved(lr=0.0), to_params, {}, "rate is 0.*learning_rate="),
        (saved(max_momentum=0.95), to_params, {}, "cycling the momentum.*momentum="),
        (UNEVEN, to_params, {"learning_rate": lambda t: 0.1}, r"\[3, 7\] steps.*step="),
        (saved(), to_params, {"step": -1}, "step must be a whole number"),
        (saved(), lambda w: to_params(w) | {"head": w["h"]}, {}, r"\['h'\].*tie them"),
        (saved(), to_params, {"names": {"w": np.ones(3), "b": np.ones(3)}}, "'w' has shape"),
        (saved(), lambda w: [w["w"][[0, 0, 2]], w["b"]], {}, "drops, repeats or changes"),
        ({"optimizer_states": [saved(), saved()]}, to_params, {}, "2 optimizers"),
        (saved(params=[5, 6]), to_params, {}, "no group lists"),
    ],
)
def test_refusals(state_dict, function, options, message):
    with pytest.raises(ValueError, match=message):
        from_torch(state_dict, function, **options)


UNNAMED, NAMES = saved(param_names=[]), {"names": ["w", "b"]}


@pytest.mark.parametrize(
    ("words", "given", "advised"),
    [
        ("Pass names", {"state_dict": UNNAMED}, NAMES),
        ("in the optimizer's own order", {"state_dict": UNNAMED, "names": ["w", "w"]}, NAMES),
        ("Pass the model", {"state_dict": UNNAMED, "names": list(SQUARES.values())}, NAMES),
        ("Leave it out", {"rule": "torch_rprop"}, {"rule": None}),
        ('rule="torch_rmsprop"', {"state_dict": WITHOUT_FOREACH}, {"rule": "torch_rmsprop"}),
        ("delete them", {"state_dict": saved(rho=0.05)}, {"state_dict": saved()}),
        ("Pass learning_rate=", {"state_dict": saved(lr=0.0)}, {"learning_rate": 0.1}),
        ("Pass step=", {"state_dict": UNEVEN, "learning_rate": lambda t: t / 70}, {"step": 7}),
        (
            "Pass a list with one",
            {"state_dict": saved("w", "b"), "learning_rate": [0.1]},
            {"learning_rate": [0.1, 0.1]},
        ),
        (
            "counts updates and not epochs",
            {"state_dict": saved(initial_lr=1.0), "learning_rate": lambda epoch: 0.1**epoch},
            {"learning_rate": lambda t: 0.1 ** (t // 5)},
        ),
        (
            r'checkpoint\["optimizer_states"\]\[0\], with its names=',
            {"state_dict": {"optimizer_states": [UNNAMED, RPROP]}},
            {"state_dict": UNNAMED} | NAMES,
        ),
        (
            "by reading only the first",
            {"to_params": lambda w: to_params(w) | {"head": w["h"]}},
            {"to_params": to_params},
        ),
        (
            "Keep them in separate leaves",
            {"state_dict": saved("w", "b"), "to_params": lambda w: np.vstack([w["w"], w["b"]])},
            {"to_params": to_params},
        ),
    ],
)
def test_advice_leads_to_the_saved_run_s_steps(words, given, advised):
    arguments = {"state_dict": saved(), "to_params": to_params} | given
    with refused(words):
        from_torch(**arguments)
    tx, state = from_torch(**arguments | advised)
    assert_close(tx.update(ONES, state)[0], UNIT_STEPS)


def test_a_leaf_that_the_import_lacks_is_trained_by_an_optimizer_of_one_s_own():
    tx, state = from_torch(saved("w", "b"), to_params)
    more = ONES | {"head": np.ones(2, "f")}
    with refused("move the state over with convert_state"):
        tx.init(more)
    own = optax_rms.presets.torch_rmsprop(0.1, 0.5, 0.0)
    with refused('missing="init"'):
        convert_state(state, own.init(more))
    state = convert_state(state, own.init(more), missing="init")
    assert_close(own.update(more, state)[0], UNIT_STEPS | {"head": unit_step(0)})


def test_from_keras_refuses_anything_else():
    with pytest.raises(TypeError, match=r"builtins\.dict"):
        from_keras(saved(), to_params)


@slow
def test_the_package_imports_no_other_framework():
    code = "import sys, optax_rms; assert not {'torch', 'keras', 'flax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(
    ("rule", "first"), [("torch_rmsprop", 0), ("timm_rmsprop", 1), ("sb3_rmsprop", 1)]
)
def test_a_tensor_that_has_had_no_gradient_starts_as_its_original_would(rule, first, centered):
    state_dict = saved("wbf", centered=centered)
    del state_dict["param_groups"][0]["foreach"]
    for state in state_dict["state"].values():
        state |= {"grad_avg": 0 * state["square_avg"]} if centered else {}
    shapes = {"w": (3, 3), "b": (3,), "f": (2,)}
    names = {
        name: SimpleNamespace(shape=shape, dtype="float32", requires_grad=True)
        for name, shape in shapes.items()
    }
    _, state = from_torch(state_dict, dict, names=names, rule=rule)
    read = optax_rms.read_state(state)["variance" if centered else "mean_square"]
    assert read["f"].tolist() == [first, first]
