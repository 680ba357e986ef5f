"""Networks that train on a full batch. Each loss is a mean square over points that stay fixed."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits


class Problem(NamedTuple):
    """`init(rng)` gives the parameters, and `draw(rng)` the points for `loss(params, points)`."""

    init: Callable
    draw: Callable
    loss: Callable


def glorot(rng, *shape):
    fans = np.prod(shape[:-2]) * sum(shape[-2:])
    return np.float32(rng.normal(0, (2 / fans) ** 0.5, shape))


def layers(*widths):
    return lambda rng: [(glorot(rng, m, n), np.zeros(n, "f")) for m, n in pairwise(widths)]


def net(params, x, activation=jnp.tanh):
    for kernel, bias in params[:-1]:
        x = activation(x @ kernel + bias)
    return x @ params[-1][0] + params[-1][1]


def uniform(count, low, high):
    return lambda rng: np.float32(rng.uniform(low, high, (count, len(low))))


def along(u, axis):
    """The derivative of a function of many points, in one coordinate of each."""
    return lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]


def poisson(params, points):
    def u(p):
        return 16 * jnp.prod(p * (1 - p), 1) * net(params, 2 * p - 1)[:, 0]

    laplacian = sum(along(along(u, axis), axis)(points) for axis in range(2))
    source = 10 * np.pi**2 * jnp.sin(np.pi * points[:, 0]) * jnp.sin(3 * np.pi * points[:, 1])
    return jnp.mean((laplacian + source) ** 2) / 1000


def burgers(params, points):
    def u(p):
        return p[:, 1] * (1 - p[:, 0] ** 2) * net(params, p)[:, 0] - jnp.sin(np.pi * p[:, 0])

    u_x, u_t = along(u, 0), along(u, 1)
    return jnp.mean((u_t(points) + u(points) * u_x(points) - 0.03 * along(u_x, 0)(points)) ** 2)


def regression(params, points, activation=jnp.tanh):
    x, y, z = points.T
    target = jnp.sin(4 * x * y) + x * jnp.exp(-5 * z**2)
    return jnp.mean((net(params, points, activation)[:, 0] - target) ** 2)


def autoencoder(params, images):
    return jnp.mean((net(params, images) - images) ** 2)


def digits(rng):
    return np.float32(rng.permutation(load_digits().data)[:1000] / 16)


def pendulum(params, times):
    """A network of time solves θ″ + 0.2·θ′ + sin θ = 0 from θ = 2, as two equations."""

    def state(t):
        return jnp.array([2.0, 0.0]) + jnp.tanh(t) * net(params, t / 5 - 1, jax.nn.silu)

    (angle, speed), rates = state(times).T, along(state, 0)(times)
    return jnp.mean((rates - jnp.stack([speed, -0.2 * speed - jnp.sin(angle)], 1)) ** 2)


def deeponet_layers(rng):
    return {"branch": layers(16, 48, 48, 24)(rng), "trunk": layers(1, 48, 48, 24)(rng)}


def deeponet(params, coefficients):
    """Two networks learn the map from a function's samples to its integral."""
    waves, grid = np.pi * np.arange(1, 5, dtype="f")[:, None], np.linspace(0, 1, 48, dtype="f")
    samples, integrals = coefficients @ np.cos(waves * grid[::3]), np.sin(waves * grid) / waves
    outputs = net(params["branch"], samples) @ net(params["trunk"], 2 * grid[:, None] - 1).T
    return jnp.mean((outputs - coefficients @ integrals) ** 2)


def convolution_layers(rng):
    return [(glorot(rng, 5, m, n), np.zeros(n, "f")) for m, n in pairwise([1, 16, 16, 16, 1])]


def convolution(params, coefficients):
    """Convolutions learn a smoothed nonlinear flux of periodic signals."""
    grid, waves = np.linspace(0, 2 * np.pi, 32, False, dtype="f"), np.arange(1, 4)[:, None]
    signals = coefficients @ np.float32(np.r_[np.sin(waves * grid), np.cos(waves * grid)]) / 2
    target = jnp.roll(signals, 1, 1) ** 2 - signals * jnp.sin(jnp.roll(signals, -2, 1))
    x = signals[..., None]
    for index, (kernel, bias) in enumerate(params):
        x = jnp.tanh(x) if index else x
        x = bias + sum(jnp.roll(x, shift - 2, 1) @ tap for shift, tap in enumerate(kernel))
    return jnp.mean((x[..., 0] - target) ** 2)


CUBE = -np.ones(3), np.ones(3)
# The rule's form and constants were chosen on the first six. It has never been tuned on the rest.
PROBLEMS = {
    "Poisson": Problem(layers(2, 40, 40, 40, 40, 1), uniform(256, [0, 0], [1, 1]), poisson),
    "Burgers": Problem(layers(2, 40, 40, 40, 40, 1), uniform(600, [-1, 0], [1, 1]), burgers),
    "Regression": Problem(layers(3, 48, 48, 48, 1), uniform(1500, *CUBE), regression),
    "Wide regression": Problem(layers(3, 128, 128, 128, 128, 1), uniform(3000, *CUBE), regression),
    "ReLU regression": Problem(
        layers(3, 48, 48, 48, 1), uniform(1500, *CUBE), partial(regression, activation=jax.nn.relu)
    ),
    "Autoencoder": Problem(layers(64, 48, 24, 6, 24, 48, 64), digits, autoencoder),
    "Pendulum": Problem(layers(1, 40, 40, 40, 2), uniform(400, [0], [10]), pendulum),
    "DeepONet": Problem(deeponet_layers, uniform(500, -np.ones(4), np.ones(4)), deeponet),
    "Convolutions": Problem(convolution_layers, uniform(48, -np.ones(6), np.ones(6)), convolution),
}
