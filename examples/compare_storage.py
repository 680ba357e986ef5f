"""Trains with full and with compact state, from several seeds each."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
import optax
from helpers import digits, loop, report, transformer

import optax_rms

STORAGES = ["full", "16bit", "8bit"]


class Task(NamedTuple):
    model: ModuleType
    batches: Callable  # from a seed
    make: Callable  # from the number of steps and the storage
    storages: Sequence[str] = STORAGES
    seeds: int = 5
    last_batch: np.ndarray | None = None  # for the final loss


def rmsprop(steps, storage):
    return optax_rms.rmsprop(optax.cosine_decay_schedule(3e-3, steps), 0.99, storage=storage)


def rprop(_, storage):
    decay = optax.add_decayed_weights(1e-4)  # see train_digits.py
    return optax.chain(decay, optax_rms.rprop(0.01, storage=storage))


def full_batches(_):
    return np.tile(np.arange(len(digits.X)), (100, 1))


TASKS = {
    "Digits, RMSprop": Task(digits, partial(digits.batches, epochs=30), rmsprop),
    # One changed sign sends Rprop down another path, so its comparison takes more seeds.
    "Digits, Rprop": Task(digits, full_batches, rprop, STORAGES[:2], seeds=20),
    "Transformer, RMSprop": Task(
        transformer,
        partial(transformer.batches, steps=800),
        rmsprop,
        last_batch=transformer.batches(seed=99, steps=1, size=512)[0],
    ),
}


def run():
    """For each task and storage, each seed's losses along the way and its final loss."""
    results = {task: {} for task in TASKS}
    for task, (model, batches, make, storages, seeds, last_batch) in TASKS.items():
        for storage in storages:
            train = jax.jit(partial(loop.train, make(len(batches(0)), storage), model.loss))
            runs = [train(model.init(seed), batches(seed)) for seed in range(seeds)]
            final = np.array([model.loss(params, last_batch) for params, *_ in runs])
            results[task][storage] = np.array([losses for _, losses, _ in runs]), final
            print(f"{task}, {storage}: {final.mean():.4g}", flush=True)
    return results


def show(results):
    figure, axes = report.panels(3, width=3.6)
    rows = []
    for ax, (task, runs) in zip(axes, results.items(), strict=True):
        cells = [f"{x.mean():.4g} ({x.min():.4g} to {x.max():.4g})" for _, x in runs.values()]
        rows.append([task, *cells, ""][:4])
        for (storage, (losses, _)), style in zip(runs.items(), ["-", "--", ":"], strict=False):
            smooth = losses.reshape(len(losses), 20, -1).mean(-1)
            steps = (np.arange(20) + 0.5) * losses.shape[1] / 20
            ax.plot(steps, smooth.mean(0), style, lw=2, label=storage)
            ax.fill_between(steps, smooth.min(0), smooth.max(0), alpha=0.15)
        ax.set(title=task, xlabel="Step", yscale="log" if "Digits" in task else "linear")
    axes[0].set_ylabel("Training loss: mean and range")
    axes[0].legend()
    report.print_table(["Final loss: mean (range)", *STORAGES], rows)
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
