"""How the full-batch rules scale: their steps, and the seconds that `minimize` takes with each."""

import argparse
import sys
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rms


def seconds_per_step(tx, params, steps):
    """Inside a compiled loop, with a gradient that is nearly free."""

    def gradient(w):
        return jnp.sin(50 * w + jnp.arange(w.size).reshape(w.shape))

    def step(_, carry):
        updates, state = tx.update(jax.tree.map(gradient, carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    run, carry = jax.jit(lambda c: jax.lax.fori_loop(0, steps, step, c)), (params, tx.init(params))
    seconds = []
    for _ in range(3):  # the first compiles
        began = time.perf_counter()
        jax.block_until_ready(run(carry))
        seconds.append(time.perf_counter() - began)
    return min(seconds) / steps


def matrix():
    print("| Parameters | Matrix Rprop's step, ms |\n|--:|--:|")
    for size in (300, 1000, 3000):
        seconds = seconds_per_step(optax_rms.matrix_rprop(), jnp.ones(size), 60_000 // size)
        print(f"| {size:,} | {1e3 * seconds:.2f} |")


def kronecker():
    print("| Layers | Weights | Kronecker Rprop's step, ms | State ÷ weights |\n|---|--:|--:|--:|")
    for width, depth in [(128, 4), (256, 4), (512, 4), (513, 4), (512, 38), (1024, 10)]:
        params, tx = (
            depth * [(jnp.ones((width, width)), jnp.ones(width))],
            optax_rms.kronecker_rprop(),
        )
        size, state = optax.tree.size(params), optax.tree.size(tx.init(params))
        ms = 1e3 * seconds_per_step(tx, params, 2)
        print(f"| {depth} of {width} | {size:,} | {ms:.0f} | {state / size:.1f} |", flush=True)


def fits_of(size):
    """Three kinds of fit with about so many parameters, on features that are correlated."""
    rng = np.random.default_rng(0)

    def features(count):
        return np.float32(np.cumsum(rng.normal(size=(4 * size, count)), 1) / count**0.5)

    def softmax(p, x, labels):
        logs = jax.nn.log_softmax(x @ p[0] + p[1])
        return jnp.sum(p[0] ** 2) / 2 - jnp.take_along_axis(logs, labels[:, None], 1).sum()

    def logistic(w, x, labels):
        return w @ w / 2 + jnp.sum(jnp.logaddexp(0, x @ w) - labels * (x @ w))

    def network(p, x, y):
        errors = jnp.tanh(x @ p[0]) @ p[1] - y
        return jnp.sum(errors**2) + 0.1 * optax.tree.norm(p, squared=True)

    wide, narrow, few = features(size), features(size // 8 - 1), features(8)
    classes = np.argmax(
        narrow @ rng.normal(size=(size // 8 - 1, 8)) + rng.gumbel(size=(4 * size, 8)), 1
    )
    layers = [np.float32(rng.normal(0, m**-0.5, (m, n))) for m, n in pairwise([8, size // 9, 1])]
    return {
        "Logistic": (logistic, np.zeros(size), wide, wide @ rng.normal(size=size) > 0),
        "Softmax": (softmax, (np.zeros((size // 8 - 1, 8)), np.zeros(8)), narrow, classes),
        "Network": (network, layers, few, np.sin(few[:, 3:4] + few[:, 7:]) ** 2),
    }


def fits():
    variants = ["matrix", "kronecker", "irprop+"]
    print("A cell has the seconds of a second call of up to 3,000 steps, the steps and the end.\n")
    print(f"| Fit, parameters | {' | '.join(variants)} |\n|---|--:|--:|--:|")
    for size in (128, 512, 1024):
        for name, arguments in fits_of(size).items():
            cells = []
            for variant in variants:
                optax_rms.minimize(*arguments, variant=variant, max_steps=1)
                began = time.perf_counter()
                result = optax_rms.minimize(*arguments, variant=variant, max_steps=3000)
                cells.append(f"{time.perf_counter() - began:.2f}, {result.steps}, {result.status}")
            print(f"| {name}, {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["matrix", "kronecker", "fits"])
    globals()[parser.parse_args().table]()
