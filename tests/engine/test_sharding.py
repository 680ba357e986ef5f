"""State is sharded as its parameter is, and steps equal one device's."""

import re
from functools import cache, partial
from itertools import product

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import LAYOUTS, SHAPES, SPECS, TXS, mesh_of, sample, shard, step, train
from support import (
    assert_close,
    each,
    noise,
    on_the_cpu,
    quick,
    scan,
    slow,
    versioned,
)

from optax_rms import (
    clip_by_global_norm,
    kronecker_rprop,
    matrix_rprop,
    minimize,
    read_state,
    reset_state,
    rprop,
    write_state,
)
from optax_rms.interop import convert_state

COLLECTIVE = r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


@cache
def on_one_device(tx):
    with on_the_cpu():
        return jax.device_get(train(jax.jit(partial(step, tx)), tx.init(sample(0)), lambda x: x))


def assert_sharded_alike(tx, state, params):
    def is_alike(leaf, param):
        assert leaf.sharding.is_equivalent_to(param.sharding, leaf.ndim)

    optax.tree_map_params(tx, is_alike, state, params)


def check(tx, jitted, state, mesh):
    params = shard(sample(0), mesh)
    assert_sharded_alike(tx, state, params)
    assert not re.findall(COLLECTIVE, jitted.lower(params, state, params).compile().as_text())
    result = train(jitted, state, partial(shard, mesh=mesh))
    assert_sharded_alike(tx, result[1], params)
    chex.assert_trees_all_equal(jax.device_get(result[0]), on_one_device(tx)[0])
    # XLA fuses a scalar multiply and add in one program and not in another.
    assert_close(jax.device_get(result[1]), on_one_device(tx)[1], rtol=2e-7, atol=0)


# An explicit mesh has a rule for each operation, so every optimizer runs on one.
@pytest.mark.parametrize(
    ("name", "axes"), [*product(TXS, ["Explicit"]), *product(LAYOUTS, ["Auto"])]
)
@versioned
@quick("rprop-bounded-Explicit", "smorms3-Explicit", "preset-Explicit")
def test_on_a_mesh(name, axes):
    tx, mesh = TXS[name], mesh_of(AxisType[axes])
    on_one_device(tx)
    with jax.set_mesh(mesh):
        params = shard(sample(0), mesh)
        assert_sharded_alike(tx, tx.init(params), params)
        state = jax.jit(tx.init)(params)
        check(tx, jax.jit(partial(step, tx)), state, mesh)


@each(LAYOUTS | {"floors": rprop(0.1, min_step_size={k: np.zeros(SHAPES[k]) for k in SHAPES})})
@pytest.mark.parametrize("replicated", ["state", "gradients"])
@versioned
@quick("state-rprop-bounded")
def test_replicated_arrays_meet_sharded_ones(make, replicated):
    params, state = on_one_device(make)
    expected = jax.jit(partial(step, make))(params, state, sample(6))[0]
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        params, grads = shard(params, mesh), sample(6)
        if replicated == "state":
            grads = shard(grads, mesh)
        else:
            state = jax.device_put(state, jax.tree.map(lambda x: x.sharding, make.init(params)))
        actual, state = jax.jit(partial(step, make))(params, state, grads)
    assert_sharded_alike(make, state, params)
    assert_close(*optax.tree.cast(jax.device_get((actual, expected)), np.float32))


@versioned
def test_a_mesh_axis_of_one_device():
    """With no mesh in context, JAX 0.11 drops such an axis from the type of `full_like`."""
    devices, tx = jax.devices("cpu")[:1], rprop(0.5)
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Explicit,), devices=devices)
    params = jax.device_put(np.ones(2, np.float32), NamedSharding(mesh, P("x")))
    state = jax.jit(tx.init)(params)
    assert jax.typeof(state.step_sizes) == jax.typeof(params)
    assert jax.jit(tx.update)(params, state)[0].tolist() == [-0.5, -0.5]


@each(TXS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@quick(
    "auto-smorms3", "auto-preset", "explicit-rmsprop", "explicit-rmsprop-16bit", "explicit-smorms3"
)
def test_init_with_no_mesh_in_context(make, axis_type):
    params = shard(sample(0), mesh_of(axis_type))
    for init in (make.init, jax.jit(make.init)):
        assert_sharded_alike(make, init(params), params)


@each(LAYOUTS)
@pytest.mark.parametrize("check_vma", [True, False])
@versioned
@quick("True-rmsprop-8bit", "False-rprop-16bit")
def test_in_shard_map(make, check_vma):
    tx, mesh = make, mesh_of(AxisType.Auto)
    specs = optax.tree_map_params(
        tx, lambda _, spec: spec, tx.init(sample(0)), SPECS, transform_non_params=lambda _: P()
    )
    manual = partial(jax.shard_map, mesh=mesh, check_vma=check_vma)
    state = jax.jit(manual(tx.init, in_specs=(SPECS,), out_specs=specs))(shard(sample(0), mesh))
    mapped = manual(partial(step, tx), in_specs=(SPECS, specs, SPECS), out_specs=(SPECS, specs))
    check(tx, jax.jit(mapped), state, mesh)


@slow
def test_convert_state_takes_the_sharding_of_like():
    params, tx = shard(sample(0), mesh_of(AxisType.Auto)), TXS["rmsprop-8bit"]
    state = convert_state(on_one_device(TXS["rmsprop"])[1], tx.init(params))
    assert_sharded_alike(tx, state, params)
    back = convert_state(state, TXS["rmsprop"].init(params))
    assert_close(back, on_one_device(TXS["rmsprop"])[1], rtol=0.2)


each_mesh = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


@each(LAYOUTS)
@pytest.mark.parametrize(
    ("axis_type", "compile_"),
    [(AxisType.Auto, jax.jit), (AxisType.Explicit, lambda f: f)],
    ids=["jit", "eager"],
)
@quick("eager-rprop")
def test_write_state_keeps_the_sharding(make, axis_type, compile_):
    params, trees = shard(sample(0), mesh_of(axis_type)), read_state(on_one_device(make)[1])
    trees = jax.device_get(trees)
    state = compile_(write_state)(make.init(params), **trees)
    assert_sharded_alike(make, state, params)
    assert_close(read_state(state), trees, rtol=0.002)
    where = {"matrix": np.arange(64) < 9, "half": True, "whole": False}
    assert_sharded_alike(make, compile_(reset_state)(state, make.init(params), where), params)


@each_mesh
@pytest.mark.parametrize(
    "tx",
    [clip_by_global_norm(1.0), rprop(0.1, retreat=True, min_step_size=dict.fromkeys(SPECS, 0.01))],
    ids=["clipping", "retreat"],
)
@quick("retreat-AxisType.Auto")
def test_what_looks_at_all_gradients_sees_every_shard(tx, axis_type):
    mesh = mesh_of(axis_type)
    expected = on_one_device(tx)[0]
    with jax.set_mesh(mesh):
        state = tx.init(shard(sample(0), mesh))
        actual, _ = train(jax.jit(partial(step, tx)), state, partial(shard, mesh=mesh))
    assert_close(*optax.tree.cast(jax.device_get((actual, expected)), jnp.float32), rtol=1e-5)


@each_mesh
@slow
def test_minimize_keeps_the_sharding(axis_type):
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        start = jax.device_put(np.zeros(8, np.float32), NamedSharding(mesh, P("x")))
        result = minimize(lambda w: jnp.sum((w - 3) ** 2), start, bounds=(None, 2.0))
    assert result.converged and result.params.tolist() == [2] * 8
    assert result.params.sharding.is_equivalent_to(start.sharding, 1)


@each(TXS)
@versioned
def test_init_takes_parameters_in_host_memory(make):
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("x"), memory_kind="pinned_host")
    params = jax.device_put(jnp.ones(8), sharding)
    expected = jax.device_get(make.init(jnp.ones(8)))
    for init in (make.init, jax.jit(make.init)):
        chex.assert_trees_all_equal(jax.device_get(init(params)), expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(make.init, params), expected)


@each_mesh
@pytest.mark.parametrize("make", [matrix_rprop, kronecker_rprop])
@quick("kronecker_rprop-AxisType.Explicit")
def test_a_matrix_rule_gives_updates_that_are_sharded_as_the_gradients(make, axis_type):
    tx, start, grads = make(bounds=(-2.0, 2.0), retreat=True), np.tanh(noise(4, 3)), noise(3, 4, 3)
    expected, _ = scan(tx, start, grads)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        params, *rows = jax.device_put([start, *grads], NamedSharding(mesh, P("x")))
        state = tx.init(params)
        for row, known in zip(rows, expected, strict=True):
            updates, state = jax.jit(tx.update)(row, state, params)
            assert_close(np.asarray(updates), np.asarray(known), atol=1e-6)
            assert updates.sharding.is_equivalent_to(params.sharding, 1)
