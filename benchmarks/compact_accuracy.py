"""How far RMSprop's steps with compact state are from those with full state."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import optax_rms

SHAPE = (64, 64)


def scales(low, high):
    """Each element's scale, spread evenly over the decades from `low` to `high`."""
    return np.geomspace(low, high, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)


def gaussian(low, high, t, is_late):
    return scales(low, high) * jax.random.normal(jax.random.key(t), SHAPE)


ordinary = partial(gaussian, 1e-3, 1.0)


def rare_rows(t, is_late):
    is_seen = jax.random.bernoulli(jax.random.key(-t - 1), jnp.logspace(-2.5, 0, SHAPE[0]))
    return ordinary(t, is_late) * is_seen[:, None]


def steady(t, is_late):
    return scales(1e-3, 1.0) + 1e-3 * ordinary(t, is_late)


# The gradients at step t, which may change halfway through a run, and RMSprop's options.
STREAMS = {
    "From 1e-8 to 1e3": (partial(gaussian, 1e-8, 1e3), {}),
    "From 1e3 to 1e8": (partial(gaussian, 1e3, 1e8), {}),
    "Rare rows": (rare_rows, {}),
    "An outlier of 1e30": (lambda *at: ordinary(*at).at[0, 0].set(1e30), {}),
    "Centered": (ordinary, {"centered": True}),
    "A jump, 1,000 times": (lambda t, late: ordinary(t, late) * jnp.where(late, 1e3, 1), {}),
    "A fall, 10 times": (lambda t, late: ordinary(t, late) * jnp.where(late, 0.1, 1), {}),
    "A fall, 1,000 times": (lambda t, late: ordinary(t, late) * jnp.where(late, 1e-3, 1), {}),
    "From a mean square of 1": (partial(gaussian, 1e-3, 1e-2), {"initial_scale": 1.0}),
    "A period of 89 steps": (lambda t, late: ordinary(t % 89, late), {}),
    "A period of 144 steps": (lambda t, late: ordinary(t % 144, late), {}),
    "Centered, steady to 0.1%": (steady, {"centered": True}),
}
COLUMNS = [("16bit", 0.999), ("8bit", 0.99), ("8bit", 0.999)]


def step_ratios(storage, decay, stream, **options):
    """The 1st and 99th percentiles of compact step ÷ full step, in each of 20 parts of a run.

    A part lasts 1/(1 − decay) steps, and ten of its steps are sampled.
    """
    gap = round(0.1 / (1 - decay))
    txs = [optax_rms.rmsprop(1.0, decay, eps=0, storage=s, **options) for s in (storage, "full")]

    def step(t, carry):
        grad = stream(t, t >= 100 * gap)
        updates, states = zip(
            *(tx.update(grad, s) for tx, s in zip(txs, carry[1], strict=True)), strict=True
        )
        return updates[0] / updates[1], states

    def sample(carry, index):
        carry = jax.lax.fori_loop(index * gap, (index + 1) * gap, step, carry)
        return carry, carry[0]

    zeros = jnp.zeros(SHAPE)
    start = zeros, tuple(tx.init(zeros) for tx in txs)
    ratios = jax.lax.scan(sample, start, jnp.arange(200))[1].reshape(20, -1)
    return np.nanpercentile(ratios, [1, 99], axis=1).T


def row(name):
    """The row of the manual's table for one stream."""
    stream, options = STREAMS[name]
    runs = [step_ratios(storage, decay, stream, **options) for storage, decay in COLUMNS]
    cells = [
        f"{r[-1, 0]:.2f} to {r[-1, 1]:.2f} ({r[:, 0].min():.2f} to {r[:, 1].max():.2f})"
        for r in runs
    ]
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Gradients | " + " | ".join(f"{s}, decay {d}" for s, d in COLUMNS) + " |")
    print("|---|" + "---|" * len(COLUMNS))
    for name in STREAMS:
        print(row(name), flush=True)
