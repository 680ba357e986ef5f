"""Solves Burgers' equation with a Flax NNX network, by Kronecker RMSprop and by three peers.

The equation is uₜ + u·uₓ = (0.01/π)·uₓₓ for x in [−1, 1] and t in [0, 1], from u = −sin(πx). The
wave steepens into a shock. Every step draws new points. The network is so built that it meets the
boundary and initial conditions exactly.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import report, spectral
from helpers.soap import soap
from tqdm import trange

import optax_rms

STEPS, POINTS, STEPS_AT_ONCE = 8000, 384, 100
OURS = "Kronecker RMSprop"
# Each rule, and its highest rate. The peers' settings are those that the benchmark tuned.
RULES = {
    OURS: (optax_rms.kronecker_rmsprop, 0.003),
    "SOAP": (lambda rate: soap(rate, b1=0.95, b2=0.95), 0.01),
    "Muon": (lambda rate: optax.contrib.muon(rate, beta=0.99), 0.01),
    "Adam": (lambda rate: optax.adam(rate, b1=0.95), 0.003),
}


class Wave(nnx.Module):
    def __init__(self):
        options, layers = {"kernel_init": nnx.initializers.glorot_normal(), "rngs": nnx.Rngs(0)}, []
        for inputs in (2, 48, 48):
            layers += [nnx.Linear(inputs, 48, **options), jnp.tanh]
        self.net = nnx.Sequential(*layers, nnx.Linear(48, 1, **options))

    def __call__(self, t, x):
        return t * (1 - x**2) * self.net(jnp.stack([t, x], -1))[..., 0] - jnp.sin(np.pi * x)


def slope(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def loss(model, key):
    t, x = jax.random.uniform(key, (2, POINTS), minval=np.array([[0], [-1]]))
    u_t, u_x = slope(lambda t: model(t, x)), slope(lambda x: model(t, x))
    return jnp.mean((u_t(t) + model(t, x) * u_x(x) - spectral.VISCOSITY * slope(u_x)(x)) ** 2)


def train(name, steps, grid, truth):
    """Rows of the steps, the seconds and the relative error so far, and the last solution."""
    (make, rate), model = RULES[name], Wave()
    schedule = optax.warmup_cosine_decay_schedule(0, rate, int(0.03 * steps), steps)
    optimizer = nnx.Optimizer(model, make(schedule), wrt=nnx.Param)

    @nnx.jit
    @nnx.scan(out_axes=nnx.Carry)
    def advance(carry, key):
        model, optimizer = carry
        optimizer.update(model, nnx.grad(loss)(model, key))
        return carry

    keys = jax.random.split(jax.random.key(1), (steps // STEPS_AT_ONCE, STEPS_AT_ONCE))
    advance(nnx.clone((model, optimizer)), keys[0])  # so that compiling is not timed
    seconds, history = 0, []
    for index in (bar := trange(len(keys), desc=f"{name:>18}", unit_scale=STEPS_AT_ONCE)):
        began = time.perf_counter()
        jax.block_until_ready(advance((model, optimizer), keys[index]))
        seconds += time.perf_counter() - began
        solution = model(grid[..., 0], grid[..., 1])
        error = np.linalg.norm(solution - truth) / np.linalg.norm(truth)
        history.append(((index + 1) * STEPS_AT_ONCE, seconds, error))
        bar.set_postfix(error=f"{error:.1e}", refresh=False)
    return np.array(history), solution


def run(steps=STEPS):
    reference = spectral.burgers()
    return {name: train(name, steps, *reference) for name in RULES}


def show(results):
    figure, (left, *others) = report.panels(3, width=3.9, height=3.3)
    options = {"extent": (0, 1, -1, 1), "origin": "lower", "aspect": "auto", "cmap": "RdBu_r"}
    figure.colorbar(left.imshow(results[OURS][1].T, **options))
    left.set(title="Our solution of Burgers' equation", xlabel="Time, t", ylabel="x")
    for column, (ax, label) in enumerate(zip(others, ["Steps", "Seconds"], strict=True)):
        for name, (history, _) in results.items():
            width = 2.5 if name == OURS else 1.3
            ax.semilogy(history[:, column], history[:, 2], label=name, lw=width)
        ax.set(title="Error against the true solution", xlabel=label, ylabel="Relative error")
    others[0].legend(loc="lower left", frameon=False, fontsize=8)
    rows = [[name, f"{h[-1, 2]:.1e}", f"{h[-1, 1]:.0f}"] for name, (h, _) in results.items()]
    report.print_table(["Rule", "Relative error", "Seconds"], rows)
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
