"""Fits a Gaussian process's hyperparameters with `minimize`, in their own units and with bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import report

import optax_rms

TRUE_NOISE, FIRST_LENGTHS = 0.2, [0.1, 3.0]
_rng = np.random.default_rng(0)
X, GRID = np.sort(_rng.uniform(0, 10, 60)), np.linspace(-1, 11, 200)


def truth(x):
    return np.sin(2 * x) + 0.3 * x - 1.5


Y = truth(X) + TRUE_NOISE * _rng.standard_normal(len(X))


def kernel(settings, a, b):
    return settings["signal"] ** 2 * jnp.exp(-0.5 * ((a[:, None] - b) / settings["length"]) ** 2)


def factor(settings):
    """This is NaN where too little noise leaves the matrix singular, and the fit then retreats."""
    return jnp.linalg.cholesky(kernel(settings, X, X) + settings["noise"] ** 2 * jnp.eye(len(X)))


def loss(settings):
    """Minus the log of the marginal likelihood, for each point and without its constant."""
    lower = factor(settings)
    whitened = jax.scipy.linalg.solve_triangular(lower, Y, lower=True)
    return jnp.mean(whitened**2 / 2 + jnp.log(jnp.diag(lower)))


def predict(settings):
    """The posterior's mean and standard deviation on the grid."""
    across = kernel(settings, GRID, X)
    weights = jax.scipy.linalg.cho_solve((factor(settings), True), across.T).T
    return weights @ Y, jnp.sqrt(settings["signal"] ** 2 - (weights * across).sum(1))


def run():
    """The likelihood has two local maxima, so the first length scale decides which is found."""
    results = {}
    for length in FIRST_LENGTHS:
        print(f"From a length of {length}:")
        start = {"length": length, "signal": 1.0, "noise": 1.0}
        results[length] = optax_rms.minimize(loss, start, bounds=(0.0, None), progress_every=40)
    return results


def show(results):
    figure, axes = report.panels(2)
    rows = []
    for ax, (first, result) in zip(axes, results.items(), strict=True):
        fitted = [f"{result.params[name]:.2f}" for name in ("length", "signal", "noise")]
        rows.append([first, result.status, result.steps, f"{result.value:.3f}", *fitted])
        mean, deviation = predict(result.params)
        ax.fill_between(GRID, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2)
        ax.plot(GRID, mean, label="posterior, ± 2 deviations")
        ax.plot(GRID, truth(GRID), "--", color="0.4", lw=1, label="truth")
        ax.plot(X, Y, ".", color="black", ms=4)
        ax.set(title=f"From a length of {first}: loss {result.value:.2f}", ylim=(-3.5, 3.5))
    header = ["First length", "Status", "Steps", "Loss", "Length", "Signal", "Noise"]
    report.print_table(header, rows)
    axes[0].legend(loc="upper left")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
