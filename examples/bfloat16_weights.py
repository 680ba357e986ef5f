"""Trains on digits with bfloat16 weights, activations and gradients, and no float32 copy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import digits, loop, report

import optax_rms

SEEDS, EPOCHS, RATE = range(5), 100, 3e-4
COMPACT = optax_rms.rmsprop(RATE, storage="16bit")
RUNS = {
    "float32": (jnp.float32, optax_rms.rmsprop(RATE)),
    "bfloat16": (jnp.bfloat16, COMPACT),
    "bfloat16, compensated": (jnp.bfloat16, optax.chain(COMPACT, optax_rms.compensate_rounding())),
}


def run():
    """For each seed, the mean loss in each epoch and the final held-out accuracy."""
    results = {}
    for name, (dtype, tx) in RUNS.items():
        train = jax.jit(partial(loop.train, tx, digits.loss))
        runs = [
            train(optax.tree.cast(digits.init(s), dtype), digits.batches(s, EPOCHS)) for s in SEEDS
        ]
        losses = np.array([losses.reshape(EPOCHS, -1).mean(1) for _, losses, _ in runs])
        results[name] = losses, np.array([digits.accuracy(params) for params, *_ in runs])
    return results


def show(results):
    figure, ax = report.panels(1, width=7)
    rows = []
    for (name, (losses, accuracies)), style in zip(results.items(), ["-", "-", "--"], strict=True):
        last = losses[:, -1]
        spread = f"{last.mean():.4f} ({last.min():.4f} to {last.max():.4f})"
        rows.append([name, spread, f"{accuracies.mean():.1%}"])
        ax.semilogy(np.arange(1, EPOCHS + 1), losses.mean(0), style, lw=2, label=name)
    report.print_table(["Weights", "Final loss: mean (range)", "Held-out accuracy"], rows)
    ax.set(title="Training loss on digits, mean of 5 seeds", xlabel="Epoch")
    ax.legend()
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
