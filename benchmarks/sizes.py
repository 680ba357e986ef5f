"""How the rules with matrices scale: their steps, their compiling, and `minimize` with each."""

import argparse
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rms
from benchmarks.helpers.training import least_seconds
from examples.helpers.soap import soap


def stepper(tx, params, steps):
    """A call that takes some steps in a compiled loop, with a gradient that is nearly free."""

    def gradient(w):
        return (w * 1e4 + jnp.arange(w.size).reshape(w.shape) * 0.618) % 1 - 0.5

    def step(_, carry):
        updates, state = tx.update(jax.tree.map(gradient, carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    run = jax.jit(lambda carry: jax.lax.fori_loop(0, steps, step, carry))
    return partial(run, run((params, tx.init(params))))  # SOAP's first step is unlike the rest


def matrix():
    print("| Parameters | Matrix Rprop's step, ms |\n|--:|--:|")
    for size in (300, 1000, 3000):
        steps = 60_000 // size
        seconds = least_seconds({size: stepper(optax_rms.matrix_rprop(), jnp.ones(size), steps)})
        print(f"| {size:,} | {1e3 * seconds[size] / steps:.2f} |")


RULES = {
    "Kronecker RMSprop": optax_rms.kronecker_rmsprop(1e-3),
    "Kronecker Rprop": optax_rms.kronecker_rprop(),
    "SOAP": soap(1e-3),
}


def layers(width, depth):
    normal = partial(np.random.default_rng(0).standard_normal, dtype="f")
    return [(normal((width, width)), normal(width)) for _ in range(depth)]


def kronecker():
    print("A cell has the milliseconds of an update, and the state's size over the weights'.\n")
    print(f"| Layers | Weights | {' | '.join(RULES)} |\n|---|--:|--:|--:|--:|")
    for width, depth in [(128, 4), (512, 4), (1024, 10)]:
        params = layers(width, depth)
        seconds = least_seconds({name: stepper(tx, params, 2) for name, tx in RULES.items()}, 2)
        size, cells = optax.tree.size(params), []
        for name, tx in RULES.items():
            cells.append(
                f"{500 * seconds[name]:.0f}, {optax.tree.size(tx.init(params)) / size:.1f}"
            )
        print(f"| {depth} of {width} | {size:,} | {' | '.join(cells)} |", flush=True)


def compiling():
    print("| Rule | Seconds to compile for 32 layers of 32 |\n|---|--:|")
    params = layers(32, 32)
    for name, tx in (RULES | {"Muon": optax.contrib.muon(1e-3)}).items():
        state, began = tx.init(params), time.perf_counter()
        jax.jit(tx.update).lower(params, state, params).compile()
        print(f"| {name} | {time.perf_counter() - began:.1f} |", flush=True)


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
    print("A cell has a second call's seconds, its steps of up to 3,000, its loss and its end.\n")
    print(f"| Fit, parameters | {' | '.join(variants)} |\n|---|--:|--:|--:|")
    for size in (640, 1024):
        for name, arguments in fits_of(size).items():
            cells = []
            for variant in variants:
                optax_rms.minimize(*arguments, variant=variant, max_steps=1)
                began = time.perf_counter()
                result = optax_rms.minimize(*arguments, variant=variant, max_steps=3000)
                seconds = time.perf_counter() - began
                cells.append(f"{seconds:.2f}, {result.steps}, {result.value:.6g}, {result.status}")
            print(f"| {name}, {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["matrix", "kronecker", "compiling", "fits"])
    globals()[parser.parse_args().table]()
