"""scikit-learn's 8×8 digits (E. Alpaydin and C. Kaynak, UCI), a quarter of them held out."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from helpers import mlp

_images, _labels = load_digits(return_X_y=True)
X, X_HELD_OUT, Y, Y_HELD_OUT = train_test_split(
    np.float32(_images / 16), np.int32(_labels), random_state=0, stratify=_labels
)
init = partial(mlp.init, inputs=64, hidden=64, outputs=10)


def loss(params, rows=None):
    """The cross-entropy on some rows of the training set, or on all."""
    x, y = (X, Y) if rows is None else (jnp.asarray(X)[rows], jnp.asarray(Y)[rows])
    logits = mlp.apply(params, x).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def accuracy(params):
    return jnp.mean(mlp.apply(params, X_HELD_OUT).argmax(-1) == Y_HELD_OUT)


def batches(seed, epochs, size=32):
    """The rows of each batch, shuffled anew for each epoch."""
    rng, kept = np.random.default_rng(seed), len(X) // size * size
    return np.reshape([rng.permutation(len(X))[:kept] for _ in range(epochs)], (-1, size))
