"""A bad argument is refused by name, and a traced one is held in its range."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import (
    RULES,
    assert_close,
    each,
    noise,
    quick,
    scan,
    steps,
    tree,
)

from optax_rms import kronecker_rprop, rmsprop, rprop, smorms3

SCHEDULE = optax.constant_schedule(0.1)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (rmsprop, {"decay": 1.5}, r"decay must be in \[0, 1\], got 1.5"),
        (rmsprop, {"decay": jnp.float32(1), "bias_correction": True}, "is 0 for decay=1"),
        (rmsprop, {"decay": SCHEDULE}, r"decay must be a number.*optax\.inject_hyperparams"),
        (rmsprop, {"eps": -1}, "eps must be finite and at least 0, got -1"),
        (rmsprop, {"eps": "1e-8"}, "eps must be one real number, got '1e-8'"),
        (rmsprop, {"initial_scale": -1}, "initial_scale"),
        (rmsprop, {"momentum": np.inf}, "momentum"),
        (rmsprop, {"learning_rate": np.nan}, "learning_rate must be finite"),
        (rmsprop, {"learning_rate": "0.1"}, "learning_rate must be a real number or array"),
        (rmsprop, {"weight_decay": -1}, "weight_decay must be finite and at least 0"),
        (rmsprop, {"storage": "4bit"}, "'full', '16bit', '8bit'; got '4bit'"),
        (rmsprop, {"centered": True, "bias_correction": True}, "exactly 0"),
        (rmsprop, {"initial_scale": 1, "bias_correction": True}, "initial_scale=1"),
        (rprop, {"variant": "plus"}, r"variant must be one of .*'irprop\+'; got 'plus'"),
        (rprop, {"storage": "8bit"}, "'full', '16bit'; got '8bit'"),
        (rprop, {"learning_rate": SCHEDULE}, "first step size. To anneal"),
        (rprop, {"min_step_size": 100}, "min_step_size=100 is above max_step_size=50"),
        (kronecker_rprop, {"eta_minus": 0}, "eta_minus must be .* above 0"),
        (kronecker_rprop, {"max_step_size": -1}, "max_step_size must be at least 0"),
        (kronecker_rprop, {"learning_rate": None}, "learning_rate must be .* Leave it out"),
        (kronecker_rprop, {"max_step_size": None}, "For no ceiling, pass"),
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


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": -0.5},
        {"momentum": 1.0, "nesterov": True},
        {"nesterov": True},
        {"decay": 1, "initial_scale": 2.0},
        {"decay": 1.0, "centered": True, "eps": 0.1},
    ],
    ids=str,
)
def test_odd_settings_that_optax_takes_give_its_steps(options):
    assert_close(
        *(steps(make(0.1, **options), noise(9, 4)) for make in (rmsprop, optax.rmsprop)), atol=1e-6
    )


@pytest.mark.parametrize("storage", ["full", "16bit"])
@pytest.mark.parametrize(
    ("first", "etas", "held"),
    [(99, (0.5, 1.2), 4), (1e-9, (0.5, 1.2), 2**-9), (1, (1, 1), 1), (1, (0, 1), 1)],
)
def test_odd_settings_of_rprop(first, etas, held, storage):
    actual = steps(rprop(first, *etas, 2**-9, 4, storage=storage), noise(9, 4))
    assert_close(actual, reference.rprop(noise(9, 4), held, *etas, 2**-9, 4)[0], rtol=0.01)


@pytest.mark.parametrize("make", [rmsprop, smorms3])
def test_a_rate_that_would_change_a_leaf_s_shape(make):
    tx = make(np.ones((2, 3), "f"))
    with pytest.raises(ValueError, match=r"learning_rate has shape \(2, 3\).*\['bias'\]"):
        tx.update(tree(), tx.init(tree()))


@each(RULES)
@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
@quick(
    "eager-rprop-",
    "eager-irprop-",
    "eager-rprop-16bit",
    "eager-rprop-bounded",
    "jit-rmsprop-centered-momentum",
    "jit-rprop+",
)
def test_hyperparameters_rounded_to_bfloat16(make, compile_):
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        compile_(optax.inject_hyperparams(make)(1.0).init)(params)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(1.0)
    assert tx.update(params, tx.init(params), params, value=0.0)[0].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("make", "name", "end", "past"),
    [
        (rmsprop, "eps", 0.0, -5e-8),
        (partial(rmsprop, eps_in_sqrt=False), "eps", 0.0, -5e-8),
        (rmsprop, "decay", 0.0, -5e-8),
        (partial(rmsprop, centered=True), "decay", 0.0, -5e-8),
        (partial(rmsprop, storage="8bit"), "decay", 1.0, 1 + 2e-7),
        (rmsprop, "initial_scale", 0.0, -5e-8),
        (rprop, "min_step_size", 0.0, -5e-8),
        (partial(rprop, variant="rprop+"), "eta_minus", 0.0, -5e-8),
        (smorms3, "eps", 0.0, -5e-8),
        (smorms3, "learning_rate", 0.0, -5e-8),
    ],
)
def test_a_traced_setting_past_its_range_acts_as_at_its_end(make, name, end, past):
    @jax.jit
    def run(value):
        grads = noise(8, 4) * np.float32([1, 1e-5, 1e-9, 0])
        return scan(make(**{"learning_rate": 0.1, name: value}), grads[0], grads)[0]

    assert np.isfinite(run(past)).all()
    np.testing.assert_array_equal(run(past), run(end))
