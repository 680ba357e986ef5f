"""Plain calls of `minimize` beside others: the first, which compiles, and later ones."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import optax_rms
from examples.helpers.decays import TASKS

TASK, CALLS, ROUNDS = TASKS["Least squares"], 50, 3
WITH_GRADIENT, BFGS = jax.jit(jax.value_and_grad(TASK.loss)), optimistix.BFGS(1e-8, 1e-10)


def ours(y, loss=TASK.loss):
    return optax_rms.minimize(loss, TASK.start, y).params.block_until_ready()


def with_custom_derivative(p, y):
    """Its derivatives have to be traced too, to see that they have not changed."""
    return TASK.loss(jax.nn.relu(p + 9) - 9, y)


def bfgs(y):
    return optimistix.minimise(
        TASK.loss, BFGS, TASK.start, y, throw=False
    ).value.block_until_ready()


def lbfgs(fun, *args, **options):
    return scipy.optimize.minimize(fun, np.float64(TASK.start), args, "L-BFGS-B", **options)


CONTESTANTS = {
    "`minimize`": ours,
    "`minimize`, with a `custom_jvp` in the loss": lambda y: ours(y, with_custom_derivative),
    "Optimistix's BFGS": bfgs,
    "SciPy's L-BFGS-B, with a NumPy loss": lambda y: lbfgs(TASK.loss, y, np),
    "SciPy's L-BFGS-B, with a jitted gradient": lambda y: lbfgs(
        lambda p: jax.device_get(WITH_GRADIENT(p, jnp.asarray(y))), jac=True
    ),
}


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def long_loss(p, shift):
    """A curve that is summed by a Python loop, which makes a long program."""
    times = np.linspace(0, 4, 99)
    return sum((p[0] * jnp.exp(-p[1] * t) + p[2] - shift - 2 / (1 + t)) ** 2 for t in times)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    TASK = TASK._replace(start=np.float64(TASK.start))
    ys = TASK.draw(np.random.default_rng(0), CALLS)
    firsts, laters = ({name: [] for name in CONTESTANTS} for _ in range(2))
    for _ in range(ROUNDS):
        for name, fit in CONTESTANTS.items():
            jax.clear_caches()
            firsts[name].append(seconds(fit, ys[0]))
            laters[name] += [seconds(fit, y) for y in ys[1:]]
    print("| One fit | First call, ms | Later calls, ms |\n|---|--:|--:|")
    for name in CONTESTANTS:
        first, later = (1e3 * np.median(times[name]) for times in (firsts, laters))
        print(f"| {name} | {first:.0f} | {later:.1f} |")
    pairs = []
    for shift in range(5):  # a new constant makes a new program
        loss = partial(long_loss, shift=float(shift))
        calls = jax.jit(jax.grad(loss)), partial(optax_rms.minimize, loss)
        pairs.append([seconds(call, TASK.start) for call in calls])
    gradient, fit = np.median(pairs, axis=0)
    print(f"\nA long loss takes {gradient:.1f} s for a gradient, and {fit:.1f} s for a fit.")
