"""Full-batch steps to a target loss, for first rates over four decades."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import mlp, report
from sklearn import datasets, preprocessing

import optax_rms

RATES, SEEDS, LIMIT = np.logspace(-4, 0, 9), 3, 1000
# Each data set's loader, its number of outputs and the training loss to reach.
TASKS = {
    "Digits": (datasets.load_digits, 10, 0.01),
    "Breast cancer": (datasets.load_breast_cancer, 2, 0.01),
    "Diabetes": (datasets.load_diabetes, 1, 0.2),
}
VARIANTS = ["irprop-", "irprop+", "rprop-", "rprop+"]
RULES = {
    **{variant: partial(optax_rms.rprop, variant=variant) for variant in VARIANTS},
    "optax.rprop": optax.rprop,
    "RMSprop": optax_rms.rmsprop,
    "RMSprop, momentum": partial(optax_rms.rmsprop, momentum=0.9),
    "optax.adam": optax.adam,
    "optax.lbfgs": lambda _: optax.lbfgs(),  # its line search finds the rate
}


def problem(load, outputs):
    x, y = load(return_X_y=True)
    x, standardised = (np.float32(preprocessing.scale(a)) for a in (x, y))

    def loss(params):
        predicted = mlp.apply(params, x)
        if outputs == 1:
            return jnp.mean((predicted[:, 0] - standardised) ** 2)
        return optax.softmax_cross_entropy_with_integer_labels(predicted, np.int32(y)).mean()

    return loss, [mlp.init(seed, x.shape[1], 32, outputs) for seed in range(SEEDS)]


@partial(jax.jit, static_argnums=(0, 1))
def steps_to(make, loss, target, rate, params):
    tx, evaluate = optax.with_extra_args_support(make(rate)), jax.value_and_grad(loss)

    def step(carry):
        count, params, state, (value, grads) = carry
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        params = optax.apply_updates(params, updates)
        return count + 1, params, state, evaluate(params)

    start = 0, params, tx.init(params), evaluate(params)
    count, *_, (value, _) = jax.lax.while_loop(
        lambda carry: (carry[0] < LIMIT) & (carry[3][0] > target), step, start
    )
    return jnp.where(value <= target, count, jnp.inf)


def run():
    """For each task and rule, the median over seeds of the steps at each rate."""
    results = {task: {} for task in TASKS}
    for task, (load, outputs, target) in TASKS.items():
        loss, starts = problem(load, outputs)
        for name, make in RULES.items():
            steps = [[steps_to(make, loss, target, r, start) for start in starts] for r in RATES]
            results[task][name] = np.median(steps, axis=1)
    return results


def show(results):
    def cell(steps):
        best, worst = (f"{n:.0f}".replace("inf", f"over {LIMIT}") for n in (min(steps), max(steps)))
        return best if best == worst else f"{best} to {worst}"

    rows = [[name, *(cell(runs[name]) for runs in results.values())] for name in RULES]
    report.print_table(["Steps, best rate to worst", *TASKS], rows)

    figure, axes = report.panels(3, width=3.6, height=3.9)
    styles = ["C0o-", "C0s--", "C9^--", "C9v:", "C3x-", "C1o-", "C1s--", "C2o-", "k:"]
    for ax, (task, runs) in zip(axes, results.items(), strict=True):
        for steps, style in zip(runs.values(), styles, strict=True):
            ax.loglog(RATES, np.minimum(steps, LIMIT), style, ms=4, lw=1.2)
        ax.set(title=task, xlabel="First rate", ylim=(8, 1.2 * LIMIT))
        ax.set_yticks([10, 30, 100, 300, LIMIT], [10, 30, 100, 300, "fails"])
    axes[0].set_ylabel("Steps to the target loss")
    figure.legend(axes[0].lines, RULES, loc="outside lower center", ncols=5, frameon=False)
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
