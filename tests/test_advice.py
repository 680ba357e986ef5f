"""Doing as an error says gives the right steps. `interop/` and `peers/` follow the other errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import assert_close, noise, quick, refused, scan, slow, steps

import optax_rms
from optax_rms import (
    kronecker_rprop,
    matrix_rprop,
    minimize,
    presets,
    read_state,
    reset_state,
    rmsprop,
    rprop,
    write_state,
)
from optax_rms.interop import convert_state

GRADS, inject = noise(9, 4), optax.inject_hyperparams


def falling(count):
    return 0.9 / (1 + count)


SERIALISED = {"module": "mine", "class_name": "Falling", "config": {}}
# The words of the error, the optimizer that it refuses, the one that it advises, and its steps.
SETTINGS = [
    (
        "wrap the factory in optax.inject_hyperparams",
        lambda: rmsprop(0.1, decay=falling),
        lambda: inject(rmsprop)(0.1, decay=falling),
        lambda: steps(inject(optax.rmsprop)(0.1, decay=falling), GRADS),
    ),
    (
        "Lower the decay, or drop bias_correction",
        lambda: rmsprop(0.1, decay=1, bias_correction=True),
        lambda: rmsprop(0.1, decay=0.99, bias_correction=True),
        lambda: reference.rmsprop(GRADS, 0.1, 0.99, bias_correction=True),
    ),
    (
        "Drop one of the two",
        lambda: rmsprop(0.1, centered=True, initial_scale=1.0, bias_correction=True),
        lambda: rmsprop(0.1, centered=True, initial_scale=1.0),
        lambda: reference.rmsprop(GRADS, 0.1, centered=True, initial_scale=1.0),
    ),
    (
        "schedule rprop's max_step_size through optax.inject_hyperparams",
        lambda: rprop(falling),
        lambda: inject(rprop)(9.0, eta_minus=1.0, max_step_size=falling, variant="rprop-"),
        lambda: np.sign(GRADS) * falling(np.arange(9))[:, None],
    ),
    (
        "chain optax.scale_by_schedule after it",
        lambda: rprop(falling),
        lambda: optax.chain(rprop(0.1), optax.scale_by_schedule(falling)),
        lambda: reference.rprop(GRADS, 0.1)[0] * falling(np.arange(9))[:, None],
    ),
    (
        "Swap them",
        lambda: rprop(0.1, min_step_size=0.11, max_step_size=0.07),
        lambda: rprop(0.1, min_step_size=0.07, max_step_size=0.11),
        lambda: reference.rprop(GRADS, 0.1, min_step_size=0.07, max_step_size=0.11)[0],
    ),
    (
        'storage="full"',
        lambda: rprop(0.1, eta_plus=1.001, storage="16bit"),
        lambda: rprop(0.1, eta_plus=1.001, storage="full"),
        lambda: reference.rprop(GRADS, 0.1, eta_plus=1.001)[0],
    ),
    (
        r"For no ceiling, pass float\('inf'\)",
        lambda: kronecker_rprop(9.0, max_step_size=None),
        lambda: kronecker_rprop(9.0, max_step_size=float("inf")),
        lambda: 900 * steps(kronecker_rprop(0.01), GRADS),
    ),
    (
        "call legacy_keras_rmsprop",
        lambda: presets.keras_rmsprop(0.1, is_legacy_optimizer=True),
        lambda: presets.legacy_keras_rmsprop(0.1),
        lambda: reference.rmsprop(GRADS, 0.1, eps=1e-7, eps_in_sqrt=False),
    ),
    *(
        (
            "Keep one",
            lambda make=make: make(0.1, clipnorm=1.0, global_clipnorm=1.0),
            lambda make=make: make(0.1, epsilon=0.0, clipnorm=0.1),
            lambda: reference.rmsprop(GRADS / np.linalg.norm(GRADS, axis=1)[:, None], 0.1, eps=0),
        )
        for make in (presets.keras_rmsprop, presets.legacy_keras_rmsprop)
    ),
    (
        "Pass an equivalent optax schedule",
        lambda: presets.keras_rmsprop(SERIALISED),
        lambda: presets.keras_rmsprop(falling),
        lambda: reference.rmsprop(GRADS, falling, eps=1e-7),
    ),
]


@pytest.mark.parametrize(("words", "bad", "good", "expected"), SETTINGS)
@quick(
    "wrap the factory in optax.inject_hyperparams-<lambda>-<lambda>-<lambda>",
    "schedule rprop's max_step_size through optax.inject_hyperparams-<lambda>-<lambda>-<lambda>",
    "Swap them-<lambda>-<lambda>-<lambda>",
    'storage="full"-<lambda>-<lambda>-<lambda>',
    "call legacy_keras_rmsprop-<lambda>-<lambda>-<lambda>",
)
def test_a_setting(words, bad, good, expected):
    with refused(words):
        bad()
    assert_close(steps(good(), GRADS), expected(), rtol=1e-4)


def test_injected_settings_for_bfloat16_weights():
    with refused(r"hyperparam_dtype=jnp\.float32"):
        steps(inject(rmsprop)(0.1, 0.999), GRADS, jnp.bfloat16)
    actual = steps(inject(rmsprop, hyperparam_dtype=jnp.float32)(0.1, 0.999), GRADS, jnp.bfloat16)
    assert_close(actual, reference.rmsprop(GRADS, 0.1, 0.999), rtol=0.02)


def test_float64_in_full_storage(x64):
    with refused('storage="full"'):
        steps(rmsprop(0.1, storage="8bit"), GRADS, float)
    actual = steps(rmsprop(0.1, storage="full"), GRADS, float)
    assert_close(actual, reference.rmsprop(GRADS, 0.1), rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("tx", "step"), [(rmsprop(0.1, decay=0.75), -0.2), (optax_rms.clip_by_global_norm(1.0), 1)]
)
def test_integers_are_left_out_or_cast(tx, step):
    params = {"w": jnp.float32(3), "n": jnp.int32(0)}
    with refused("Cast it to a float, or leave it out with optax.masked"):
        tx.update(params, tx.init(params))
    for ours, given in [
        (optax.masked(tx, {"w": True, "n": False}), params),
        (tx, optax.tree.cast(params, "f")),
    ]:
        assert ours.update(given, ours.init(given))[0] == pytest.approx({"w": step, "n": 0})


def test_a_float8_weight_is_trained_in_a_copy():
    tx, weight = optax_rms.compensate_rounding(), jnp.ones((), jnp.float8_e4m3fn)
    with refused("Train a copy in one of those"):
        tx.init(weight)
    updates, _ = scan(tx, weight.astype(jnp.bfloat16), jnp.full(512, 2.0**-10))
    assert 1 + np.float32(updates).sum() == pytest.approx(1.5, abs=0.01)


def test_update_gets_what_it_asks_for():
    tx = optax.chain(rprop(0.5, variant="irprop+", bounds=(-0.25, 9)))
    update = partial(tx.update, state=tx.init(0.0))
    with refused(r"Call update\(grads, state, params\)"):
        update(1.0, value=2.0)
    with refused(r"Call update\(grads, state, params, value=loss\)"):
        update(1.0, params=0.0)
    with refused("Reduce it"):
        update(1.0, params=0.0, value=np.ones(2))
    with refused("Reshape it"):
        update(np.ones(1), params=0.0, value=2.0)
    with refused("Cast it"):
        update(1, params=0.0, value=2.0)
    assert update(1.0, params=0.0, value=2.0)[0] == -0.25


def test_bounds_are_mended_one_error_at_a_time():
    def step(bounds):
        tx, params = rprop(9.0, bounds=bounds), {"a": np.zeros(2), "b": 0.0}
        return tx.update({"a": np.float32([1, -1]), "b": 1.0}, tx.init(params), params)[0]

    for words, bounds in [
        ("Give it the structure of the parameters", ({"a": -1}, 2)),
        ("Remove or rename it", ({"a": -1, "b": -3, "c": 0}, 2)),
        ("an array that broadcasts", ({"a": -np.ones(3), "b": -3}, 2)),
        ("with low at most high", (2, {"a": -1, "b": -3})),
    ]:
        with refused(words):
            step(bounds)
    assert_close(step(({"a": -np.ones(1), "b": -3}, 2)), {"a": np.array([-1, 2]), "b": -3})


def test_too_many_weights_for_a_matrix_get_kronecker_rprop():
    params = {"w": np.zeros((70, 70), "f")}
    with refused("Use optax_rms.kronecker_rprop"):
        matrix_rprop().init(params)
    tx = kronecker_rprop()
    updates, _ = tx.update({"w": np.ones((70, 70), "f")}, tx.init(params))
    assert_close(updates["w"], -0.01 / 70)  # a step of length 0.01


def test_a_state_is_read_in_part_or_converted_first():
    twice = optax.chain(rprop(0.25), rprop(0.5)).init(0.0)
    with refused(r"such as state\[0\]"):
        read_state(twice)
    assert read_state(twice[0])["step_size"] == 0.25
    _, theirs = scan(optax.rprop(0.1), GRADS[0], GRADS)
    for read in (read_state, optax_rms.step_sizes):
        with refused("call optax_rms.interop.convert_state first"):
            read(theirs)
    sizes = optax_rms.step_sizes(convert_state(theirs, rprop(0.1).init(GRADS[0])))
    assert_close(sizes, reference.rprop(GRADS, 0.1)[1][-1])


def test_a_parameter_grows_by_writing_into_a_new_state():
    tx = rmsprop(0.1)
    _, state = scan(tx, GRADS[0, :3], GRADS[:5, :3])
    wider = np.pad(read_state(state)["mean_square"], (0, 1))
    with refused("write into the state of a new init"):
        write_state(state, mean_square=wider)
    with refused(r"pass them to write_state\(like"):
        convert_state(state, like := tx.init(GRADS[0]))
    updates, _ = scan(tx, GRADS[0], GRADS[5:], write_state(like, mean_square=wider))
    assert_close(-updates[:, :3], reference.rmsprop(GRADS[:, :3], 0.1)[5:])
    assert_close(-updates[:, 3], reference.rmsprop(GRADS[5:, 3], 0.1))


def test_a_typical_mean_square_gives_a_typical_step():
    tx = rmsprop(1.0, decay=0.999, bias_correction=True)
    _, state = scan(tx, np.zeros(3, "f"), np.full((50, 3), 7, "f"))
    squares = read_state(state)["mean_square"]
    with refused("the mean of that leaf's mean_square"):
        write_state(state, mean_square=squares.at[0].set(0))
    state = write_state(state, mean_square=squares.at[0].set(squares.mean()))
    assert_close(tx.update(np.full(3, 7, "f"), state)[0], -1, rtol=1e-4)


def test_a_reset_is_mended_one_error_at_a_time():
    tx = rmsprop(0.1, decay=0.75)
    _, state = tx.update({"a": 2.0, "b": 2.0}, like := tx.init({"a": 0.0, "b": 0.0}))
    for words, arguments in [
        (r"Build like as tx\.init\(params\)", (tx.init({"a": 0.0}), True)),
        ("Remove or rename it", (like, {"a": True, "b": False, "c": True})),
        ("Give it False", (like, {"a": True})),
    ]:
        with refused(words):
            reset_state(state, *arguments)
    after = reset_state(state, like, {"a": True, "b": False})
    assert read_state(after) == {"mean_square": {"a": 0, "b": 1}}


@slow
def test_a_fit_is_mended_one_error_at_a_time():
    def squares(w):
        return jnp.abs(w[0] + 1j * w[1] - np.array([1 + 2j, 3 + 4j])) ** 2

    def with_aux(w):
        return jnp.sum(squares(w)), squares(w)

    start, options = np.array([-1.0, 0.0]), {"has_aux": True, "bounds": (0, 9)}
    for words, call in [
        ("real and imaginary parts", lambda: minimize(jnp.abs, 1j)),
        ("Cast it to float32", lambda: minimize(squares, jnp.bfloat16(start))),
        ("with jnp.sum", lambda: minimize(squares, start)),
        ("pass has_aux=True", lambda: minimize(with_aux, start)),
        ("with jnp.clip", lambda: minimize(with_aux, start, **options)),
        ("Leave out one", lambda: minimize(jnp.sum, start, variant="matrix", storage="16bit")),
    ]:
        with refused(words):
            call()

    @jax.jit
    def fit(start):
        result = minimize(with_aux, jnp.clip(start, 0, 9), **options)
        with refused("Return it from jit"):
            _ = result.message
        return result

    result = fit(start)
    assert result.converged and "onverged" in result.message
    assert_close((result.params, result.aux), (np.array([2, 3]), 2), rtol=0.01)
    with refused("Pass rows"):
        result.standard_errors("squares")
    assert_close(result.standard_errors("squares", rows=4), 1, rtol=1e-3)
