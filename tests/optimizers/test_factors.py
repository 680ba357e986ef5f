"""What holds for both Kronecker rules, because of how their factors are laid out and kept."""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers.loop import train
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import SPECS, mesh_of, sample, shard, step
from support import (
    assert_close,
    each,
    noise,
    quick,
    refused,
    run,
    slow,
    stream,
    tree,
    versioned,
)

from benchmarks.helpers import network_problems
from optax_rms import kronecker_rmsprop, kronecker_rprop, matrix_rprop
from optax_rms.interop import convert_state

BOTH = {"rmsprop": partial(kronecker_rmsprop, 1e-3), "rprop": kronecker_rprop}
each_rule = each(BOTH)


def factors_in(state):
    return optax.tree.get(state, "factors")


@each_rule
@pytest.mark.parametrize(
    ("shape", "blocks"),
    [
        ((512, 512), [(1, 512), (1, 512)]),
        ((1025, 1024), [(3, 342), (2, 512)]),
        ((50_000, 200), [(250, 200), (1, 200)]),
        ((3, 1, 64, 700), [(1, 3), (1, 64), (2, 350)]),
        ((1000,), [(4, 250)]),
        ((10**6,), [(10**6, 1)]),
        ((), [(1, 1)]),
    ],
    ids=str,
)
def test_a_leaf_s_blocks_depend_on_its_own_shape_alone(make, shape, blocks):
    """This is part of the saved format."""
    leaf, other = (jax.ShapeDtypeStruct(s, "f") for s in (shape, (400,)))
    for params in ([leaf], [leaf, *9 * [other], jax.ShapeDtypeStruct((0, 3), "f")]):
        found = factors_in(jax.eval_shape(make().init, params))["params/0"]
        assert [x.shape for x in found] == [(count, size, size) for count, size in blocks]


@each_rule
@pytest.mark.parametrize("width", [300, 520])
@slow
def test_a_wide_network_ends_far_below_adam(make, width):
    x = np.tanh(noise(256, 2))

    def least_loss(tx):
        def loss(params, _):
            outputs = network_problems.net(params, x)[:, 0]
            return jnp.mean((outputs - np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1])) ** 2)

        params = network_problems.layers(2, width, width, 1)(np.random.default_rng(0))
        return train(tx, loss, params, np.arange(300))[1].min()

    rate = optax.cosine_decay_schedule(1e-3, 300)
    tx = make() if make is kronecker_rprop else kronecker_rmsprop(rate)
    assert 20 * least_loss(tx) < least_loss(optax.adam(lambda count: 3 * rate(count)))


@each_rule
def test_a_weight_whose_gradient_is_always_zero_never_moves(make):
    is_kept = noise(9, 4) > 0
    is_kept[2] = False
    updates, state = run(make(), is_kept * stream([(9, 4)], 3000)[0])
    assert ((updates != 0).any(0) == is_kept).all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


class Pair(NamedTuple):
    z: jax.Array
    a: jax.Array


@each_rule
@quick("rprop")
def test_a_state_that_is_restored_into_another_container_takes_the_same_steps(make):
    tx, grads = make(), Pair(*stream([(4, 3), (3, 4)], 9))
    _, state = run(tx, grads)
    like = tx.init(jax.tree.map(lambda g: g[0], grads._asdict()))
    restored = serialization.from_bytes(like, serialization.to_bytes(state))
    expected = run(tx, grads, state)[0]._asdict()
    for opened in (restored, convert_state(state, like)):
        assert_close(run(tx, grads._asdict(), opened)[0], expected, rtol=1e-4)


@each_rule
def test_names_that_differ_only_by_a_slash_stay_apart(make):
    params = {"a/b": np.ones(2, "f"), "a": {"b": np.ones(3, "f")}}
    assert len(factors_in(make().init(params))) == 2


@each_rule
@quick("rprop")
def test_each_leaf_keeps_its_factors_when_layers_are_frozen_added_or_split(make):
    _, state = run(make(), tree(9, seed=2))
    known, labels = factors_in(state), {"bias": 0, "kernel": 1}

    frozen = optax.partition({0: optax.set_to_zero(), 1: make()}, labels).init(tree())
    found = factors_in(convert_state(state, frozen, extra="drop"))
    chex.assert_trees_all_equal(found, {"params/kernel": known["params/kernel"]})

    longer = make().init(tree() | {"head": np.ones(5, "f")})
    with refused('missing="init"'):
        convert_state(state, longer)
    grown = convert_state(state, longer, missing="init")
    chex.assert_trees_all_equal(factors_in(grown), factors_in(longer) | known)
    updates, _ = run(make(), tree(3, seed=4) | {"head": noise(3, 5)}, grown)
    assert all(0 < abs(u).max() < 1 for u in updates.values())

    split = convert_state(state, optax.partition({0: make(), 1: make()}, labels).init(tree()))
    first, second = map(factors_in, split.inner_states.values())
    chex.assert_trees_all_equal(first | second, known)
    chex.assert_trees_all_equal(convert_state(split, make().init(tree())), state)


@each_rule
@quick("rmsprop")
def test_stacked_layers_step_as_they_would_in_a_list(make):
    kernels, biases, head = stream([(2, 2, 4, 3), (2, 3), (3,)], 30)
    kernels *= np.float32([[1, 9], [0.1, 2]])[..., None, None]
    biases[10:15, 1] = 0
    stacked, _ = run(make(batch_axes=[2, 1, 0]), [kernels, biases, head])

    def listed(kernels, biases, head):
        return [*jnp.unstack(kernels.reshape(30, 4, 4, 3), axis=1), *biases.swapaxes(0, 1), head]

    assert_close(listed(*stacked), run(make(), listed(kernels, biases, head))[0], 1e-3, 1e-6)


@each_rule
@quick("rmsprop")
def test_injected_blocks_come_from_the_state(make):
    options = {"block_size": 2, "batch_axes": 1}
    tx = optax.inject_hyperparams(make)(**options)
    assert_close(run(tx, tree(4))[0], run(make(**options), tree(4))[0], rtol=1e-4)
    with refused(r'static_args=\("block_size", "batch_axes"\)'):
        jax.jit(tx.init)(tree())
    static = optax.inject_hyperparams(make, ("block_size", "batch_axes"))(**options)
    assert factors_in(jax.jit(static.init)(tree()))["params/kernel"][0].shape == (2, 2, 2, 2)


@each_rule
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size must be an integer of at least 1, got 0"),
        ({"block_size": 2.5}, "block_size must be an integer"),
        ({"batch_axes": -1}, "batch_axes must be an integer of at least 0"),
        ({"batch_axes": 2}, r"batch_axes is 2 for params\['bias'\], which has 1 axes"),
        ({"batch_axes": {"bias": 0}}, r"batch_axes has nothing for params\['kernel'\]"),
    ],
)
def test_bad_input(make, options, message):
    with refused(message):
        make(**options).init(tree())


@each_rule
def test_a_state_with_other_blocks_is_refused(make):
    with refused("factors..params/bias.*convert_state"):
        make().update(tree(), make(block_size=2).init(tree()))


@each_rule
@versioned
@quick("rprop")
def test_the_temporaries_of_ten_wide_layers_are_under_four_times_the_weights(make):
    params = 10 * [[jax.ShapeDtypeStruct(shape, "f") for shape in [(1024, 1024), (1024,)]]]
    jitted = jax.jit(partial(step, make()), donate_argnums=(0, 1))
    program = jitted.lower(params, jax.eval_shape(make().init, params), params).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * (4 * 10 * 1025 * 1024)


@each(BOTH | {"retreating": partial(kronecker_rprop, retreat=True, bounds=(-99.0, 99.0))})
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
@versioned
@quick("Explicit-rmsprop")
def test_on_a_mesh_the_buffers_and_the_updates_are_sharded_like_the_weights(make, axes):
    tx, update = make(block_size=50), jax.jit(make(block_size=50).update)

    def three_steps(place):
        params = place(sample(0))
        state = jax.jit(tx.init)(params)
        for seed in (1, 2, 3):
            updates, state = update(place(sample(seed)), state, params)
        return params, updates, state

    def is_alike(leaf, param):
        assert leaf.sharding.is_equivalent_to(param.sharding, leaf.ndim)

    expected = three_steps(lambda x: x)[1]
    with jax.set_mesh(mesh := mesh_of(AxisType[axes])):
        params, updates, state = three_steps(partial(shard, mesh=mesh))
    optax.tree_map_params(tx, is_alike, state, params)
    jax.tree.map(is_alike, updates, params)
    assert_close(*optax.tree.cast(jax.device_get((updates, expected)), "f"), rtol=0.01, atol=1e-7)


@each(BOTH | {"matrix": matrix_rprop})
def test_inside_shard_map_the_error_says_to_step_outside(make):
    tx, params, specs = make(), {"matrix": noise(4, 4)}, {"matrix": SPECS["matrix"]}
    own = optax.tree_map_params(
        tx, lambda _, spec: spec, tx.init(params), specs, transform_non_params=lambda _: P()
    )
    mesh, both = mesh_of(AxisType.Auto), (specs, own)
    with refused("call their update outside shard_map"):
        jax.shard_map(tx.update, mesh=mesh, in_specs=both, out_specs=both)(params, tx.init(params))
