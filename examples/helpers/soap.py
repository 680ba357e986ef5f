"""SOAP in JAX, as a peer: Adam in the eigenbases of Shampoo's factors, with one for every axis.

It follows algorithms 3 and 4 of Vyas and others (2024), "SOAP: Improving and Stabilizing Shampoo
using Adam". A test compares it with pytorch-optimizer's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class Leaf(NamedTuple):
    mean: jax.Array
    mean_square: jax.Array  # in the eigenbases
    covariances: list
    bases: list


def rotated(x, bases):
    for basis in bases:  # each product moves the first axis to the end
        x = jnp.tensordot(x, basis, (0, 0))
    return x


def gram(x, axis):
    others = [other for other in range(x.ndim) if other != axis]
    return jnp.tensordot(x, x, (others, others))


def first_bases(leaf):
    return leaf._replace(bases=[jnp.linalg.eigh(c)[1][:, ::-1] for c in leaf.covariances])


def better_bases(leaf):
    """One step of the power method, with the largest eigenvalues first."""
    mean_square, bases = leaf.mean_square, []
    for axis, (covariance, basis) in enumerate(zip(leaf.covariances, leaf.bases, strict=True)):
        product = covariance @ basis
        order = jnp.argsort(-(basis * product).sum(0))
        mean_square = jnp.take(mean_square, order, axis)
        bases.append(jnp.linalg.qr(product[:, order])[0])
    return leaf._replace(mean_square=mean_square, bases=bases)


def soap(learning_rate, b1=0.95, b2=0.99, eps=1e-12, every=2):
    """The first step only finds the bases. They are then renewed after `every` steps."""

    def init(params):
        def start(w):
            zeros = [jnp.zeros((n, n), w.dtype) for n in w.shape]
            return Leaf(0 * w, 0 * w, zeros, zeros)

        return jnp.int32(0), [start(jnp.asarray(w)) for w in jax.tree.leaves(params)]

    def step(count, g, leaf):
        mean = b1 * leaf.mean + (1 - b1) * g * (count > 0)
        mean_square = b2 * leaf.mean_square + (1 - b2) * rotated(g, leaf.bases) ** 2
        move = rotated(mean, leaf.bases) / (jnp.sqrt(mean_square) + eps)
        move *= jnp.sqrt(1 - b2**count) / (1 - b1 ** jnp.maximum(count, 1))
        covariances = [b2 * c + (1 - b2) * gram(g, axis) for axis, c in enumerate(leaf.covariances)]
        new = Leaf(mean, mean_square, covariances, leaf.bases)
        return rotated(move, [basis.T for basis in leaf.bases]), new

    def update(grads, state, params=None):
        (count, leaves), (grads, structure) = state, jax.tree.flatten(grads)
        moves, leaves = zip(*map(step, [count] * len(grads), grads, leaves), strict=True)
        branches = [
            lambda leaves, renew=renew: list(map(renew, leaves))
            for renew in (first_bases, better_bases, lambda leaf: leaf)
        ]
        which = jnp.where(count == 0, 0, 1 + (count % every > 0))
        return structure.unflatten(moves), (count + 1, jax.lax.switch(which, branches, leaves))

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )
