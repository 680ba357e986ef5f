"""Kronecker RMSprop. `test_factors.py` has what holds for both Kronecker rules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers.loop import train
from support import assert_close, noise, quick, refused, run, slow, stream, tree

from optax_rms import (
    kronecker_rmsprop,
    read_state,
    reset_state,
    rmsprop,
    scale_by_kronecker_rms,
    write_state,
)
from optax_rms.interop import convert_state

SHAPES = [(), (5,), (4, 3), (1, 5, 1), (7, 3), (2, 3, 2)]
TX = kronecker_rmsprop(0.01)


@pytest.mark.parametrize(
    "settings",
    [{}, {"decay": 0.5, "momentum": 0.8, "damping": 0.1, "block_size": 3}],
    ids=["default", "blocks"],
)
def test_follows_the_formula(float32_first, settings):
    grads = [3.0**n * g for n, g in enumerate(stream(SHAPES, 300, float32_first))]
    grads[2][5:9, 1], grads[4][:, 2, 1] = 0, 0
    actual, _ = run(kronecker_rmsprop(0.5, **settings), grads)
    rows = list(zip(*(np.array(g, float) for g in grads), strict=True))
    expected = reference.kronecker_rmsprop(rows, 0.5, **settings)
    tolerance = 1e-10 if float32_first == "float64" else 1e-3
    assert_close([-x for x in actual], expected, rtol=tolerance, atol=10 * tolerance)


def test_the_rate_and_the_decay_are_those_of_a_chain():
    rate, mask = optax.linear_schedule(0.1, 0.01, 5), {"bias": False, "kernel": True}
    chain = optax.chain(
        scale_by_kronecker_rms(),
        optax.add_decayed_weights(0.3, mask),
        optax.scale_by_learning_rate(rate),
    )
    whole = kronecker_rmsprop(rate, weight_decay=0.3, weight_decay_mask=mask)
    assert_close(run(whole, tree(6))[0], run(chain, tree(6))[0], atol=1e-6)


def test_it_needs_params_only_to_decay_them():
    with refused("weight_decay=0.1 needs the weights"):
        kronecker_rmsprop(0.01, weight_decay=0.1).update(tree(), TX.init(tree()))
    tx = optax.inject_hyperparams(kronecker_rmsprop)(0.01)
    state, update = jax.jit(tx.init)(tree()), jax.jit(tx.update)
    assert_close(update(tree(), state)[0], TX.update(tree(), TX.init(tree()))[0])
    state.hyperparams["weight_decay"] += 0.1
    assert np.isnan(update(tree(), state)[0]["bias"]).all()


def test_the_steps_do_not_depend_on_the_size_of_the_loss():
    expected, _ = run(TX, tree(300))
    for size in (1e-30, 1e-25, 1e-9, 1e25, 1e35):
        actual, _ = run(TX, optax.tree.scale(np.float32(size), tree(300)))
        assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_gradients_that_leap_between_any_sizes_give_bounded_steps():
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-42, 38.4, (2, 300)).astype("f")
    grads = [
        np.tanh(g) * s[:, None, None] for g, s in zip(stream(2 * [(2, 3)], 300), sizes, strict=True)
    ]
    updates, state = run(TX, grads)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert max(abs(u).max() for u in updates) < 10


def test_a_leaf_with_no_gradient_for_10_000_steps_keeps_its_state_and_then_trains():
    _, before = run(TX, tree(300))
    idle = tree(10_000, seed=2)
    updates, after = run(TX, idle | {"kernel": 0 * idle["kernel"]}, before)
    assert not updates["kernel"].any()
    own = (
        [x for path, x in jax.tree.leaves_with_path(state) if "kernel" in str(path)]
        for state in (before, after)
    )
    chex.assert_trees_all_equal(*own)
    woken, usual = (run(TX, tree(300, seed=4), state)[0]["kernel"] for state in (after, before))
    assert 0.5 < woken.std() / usual.std() < 2


def test_a_leaf_with_no_gradient_changes_nothing_for_the_others():
    grads = tree(300)
    actual, _ = run(TX, grads | {"idle": np.zeros((300, 50), "f")})
    assert_close({name: actual[name] for name in grads}, run(TX, grads)[0], rtol=1e-4, atol=1e-6)


def test_a_leaf_that_joins_late_starts_at_its_own_size_and_slows_no_other():
    grads = tree(300)
    late = np.where(np.arange(300)[:, None] < 200, 0, 1e4 * noise(300, 9, seed=5))
    actual, alone = run(TX, grads | {"late": late})[0], run(TX, grads)[0]
    assert actual["kernel"][220:].std() > 0.5 * alone["kernel"][220:].std()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_shows_and_leaves_the_state_alone(bad):
    _, state = run(TX, tree(6))
    updates, after = TX.update(tree() | {"bias": np.float32([0, bad, 1])}, state)
    assert all(np.isnan(u).all() for u in updates.values())
    chex.assert_trees_all_equal(after, state)


def test_a_complex_leaf_steps_as_the_pair_of_its_parts():
    pairs = noise(20, 4, 3, 2)
    actual, _ = run(TX, pairs[..., 0] + 1j * pairs[..., 1])
    assert_close(np.stack([actual.real, actual.imag], -1), run(TX, pairs)[0], atol=1e-6)


def test_half_precision_weights_get_the_rounded_steps_of_float32():
    grads = optax.tree.cast(jax.tree.map(jnp.asarray, tree(20)), jnp.bfloat16)
    actual, expected = (run(TX, g)[0] for g in (grads, optax.tree.cast(grads, jnp.float32)))
    assert_close(optax.tree.cast(actual, jnp.float32), expected, rtol=2**-8)


def normalized_network(has_biases, steps):
    """Its loss on fresh points. The norm over the batch leaves each bias only rounding noise."""

    def loss(params, x):
        hidden, target = x, jnp.sin(3 * x[:, 0] * x[:, 1])
        for kernel, bias in zip(params["kernels"][:2], params["biases"], strict=True):
            hidden = jnp.tanh(jax.nn.standardize(hidden @ kernel + (bias if has_biases else 0), 0))
        return jnp.var((hidden @ params["kernels"][2])[:, 0] - target)

    shapes = [(2, 16), (16, 16), (16, 1)]
    params = {
        "kernels": [noise(*shape, seed=n) / shape[0] ** 0.5 for n, shape in enumerate(shapes)],
        "biases": 2 * [np.zeros(16, "f")],
    }
    tx = kronecker_rmsprop(optax.cosine_decay_schedule(1e-3, steps))
    return train(tx, loss, params, np.tanh(noise(steps, 256, 2)))[1][-100:].mean()


@slow
def test_biases_that_get_only_rounding_noise_do_not_starve_the_rest():
    assert normalized_network(True, 4000) < 1.5 * normalized_network(False, 4000)


@pytest.mark.parametrize("scatter", [0, 0.1], ids=["exact", "noisy"])
@quick("exact")
def test_a_run_of_200_000_steps_stays_sound(scatter):
    mixing, truth = np.tril(np.ones((4, 4), "f")), noise(4, 3)

    def loss(params, rows):
        x = rows[:, :4] @ mixing
        return jnp.mean((x @ (params[0] - truth) + params[1] + scatter * rows[:, 4:]) ** 2)

    start, batches = (np.zeros((4, 3), "f"), np.ones(3, "f")), noise(200_000, 4, 7)
    _, losses, _ = train(kronecker_rmsprop(1e-3), loss, start, batches)
    assert losses[-20_000:].mean() < 1.2 * losses[10_000:30_000].mean() < 2 * scatter**2 + 1e-3


def test_its_momentum_can_be_read_and_written():
    _, state = run(TX, tree(6))
    doubled = write_state(state, momentum=optax.tree.scale(2, read_state(state)["momentum"]))
    assert_close(doubled[0].whitened_momentum, optax.tree.scale(2, state[0].whitened_momentum))


def test_only_an_array_that_is_reset_as_a_whole_gets_new_factors():
    tx, rows = (
        kronecker_rmsprop(0.01, batch_axes={"bias": 0, "kernel": 1}),
        np.array([[True], [False]]),
    )
    _, state = run(tx, tree(6))
    after = reset_state(
        state, tx.init(tree()), {"bias": np.array([True, False, True]), "kernel": rows}
    )
    (old,), (new,) = (x[0].factors["params/kernel"] for x in (state, after))
    assert (new[0] == np.eye(3)).all() and (new[1] == old[1]).all()
    chex.assert_trees_all_equal(*(x[0].factors["params/bias"] for x in (state, after)))
    assert ((read_state(after)["momentum"]["kernel"] == 0) == rows).all()
    assert after[0].shared_scale == state[0].shared_scale


@pytest.mark.parametrize(
    "other",
    [rmsprop(0.01, momentum=0.9, lr_in_momentum=False), kronecker_rmsprop(0.01, block_size=2)],
    ids=["rmsprop", "other blocks"],
)
def test_its_momentum_goes_nowhere_without_its_factors(other):
    _, state = run(TX, tree(6))
    with refused('no place for the momentum.*extra="drop"'):
        convert_state(state, other.init(tree()))
    after = convert_state(state, other.init(tree()), extra="drop", missing="init")
    assert not read_state(after)["momentum"]["kernel"].any()
    assert np.isfinite(run(other, tree(6), after)[0]["kernel"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1}, r"momentum must be in \[0, 1\)"),
        ({"decay": 1.5}, r"decay must be in \[0, 1\]"),
        ({"damping": 0}, "damping must be finite and above 0"),
        ({"weight_decay": -1}, "weight_decay must be finite and at least 0"),
    ],
)
def test_bad_input(options, message):
    with refused(message):
        kronecker_rmsprop(0.01, **options)
