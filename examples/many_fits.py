"""Fits thousands of noisy curves at once, beside other minimisers, each in its best arrangement."""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from helpers import peers, report
from helpers.decays import TASKS, decay

import optax_rms

TOLERANCE = 1e-3  # a fit is right if its loss is within this share of the least
ARRANGEMENTS = {
    "One `vmap`": lambda fit, ys: jax.vmap(fit)(ys),
    "Batches of 50": partial(jax.lax.map, batch_size=50),
    "One by one": jax.lax.map,
}


def ours(task, y):
    bounds = None if task.low is None else (task.low, None)
    result = optax_rms.minimize(task.loss, task.start, y, bounds=bounds)
    return result.params, result.converged


def unbounded(minimiser, task, y):
    """The peers in JAX take no bounds, so they fit the root of a positive parameter."""
    if task.low is None:
        return minimiser(lambda p: task.loss(p, y), jnp.asarray(task.start))[:2]
    roots, converged, _ = minimiser(lambda r: task.loss(r**2, y), jnp.sqrt(task.start))
    return roots**2, converged


def levenberg_marquardt(task, y):
    solver = optimistix.LevenbergMarquardt(1e-4, 1e-6)
    found = optimistix.least_squares(lambda p, y: decay(p) - y, solver, task.start, y, throw=False)
    return found.value, found.result == optimistix.RESULTS.successful


def scipy_loop(task, ys):
    """In float64: Levenberg–Marquardt for least squares, and otherwise L-BFGS-B with bounds."""

    def fit(y):
        if task.low is None:
            p, flag = scipy.optimize.leastsq(lambda p: decay(p, np) - y, np.float64(task.start))
            return p, flag <= 4
        found = scipy.optimize.minimize(
            task.loss, np.float64(task.start), (y, np), "L-BFGS-B", bounds=[(1e-9, None)] * 3
        )
        return found.x, found.success

    return tuple(map(np.array, zip(*map(fit, np.float64(ys)), strict=True)))


MINIMISERS = {
    "`minimize`": ours,
    "Optimistix's BFGS": partial(
        unbounded, partial(peers.optimistix_bfgs, rtol=1e-4, atol=1e-6, most_steps=256)
    ),
    "`optax.lbfgs`": partial(unbounded, partial(peers.optax_lbfgs, tolerance=1e-4, most_steps=100)),
    "Optimistix's Levenberg–Marquardt": levenberg_marquardt,
}


def timed(function, ys, repeats):
    """The least seconds of some runs after a first one, which compiles, and the results."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        results = jax.device_get(function(ys))
        seconds.append(time.perf_counter() - start)
    return min(seconds[-max(repeats, 1) :]), results


def run(fits=5000, repeats=3, arrangements=tuple(ARRANGEMENTS), with_scipy=True):
    """For each task and minimiser: the seconds, and which fits say they converged and are right."""
    results = {}
    for title, task in TASKS.items():
        ys, runs = np.float32(task.draw(np.random.default_rng(0), fits)), {}
        for name, fit in MINIMISERS.items():
            if task.low is None or fit is not levenberg_marquardt:
                print(f"Timing {name}: {title}", flush=True)
                runs[name] = {
                    way: timed(jax.jit(partial(ARRANGEMENTS[way], partial(fit, task))), ys, repeats)
                    for way in arrangements
                }
        if with_scipy:
            runs["SciPy, in a loop"] = {"One by one": timed(partial(scipy_loop, task), ys, 0)}
        ends = {name: next(iter(ways.values()))[1] for name, ways in runs.items()}
        losses = {n: task.loss(np.float64(p).T[..., None], ys, np) for n, (p, _) in ends.items()}
        least = np.nanmin(list(losses.values()), axis=0)
        results[title] = {
            name: (
                {way: seconds for way, (seconds, _) in runs[name].items()},
                ends[name][1],
                losses[name] <= least * (1 + TOLERANCE),
            )
            for name in runs
        }
    return results


def show(results):
    for title, runs in results.items():
        rows = [
            [
                name,
                *(f"{seconds[way]:.3f}" if way in seconds else "" for way in ARRANGEMENTS),
                *(f"{right.mean():.2%}", f"{says.mean():.2%}", (says & ~right).sum()),
            ]
            for name, (seconds, says, right) in runs.items()
        ]
        report.print_table([title, *ARRANGEMENTS, "Right", "Says so", "Says so falsely"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=5000)
    parser.add_argument("--vmap-only", action="store_true", help="as suits a GPU")
    options = parser.parse_args()
    only = {"arrangements": ["One `vmap`"], "with_scipy": False} if options.vmap_only else {}
    show(run(options.fits, **only))
