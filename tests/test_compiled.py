"""What the compiled step holds in memory. Its speed is for `make bench` to show."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from step_time import HEAVY, compile_step, transformer
from support import VARIANTS, each, options_of

from optax_rms import presets, rmsprop, rprop, smorms3

SHAPES = transformer(128, 1, 1024, 64)

# Each factory with the bytes of state for each parameter.
CASES = {
    **{variant: (partial(rprop, variant=variant), 4) for variant in VARIANTS},
    **{f"{v}-16bit": (partial(rprop, variant=v, storage="16bit"), 2) for v in VARIANTS[1::2]},
    "rmsprop": (rmsprop, 4),
    "scheduled": (lambda rate: rmsprop(optax.linear_schedule(rate, 0, 9), bias_correction=True), 4),
    "injected": (optax.inject_hyperparams(rmsprop, hyperparam_dtype=jnp.float32), 4),
    "centered-momentum": (partial(rmsprop, **HEAVY), 12),
    "16bit": (partial(rmsprop, storage="16bit"), 2),
    "16bit-centered-momentum": (partial(rmsprop, storage="16bit", **HEAVY), 6),
    "8bit": (partial(rmsprop, storage="8bit"), 1),
    "8bit-centered-momentum": (partial(rmsprop, storage="8bit", **HEAVY), 5),
    "smorms3": (smorms3, 12),
    "torch_rmsprop": (partial(presets.torch_rmsprop, momentum=0.9, maximize=True), 8),
    "torch_rprop": (presets.torch_rprop, 4),
    "legacy_keras": (presets.legacy_keras_rmsprop, 4),
}


def bytes_per_parameter(tx, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    size = sum(param.size for param in params)
    state = jax.eval_shape(tx.init, params)
    with jax.default_device(jax.devices("cpu")[0]):
        temporary = compile_step(tx, params, state, params).memory_analysis().temp_size_in_bytes
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / size, temporary / size


@each(CASES)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_state_is_small_and_is_updated_in_place(make, dtype):
    factory, expected = make
    state, temporary = bytes_per_parameter(factory(0.01), dtype)
    assert state == pytest.approx(expected, abs=0.002)
    if options_of(factory).get("storage") != "8bit":
        assert temporary < 0.01
    else:  # an older XLA copies the gradient to find its peak
        assert temporary < (0.25 if jax.__version_info__ >= (0, 10, 2) else 4.25)


@pytest.mark.parametrize("tx", [rmsprop(0.1, **HEAVY), rprop(0.1), smorms3(0.1)])
def test_the_assertions_add_nothing_to_the_step(tx):
    def lowered():
        state = tx.init(jnp.ones(3))
        return jax.jit(lambda *args: tx.update(*args)).lower(jnp.ones(3), state).as_text()

    guarded = lowered()
    chex.disable_asserts()
    try:
        assert lowered() == guarded
    finally:
        chex.enable_asserts()
