"""PSGD as a peer, with a triangular factor Q for every axis, fitted to whiten the momentum.

It follows Li (2018), "Preconditioned Stochastic Gradient Descent", with random probes in place of
changes of the weights. The package psgd-jax does not import on this optax.
"""

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import solve_triangular

from examples.helpers.soap import gram, rotated


def spectral_norm(matrix):
    """A lower bound, from one step of the power method that starts at the longest row."""
    matrix, scale = matrix / abs(matrix).max(), abs(matrix).max()
    vector = matrix @ matrix[(matrix**2).sum(1).argmax()]
    return scale * jnp.linalg.norm(matrix @ vector) / jnp.linalg.norm(vector)


def step(is_first, key, m, factors):
    shape, m = m.shape, jnp.atleast_1d(m)
    size = jnp.mean(m**2) ** (-0.25 / m.ndim)
    factors = [jnp.where(is_first, size * q, q) for q in factors]
    probe = jax.random.normal(key, m.shape)
    damped = m + jnp.finfo(m.dtype).eps ** 0.5 * abs(m).mean() * probe
    a, b = rotated(damped, [q.T for q in factors]), probe
    for q in factors:
        solved = solve_triangular(q, b.reshape(len(q), -1), trans=1)
        b = jnp.moveaxis(solved.reshape(b.shape), 0, -1)
    for axis, q in enumerate(factors):
        first, second = gram(a, axis), gram(b, axis)
        factors[axis] = q - 0.1 * jnp.triu(first - second) @ q / spectral_norm(first + second)
    move = rotated(rotated(m, [q.T for q in factors]), factors)
    move /= jnp.maximum(jnp.mean(move**2) ** 0.5 / 1.1, 1)
    return move.reshape(shape), factors


def psgd(learning_rate, momentum=0.9):
    def init(params):
        shapes = [jnp.shape(w) or (1,) for w in jax.tree.leaves(params)]
        return jnp.int32(0), [list(map(jnp.eye, shape)) for shape in shapes]

    def update(means, state, params=None):
        (count, factors), (means, structure) = state, jax.tree.flatten(means)
        keys = jax.random.split(jax.random.key(count), len(means))
        found = map(step, [count == 0] * len(means), keys, means, factors)
        moves, factors = zip(*found, strict=True)
        return structure.unflatten(moves), (count + 1, list(factors))

    return optax.chain(
        optax.ema(momentum),
        optax.GradientTransformation(init, update),
        optax.scale_by_learning_rate(learning_rate),
    )
