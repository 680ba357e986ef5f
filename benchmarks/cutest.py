"""Minimizes CUTEst's unconstrained problems of up to 512 parameters, in float64, beside SciPy.

The problems are those of Gould, Orban and Toint's CUTEst, as the package sif2jax writes them in
JAX. Many have several minima, so an answer is judged by what other solvers can still gain from it.
"""

import argparse
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optax_rms

MOST_PARAMETERS, MOST_STEPS = 512, 10_000


class Loss:
    """A loss with its derivatives compiled for SciPy."""

    def __init__(self, fun):
        self.fun, self._both = fun, jax.jit(jax.value_and_grad(fun))
        self._product = jax.jit(lambda w, v: jax.jvp(jax.grad(fun), (w,), (v,))[1])

    def both(self, w):
        return tuple(map(np.float64, self._both(w)))

    def hessian(self, w):
        return np.nan_to_num([self._product(w, axis) for axis in np.eye(len(w))])


def ours(loss, start):
    result = optax_rms.minimize(loss.fun, jnp.asarray(start))
    return np.asarray(result.params), bool(result.converged), int(result.steps)


def from_scipy(method, loss, start, **options):
    options = {"maxiter": MOST_STEPS} | options
    hessian = loss.hessian if method == "trust-exact" else None
    found = scipy.optimize.minimize(loss.both, start, (), method, True, hessian, options=options)
    return found.x, found.success, found.nfev


MINIMISERS = {
    "`minimize`": ours,
    "SciPy's BFGS": partial(from_scipy, "BFGS"),
    "SciPy's L-BFGS-B": partial(from_scipy, "L-BFGS-B"),
}


def is_right(loss, w):
    """Whether Newton's method and BFGS, from `w`, each gain under 0.1% of the loss plus 1e-10."""
    value = loss.both(w)[0]
    for method, steps in {"BFGS": 300, "trust-exact": 30}.items():
        if not np.isfinite(value):
            return False
        try:
            polished = from_scipy(method, loss, w, gtol=1e-300, maxiter=steps)[0]
        except (ValueError, UnboundLocalError):  # SciPy met a loss or a Hessian that it cannot use
            continue
        if value - loss.both(polished)[0] > 1e-3 * abs(value) + 1e-10:
            return False
    return True


def run(problems, minimisers, verbose=False):
    """For each minimiser and problem: whether it is right, whether it says so, and the steps."""
    rows = {name: [] for name in minimisers}
    for problem in problems:
        loss = Loss(lambda w, problem=problem: problem.objective(w, problem.args))
        for name, minimiser in minimisers.items():
            with warnings.catch_warnings(action="ignore"):
                w, says, steps = minimiser(loss, np.float64(problem.y0))
                rows[name].append((right := is_right(loss, w), says, steps))
            if verbose:
                print(f"  {problem.name}, {name}: right {right}, says so {says}, {steps} steps")
        jax.clear_caches()
    return rows


def show(rows):
    print("| Minimiser | Runs | Right | And says so | False claims | Median steps |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, found in rows.items():
        right, says, steps = np.array(found).T
        cells = len(found), right.sum(), (right & says).sum(), (says > right).sum()
        print(f"| {name} | {' | '.join(map(str, cells))} | {np.median(steps[right == 1]):.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only the minimisers that match this pattern")
    parser.add_argument("--problems", default="", help="only the problems that match this pattern")
    parser.add_argument("--verbose", action="store_true", help="print each run")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    import sif2jax  # it makes its arrays as it is imported, which takes a minute

    problems = [
        problem
        for problem in sif2jax.unconstrained_minimisation_problems
        if problem.num_variables() <= MOST_PARAMETERS and re.search(options.problems, problem.name)
    ]
    minimisers = {name: fit for name, fit in MINIMISERS.items() if re.search(options.only, name)}
    show(run(problems, minimisers, options.verbose))


if __name__ == "__main__":
    main()
