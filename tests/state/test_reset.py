from functools import partial

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ALL, KINDS, MATRIX, assert_close, each, noise, quick, scan, tree, versioned

from optax_rms import read_state, reset_state, rmsprop, step_sizes

PARAMS, BEFORE, AFTER = tree(), tree(12, seed=2), tree(4, seed=4)
COLUMN = np.array([False, True, False])
# Those whose weights do not affect each other, and whose buffers are not all of one age.
APART = {
    name: ALL[name]
    for name in (
        "rmsprop-centered-momentum",
        "irprop-",
        "rprop+",
        "rprop-bounded",
        "rprop-minus-16bit",
        "smorms3",
        "torch_rmsprop",
        "sb3",
    )
}
APART["chain"] = lambda rate: optax.chain(optax.trace(0.5), rmsprop(rate), optax.trace(0.3))


@each(APART)
@quick("rprop+", "rprop-minus-16bit", "smorms3", "torch_rmsprop")
def test_a_reset_weight_steps_as_a_new_one_and_the_rest_go_on(make):
    tx, where = make(0.1), {"bias": True, "kernel": COLUMN}
    _, state = scan(tx, PARAMS, BEFORE)
    actual, _ = scan(tx, PARAMS, AFTER, jax.jit(reset_state)(state, tx.init(PARAMS), where))
    fresh, old = (scan(tx, PARAMS, AFTER, start)[0] for start in (None, state))
    assert_close(actual, jax.tree.map(np.where, where, fresh, old))


@each(KINDS | {"matrix": MATRIX["matrix"]})
@quick("kronecker-rms", "keras", "scale_by_rms")
def test_all_or_nothing(make):
    tx = make(0.1)
    _, state = scan(tx, PARAMS, BEFORE)
    chex.assert_trees_all_equal(reset_state(state, tx.init(PARAMS), False), state)
    actual, _ = scan(tx, PARAMS, AFTER, reset_state(state, tx.init(PARAMS), True))
    is_dithered = "bit" in str(getattr(make, "keywords", ""))
    assert_close(actual, scan(tx, PARAMS, AFTER)[0], atol=0.2 if is_dithered else 1e-6)


def test_with_bias_correction_a_mean_square_is_as_old_as_the_count():
    tx = rmsprop(1.0, decay=0.999, bias_correction=True)
    _, state = scan(tx, PARAMS, tree(2000))
    after = jax.jit(reset_state)(state, tx.init(PARAMS), {"bias": True, "kernel": COLUMN})
    assert (
        1
        < abs(np.hstack([u.ravel() for u in scan(tx, PARAMS, AFTER, after)[0].values()])).max()
        < 4
    )
    old, new = (read_state(x)["mean_square"]["kernel"] for x in (state, after))
    assert_close(new, np.where(COLUMN, old[:, ~COLUMN].mean(), old))


@each({name: MATRIX[name] for name in ("matrix-bounded", "kronecker-bounded")})
@quick("matrix-bounded")
def test_a_matrix_rule_restarts_the_steps_and_has_no_point_to_retreat_to(make):
    tx = make(0.1)
    _, state = scan(tx, PARAMS, BEFORE)
    after = reset_state(state, tx.init(PARAMS), {"bias": False, "kernel": True})
    assert_close(step_sizes(after), step_sizes(state) | {"kernel": 0.1})
    assert not after.has_origins and not after.last_gradients["kernel"].any()


def test_frozen_layers_schedules_and_injected_settings_stay():
    own = optax.inject_hyperparams(rmsprop)(optax.linear_schedule(0.1, 0, 20), momentum=0.9)
    tx = optax.partition({0: own, 1: optax.set_to_zero()}, {"bias": 0, "kernel": 1})
    _, state = scan(tx, PARAMS, BEFORE)
    state = optax.tree.set(state, momentum=jnp.float32(0.5))
    after = reset_state(state, tx.init(PARAMS), {"bias": COLUMN, "kernel": True})
    assert ((read_state(after)["momentum"]["bias"] == 0) == COLUMN).all()
    chex.assert_trees_all_equal(*(x.inner_states[0][0][:3] for x in (after, state)))


def test_an_equinox_model():
    tx, model = rmsprop(0.1), eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    _, state = tx.update(optax.tree.ones_like(params), tx.init(params))
    where = eqx.tree_at(lambda m: m.layers[0].bias, jax.tree.map(lambda _: False, params), COLUMN)
    squares = read_state(reset_state(state, tx.init(params), where))["mean_square"]
    assert ((squares.layers[0].bias == 0) == COLUMN).all() and squares.layers[1].bias.all()


@versioned
@each({"rmsprop": partial(rmsprop, initial_scale=1e-4), "kronecker": MATRIX["kronecker"]})
def test_an_nnx_optimizer(make):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer, params = nnx.Optimizer(model, make(0.01), wrt=nnx.Param), nnx.state(model)
    fresh, grads = jax.tree.leaves(read_state(optimizer.opt_state)), optax.tree.ones_like(params)
    for _ in range(3):
        optimizer.update(model, grads)
    old = jax.tree.leaves(read_state(optimizer.opt_state))
    where = {"bias": True, "kernel": False}
    optimizer.opt_state = reset_state(optimizer.opt_state, optimizer.tx.init(params), where)
    assert_close(jax.tree.leaves(read_state(optimizer.opt_state)), [fresh[0], old[1]])
    optimizer.update(model, grads)


@pytest.mark.parametrize(
    ("like", "where", "message"),
    [
        (PARAMS, {"bias": True}, "nothing for kernel.*Give it False"),
        (PARAMS, {"bias": True, "kernel": False, "kernal": True}, "kernal, which matches no"),
        (PARAMS, {"bias": noise(3), "kernel": False}, "must hold booleans"),
        (PARAMS, np.ones(2, bool), r"where has shape \(2,\)"),
        (PARAMS | {"bias": noise(4)}, True, r"float32\[3\] but like has float32\[4\]"),
    ],
)
def test_bad_input(like, where, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reset_state(rmsprop(0.1).init(PARAMS), rmsprop(0.1).init(like), where)


def largest_step(tx, state, name):
    return abs(scan(tx, PARAMS, tree(50, seed=6), state)[0][name]).max()


@pytest.mark.parametrize("where", [True, COLUMN], ids=["whole", "part"])
@pytest.mark.parametrize("dead", [["kernel"], ["kernel", "bias"]], ids=["one", "all"])
def test_a_leaf_that_had_no_gradients_steps_at_about_the_rate(where, dead):
    tx, grads = rmsprop(1.0, decay=0.999, bias_correction=True), tree(3000)
    _, state = scan(tx, PARAMS, grads | {name: 0 * grads[name] for name in dead})
    after = reset_state(state, tx.init(PARAMS), {"bias": False, "kernel": where})
    updates = scan(tx, PARAMS, AFTER, after)[0]["kernel"]
    assert 0.5 < abs(updates * where).max() < 4


@pytest.mark.parametrize("make", [optax.adam, optax.amsgrad, optax.adabelief, optax.adan])
@pytest.mark.parametrize("where", [True, COLUMN], ids=["whole", "part"])
@quick("part-amsgrad", "part-adabelief")
def test_weights_that_optax_corrects_for_bias_step_no_further_than_new_ones(make, where):
    tx = optax.partition({0: rmsprop(1.0), 1: make(1.0)}, {"bias": 0, "kernel": 1})
    _, state = scan(tx, PARAMS, tree(3000))
    after = jax.jit(reset_state)(state, tx.init(PARAMS), {"bias": False, "kernel": where})
    assert 0.1 < largest_step(tx, after, "kernel") / largest_step(tx, None, "kernel") < 1.1


def test_where_may_leave_out_the_weights_that_adam_trains():
    tx = optax.partition({0: rmsprop(1.0), 1: optax.adam(1.0)}, {"bias": 0, "kernel": 1})
    _, state = scan(tx, PARAMS, BEFORE)
    after = reset_state(state, tx.init(PARAMS), {"bias": True})
    chex.assert_trees_all_equal(after.inner_states[1], state.inner_states[1])


def test_adafactor_forgets_only_whole_leaves():
    theirs = optax.adafactor(0.1, min_dim_size_to_factor=2)
    tx = optax.partition({0: rmsprop(1.0), 1: theirs}, {"bias": 0, "kernel": 1})
    _, state = scan(tx, PARAMS, BEFORE)
    with pytest.raises(ValueError, match=r"FactoredState.*True or False for the whole leaf"):
        reset_state(state, tx.init(PARAMS), {"bias": False, "kernel": np.ones((2, 3), bool)})
    after = reset_state(state, tx.init(PARAMS), {"bias": False, "kernel": True})
    assert not optax.tree.get(after, "v_row")["kernel"].any()


@each(MATRIX | {"corrected": ALL["rmsprop-nesterov-debiased"]})
@quick("matrix", "matrix-bounded")
def test_many_states_are_reset_as_each_one_is(make):
    tx, where = make(0.1), {"bias": True, "kernel": COLUMN}
    states = [scan(tx, PARAMS, tree(12, seed=seed))[1] for seed in (2, 4)]

    def stacked(trees):
        return jax.tree.map(lambda *x: jnp.stack(x), *trees)

    actual = reset_state(stacked(states), stacked(2 * [tx.init(PARAMS)]), where)
    assert_close(actual, stacked([reset_state(x, tx.init(PARAMS), where) for x in states]))
