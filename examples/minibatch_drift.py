"""Rprop counts signs, so small gradients outvote a large one. That is fatal on mini-batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import digits, loop, report

import optax_rms

STREAM = np.tile(np.float32([-0.1] * 9 + [0.9]), 100)  # its mean is zero
RATES, SEEDS, EPOCHS = [1e-4, 1e-3, 1e-2, 1e-1, 1.0], 3, 30


def rprop_on_means(rate):
    """The remedy: Rprop on the mean of ten gradients, with steps no larger than the rate."""
    return optax.MultiSteps(optax_rms.rprop(rate, max_step_size=rate), every_k_schedule=10)


RULES = {
    "optax.sgd": optax.sgd,
    "RMSprop": optax_rms.rmsprop,
    "SMORMS3": optax_rms.smorms3,
    "Rprop": optax_rms.rprop,
    "Rprop in MultiSteps": rprop_on_means,
}


def drift(make):
    """A weight after each gradient of the stream, at rate 0.01."""
    return loop.train(make(0.01), jnp.multiply, jnp.zeros(()), STREAM, lambda w, _: w)[2]


def accuracies(make):
    """Held-out accuracy after each step, for each rate, as a mean over seeds."""

    @jax.jit
    def one(rate, *start):
        return loop.train(make(rate), digits.loss, *start, lambda p, _: digits.accuracy(p))[2]

    starts = [(digits.init(seed), digits.batches(seed, EPOCHS)) for seed in range(SEEDS)]
    return np.mean([[one(rate, *start) for start in starts] for rate in RATES], axis=1)


def run():
    return {name: (np.asarray(drift(make)), accuracies(make)) for name, make in RULES.items()}


def show(results):
    rows = [
        [name, f"{weights[-1]:.2f}", *(f"{accuracy:.1%}" for accuracy in curves[:, -1])]
        for name, (weights, curves) in results.items()
    ]
    report.print_table(["Rule", "Drift", *(f"Digits at {rate:g}" for rate in RATES)], rows)

    figure, (left, right) = report.panels(2)
    for name, (weights, curves) in results.items():
        best = curves[:, -1].argmax()
        left.plot(weights, lw=1)
        right.plot(100 * curves[best], lw=1, label=f"{name}, {RATES[best]:g}")
    left.set_yscale("symlog", linthresh=0.1)
    left.set(title="A weight whose gradients cancel", xlabel="Step")
    right.set(title="Digits at the best rate: accuracy, %", xlabel="Batches of 32", ylim=(80, 100))
    right.legend(fontsize=8, loc="lower right")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
