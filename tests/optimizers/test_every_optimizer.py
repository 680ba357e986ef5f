"""Every optimizer, crossed with everything that JAX and optax expect of one."""

from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    ALL,
    KINDS,
    KRONECKER_RMS,
    MATRIX,
    PRESETS,
    RULES,
    STAGES,
    assert_close,
    each,
    needs_params,
    noise,
    options_of,
    quick,
    scan,
    tree,
    versioned,
)

import optax_rms
from optax_rms import rmsprop, rprop, smorms3

CHAINS = {
    "compensated": lambda rate: optax.chain(
        optax_rms.rmsprop(rate), optax_rms.compensate_rounding()
    ),
    "clipped": lambda rate: optax.chain(
        optax_rms.clip_by_global_norm(8 * rate), optax_rms.rprop(rate, retreat=True)
    ),
}
RATE, PARAMS, GRADS = 0.125, tree(seed=9), tree(4)


def grads_at(step):
    return jax.tree.map(lambda g: g[step], GRADS)


@cache
def baseline(make):
    """The updates under `scan`, which each other way of running must reproduce."""
    return scan(make(RATE), PARAMS, GRADS)[0]


def loop(update, state):
    params, stream = PARAMS, []
    for t in range(4):
        updates, state = update(grads_at(t), state, params=params, value=t % 3.0, unknown=None)
        params = optax.apply_updates(params, updates)
        stream.append(updates)
    return jax.tree.map(lambda *rows: np.stack(rows), *stream)


@each(ALL | CHAINS)
@quick("rmsprop-centered-momentum", "irprop+", "tf1", "kronecker-bounded")
def test_eager(make):
    tx = make(RATE)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert_close(loop(tx.update, tx.init(PARAMS)), baseline(make))


@each(KINDS | CHAINS)
@quick("torch_rmsprop", "scale_by_rms", "clipped")
def test_jit_with_donation_traces_once(make):
    tx, traces = make(RATE), []

    def step(params, state, grads, value):
        traces.append(None)
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    params = jax.tree.map(jnp.array, PARAMS)
    state = tx.init(params)
    for t in range(4):
        params, state = step(params, state, grads_at(t), t % 3.0)
    assert len(traces) == 1
    assert_close(params, jax.tree.map(lambda p, u: p + u.sum(0), PARAMS, baseline(make)), atol=1e-6)


@each(KINDS)
@quick("rprop-bounded", "smorms3")
def test_vmap_over_hyperparameters(make):
    batched = jax.vmap(lambda rate: scan(make(rate), PARAMS, GRADS)[0])(jnp.array([0.5, RATE]))
    first, second = (jax.tree.map(lambda u, i=i: u[i], batched) for i in range(2))
    assert_close(second, baseline(make))
    assert not np.allclose(first["bias"], second["bias"])


@each({k: make for k, make in RULES.items() if k.startswith("rmsprop") and not needs_params(make)})
@quick("rmsprop", "rmsprop-16bit")
def test_grad_through_a_step(make):
    def slope(tx):
        _, state = scan(tx, PARAMS, GRADS)
        return jax.jit(jax.grad(lambda g: tx.update(g, state)[0]["bias"].sum()))(PARAMS)["bias"]

    options = options_of(make)
    shared = {name: options[name] for name in options.keys() - {"storage", "lr_in_momentum"}}
    rtol = 0.2 if "storage" in options else 1e-4
    assert_close(slope(make(RATE)), slope(optax.rmsprop(RATE, **shared)), rtol=rtol, atol=rtol / 20)


@each(ALL | CHAINS)
@pytest.mark.parametrize(("is_x64", "is_injected"), [(False, True), (True, False)])
@versioned
@quick(
    "False-True-rmsprop",
    "False-True-rprop-minus-16bit",
    "False-True-scale_by_rms",
    "False-True-kronecker-rms-blocks",
    "True-False-rprop-bounded",
    "True-False-kronecker-bounded",
)
def test_types_never_change_under_strict_promotion(make, is_x64, is_injected):
    is_full = "storage" not in options_of(make)
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float32] + [jnp.float64] * (is_x64 and is_full)
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(is_x64), strict[0], strict[1]:
        params = [jax.ShapeDtypeStruct((2, 3), dtype) for dtype in dtypes]
        static = options_of(make).keys() & {"block_size"}
        tx = optax.inject_hyperparams(make, static, jnp.float32) if is_injected else make
        tx = tx(RATE)
        state = jax.eval_shape(tx.init, params)
        updates, after = jax.eval_shape(lambda p, s: tx.update(p, s, p, value=1.0), params, state)
    assert [update.dtype for update in updates] == dtypes
    assert after == state  # shapes, dtypes and weak types
    floats = {leaf.dtype.itemsize for leaf in jax.tree.leaves(state) if leaf.dtype.kind in "fV"}
    assert floats <= {4, 8}


@each(KINDS | STAGES | PRESETS)
@quick("rmsprop-8bit", "kronecker-rms", "smorms3", "scale_by_rprop")
def test_inject_hyperparams(make):
    tx = optax.inject_hyperparams(make)(RATE)
    rtol = 1e-4 if "storage" not in options_of(make) else 0.01
    assert_close(scan(tx, PARAMS, GRADS)[0], baseline(make), rtol=rtol)


@each(KINDS)
@quick("rprop-bounded", "kronecker-bounded")
def test_chain_inside_apply_if_finite_skips_a_bad_step(make):
    tx = optax.apply_if_finite(optax.chain(optax.scale(0.5), make(RATE)), 3)
    grads = jax.tree.map(lambda g: np.insert(2 * g, 2, np.nan, axis=0), GRADS)
    updates, _ = scan(tx, PARAMS, grads, values=np.float32([0, 1, 9, 2, 0]))
    assert_close(updates, jax.tree.map(lambda u: np.insert(u, 2, 0, axis=0), baseline(make)))


@each(KINDS)
@quick("kronecker-bounded", "torch_rprop")
def test_multi_steps(make):
    accumulating = optax.MultiSteps(make(RATE), 2)
    tx = optax.GradientTransformationExtraArgs(accumulating.init, accumulating.update)
    grads = jax.tree.map(lambda g: np.repeat(g, 2, axis=0), GRADS)
    updates, _ = scan(tx, PARAMS, grads, values=np.float32([9, 0, 9, 1, 9, 2, 9, 0]))
    assert_close(jax.tree.map(lambda u: u[1::2], updates), baseline(make))


@each(KINDS)
@quick("rmsprop-nesterov-debiased")
def test_masked_and_partition(make):
    masked = optax.masked(make(RATE), {"bias": True, "kernel": False})
    txs = {"ours": make(RATE), "sgd": optax.sgd(-1.0), "unused": make(RATE)}
    parted = optax.partition(txs, {"bias": "ours", "kernel": "sgd"})
    expected = {
        "bias": scan(make(RATE), PARAMS["bias"], GRADS["bias"])[0],
        "kernel": GRADS["kernel"],
    }
    for tx in (masked, parted):
        updates, state = scan(tx, PARAMS, GRADS)
        assert_close(updates, expected)
        assert all(leaf.size for leaf in jax.tree.leaves(state))


@each(ALL | CHAINS)
def test_tree_map_params_finds_every_buffer(make):
    tx, fits = make(RATE), []
    state = optax.tree_map_params(
        tx, lambda leaf, param: fits.append(leaf.shape == param.shape), tx.init(PARAMS), PARAMS
    )
    assert fits
    assert all(fits)
    globals_ = [leaf.shape for leaf in jax.tree.leaves(state) if leaf.size > 2]
    assert bool(globals_) == (make in (MATRIX | KRONECKER_RMS).values())  # their matrices


@each(KINDS | CHAINS | MATRIX)
def test_odd_trees(make):
    params = {"float": 1.0, "pair": (np.ones(3), None), "masked": optax.MaskedNode(), "empty": ()}
    tx = make(RATE)
    updates, state = jax.eval_shape(lambda: tx.update(params, tx.init(params), params, value=0.0))
    chex.assert_trees_all_equal_structs(updates, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(jax.eval_shape(lambda: params)))


@each({name: make for name, make in (KINDS | CHAINS).items() if name not in MATRIX})
@quick("rmsprop-nesterov-debiased", "rmsprop-8bit", "torch_rmsprop", "clipped")
def test_a_none_gradient_leaves_its_state_alone(make):
    tx = make(RATE)
    _, before = tx.update(grads_at(0), tx.init(PARAMS), PARAMS, value=0.0)
    updates, after = tx.update(grads_at(1) | {"kernel": None}, before, PARAMS, value=1.0)
    assert updates["kernel"] is None

    def leaves(state, name):
        return [x for path, x in jax.tree.leaves_with_path(state) if name in str(path)]

    chex.assert_trees_all_equal(leaves(after, "kernel"), leaves(before, "kernel"))
    assert not all(map(np.array_equal, leaves(after, "bias"), leaves(before, "bias")))


@each(
    {
        name: make
        for name, make in (RULES | STAGES | KRONECKER_RMS).items()
        if not needs_params(make)
    }
)
@quick("rmsprop-16bit", "rprop-", "scale_by_rms")
def test_params_are_optional(make):
    tx = make(RATE)
    updates, _ = tx.update(grads_at(0), tx.init(PARAMS), value=0.0)
    assert_close(updates, jax.tree.map(lambda u: u[0], baseline(make)))


@each(
    {name: make for name, make in (RULES | PRESETS | KRONECKER_RMS).items() if "rprop" not in name}
)
@quick("rmsprop-centered-momentum", "rmsprop-16bit", "smorms3", "kronecker-rms")
def test_a_schedule_adds_the_only_count(make):
    if options_of(make).get("bias_correction"):
        make = lambda rate, make=make: make(rate, bias_correction=False)  # noqa: E731
    _, state = scan(make(optax.constant_schedule(RATE)), PARAMS, GRADS)
    assert optax.tree.get(state, "count") == 4


@each(ALL | CHAINS)
@versioned
@quick("rmsprop-coupled", "irprop-", "rprop+", "irprop+", "rprop-minus-16bit")
def test_lowers_for_cpu_cuda_and_tpu(make):
    tx, params = make(RATE), optax.tree.cast(PARAMS, jnp.bfloat16)

    def first_step(params):
        return jax.tree.leaves(tx.update(params, tx.init(params), params, value=0.0))

    exported = jax.export.export(jax.jit(first_step), platforms=["cpu", "cuda", "tpu"])(params)
    assert "custom_call" not in exported.mlir_module()
    if make in KINDS.values():
        assert_close(
            *optax.tree.cast((exported.call(params), jax.jit(first_step)(params)), jnp.float32)
        )


FULL = {name: make for name, make in RULES.items() if "storage" not in options_of(make)}


SETTINGS = {
    rmsprop: {"learning_rate": 0.1, "decay": 0.8, "eps": 0.01},
    rprop: {
        "learning_rate": 0.1,
        "eta_minus": 0.6,
        "eta_plus": 1.3,
        "min_step_size": 0.05,
        "max_step_size": 0.15,
    },
    smorms3: {"learning_rate": 0.3, "eps": 0.01},
}


@each(FULL)
@quick("rmsprop", "rprop+", "irprop+")
def test_derivatives_match_finite_differences(x64, make):
    numbers = SETTINGS[getattr(make, "func", make)] | {
        name: value for name, value in options_of(make).items() if isinstance(value, float)
    }

    @jax.jit
    @jax.value_and_grad
    def total(at, grads):
        tx = make(**dict(zip(numbers, at[1:], strict=True)))
        return jnp.sum(scan(tx, 2.9 * jnp.tanh(grads[0]), at[0] * grads)[0] * jnp.cos(grads))

    at = np.array([1.5, *numbers.values()])
    for seed in range(3):
        grads = 0.3 + np.float64(noise(12, 8, seed=seed))
        nudges = 1e-7 * np.eye(len(at))
        expected = [(total(at + h, grads)[0] - total(at - h, grads)[0]) / 2e-7 for h in nudges]
        assert np.count_nonzero(expected) >= len(at) - 1
        assert_close(total(at, grads)[1], np.array(expected), rtol=1e-5, atol=1e-6)
