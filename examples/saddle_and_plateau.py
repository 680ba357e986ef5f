"""Where the slope is slight, gradient descent crawls. Rprop and RMSprop ignore its size."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import loop, report

import optax_rms

STEPS, BOUNDS = 5000, (1e-6, 0.5)

# Each is 1 at the obstacle and 0 at a minimum. Then come the start and the window to draw.
SURFACES = {
    "Saddle": (lambda x, y: 100 * x**2 + (y**2 - 1) ** 2, (-0.5, 1e-4), (-0.6, 0.6, -0.3, 1.9)),
    "Plateau": (lambda x, y: 1 - jnp.exp(-(x**2) / 2 - y**2), (-3.6, 1.6), (-4, 1.5, -1.5, 2)),
}
# Only the baselines are tuned.
RATES = np.logspace(-4, 3, 71)
RULES = {
    "Gradient descent": (optax.sgd, RATES),
    "With momentum 0.9": (partial(optax.sgd, momentum=0.9), RATES),
    "RMSprop": (optax_rms.rmsprop, [0.05]),
    "Rprop": (lambda first: optax_rms.rprop(first, 0.5, 1.2, *BOUNDS), [0.05]),
}


def descend(make, height, start, rate):
    def watch(point, state):
        return point, optax_rms.step_sizes(state) if make is RULES["Rprop"][0] else None

    start = jnp.array(start)
    return loop.train(make(rate), lambda p, _: height(*p), start, jnp.arange(STEPS), watch)[1:]


def run():
    """A rule has escaped once the height stays below 0.5 for good."""
    results = {surface: {} for surface in SURFACES}
    for surface, (height, start, _) in SURFACES.items():
        for name, (make, rates) in RULES.items():
            heights, (paths, sizes) = jax.vmap(partial(descend, make, height, start))(
                jnp.array(rates)
            )
            stays_low = np.minimum.accumulate(heights[:, ::-1] < 0.5, axis=1)[:, ::-1]
            steps = loop.first(stays_low) - 1
            best = steps.argmin()
            path = np.vstack([start, paths[best]])
            results[surface][name] = {"steps": steps[best], "rate": rates[best], "path": path}
        results[surface]["Rprop"]["sizes"] = sizes[0]
    return results


def show(results):
    def cell(run):
        return f"{run['steps']:.0f} (rate {run['rate']:.2g})"

    rows = [[name, *(cell(runs[name]) for runs in results.values())] for name in RULES]
    report.print_table(["Steps to escape", *SURFACES], rows)

    figure, axes = report.panels(2, 2)
    for (surface, (height, start, window)), (top, bottom) in zip(
        SURFACES.items(), axes.T, strict=True
    ):
        x, y = np.meshgrid(np.linspace(*window[:2], 200), np.linspace(*window[2:], 200))
        levels = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 0.999, 2, 5, 10, 20, 30]
        top.contour(x, y, height(x, y), levels, colors="0.8", linewidths=0.7)
        for name, run in results[surface].items():
            steps = int(run["steps"])
            top.plot(*run["path"][: steps + 1].T, ".-", lw=0.7, ms=4, label=f"{name}: {steps}")
        top.plot(*start, "ko")
        top.set(title=f"{surface}: steps to escape", xlim=window[:2], ylim=window[2:])
        top.set(xlabel="x", ylabel="y")
        top.legend(fontsize=8, loc="upper left" if surface == "Saddle" else "lower left")
        bottom.semilogy(results[surface]["Rprop"]["sizes"][:100], label=["along x", "along y"])
        bottom.hlines(BOUNDS, 0, 100, "0.4", "dotted", label="bounds")
        bottom.set(title="Rprop's step sizes", xlabel="Step")
        bottom.legend(fontsize=8, loc="center right")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
