"""Bad settings, parameters, gradients and states are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ALL, RULES, STAGES, each, tree

import optax_rms
from optax_rms import rmsprop, rprop, smorms3

SCHEDULE = optax.constant_schedule(0.1)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (rmsprop, {"decay": 1.5}, r"decay must be in \[0, 1\), got 1.5"),
        (rmsprop, {"decay": jnp.float32(1)}, "decay must be"),
        (rmsprop, {"decay": SCHEDULE}, r"decay must be a number.*optax\.inject_hyperparams"),
        (rmsprop, {"eps": -1}, "eps must be finite and at least 0, got -1"),
        (rmsprop, {"eps": "1e-8"}, "eps must be one real number, got '1e-8'"),
        (rmsprop, {"initial_scale": -1}, "initial_scale"),
        (rmsprop, {"momentum": 1.1}, "momentum"),
        (rmsprop, {"learning_rate": np.nan}, "learning_rate must be finite"),
        (rmsprop, {"learning_rate": "0.1"}, "learning_rate must be a real number or array"),
        (rmsprop, {"weight_decay": -1}, "weight_decay must be finite and at least 0"),
        (rmsprop, {"storage": "4bit"}, "'full', '16bit', '8bit'; got '4bit'"),
        (rmsprop, {"nesterov": True}, "momentum is None"),
        (rmsprop, {"centered": True, "bias_correction": True}, "exactly 0"),
        (rmsprop, {"initial_scale": 1, "bias_correction": True}, "initial_scale=1"),
        (rprop, {"variant": "plus"}, r"variant must be one of .*'irprop\+'; got 'plus'"),
        (rprop, {"storage": "8bit"}, "'full', '16bit'; got '8bit'"),
        (rprop, {"learning_rate": SCHEDULE}, "first step size. To anneal"),
        (rprop, {"learning_rate": 100}, "learning_rate=100 .* max_step_size=50"),
        (rprop, {"learning_rate": 1e-7}, "min_step_size=1e-06"),
        (rprop, {"learning_rate": 0, "min_step_size": 0}, "learning_rate must be .* above 0"),
        (rprop, {"eta_minus": 1.2}, "eta_minus"),
        (rprop, {"eta_plus": 0.5}, "eta_plus"),
        (rprop, {"min_step_size": -1}, "min_step_size"),
        (rprop, {"max_step_size": np.nan}, "max_step_size"),
        (rprop, {"min_step_size": 1e-20, "storage": "16bit"}, 'min_step_size.*storage="full"'),
        (rprop, {"max_step_size": 1e9, "storage": "16bit"}, "max_step_size must be between"),
        (rprop, {"eta_plus": 1.001, "storage": "16bit"}, "eta_plus must be at least .* from 1"),
        (smorms3, {"learning_rate": -1}, "learning_rate"),
        (smorms3, {"eps": -1}, "eps"),
    ],
)
def test_senseless_settings(factory, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        factory(**{"learning_rate": 0.1} | options)


def test_an_injected_limit_that_16_bits_cannot_hold():
    with pytest.raises(ValueError, match="min_step_size must be between"):
        optax.inject_hyperparams(rprop)(0.1, min_step_size=1e-20, storage="16bit").init(tree())


@pytest.mark.parametrize("make", [rmsprop, smorms3])
def test_a_rate_that_would_change_a_leaf_s_shape(make):
    tx = make(np.ones((2, 3), "f"))
    with pytest.raises(ValueError, match=r"learning_rate has shape \(2, 3\).*\['bias'\]"):
        tx.update(tree(), tx.init(tree()))


def test_an_injected_first_step_out_of_bounds():
    with pytest.raises(ValueError, match="first step size"):
        optax.inject_hyperparams(rprop)(100.0).init(tree())


@each(RULES)
@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_hyperparameters_rounded_to_bfloat16(make, compile_):
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        compile_(optax.inject_hyperparams(make)(1.0).init)(params)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(1.0)
    assert tx.update(params, tx.init(params), params, value=0.0)[0].dtype == jnp.bfloat16


@each(ALL)
def test_integer_parameters(make):
    with pytest.raises(TypeError, match=r"\['count'\] has dtype int32.*Cast.*mask"):
        make(0.1).init({"count": jnp.array([0, 0])})


def test_complex_parameters_for_rprop():
    with pytest.raises(TypeError, match=r"\['z'\].*split_real_and_imaginary"):
        rprop(0.1).init({"z": jnp.array([1j])})


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex64])
def test_compact_storage_for_a_wide_dtype(x64, dtype):
    with pytest.raises(TypeError, match=r"\['w'\].*storage=\"full\""):
        rmsprop(0.1, storage="16bit").init({"w": jnp.ones(2, dtype)})


def test_irprop_plus_without_one_loss():
    tx = rprop(0.1, variant="irprop+")
    with pytest.raises(TypeError, match="value=loss"):
        tx.update(1.0, tx.init(0.0))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        tx.update(1.0, tx.init(0.0), value=jnp.ones(2))


def attempt(tx, grads, state):
    return jax.eval_shape(lambda: tx.update(grads, state, tree(), value=0.0))


@each(ALL)
def test_gradients_that_do_not_fit(make):
    tx = make(0.1)
    state = jax.eval_shape(tx.init, tree())
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
    for grads, message in [
        (tree() | {"bias": np.ones((3, 1), "f")}, r"\['bias'\] has shape \(3, 1\).*\(3,\)"),
        (tree() | {"bias": 1.0}, r"\['bias'\] has shape \(\).*\(3,\)"),
        (tree() | {"bias": np.ones(3, int)}, r"\['bias'\] has dtype int32"),
        (tree() | {"other": 1.0}, "other"),
        ({"bias": tree()["bias"]}, "Missing: .*kernel"),
    ]:
        with pytest.raises(AssertionError, match=message):
            attempt(tx, grads, state)


@each(RULES | STAGES)
@pytest.mark.parametrize(
    "spoil", [lambda x: x.astype(jnp.bfloat16), lambda x: x[None]], ids=["dtype", "shape"]
)
def test_any_spoilt_leaf_of_the_state_is_named(make, spoil):
    tx = make(0.1)
    leaves, structure = jax.tree.flatten_with_path(tx.init(tree()))
    for index, (path, _) in enumerate(leaves):
        spoilt = [spoil(leaf) if i == index else leaf for i, (_, leaf) in enumerate(leaves)]
        with pytest.raises(AssertionError, match=jax.tree_util.keystr(path[-1:], simple=True)):
            attempt(tx, tree(), jax.tree.unflatten(structure, spoilt))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optax.rprop(0.1), rprop(0.1)),
        (optax.rmsprop(0.1, centered=True), rmsprop(0.1, centered=True)),
        (optax.rmsprop(0.1, momentum=0.9), rmsprop(0.1, momentum=0.9, lr_in_momentum=False)),
        (optax.rmsprop(0.1), rmsprop(0.1, storage="16bit")),
        (optax.scale_by_stddev(), optax_rms.scale_by_stddev()),
        (rmsprop(0.1, storage="8bit"), rmsprop(0.1)),
        (rmsprop(0.1, storage="8bit"), rmsprop(0.1, storage="16bit")),
        (rprop(0.1, storage="16bit"), rprop(0.1)),
    ],
)
def test_a_foreign_state_names_convert_state(theirs, ours):
    with pytest.raises(AssertionError, match="convert_state"):
        attempt(ours, tree(), theirs.init(tree()))
