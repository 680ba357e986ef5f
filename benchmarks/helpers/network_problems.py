"""Networks to train, on points that stay fixed or that are drawn anew at every step."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp
from sklearn.datasets import load_digits

from examples.helpers import spectral, transformer


class Problem(NamedTuple):
    """`init(rng)` gives the parameters, and `draw(rng)` the points for `loss(params, points)`.

    `error(params)` is against the true solution or on held-out data. The peers get `steps` steps.
    """

    init: Callable
    draw: Callable
    loss: Callable
    error: Callable
    steps: int = 2000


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


def relative_error(found, truth):
    return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)


def fresh(low, high, count=4096):
    return uniform(count, low, high)(np.random.default_rng(12345))


def supervised(init, both, batch, low, high, steps=2000):
    """A problem from `both(params, points)`, which gives the outputs and their targets."""

    def loss(params, points):
        return jnp.mean(jnp.subtract(*both(params, points)) ** 2)

    def error(params):
        return relative_error(*both(params, fresh(low, high)))

    return Problem(init, uniform(batch, low, high), loss, error, steps)


def poisson(init, batch):
    def u(params, p):
        return 16 * jnp.prod(p * (1 - p), 1) * net(params, 2 * p - 1)[:, 0]

    def truth(p):
        return jnp.sin(np.pi * p[:, 0]) * jnp.sin(3 * np.pi * p[:, 1])

    def loss(params, points):
        laplacian = sum(along(along(partial(u, params), axis), axis)(points) for axis in range(2))
        return jnp.mean((laplacian + 10 * np.pi**2 * truth(points)) ** 2) / 1000

    points = fresh([0, 0], [1, 1])
    return Problem(
        init,
        uniform(batch, [0, 0], [1, 1]),
        loss,
        lambda w: relative_error(u(w, points), truth(points)),
    )


def against(u, solve):
    """The error of `u(params, points)` on the grid of a reference solution."""
    solve = cache(solve)
    return lambda w: relative_error(u(w, solve()[0].reshape(-1, 2)), solve()[1].ravel())


STRIP = [0, -1], [1, 1]  # of (t, x)


def burgers(init, batch, viscosity=spectral.VISCOSITY):
    def solution(params, p):
        return p[:, 0] * (1 - p[:, 1] ** 2) * net(params, p)[:, 0] - jnp.sin(np.pi * p[:, 1])

    def loss(params, points):
        u = partial(solution, params)
        u_t, u_x = along(u, 0), along(u, 1)
        diffusion = viscosity * along(u_x, 1)(points)
        return jnp.mean((u_t(points) + u(points) * u_x(points) - diffusion) ** 2)

    error = against(solution, partial(spectral.burgers, viscosity))
    return Problem(init, uniform(batch, *STRIP), loss, error, 8000)


def periodic(width, batch, steps, rate, start, solve):
    """uₜ = `rate(u, points)` from u = `start(x)`, with a network that is periodic in x."""
    edge = np.stack([np.zeros(128, "f"), np.linspace(-1, 1, 128, False, dtype="f")], 1)

    def solution(params, p):
        angles = np.pi * p[:, 1]
        return net(params, jnp.stack([p[:, 0], jnp.cos(angles), jnp.sin(angles)], 1))[:, 0]

    def loss(params, points):
        u = partial(solution, params)
        at_start = jnp.mean((u(edge) - start(edge[:, 1])) ** 2)
        return jnp.mean((along(u, 0)(points) - rate(u, points)) ** 2) + 100 * at_start

    init = layers(3, width, width, width, 1)
    return Problem(init, uniform(batch, *STRIP), loss, against(solution, solve), steps)


def korteweg_de_vries(u, points):
    u_x = along(u, 1)
    return -u(points) * u_x(points) - spectral.DISPERSION * along(along(u_x, 1), 1)(points)


def allen_cahn(u, points):
    return spectral.DIFFUSION * along(along(u, 1), 1)(points) + 5 * u(points) - 5 * u(points) ** 3


def inverse_diffusion():
    """The coefficient C is learned too, from a start of 2. Its error is added to the solution's."""
    line, ones = np.linspace(0, 1, 10, dtype="f"), np.ones(10, "f")
    edges = [(0 * ones, 2 * line - 1), (ones, 2 * line - 1), (line, -ones), (line, ones)]
    known, tests = np.concatenate([np.stack(edge, 1) for edge in edges]), fresh(*STRIP)

    def truth(p):
        return jnp.exp(-p[:, 0]) * jnp.sin(np.pi * p[:, 1])

    def loss(params, points):
        def u(p):
            return net(params["net"], p)[:, 0]

        diffusion = params["C"] * along(along(u, 1), 1)(points)
        residuals = along(u, 0)(points) - diffusion + (1 - np.pi**2) * truth(points)
        return jnp.mean(residuals**2) + 3 * jnp.mean((u(known) - truth(known)) ** 2)

    def error(params):
        return relative_error(net(params["net"], tests)[:, 0], truth(tests)) + abs(params["C"] - 1)

    def init(rng):
        return {"net": layers(2, 32, 32, 32, 1)(rng), "C": np.float32(2)}

    return Problem(init, uniform(64, *STRIP), loss, error, 5000)


def regression(init, batch, activation=jnp.tanh):
    def both(params, points):
        x, y, z = points.T
        return net(params, points, activation)[:, 0], jnp.sin(4 * x * y) + x * jnp.exp(-5 * z**2)

    return supervised(init, both, batch, -np.ones(3), np.ones(3))


def autoencoder(batch):
    images = np.float32(np.random.default_rng(0).permutation(load_digits().data) / 16)

    def loss(params, images):
        return jnp.mean((net(params, images) - images) ** 2)

    def error(params):
        return relative_error(net(params, images[1400:]), images[1400:])

    def draw(rng):
        return images[rng.choice(1400, batch, replace=False)]

    return Problem(layers(64, 48, 24, 6, 24, 48, 64), draw, loss, error)


def pendulum(batch):
    """A network of time solves θ″ + 0.2·θ′ + sin θ = 0 from θ = 2, as two equations."""
    times = np.linspace(0, 10, 500)

    def state(params, t):
        return jnp.array([2.0, 0.0]) + jnp.tanh(t) * net(params, t / 5 - 1, jax.nn.silu)

    def loss(params, times):
        (angle, speed), rates = state(params, times).T, along(partial(state, params), 0)(times)
        return jnp.mean((rates - jnp.stack([speed, -0.2 * speed - jnp.sin(angle)], 1)) ** 2)

    def error(params):
        def rates(_, y):
            return y[1], -0.2 * y[1] - np.sin(y[0])

        truth = solve_ivp(rates, (0, 10), [2, 0], t_eval=times, rtol=1e-10, atol=1e-12).y.T
        return relative_error(state(params, times[:, None]), truth)

    return Problem(layers(1, 40, 40, 40, 2), uniform(batch, [0], [10]), loss, error)


def deeponet(batch):
    """Two networks learn the map from a function's samples to its integral."""
    waves, grid = np.pi * np.arange(1, 5, dtype="f")[:, None], np.linspace(0, 1, 48, dtype="f")

    def init(rng):
        return {"branch": layers(16, 48, 48, 24)(rng), "trunk": layers(1, 48, 48, 24)(rng)}

    def both(params, coefficients):
        samples, integrals = coefficients @ np.cos(waves * grid[::3]), np.sin(waves * grid) / waves
        outputs = net(params["branch"], samples) @ net(params["trunk"], 2 * grid[:, None] - 1).T
        return outputs, coefficients @ integrals

    return supervised(init, both, batch, -np.ones(4), np.ones(4))


def convolutions(batch):
    """Convolutions learn a smoothed nonlinear flux of periodic signals."""
    grid, waves = np.linspace(0, 2 * np.pi, 32, False, dtype="f"), np.arange(1, 4)[:, None]

    def init(rng):
        return [(glorot(rng, 5, m, n), np.zeros(n, "f")) for m, n in pairwise([1, 16, 16, 16, 1])]

    def both(params, coefficients):
        signals = coefficients @ np.float32(np.r_[np.sin(waves * grid), np.cos(waves * grid)]) / 2
        x = signals[..., None]
        for index, (kernel, bias) in enumerate(params):
            x = jnp.tanh(x) if index else x
            x = bias + sum(jnp.roll(x, shift - 2, 1) @ tap for shift, tap in enumerate(kernel))
        return x[..., 0], jnp.roll(signals, 1, 1) ** 2 - signals * jnp.sin(jnp.roll(signals, -2, 1))

    return supervised(init, both, batch, -np.ones(6), np.ones(6))


def robot_arm():
    """A network 256 wide stands in for the position of a flat arm of three links."""

    def both(params, points):
        angles, lengths = jnp.cumsum(2 * points[:, :3], 1), 1 + points[:, 3:] / 2
        ends = [(lengths * wave(angles)).sum(1) for wave in (jnp.cos, jnp.sin)]
        return net(params, points, jax.nn.gelu), jnp.stack(ends, 1)

    return supervised(layers(6, 256, 256, 2), both, 128, -np.ones(6), np.ones(6), 1000)


def language():
    """The error is the cross-entropy on the last tenth of the text, which is never trained on."""
    text, window = transformer.TEXT, np.arange(transformer.CONTEXT + 1)
    cut = 9 * len(text) // 10
    held_out = np.int32(text[np.linspace(cut, len(text) - 99, 512, dtype=int)[:, None] + window])
    return Problem(
        lambda rng: transformer.init(rng.integers(2**30)),
        lambda rng: np.int32(text[rng.integers(cut - 99, size=(16, 1)) + window]),
        transformer.loss,
        lambda params: transformer.loss(params, held_out),
        600,
    )


# Kronecker Rprop's form and constants were chosen on the first six, and never on the rest.
FULL_BATCH = {
    "Poisson": poisson(layers(2, 40, 40, 40, 40, 1), 256),
    "Burgers": burgers(layers(2, 40, 40, 40, 40, 1), 600, viscosity=0.03),
    "Regression": regression(layers(3, 48, 48, 48, 1), 1500),
    "Wide regression": regression(layers(3, 128, 128, 128, 128, 1), 3000),
    "ReLU regression": regression(layers(3, 48, 48, 48, 1), 1500, jax.nn.relu),
    "Autoencoder": autoencoder(1000),
    "Pendulum": pendulum(400),
    "DeepONet": deeponet(500),
    "Convolutions": convolutions(48),
}
# Kronecker RMSprop was tuned on the first six and the last two, and never on the four between.
MINI_BATCHES = {
    "Poisson": poisson(layers(2, 32, 32, 32, 1), 64),
    "Regression": regression(layers(3, 32, 32, 32, 1), 64),
    "Inverse diffusion": inverse_diffusion(),
    "Burgers": burgers(layers(2, 48, 48, 48, 1), 384),
    "Korteweg–de Vries": periodic(
        48, 384, 8000, korteweg_de_vries, lambda x: np.cos(np.pi * x), spectral.korteweg_de_vries
    ),
    "Allen–Cahn": periodic(
        64, 512, 12_000, allen_cahn, lambda x: x**2 * np.cos(np.pi * x), spectral.allen_cahn
    ),
    "Pendulum": pendulum(64),
    "DeepONet": deeponet(32),
    "Convolutions": convolutions(8),
    "Robot arm": robot_arm(),
    "ReLU regression": regression(layers(3, 32, 32, 32, 1), 64, jax.nn.relu),
    "Transformer": language(),
}
