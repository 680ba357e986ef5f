"""A small transformer that predicts the next character of Python's bundled help texts."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

CHARACTERS, CONTEXT, WIDTH, HEADS, LAYERS = 128, 32, 64, 4, 2
TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), "u1")


def init(seed):
    keys = iter(jax.random.split(jax.random.key(seed), 3 + 4 * LAYERS))

    def matrix(rows, columns):
        return jax.nn.initializers.lecun_normal()(next(keys), (rows, columns))

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "characters": jax.random.normal(next(keys), (CHARACTERS, WIDTH)),
        "positions": jax.random.normal(next(keys), (CONTEXT, WIDTH)),
        "layers": [
            {name: matrix(n * WIDTH, m * WIDTH) for name, (n, m) in shapes.items()}
            for _ in range(LAYERS)
        ],
        "head": matrix(WIDTH, CHARACTERS),
    }


def loss(params, windows):
    """The cross-entropy of each character of `windows` given those before it."""
    x, norm = params["characters"][windows[:, :-1]] + params["positions"], jax.nn.standardize
    for layer in params["layers"]:
        heads = (norm(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.relu(norm(x) @ layer["up"]) @ layer["down"]
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def batches(seed, steps, size=16):
    starts = np.random.default_rng(seed).integers(len(TEXT) - CONTEXT, size=(steps, size, 1))
    return np.int32(TEXT[starts + np.arange(CONTEXT + 1)])
