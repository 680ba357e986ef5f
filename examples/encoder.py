"""The 10-5-10 encoder: ten one-hot patterns have to pass through five logistic units."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import loop, report

import optax_rms

SEEDS, EPOCHS, PATTERNS = 100, 500, np.eye(10, dtype=np.float32)
# The benchmark fixes Rprop's first step. The other rows take their best rate.
RATES = np.logspace(-2, 1, 16)
RULES = {
    **{
        variant: (partial(optax_rms.rprop, variant=variant), [0.7])
        for variant in ("irprop-", "irprop+", "rprop-", "rprop+")
    },
    "irprop-, tuned": (optax_rms.rprop, RATES),
    "optax.rprop": (optax.rprop, RATES),
    "optax.adam": (optax.adam, RATES),
    "optax.sgd": (optax.sgd, RATES),
}


def errors(params):
    encode, hidden_bias, decode, output_bias = params
    hidden = jax.nn.sigmoid(PATTERNS @ encode + hidden_bias)
    return jax.nn.sigmoid(hidden @ decode + output_bias) - PATTERNS


def init(key):
    shapes = zip(jax.random.split(key, 4), [(10, 5), (5,), (5, 10), (10,)], strict=True)
    return [jax.random.uniform(key, shape, minval=-1, maxval=1) for key, shape in shapes]


def solved(make, rate, params):
    """After each epoch, whether every output is within 0.4 of its target."""
    return loop.train(
        make(rate),
        lambda params, _: jnp.sum(errors(params) ** 2),
        params,
        jnp.arange(EPOCHS),
        lambda params, _: jnp.abs(errors(params)).max() < 0.4,
    )[2]


def run():
    """For each rule, its rate and the epochs that each seed took."""
    starts, results = jax.vmap(init)(jax.random.split(jax.random.key(0), SEEDS)), {}
    for name, (make, rates) in RULES.items():
        all_seeds = jax.jit(jax.vmap(partial(solved, make), (None, 0)))
        epochs = loop.first([all_seeds(rate, starts) for rate in rates])
        best = np.minimum(epochs, EPOCHS).mean(1).argmin()
        results[name] = rates[best], epochs[best]
    return results


def show(results):
    figure, ax = report.panels(1, width=7)
    rows, t = [], np.arange(1, EPOCHS + 1)
    for name, (rate, epochs) in results.items():
        done = epochs[np.isfinite(epochs)]
        rows.append([name, f"{rate:.2g}", len(done), f"{done.mean():.1f}", np.median(epochs)])
        ax.semilogx(t, (epochs <= t[:, None]).sum(1), "--" if "optax" in name else "-", label=name)
    report.print_table(["Rule", "Rate", "Solved", "Mean epochs of those", "Median of all"], rows)
    ax.set(title=f"Encoders solved, of {SEEDS}", xlabel="Epoch", xlim=(5, EPOCHS))
    ax.set_xticks(*[[5, 10, 20, 50, 100, 200, 500]] * 2)
    ax.legend(fontsize=8, loc="lower right")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
