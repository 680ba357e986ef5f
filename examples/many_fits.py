"""Fits a·exp(−kt) + c to 5,000 noisy curves at once, beside three other minimisers."""

import time
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from helpers import report
from scipy.optimize import curve_fit

import optax_rms

FITS, NOISE, START = 5000, 0.05, jnp.array([1.0, 1.0, 0.0])
TIMES = np.linspace(0, 4, 40, dtype=np.float32)
TOLERANCE = 1e-3  # a fit is right if its loss is within this share of the least


def curves(seed=0):
    rng = np.random.default_rng(seed)
    a, k, c = rng.uniform([0.5, 0.3, -1], [3, 3, 1], (FITS, 3)).T[..., None]
    return np.float32(a * np.exp(-k * TIMES) + c + NOISE * rng.standard_normal((FITS, len(TIMES))))


def model(t, a, k, c, exp=jnp.exp):
    return a * exp(-k * t) + c


def loss(params, y):
    return jnp.mean((model(TIMES, *params) - y) ** 2)


@jax.jit
def rprop_round(params, ys, state, steps):
    def fit(params, y, state):
        return optax_rms.minimize(loss, params, y, state=state, max_steps=steps)

    return jax.vmap(fit)(params, ys, state)


def rprop(ys, rounds=(140, 400, 1500, 7960)):
    """A batch runs until its slowest fit ends, so after each round only the slow ones go on."""
    params, converged = np.tile(np.float32(START), (len(ys), 1)), np.zeros(len(ys), bool)
    rows, state = np.arange(len(ys)), None
    for steps in rounds:
        result = jax.device_get(rprop_round(tuple(params[rows].T), ys[rows], state, steps))
        params[rows], converged[rows] = np.transpose(result.params), result.converged
        is_slow = result.status == "out of steps"
        rows, state = rows[is_slow], jax.tree.map(itemgetter(is_slow), result.state)
    return params, converged


@jax.jit
@jax.vmap
def lbfgs(y):
    tx, fun = optax.lbfgs(), partial(loss, y=y)

    def step(carry):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=fun)
        return optax.apply_updates(params, updates), state

    def has_converged(state):
        count, grad = optax.tree.get(state, "count"), optax.tree.get(state, "grad")
        return (count > 0) & (jnp.linalg.norm(grad) < 1e-4)

    def goes_on(carry):
        return ~has_converged(carry[1]) & (optax.tree.get(carry[1], "count") < 100)

    params, state = jax.lax.while_loop(goes_on, step, (START, tx.init(START)))
    return params, has_converged(state)


@jax.jit
@jax.vmap
def bfgs(y):
    solution = optimistix.minimise(loss, optimistix.BFGS(1e-4, 1e-6), START, y, throw=False)
    return solution.value, solution.result == optimistix.RESULTS.successful


def scipy_loop(ys):
    """Levenberg–Marquardt in float64, which knows that the loss is a sum of squares."""
    fit = partial(curve_fit, partial(model, exp=np.exp), np.float64(TIMES), p0=np.float64(START))
    return np.array([fit(y, maxfev=10_000)[0] for y in ys]), np.ones(len(ys), bool)


MINIMISERS = {
    "`minimize`, in four rounds": rprop,
    "`minimize`, in one round": partial(rprop, rounds=[10_000]),
    "`optax.lbfgs`": lbfgs,
    "Optimistix's BFGS": bfgs,
    "SciPy's `curve_fit`, in a loop": scipy_loop,
}


def run(repeats=3):
    """For each minimiser, its seconds, and whether each fit says it converged and is right."""
    ys, runs = curves(), {}
    for name, minimiser in MINIMISERS.items():
        print(f"Timing {name}", flush=True)
        seconds = []
        for _ in range(1 + repeats):  # the first run compiles
            start = time.perf_counter()
            params, converged = jax.device_get(minimiser(ys))
            seconds.append(time.perf_counter() - start)
        fitted = model(np.float64(TIMES), *np.float64(params).T[..., None], exp=np.exp)
        runs[name] = min(seconds[1:]), converged, ((fitted - ys) ** 2).mean(1)
    least = np.nanmin([losses for *_, losses in runs.values()], axis=0)
    return {name: (*run[:2], run[2] <= least * (1 + TOLERANCE)) for name, run in runs.items()}


def show(results):
    rows = [
        [name, f"{seconds:.2f}", f"{right.mean():.2%}", f"{says.mean():.2%}", (says & ~right).sum()]
        for name, (seconds, says, right) in results.items()
    ]
    header = ["Minimiser", "Seconds", "Right", "Says that it converged", "Says so falsely"]
    report.print_table(header, rows)


if __name__ == "__main__":
    show(run())
