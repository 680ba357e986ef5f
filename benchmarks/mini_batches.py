"""Kronecker RMSprop beside tuned peers, with new points at every step, by its true error.

Every rate has a warm-up of 3% and a cosine decay. Each peer's settings are tuned on the first seed,
one after another, until neither neighbour on a grid is better. Our rule has its defaults, and the
better of two rates. Each figure is a median of the seeds.
"""

import argparse
import json
import re
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import optax

import optax_rms
from benchmarks.helpers.muon import muon
from benchmarks.helpers.network_problems import MINI_BATCHES
from benchmarks.helpers.psgd import psgd
from benchmarks.helpers.training import least_seconds, start_of, trainer
from examples.helpers.soap import soap

OURS, OUR_RATES, WARM_UP = "Kronecker RMSprop", (1e-3, 3e-3), 0.03
ROUGH = "momentum=0.8, damping=0.03"  # what the manual advises for ReLU and for language
# The grid for a rate, for a momentum, and for the decay of SOAP's and Adam's squares.
GRIDS = [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1], [0.8, 0.9, 0.95, 0.99], [0.95, 0.99, 0.999]
# Each peer, and the settings from which its tuning starts.
PEERS = {
    "SOAP": (soap, (3e-3, 0.95, 0.99)),
    "PSGD": (psgd, (1e-3, 0.95)),
    "Muon": (muon, (1e-2, 0.95)),
    "Adam": (optax.adam, (1e-2, 0.95)),
}


def factory(rule):
    if rule == ROUGH:
        return partial(optax_rms.kronecker_rmsprop, momentum=0.8, damping=0.03)
    return optax_rms.kronecker_rmsprop if rule == OURS else PEERS[rule][0]


class Errors:
    """The error of each run. The peers' take an hour, so a file can keep them for next time."""

    def __init__(self, file=None):
        lines = file.read_text().splitlines() if file and file.exists() else []
        self._file, self._known = file, dict(map(json.loads, lines))

    def of(self, title, rule, steps, settings, seed):
        key = f"{title}, {rule}, {steps}, {settings}, {seed}"
        if key not in self._known:
            problem = MINI_BATCHES[title]
            params, _ = _trainer(title, rule, steps)(*start_of(problem, seed, steps), *settings)
            self._known[key] = float(np.nan_to_num(problem.error(params), nan=np.inf))
            if self._file and rule in PEERS:
                with self._file.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def median(self, title, rule, steps, settings, seeds):
        return np.median([self.of(title, rule, steps, settings, seed) for seed in seeds])


@cache
def _trainer(title, rule, steps):
    return trainer(factory(rule), MINI_BATCHES[title].loss, steps, WARM_UP)


def tuned(error_at, settings):
    """Moves each setting in turn along its grid, down or else up, while that lowers the error."""
    for place, grid in enumerate(GRIDS[: len(settings)]):
        index = grid.index(settings[place])
        for side in (grid[:index][::-1], grid[index + 1 :]):
            for value in side:
                trial = (*settings[:place], value, *settings[place + 1 :])
                if error_at(trial) >= error_at(settings):
                    break
                settings = trial
            if settings[place] != grid[index]:
                break
    return settings


def peer_error(errors, title, rule, steps, seeds):
    """A peer's error, and the settings that it was tuned to."""
    settings = tuned(partial(errors.of, title, rule, steps, seed=seeds[0]), PEERS[rule][1])
    return errors.median(title, rule, steps, settings, seeds), settings


def our_error(errors, title, rule, steps, seeds):
    return min((errors.median(title, rule, steps, (rate,), seeds), rate) for rate in OUR_RATES)


def race(errors, titles, options):
    ours = [f"Ours in 1/{share}" for share in options.shares]
    print("A cell has the error and the settings.\n")
    print(f"| Problem, steps | {' | '.join([*PEERS, *ours])} |")
    print("|---" + "|--:" * (len(PEERS) + len(ours)) + "|")
    for title in titles:
        steps = MINI_BATCHES[title].steps
        found = [peer_error(errors, title, rule, steps, options.seeds) for rule in PEERS]
        found += [our_error(errors, title, OURS, steps // n, options.seeds) for n in options.shares]
        cells = " | ".join(f"{error:.3g}, {settings}" for error, settings in found)
        print(f"| {title}, {steps:,} | {cells} |", flush=True)
        jax.clear_caches()


def rates(errors, titles, options):
    print("A cell has our largest error over the seeds, in half of the peers' steps.\n")
    print(f"| Problem | {' | '.join(map(str, GRIDS[0][:4]))} |\n|---|--:|--:|--:|--:|")
    for title in titles:
        error_at = partial(errors.of, title, OURS, MINI_BATCHES[title].steps // 2)
        worst = (max(error_at((rate,), seed) for seed in options.seeds) for rate in GRIDS[0][:4])
        print(f"| {title} | {' | '.join(f'{error:.2g}' for error in worst)} |", flush=True)


def equal_steps(errors, titles, options):
    print("A cell has our error in as many steps as the peers took, and its rate.\n")
    print(f"| Problem | Defaults | {ROUGH} |\n|---|--:|--:|")
    for title in titles:
        steps = MINI_BATCHES[title].steps
        found = (our_error(errors, title, rule, steps, options.seeds) for rule in (OURS, ROUGH))
        print(f"| {title} | {' | '.join(f'{error:.3g}, {rate}' for error, rate in found)} |")


def times(_, titles, options, steps=200):
    print("| Problem | Our whole step, ms | ÷ SOAP's | ÷ Adam's |\n|---|--:|--:|--:|")
    for title in titles:
        start = start_of(MINI_BATCHES[title], options.seeds[0], steps)
        calls = {
            r: partial(_trainer(title, r, steps), *start, 1e-3) for r in (OURS, "SOAP", "Adam")
        }
        ours, *peers = least_seconds(calls).values()
        cells = " | ".join(f"{ours / seconds:.2f}" for seconds in peers)
        print(f"| {title} | {1e3 * ours / steps:.2f} | {cells} |", flush=True)


TABLES = {"errors": race, "equal": equal_steps, "rates": rates, "times": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--problems", default="", help="only those that match this pattern")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--shares", type=int, nargs="*", default=[2, 4], help="of the peers' steps")
    parser.add_argument("--keep", type=Path, help="a file that keeps the peers' errors")
    options = parser.parse_args()
    titles = [title for title in MINI_BATCHES if re.search(options.problems, title)]
    errors = Errors(options.keep)
    for table in options.tables:
        TABLES[table](errors, titles, options)


if __name__ == "__main__":
    main()
