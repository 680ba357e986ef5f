"""Noisy decay curves to fit, by least squares or by their Poisson likelihood."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

TIMES = np.linspace(0, 4, 40, dtype=np.float32)


class Task(NamedTuple):
    """With `np=np`, the loss takes NumPy's arrays, and leading axes too."""

    draw: Callable
    loss: Callable
    start: np.ndarray
    low: np.ndarray | None = None


def decay(p, np=jnp):
    return p[0] * np.exp(-p[1] * TIMES) + p[2]


def noisy_decays(rng, fits):
    truth = rng.uniform([0.5, 0.3, -1], [3, 3, 1], (fits, 3)).T[..., None]
    return decay(truth, np) + 0.05 * rng.standard_normal((fits, len(TIMES)))


def squared_error(p, y, np=jnp):
    return np.mean((decay(p, np) - y) ** 2, axis=-1)


def counted_decays(rng, fits):
    """In half of them there is no background, so the best one is often on its bound of 0."""
    truth = rng.uniform([20, 0.5, -2], [100, 2, 2], (fits, 3)).T[..., None]
    return rng.poisson(decay(np.maximum(truth, 0), np))


def poisson_deviance(p, y, np=jnp):
    rates = decay(p, np)
    return np.mean(rates - y - y * np.log(rates / np.maximum(y, 1)), axis=-1)


TASKS = {
    "Least squares": Task(noisy_decays, squared_error, np.float32([1, 1, 0])),
    "Poisson": Task(counted_decays, poisson_deviance, np.float32([50, 1, 1]), np.zeros(3)),
}
