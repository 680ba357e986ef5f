"""The table of optimizers, and ways to run one."""

import re
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_rms
from optax_rms import presets

VARIANTS = ["rprop-", "irprop-", "rprop+", "irprop+"]
STORAGES = ["full", "16bit", "8bit"]


def _rmsprop(**options):
    return partial(optax_rms.rmsprop, **options)


# Factories of rules that work element by element. They take the rate, or Rprop's first step size.
RULES = {
    "rmsprop": optax_rms.rmsprop,
    "rmsprop-centered-momentum": _rmsprop(centered=True, momentum=0.9),
    "rmsprop-nesterov-debiased": _rmsprop(momentum=0.9, nesterov=True, bias_correction=True),
    "rmsprop-outside": _rmsprop(eps_in_sqrt=False, momentum=0.9, lr_in_momentum=False),
    "rmsprop-16bit": _rmsprop(storage="16bit", bias_correction=True),
    "rmsprop-8bit": _rmsprop(storage="8bit", centered=True, momentum=0.9),
    "rmsprop-coupled": _rmsprop(momentum=0.9, weight_decay=0.1, decoupled_decay=False),
    **{variant: partial(optax_rms.rprop, variant=variant) for variant in VARIANTS},
    "rprop-16bit": partial(optax_rms.rprop, variant="irprop+", storage="16bit"),
    "rprop-minus-16bit": partial(optax_rms.rprop, storage="16bit"),
    "rprop-bounded": partial(optax_rms.rprop, variant="rprop+", bounds=(-3.0, 3.0)),
    "smorms3": optax_rms.smorms3,
}
PRESETS = {
    "torch_rmsprop": partial(presets.torch_rmsprop, weight_decay=0.1, maximize=True),
    "torch_rprop": presets.torch_rprop,
    "timm": partial(presets.timm_rmsprop, weight_decay=0.1, decoupled_decay=True, momentum=0.5),
    "sb3": partial(presets.sb3_rmsprop, momentum=0.5),
    "tf1": presets.tf1_rmsprop,
    "keras": partial(presets.keras_rmsprop, weight_decay=0.1, clipnorm=1.0, storage="16bit"),
    "legacy_keras": partial(presets.legacy_keras_rmsprop, decay=0.1, clipvalue=1.0),
}
STAGES = {
    "scale_by_rms": lambda rate: optax_rms.scale_by_rms(eps=rate),
    "scale_by_stddev": lambda rate: optax_rms.scale_by_stddev(eps=rate),
    "scale_by_rprop": optax_rms.scale_by_rprop,
}
MATRIX = {
    "matrix": optax_rms.matrix_rprop,
    "matrix-bounded": partial(optax_rms.matrix_rprop, bounds=(-3.0, 3.0), retreat=True),
    "kronecker": optax_rms.kronecker_rprop,
    "kronecker-bounded": partial(optax_rms.kronecker_rprop, bounds=(-3.0, 3.0), retreat=True),
}
KRONECKER_RMS = {
    "kronecker-rms": optax_rms.kronecker_rmsprop,
    "kronecker-rms-blocks": partial(optax_rms.kronecker_rmsprop, weight_decay=0.1, block_size=2),
}
ALL = RULES | PRESETS | STAGES | MATRIX | KRONECKER_RMS
# One of each kind of state, for the wrappers that see nothing else of an optimizer.
KINDS = {
    name: ALL[name]
    for name in (
        "rmsprop-nesterov-debiased",
        "rmsprop-8bit",
        "irprop-",
        "rprop-16bit",
        "rprop-bounded",
        "kronecker-bounded",
        "kronecker-rms",
        "smorms3",
        "torch_rmsprop",
        "torch_rprop",
        "keras",
        "scale_by_rms",
    )
}


def options_of(make):
    """The options that a table has fixed for a factory."""
    return getattr(make, "keywords", {})


def needs_params(make):
    return bool({"weight_decay", "bounds"} & options_of(make).keys())


def each(table):
    return pytest.mark.parametrize("make", table.values(), ids=table.keys())


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tree(*leading, seed=0):
    """A small tree of noise, or with a leading axis a stream of them."""
    return {"bias": noise(*leading, 3, seed=seed), "kernel": noise(*leading, 2, 3, seed=seed + 1)}


def stream(shapes, length, dtype="f"):
    """Gradients for a list of leaves, with a mean that is not 0."""
    return [(0.7 + noise(length, *s, seed=n)).astype(dtype) for n, s in enumerate(shapes)]


def scan(tx, params, grads, state=None, values=None):
    """Feeds `tx` a stream of gradients. Returns the stream of updates and the last state."""
    state = tx.init(params) if state is None else state
    if values is None:
        values = np.arange(len(jax.tree.leaves(grads)[0]), dtype=np.float32) % 3
    return _scan(tx, params, grads, state, values)


def run(tx, grads, state=None):
    """`scan`, with the first gradients as the parameters."""
    return scan(tx, jax.tree.map(lambda g: g[0], grads), grads, state)


@partial(jax.jit, static_argnums=0)
def _scan(tx, params, grads, state, values):
    def step(carry, item):
        params, state = carry
        updates, state = update(item[0], state, params, value=item[1])
        return (optax.apply_updates(params, updates), state), updates

    update = optax.with_extra_args_support(tx).update
    (_, state), updates = jax.lax.scan(step, (params, state), (grads, values))
    return updates, state


def steps(tx, grads, dtype=jnp.float32, values=None):
    """Minus the updates for a stream of gradients of one array, in float64."""
    grads = jnp.asarray(grads, dtype)
    updates, _ = scan(tx, np.zeros(grads.shape[1:], grads.dtype), grads, values=values)
    return -np.asarray(updates).astype(complex if updates.dtype.kind == "c" else float)


def assert_close(actual, expected, rtol=1e-5, atol=1e-7):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=rtol, atol=atol), actual, expected)


def refused(words):
    """Expects one of our errors, with these words in it."""
    return pytest.raises((ValueError, TypeError, AssertionError), match=words)


def on_the_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@contextmanager
def compilations():
    """Collects an item for each program that is compiled or fetched from the disk."""
    events = []

    def listen(event, duration, **_):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.clear_event_listeners()


_REFUSALS = {
    # Where Flax finds an array in the place of a dict, it fails on asking the array for its keys.
    "flax": "field names|dict keys and state dict keys do not match|has no attribute 'keys'",
    "orbax": "tree structures do not match",
    "equinox": "has changed (shape|dtype)|Error at leaf with path",
}


def assert_is_a_refusal(library, error):
    """Asserts that a library failed to restore a state because it has another layout."""
    assert re.search(_REFUSALS[library], str(error)), repr(error)


each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_storage = pytest.mark.parametrize("storage", STORAGES)
each_rprop_storage = pytest.mark.parametrize("storage", STORAGES[:2])
versioned, slow, quick = pytest.mark.versioned, pytest.mark.slow, pytest.mark.quick


def walk(tx, start, gradient, length):
    """The weights and the step sizes after each step, with the loss from `gradient(w, t)`."""

    def step(carry, t):
        value, grad = gradient(carry[0], t)
        updates, state = tx.update(grad, carry[1], carry[0], value=value)
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (params, optax_rms.step_sizes(state))

    return jax.lax.scan(step, (start, tx.init(start)), jnp.arange(length))[1]


def following(grads):
    return lambda _, t: (jnp.float32(t), jnp.asarray(grads)[t])
