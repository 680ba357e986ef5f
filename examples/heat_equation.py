"""Solves the heat equation with a Flax NNX network, by Kronecker Rprop and by three peers.

The equation is uₜ = 0.02·uₓₓ for x and t between 0 and 1, with u = 0 at both ends of the rod. The
network is so built that it meets the boundary and initial conditions exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import report
from tqdm import trange

import optax_rms

GRADIENTS, DIFFUSIVITY = 2000, 0.02
POINTS = np.reshape(np.meshgrid(np.linspace(0, 1, 40), np.linspace(0, 1, 30)), (2, -1)).astype("f")
GRID = np.meshgrid(np.linspace(0, 1, 101, dtype="f"), np.linspace(0, 1, 101, dtype="f"))
MODES = [(1.0, np.pi), (0.5, 4 * np.pi)]  # of the first temperature
OURS = "Kronecker Rprop"


def exact(x, t):
    return sum(size * jnp.sin(k * x) * jnp.exp(-DIFFUSIVITY * k**2 * t) for size, k in MODES)


class Temperature(nnx.Module):
    def __init__(self):
        rngs, layers = nnx.Rngs(0), []
        for inputs in (2, 32, 32):
            layers += [nnx.Linear(inputs, 32, rngs=rngs), jnp.tanh]
        self.net = nnx.Sequential(*layers, nnx.Linear(32, 1, rngs=rngs))

    def __call__(self, x, t):
        inner = self.net(2 * jnp.stack([x, t], -1) - 1)[..., 0]
        return exact(x, 0) + 4 * x * (1 - x) * t * inner


def slope(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def loss(model):
    x, t = POINTS
    u_t, u_xx = slope(lambda t: model(x, t))(t), slope(slope(lambda x: model(x, t)))(x)
    return jnp.mean((u_t - DIFFUSIVITY * u_xx) ** 2)


def train(name, tx, gradients):
    """The model, and the gradients spent and the loss at each step."""
    graph, params = nnx.split(Temperature())

    def fun(params):
        return loss(nnx.merge(graph, params))

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(fun)(params)
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=fun)
        # L-BFGS could reuse the last gradient of its line search, so only the search counts.
        spent = optax.tree.get(state, "num_linesearch_steps", default=1)
        return optax.apply_updates(params, updates), state, value, spent

    state, history = tx.init(params), []
    with trange(gradients, desc=f"{name:>16}") as bar:
        while bar.n < gradients:
            params, state, value, spent = step(params, state)
            history.append((bar.n, float(value)))
            bar.set_postfix(loss=history[-1][1], refresh=False)
            bar.update(min(int(spent), gradients - bar.n))
    return nnx.merge(graph, params), np.array(history)


def run(gradients=GRADIENTS):
    """For each rule, its history and its error against the exact solution."""
    rate = optax.cosine_decay_schedule(0.01, gradients)
    txs = {
        OURS: optax_rms.kronecker_rprop(),
        "L-BFGS": optax.lbfgs(memory_size=50),
        "Muon": optax.contrib.muon(rate),
        "Adam": optax.adam(rate),
    }
    runs = {name: train(name, tx, gradients) for name, tx in txs.items()}
    return {
        n: (history, np.abs(model(*GRID) - exact(*GRID))) for n, (model, history) in runs.items()
    }


def show(results):
    figure, (left, right) = report.panels(2)
    for name, (history, errors) in results.items():
        width = 2.5 if name == OURS else 1.3
        left.semilogy(history[:, 0], np.minimum.accumulate(history[:, 1]), label=name, lw=width)
        right.semilogy(GRID[1][1:, 0], errors[1:].max(1), lw=width)
    left.set(title="A network learns the heat equation", xlabel="Gradients", ylabel="Least loss")
    right.set(title="Error against the exact solution", xlabel="Time, t", ylabel="Largest error")
    left.legend()
    rows = [
        [n, f"{h[:, 1].min():.1e}", f"{errors.max():.1e}"] for n, (h, errors) in results.items()
    ]
    report.print_table(["Rule", "Least loss", "Largest error"], rows)
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
