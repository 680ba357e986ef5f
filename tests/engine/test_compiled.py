"""What the compiled step holds in memory. Its speed is for `make bench` to show."""

import re
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    ALL,
    KINDS,
    MATRIX,
    VARIANTS,
    assert_close,
    compilations,
    each,
    on_the_cpu,
    options_of,
    quick,
    tree,
    versioned,
)

from benchmarks.helpers.jax_steps import compile_step, update_and_apply
from benchmarks.helpers.recipes import HEAVY
from optax_rms import clip_by_global_norm, compensate_rounding, presets, rmsprop, rprop, smorms3

pytestmark = versioned

SHAPES = [(512, 128), (512, 128), (128,)]  # leaves of one shape can share a temporary

# Each factory with the bytes of state for each parameter.
CASES = {
    **{variant: (partial(rprop, variant=variant), 5) for variant in VARIANTS},
    **{f"{v}-16bit": (partial(rprop, variant=v, storage="16bit"), 2) for v in VARIANTS[1::2]},
    "rmsprop": (rmsprop, 4),
    "scheduled": (lambda rate: rmsprop(optax.linear_schedule(rate, 0, 9), bias_correction=True), 4),
    "injected": (optax.inject_hyperparams(rmsprop, hyperparam_dtype=jnp.float32), 4),
    "centered-momentum": (partial(rmsprop, **HEAVY), 12),
    "16bit": (partial(rmsprop, storage="16bit"), 2),
    "16bit-centered-momentum": (partial(rmsprop, storage="16bit", **HEAVY), 6),
    "8bit": (partial(rmsprop, storage="8bit"), 1),
    "8bit-centered-momentum": (partial(rmsprop, storage="8bit", **HEAVY), 5),
    "nesterov": (partial(rmsprop, momentum=0.9, nesterov=True, eps_in_sqrt=False), 8),
    "coupled": (partial(presets.torch_rmsprop, momentum=0.9, weight_decay=0.1), 8),
    "decoupled": (partial(rmsprop, weight_decay=0.1, **HEAVY), 12),
    "bounded": (partial(rprop, bounds=(-1.0, 1.0)), 5),
    "smorms3": (smorms3, 12),
    "torch_rmsprop": (partial(presets.torch_rmsprop, momentum=0.9, maximize=True), 8),
    "torch_rprop": (presets.torch_rprop, 5),
    "legacy_keras": (presets.legacy_keras_rmsprop, 4),
}
IN_HALF_PRECISION = ["irprop-", "irprop+", "irprop+-16bit", "rmsprop", "8bit", "coupled", "bounded"]


def bytes_per_parameter(tx, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    size = sum(param.size for param in params)
    state = jax.eval_shape(tx.init, params)
    with on_the_cpu():
        compiled = compile_step(partial(update_and_apply, tx), params, state, params)
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / size, temporary / size


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*product(CASES, ["float32"]), *product(IN_HALF_PRECISION, ["bfloat16", "float16"])],
)
@quick(
    "irprop--float32",
    "injected-float32",
    "8bit-float32",
    "8bit-centered-momentum-float32",
    "decoupled-float32",
    "smorms3-float32",
)
def test_state_is_small_and_is_updated_in_place(name, dtype):
    factory, expected = CASES[name]
    state, temporary = bytes_per_parameter(factory(0.01), dtype)
    assert state == pytest.approx(expected, abs=0.002)
    assert temporary < 0.01


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="older XLA copies what it sums")
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(clip_by_global_norm(1.0), rmsprop(0.1)),
        presets.keras_rmsprop(global_clipnorm=1.0, momentum=0.9),
        presets.keras_rmsprop(clipnorm=1.0),
    ],
)
def test_clipping_copies_no_gradient(tx):
    assert bytes_per_parameter(tx, jnp.float32)[1] < 0.05  # the partial sums


@each(KINDS)
def test_the_checks_leave_nothing_to_run(make):
    """A check on values would show as a callback or an effect, as this one does."""
    tx, params = make(0.1), jnp.ones(3)

    def step(grads, state, check=lambda _: None):
        check(grads)
        return tx.update(grads, state, params, value=1.0)

    def is_pure(function):
        traced = jax.jit(function).trace(params, tx.init(params))
        return not traced.jaxpr.effects and "callback" not in traced.lower().as_text()

    assert is_pure(step)
    assert not is_pure(partial(step, check=partial(jax.debug.callback, lambda _: None)))


@each(ALL | {"clipping": clip_by_global_norm})
def test_an_eager_update_is_one_dispatch(make):
    tx = make(0.1)
    if options_of(make).get("decay"):  # this preset makes a schedule, which runs before the step
        tx = make(0.1, decay=0.0)
    params = jax.tree.map(jnp.asarray, tree())
    program = jax.make_jaxpr(lambda *args: tx.update(*args, value=1.0))
    assert len(program(params, tx.init(params), params).eqns) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda t: rmsprop(
            0.1 / t, decay=0.9 / t, weight_decay=0.1, weight_decay_mask=lambda _: True
        ),
        lambda t: rmsprop(lambda count: 0.1 if count < 3 else 0.01 / int(count)),
        lambda t: optax.inject_hyperparams(rmsprop)(
            optax.linear_schedule(1.0, 0.0, 9), momentum=0.9
        ),
        lambda t: optax.inject_hyperparams(rprop)(0.1, max_step_size=lambda count: 1 / (1 + count)),
        lambda t: optax.chain(clip_by_global_norm(1.0 / t), smorms3(0.1 / t)),
    ],
    ids=["rebuilt", "python-schedule", "injected", "injected-rprop", "chain"],
)
def test_an_eager_update_compiles_once(make):
    params = jnp.ones(37)
    state = make(1).init(params)
    with compilations() as events:
        for t in range(1, 7):
            if t == 3:
                assert events
                events.clear()
            _, state = make(t).update(params, state, params)
    assert not events


def test_an_eager_init_compiles_nothing_for_further_leaves():
    tx = rmsprop(0.1, storage="8bit", initial_scale=1.0)
    params = [jnp.ones(41) for _ in range(300)]
    tx.init(params[:1])
    with compilations() as events:
        tx.init(params)
    assert not events


def test_a_guarded_buffer_is_stored_whole():
    """LLVM masks a store that chooses between new codes and the array that they overwrite."""
    tx, params = rmsprop(0.1), jnp.ones(64)
    with on_the_cpu():
        text = compile_step(
            partial(update_and_apply, tx), params, tx.init(params), params
        ).as_text()
    olds = re.findall(r"ROOT \S+ = f32\[64\]\S* select\([^)]*%([a-z]+)[^,)]*\)", text)
    assert olds and "param" not in olds


@each(
    {name: make for name, make in KINDS.items() if name not in MATRIX}
    | {"clip": clip_by_global_norm, "compensated": lambda _: compensate_rounding()}
)
@quick("irprop-", "smorms3", "torch_rmsprop")
def test_an_eager_update_compiles_nothing_for_a_new_pattern_of_none(make):
    tx, params = (
        make(0.1),
        [jnp.full(3, index - 2.5, "f4" if index % 3 == 2 else jnp.bfloat16) for index in range(6)],
    )
    state = tx.init(params)
    with compilations() as events:
        for skipped in ({0}, {1, 5}, {2}, {0, 3, 5}, {4}):
            if skipped == {2}:
                events.clear()
            grads = [None if index in skipped else g for index, g in enumerate(params)]
            before, (updates, state) = state, tx.update(grads, state, params, value=1.0)
    assert not events
    both = (updates, state), jax.jit(tx.update)(grads, before, params, value=1.0)
    assert_close(*optax.tree.cast(both, jnp.float32))


def test_leaves_with_the_same_bounds_share_their_arithmetic():
    def size(leaves):
        tx, params = rprop(0.1, bounds=(-1.0, 1.0)), [jnp.ones(3)] * leaves
        return jax.jit(tx.update).lower(params, tx.init(params), params).as_text().count("\n")

    assert size(20) - size(10) <= 2 * 10
