"""What is timed: each recipe as we spell it and as optax alone does, and the trees it runs on."""

from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_rms
from optax_rms import presets, rmsprop, rprop

RATE, DECAY = 1e-3, 0.01
HEAVY = {"centered": True, "momentum": 0.9}
NESTEROV = {"momentum": 0.9, "nesterov": True}


def transformer(width, layers, vocabulary=0, context=0):
    """The shapes of a GPT-2's leaves."""
    block = [(width,)] * 4
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(inputs * width, outputs * width), (outputs * width,)]
    ends = [(vocabulary, width), (context, width), (width,), (width,)] if vocabulary else []
    return ends + block * layers


def perceptron(*widths):
    """The shapes of each layer's kernel and bias."""
    return [shape for n, m in pairwise(widths) for shape in [(n, m), (m,)]]


def with_float32_copy(inner):
    """What one does with optax alone for bfloat16 weights: it trains a float32 copy of them."""

    def init(params):
        copy = optax.tree.cast(params, jnp.float32)
        return copy, inner.init(copy)

    def update(grads, state, params, **_):
        updates, inner_state = inner.update(optax.tree.cast(grads, jnp.float32), state[1])
        copy = optax.apply_updates(state[0], updates)
        return jax.tree.map(lambda c, p: c.astype(p.dtype) - p, copy, params), (copy, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


class Recipe(NamedTuple):
    ours: optax.GradientTransformation
    optax: optax.GradientTransformation
    torch: str | None = None  # a key of `torch_steps.OPTIMIZERS`
    dtype: str = "float32"


def _both(torch=None, **options):
    return Recipe(rmsprop(RATE, **options), optax.rmsprop(RATE, **options), torch)


def _rprop(torch=None, **options):
    return Recipe(rprop(RATE, **options), optax.rprop(RATE), torch)


def _clipped(module):
    return optax.chain(module.clip_by_global_norm(1.0), module.rmsprop(RATE))


_decayed = optax.add_decayed_weights(DECAY)
RECIPES = {
    "Rprop": _rprop("Rprop"),
    "Rprop, 16 bits": _rprop(storage="16bit"),
    "Rprop+": _rprop(variant="rprop+"),
    "iRprop+": _rprop(variant="irprop+"),
    "RMSprop": _both("RMSprop"),
    "RMSprop, 16 bits": Recipe(rmsprop(RATE, storage="16bit"), optax.rmsprop(RATE)),
    "RMSprop, 8 bits": Recipe(rmsprop(RATE, storage="8bit"), optax.rmsprop(RATE)),
    "Centered": _both(centered=True),
    "Centered, momentum": _both(**HEAVY),
    "Nesterov momentum": _both(**NESTEROV),
    "Clipping, RMSprop": Recipe(_clipped(optax_rms), _clipped(optax), "clip_grad_norm_, RMSprop"),
    "Coupled decay, momentum": Recipe(
        rmsprop(RATE, momentum=0.9, weight_decay=DECAY, decoupled_decay=False),
        optax.chain(_decayed, optax.rmsprop(RATE, momentum=0.9)),
    ),
    "The same as `torch_rmsprop`": Recipe(
        presets.torch_rmsprop(RATE, weight_decay=DECAY, momentum=0.9),
        optax.chain(_decayed, optax.scale_by_rms(0.99, eps_in_sqrt=False), optax.sgd(RATE, 0.9)),
    ),
    "bfloat16 weights, compensated": Recipe(
        optax.chain(rmsprop(RATE), optax_rms.compensate_rounding()),
        with_float32_copy(optax.rmsprop(RATE)),
        dtype="bfloat16",
    ),
    "SMORMS3, against Adam": Recipe(optax_rms.smorms3(RATE), optax.adam(RATE)),
}
