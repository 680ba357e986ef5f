"""AdaGrad sums every squared gradient, so its rate only falls. RMSprop forgets old ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import loop, report

import optax_rms

EPS, STEPS, RATES = 1e-6, 20_000, [0.03, 0.1, 0.3, 1.0, 3.0]
# Each rule, and the field of its state that holds the squares.
RULES = {
    "AdaGrad": (partial(optax.adagrad, initial_accumulator_value=0, eps=EPS), "sum_of_squares"),
    "RMSprop": (partial(optax_rms.rmsprop, decay=0.9, eps=EPS), "nu"),
}


def quadratic(x, _=None):
    return (x[0] - 2) ** 2 + (x[1] - 3) ** 2


def minimise(make, field, rate):
    """The points and effective rates, up to the first update whose gradient was below 1e-4."""

    def watch(x, state):
        return x, rate / jnp.sqrt(optax.tree.get(state, field) + EPS)

    start = jnp.zeros(2)
    points, rates = loop.train(make(rate), quadratic, start, jnp.arange(STEPS), watch)[2]
    grads = jax.vmap(jax.grad(quadratic))(jnp.vstack([start, points[:-1]]))
    iterations = float(loop.first(jnp.abs(grads).max(1) < 1e-4))
    kept = slice(int(min(iterations, STEPS)))
    return {"iterations": iterations, "points": points[kept], "rates": rates[kept]}


def run():
    with jax.enable_x64(True):
        runs = {name: {r: minimise(*rule, r) for r in RATES} for name, rule in RULES.items()}
        return jax.device_get(runs)


def show(results):
    ada, rms = (results[name][0.1] for name in RULES)
    rows = [
        [
            t,
            *(f"{x:.6f}" for x in rms["points"][t - 1]),
            f"{rms['rates'][t - 1, 1]:.4f}",
            f"{ada['points'][t - 1, 1]:.6f}",
            f"{ada['rates'][t - 1, 1]:.4f}",
        ]
        for t in (1, 2, 10, 20, 30, 40, 50, len(rms["points"]))
    ]
    header = ["Iteration", "RMSprop x₁", "x₂", "Rate of x₂", "AdaGrad x₂", "Rate of x₂"]
    report.print_table(header, rows)
    rows = [
        [name, *(f"{run['iterations']:.0f}".replace("inf", "–") for run in runs.values())]
        for name, runs in results.items()
    ]
    report.print_table(["Iterations at rate", *RATES], rows)

    figure, (left, right) = report.panels(2)
    for name, run in zip(RULES, (ada, rms), strict=True):
        t = np.arange(1, len(run["points"]) + 1)
        left.loglog(t, run["rates"][:, 1], label=f"{name}: {len(t)} iterations")
        right.loglog(t, quadratic(run["points"].T))
    left.set(title="Effective rate of x₂, at rate 0.1", xlabel="Iteration")
    right.set(title="(x₁ − 2)² + (x₂ − 3)²", xlabel="Iteration")
    left.legend()
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
