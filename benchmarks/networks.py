"""Kronecker Rprop beside tuned peers on full-batch networks, and when it is the rule to choose.

Each peer's rate is the best of three on the first seed, with a cosine decay over the run. Kronecker
Rprop has its defaults. Each figure is a median of the seeds.
"""

import argparse
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rms
from benchmarks.helpers.muon import muon
from benchmarks.helpers.network_problems import FULL_BATCH
from benchmarks.helpers.training import least_seconds, start_of, trainer
from examples.helpers.soap import soap

OURS, RATES = "Kronecker Rprop", [3e-3, 1e-2, 3e-2]


def lbfgs(loss, steps):
    """It remembers 50 steps, and the gradients of its line searches count."""
    tx = optax.lbfgs(memory_size=50)

    @jax.jit
    def train(params, batches, _rate):
        def fun(params):
            return loss(params, batches[0])

        def step(carry):
            params, losses, count, state = carry
            value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
            updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=fun)
            spent = optax.tree.get(state, "num_linesearch_steps")
            params = optax.apply_updates(params, updates)
            return params, losses.at[count].set(value), count + spent, state

        first = params, jnp.full(steps, jnp.inf), 0, tx.init(params)
        return jax.lax.while_loop(lambda carry: carry[2] < steps, step, first)[:2]

    return train


# How to make each trainer from the loss and the steps, and the rates to try.
TRAINERS = {
    "Adam": (partial(trainer, optax.adam), RATES),
    "L-BFGS": (lbfgs, [0.0]),
    "Muon": (partial(trainer, muon), RATES),
    "SOAP": (partial(trainer, partial(soap, b2=0.95)), RATES),
    OURS: (partial(trainer, lambda _: optax_rms.kronecker_rprop()), [0.0]),
}


def least_losses(problem, make, rates, seeds, steps):
    """For each seed, the least loss so far after each gradient, at the best rate."""
    train = make(problem.loss, steps)

    def run(seed, rate):
        return np.fmin.accumulate(train(*start_of(problem, seed, 1), rate)[1])

    tried = {rate: run(seeds[0], rate) for rate in rates}
    rate = min(rates, key=lambda rate: tried[rate][-1])
    return [tried[rate], *(run(seed, rate) for seed in seeds[1:])]


def gradients_to(loss, losses):
    return np.argmax(losses <= loss) + 1 if losses[-1] <= loss else np.inf


def race(problems, seeds, steps):
    print(f"A peer's cell has its training loss after {steps:,} gradients, and then how many times")
    print("fewer we need to reach that loss.\n")
    print(f"| Problem | {' | '.join(TRAINERS)} |\n|---{'|--:' * len(TRAINERS)}|")
    for title, problem in problems.items():
        *peers, own = (least_losses(problem, *x, seeds, steps) for x in TRAINERS.values())
        cells = []
        for runs in peers:
            pairs = zip(runs, own, strict=True)
            fewer = np.median([steps / gradients_to(run[-1], mine) for run, mine in pairs])
            gain = f"{fewer:.1f}" if fewer else "never"
            cells.append(f"{np.median([run[-1] for run in runs]):.1e}: {gain}")
        cells.append(f"{np.median([run[-1] for run in own]):.1e}")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def times(problems, seeds, _, steps=100):
    print("| Problem, weights | Our whole step, ms | ÷ Adam's | ÷ SOAP's |\n|---|--:|--:|--:|")
    for title, problem in problems.items():
        start = start_of(problem, seeds[0], 1)
        calls = {
            name: partial(TRAINERS[name][0](problem.loss, steps), *start, 1e-3)
            for name in (OURS, "Adam", "SOAP")
        }
        ours, *peers = least_seconds(calls).values()
        cells = " | ".join(f"{x:.2f}" for x in [1e3 * ours / steps, *(ours / s for s in peers)])
        print(f"| {title}, {optax.tree.size(start[0]):,} | {cells} |", flush=True)


def fresh(problems, seeds, steps):
    print("A cell has the error on fresh points. Kronecker RMSprop has a rate of 0.003.\n")
    columns = (
        "Rprop, fixed points | New every 250 steps | RMSprop, fixed points | New at every step"
    )
    print(f"| Problem | {columns} |\n|---|--:|--:|--:|--:|")
    for title, problem in problems.items():
        rprop = TRAINERS[OURS][0](problem.loss, steps)
        rmsprop = trainer(optax_rms.kronecker_rmsprop, problem.loss, steps, warm_up=0.03)
        cells = []
        for train, draws in [(rprop, 1), (rprop, -(-steps // 250)), (rmsprop, 1), (rmsprop, steps)]:
            ends = (train(*start_of(problem, seed, draws), 3e-3)[0] for seed in seeds)
            cells.append(f"{np.median(list(map(problem.error, ends))):.1e}")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


TABLES = {"race": race, "times": times, "fresh": fresh}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--problems", default="", help="only those that match this pattern")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    problems = {name: p for name, p in FULL_BATCH.items() if re.search(options.problems, name)}
    for table in options.tables:
        TABLES[table](problems, options.seeds, options.steps)


if __name__ == "__main__":
    main()
