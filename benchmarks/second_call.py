"""A plain call of `minimize` on new data, once an earlier call has compiled it, beside SciPy."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from many_fits import TASKS

import optax_rms

TASK, CALLS = TASKS["Least squares"], 50
WITH_GRADIENT = jax.jit(jax.value_and_grad(TASK.loss))


def ours(y, loss=TASK.loss):
    return optax_rms.minimize(loss, TASK.start, y).params.block_until_ready()


def with_custom_derivative(p, y):
    """Its derivatives have to be traced too, to see that they have not changed."""
    return TASK.loss(jax.nn.relu(p + 9) - 9, y)


def lbfgs(fun, *args, **options):
    return scipy.optimize.minimize(fun, np.float64(TASK.start), args, "L-BFGS-B", **options)


CONTESTANTS = {
    "`minimize`": ours,
    "`minimize`, with a `custom_jvp` in the loss": lambda y: ours(y, with_custom_derivative),
    "SciPy's L-BFGS-B, with a NumPy loss": lambda y: lbfgs(TASK.loss, y, np),
    "SciPy's L-BFGS-B, with a jitted gradient": lambda y: lbfgs(
        lambda p: jax.device_get(WITH_GRADIENT(p, jnp.asarray(y))), jac=True
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    TASK = TASK._replace(start=np.float64(TASK.start))
    seconds = {name: [] for name in CONTESTANTS}
    for y in TASK.draw(np.random.default_rng(0), CALLS):
        for name, fit in CONTESTANTS.items():
            start = time.perf_counter()
            fit(y)
            seconds[name].append(time.perf_counter() - start)
    print("| One fit | First call, ms | Later calls, ms |\n|---|--:|--:|")
    for name, (first, *later) in seconds.items():
        print(f"| {name} | {1e3 * first:.0f} | {1e3 * np.median(later):.1f} |")
