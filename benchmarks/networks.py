"""Kronecker Rprop beside tuned peers on full-batch networks, in gradients and in seconds to a loss.

Each peer's rate is the best of three on the first seed, with a cosine decay over the run. Our rule
has its defaults. A run's loss is the least that it has seen, and each figure is a median of seeds.
"""

import argparse
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import optax
from network_problems import PROBLEMS

import optax_rms

OURS = "Kronecker Rprop"


class Run(NamedTuple):
    losses: np.ndarray  # the least so far, after each gradient
    seconds: float  # for each gradient, without compiling
    params: object


def with_optax(make, loss, steps):
    """Spends an equal share of the steps on each set of points in `batches`."""

    def train(params, batches, rate):
        tx = make(optax.cosine_decay_schedule(rate, steps))

        def step(carry, count):
            value, grads = jax.value_and_grad(loss)(
                carry[0], batches[count * len(batches) // steps]
            )
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))
        return losses, steps, params

    return compiled(train)


def lbfgs(loss, steps):
    """It remembers 50 steps, and the gradients of its line searches count."""
    tx = optax.lbfgs(memory_size=50)

    def train(params, batches, _rate):
        def fun(params):
            return loss(params, batches[0])

        def step(carry):
            losses, count, params, state = carry
            value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
            updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=fun)
            spent = optax.tree.get(state, "num_linesearch_steps")
            return (
                losses.at[count].set(value),
                count + spent,
                optax.apply_updates(params, updates),
                state,
            )

        first = jnp.full(steps, jnp.inf), 0, params, tx.init(params)
        return jax.lax.while_loop(lambda carry: carry[1] < steps, step, first)[:3]

    return compiled(train)


def compiled(train):
    jitted = jax.jit(train)

    def run(*args):
        program, began = jitted.lower(*args).compile(), time.perf_counter()
        losses, count, params = jax.block_until_ready(program(*args))
        return Run(np.fmin.accumulate(losses), (time.perf_counter() - began) / int(count), params)

    return run


def soap(loss, steps, params, batches, rate):
    import soap  # PyTorch is needed only for this peer

    tx = soap.soap(lambda count: rate * (1 + np.cos(np.pi * count / steps)) / 2)
    both, state, losses = jax.jit(jax.value_and_grad(loss)), tx.init(params), []
    both(params, batches[0])
    began = time.perf_counter()
    for count in range(steps):
        value, grads = both(params, batches[count * len(batches) // steps])
        updates, state = tx.update(grads, state, params)
        params = jax.tree.map(np.add, params, updates)
        losses.append(float(value))
    return Run(np.fmin.accumulate(losses), (time.perf_counter() - began) / steps, params)


# How to make each trainer from the loss and the steps, and the rates to try.
TRAINERS = {
    "Adam": (partial(with_optax, optax.adam), [3e-3, 1e-2, 3e-2]),
    "L-BFGS": (lbfgs, [0.0]),
    "Muon": (partial(with_optax, optax.contrib.muon), [3e-3, 1e-2, 3e-2]),
    "SOAP": (lambda *fixed: partial(soap, *fixed), [3e-3, 1e-2, 3e-2]),
    OURS: (partial(with_optax, lambda _: optax_rms.kronecker_rprop()), [0.0]),
}


def start_of(problem, seed, draws=1):
    """The parameters, sets of points to train on, and fresh points."""
    rng = np.random.default_rng(seed)
    params, points = problem.init(rng), np.stack([problem.draw(rng) for _ in range(draws + 1)])
    return params, points[:-1], points[-1]


def compare(problem, trainers, seeds, steps):
    """Each trainer's rate, and its run from each seed."""
    starts, found = [start_of(problem, seed)[:2] for seed in seeds], {}
    for name, (make, rates) in trainers.items():
        train = make(problem.loss, steps)
        tried = {rate: train(*starts[0], rate) for rate in rates}
        rate = min(rates, key=lambda rate: tried[rate].losses[-1])
        found[name] = rate, [tried[rate], *(train(*start, rate) for start in starts[1:])]
    return found


def gradients_to(loss, run):
    return np.argmax(run.losses <= loss) + 1 if run.losses[-1] <= loss else np.inf


def race(problems, trainers, seeds, steps):
    print(
        f"A cell has the loss after {steps:,} gradients, the rate, and a step's time over Adam's."
    )
    print("Then come how many times fewer gradients, and seconds, we need to reach that loss.\n")
    print(f"| Problem, weights | {' | '.join(trainers)} |\n|---{'|--:' * len(trainers)}|")
    for title, problem in problems.items():
        found = compare(problem, trainers, seeds, steps)
        own, cells = found[OURS][1], []
        seconds = {name: min(run.seconds for run in runs) for name, (_, runs) in found.items()}
        for name, (rate, runs) in found.items():
            loss = np.median([run.losses[-1] for run in runs])
            cells.append(f"{loss:.1e}, {rate or 'none'}, {seconds[name] / seconds['Adam']:.2f}")
            pairs = zip(runs, own, strict=True)
            fewer = np.median([steps / gradients_to(run.losses[-1], mine) for run, mine in pairs])
            gains = f": {fewer:.1f}, {fewer * seconds[name] / seconds[OURS]:.1f}"
            cells[-1] += "" if name == OURS else gains if fewer else ": never"
        print(f"| {title}, {optax.tree.size(own[0].params):,} | {' | '.join(cells)} |", flush=True)


def limits(problems, trainers, seed, steps):
    """The loss on fresh points after other kinds of run. The peers get their middle rate."""
    kinds = {
        "Fixed points": (steps, 1, None),
        "Ten times as long": (10 * steps, 1, None),
        "New points every 250 steps": (steps, max(steps // 250, 1), None),
        "Mini-batches of 64": (steps, steps, 64),
    }
    names = [name for name in trainers if name != "L-BFGS"]
    print(f"| Loss on fresh points | {' | '.join(names)} |\n|---{'|--:' * len(names)}|")
    for title, problem in problems.items():
        for kind, (length, draws, size) in kinds.items():
            params, batches, fresh = start_of(problem, seed, draws)
            runs = (
                make(problem.loss, length)(params, batches[:, :size], rates[len(rates) // 2])
                for make, rates in map(trainers.get, names)
            )
            cells = (f"{problem.loss(run.params, fresh):.1e}" for run in runs)
            print(f"| {title}: {kind} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", default="", help="only those that match this pattern")
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out, but not Adam")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--limits", action="store_true", help="long runs, and points that change")
    options = parser.parse_args()
    problems = {name: p for name, p in PROBLEMS.items() if re.search(options.problems, name)}
    trainers = {name: t for name, t in TRAINERS.items() if name not in options.without}
    if options.limits:
        limits(problems, trainers, options.seeds[0], options.steps)
    else:
        race(problems, trainers, options.seeds, options.steps)


if __name__ == "__main__":
    main()
