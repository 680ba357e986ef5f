"""How far RMSprop's steps with compact state are from those with full state."""

import jax
import jax.numpy as jnp
import numpy as np

import optax_rms

DECAYS = {"16bit": 0.999, "8bit": 0.99}
SHAPE = (64, 64)
SCALES = 10 ** jax.random.uniform(jax.random.key(0), SHAPE, jnp.float32, minval=-3, maxval=0)


def three_decades(is_late, key):
    return SCALES.at[::2].multiply(jnp.where(is_late, 0.1, 1))


def rare_rows(is_late, key):
    return SCALES * jax.random.bernoulli(key, jnp.logspace(-2.5, 0, SHAPE[0]))[:, None]


# The scale of each element's Gaussian gradient, in the first half of a run and in the second.
STREAMS = {
    "Three decades": three_decades,
    "Rare rows": rare_rows,
    "An outlier, 300 times": lambda *_: SCALES.at[0, 0].set(300),
    "An outlier, 10⁶ times": lambda *_: SCALES.at[0, 0].set(1e6),
    "A jump, 10⁶ times": lambda is_late, _: SCALES * jnp.where(is_late, 1e6, 1),
    "A fall, 10 times": lambda is_late, _: SCALES * jnp.where(is_late, 0.1, 1),
}


def step_ratios(storage, stream, scale=1.0, decay=None, **options):
    """The 1st and 99th percentiles of compact step ÷ full step, in each of 20 parts of a run.

    A part lasts 1/(1 − decay) steps, and ten of its steps are sampled.
    """
    decay = decay or DECAYS[storage]
    gap = round(0.1 / (1 - decay))
    txs = [optax_rms.rmsprop(1.0, decay, eps=0, storage=s, **options) for s in (storage, "full")]

    def step(t, carry):
        keys = jax.random.split(jax.random.key(t))
        grad = scale * STREAMS[stream](t >= 100 * gap, keys[0]) * jax.random.normal(keys[1], SHAPE)
        updates, states = zip(
            *(tx.update(grad, s) for tx, s in zip(txs, carry[1], strict=True)), strict=True
        )
        return updates[0] / updates[1], states

    def sample(carry, index):
        carry = jax.lax.fori_loop(index * gap, (index + 1) * gap, step, carry)
        return carry, carry[0]

    start = SCALES, tuple(tx.init(SCALES) for tx in txs)
    ratios = jax.lax.scan(sample, start, jnp.arange(200))[1].reshape(20, -1)
    return np.nanpercentile(ratios, [1, 99], axis=1).T


def main():
    columns = [("16bit", 0.999), ("8bit", 0.99), ("8bit", 0.999)]
    print("| Gradients | " + " | ".join(f"{s}, decay {d}" for s, d in columns) + " |")
    print("|---|" + "---|" * len(columns))
    for stream in STREAMS:
        runs = [step_ratios(storage, stream, decay=decay) for storage, decay in columns]
        cells = [
            f"{r[-1, 0]:.2f} to {r[-1, 1]:.2f} ({r[:, 0].min():.2f} to {r[:, 1].max():.2f})"
            for r in runs
        ]
        print(f"| {stream} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
