"""Times each recipe through each interface, beside optax and PyTorch.

The contestants take turns, so that each sees the same machine. Read the ratios, not the times.
"""

import argparse
import os
import platform
import tempfile
import time
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device

import jax
import numpy as np
import optax

from benchmarks.helpers import jax_steps
from benchmarks.helpers.recipes import RECIPES, perceptron, transformer

GPT, MLP = transformer(384, 6, 16384, 256), perceptron(8, 64, 64, 4)
BARE = ["Rprop", "RMSprop"]
COMMON = [*BARE, "Centered, momentum", "Clipping, RMSprop", "Coupled decay, momentum"]
STORED = [*BARE, "Rprop, 16 bits", "iRprop+", "RMSprop, 16 bits", "RMSprop, 8 bits", COMMON[2]]
# For each section, the interface, the shapes of the parameters, and the recipes.
SECTIONS = {
    "17M": (jax_steps.jitted, GPT, list(RECIPES)),
    "170M": (jax_steps.jitted, transformer(1024, 12, 16384, 1024), [*BARE, COMMON[3]]),
    "four-leaves": (jax_steps.jitted, [(2048, 4096)] * 4, COMMON),
    "not-donated": (partial(jax_steps.jitted, donate=False), GPT, COMMON),
    "scan": (jax_steps.scanned, MLP, COMMON),
    "vmap": (partial(jax_steps.scanned, seeds=32), MLP, COMMON),
    "dqn": (jax_steps.training, perceptron(3136, 512, 512, 18), ["Centered", *COMMON]),
    "eager-1": (jax_steps.eager, [(64,)], COMMON),
    "eager-20": (jax_steps.eager, perceptron(*[16] * 11), COMMON),
    "600-leaves": (jax_steps.jitted, transformer(32, 50), STORED),
}
ON_CPU = jax.default_backend() == "cpu"
LEAST_SECONDS = 2 if ON_CPU else 0.5  # for a race, so that short, noisy steps get more rounds
# On a GPU a wait costs as much as a step, and training does not wait after each.
BURST = 1 if ON_CPU else 10
COLUMNS = ["ms", "× optax", "State B", "Temporary B", "Compile s", "÷ optax's", "Of bandwidth"]


def race(steps, rounds):
    """Each step's seconds in each round. It waits for the device after each burst of steps."""
    burst = 1 if steps[0].is_loop else BURST
    seconds, end = [[] for _ in steps], time.perf_counter() + LEAST_SECONDS
    while len(seconds[0]) < rounds or time.perf_counter() < end:
        for step, times in zip(steps, seconds, strict=True):
            step.run(range(1))  # lets the last contestant's threads go quiet
            start = time.perf_counter()
            step.run(range(1, 1 + burst))
            step.run(range(1 + burst, 1 + 2 * burst))
            times.append((time.perf_counter() - start) / (2 * burst))
    return np.array(seconds)


def print_table(header, rows):
    print("", "| " + " | ".join(header) + " |", "|---" + "|--:" * (len(header) - 1) + "|", sep="\n")
    for name, *figures in rows:
        cells = ["" if np.isnan(figure) else f"{figure:.3f}" for figure in figures]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure(section, options, bandwidth):
    interface, shapes, names = SECTIONS[section]
    size, against_torch = sum(int(np.prod(shape)) for shape in shapes), []

    def row(name):
        recipe = RECIPES[name]
        steps = [interface(tx, shapes, recipe.dtype) for tx in (recipe.ours, recipe.optax)]
        if options.torch and recipe.torch and section == "17M":
            from benchmarks.helpers.torch_steps import torch_step

            steps += [
                torch_step(recipe.torch, shapes, is_compiled) for is_compiled in (False, True)
            ]
        seconds = race(steps, options.rounds)
        ours, ms, ratios = steps[0], 1e3 * np.median(seconds, 1), np.median(seconds / seconds[0], 1)
        if steps[2:]:
            against_torch.append([name, ms[0], *ms[2:], *ratios[2:], steps[3].compile_seconds])
        # One pass would read each gradient, and read and write each weight and its state.
        least_bytes = 3 * size * jax.numpy.dtype(recipe.dtype).itemsize + 2 * ours.state_bytes
        share = least_bytes / (ms[0] / 1e3) / bandwidth if interface is jax_steps.jitted else np.nan
        memory = ours.state_bytes / size, ours.temporary_bytes / size
        compiling = ours.compile_seconds, ours.compile_seconds / steps[1].compile_seconds
        return name, ms[0], ratios[1], *memory, *compiling, share

    print(f"\n## {section}: {size:,} parameters in {len(shapes)} leaves")
    print_table(["Recipe", *COLUMNS], (row(name) for name in names if options.only in name))
    if against_torch:
        header = ["Ours, ms", "Eager, ms", "Compiled, ms", "× eager", "× compiled", "Its compile s"]
        print_table(["Against PyTorch", *header], against_torch)


def main():
    # On a GPU the 600 leaves, which time the compiler, would take most of the run.
    sections = [name for name in SECTIONS if name != "600-leaves" or ON_CPU]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=sections)
    parser.add_argument("--only", default="", help="only the recipes with this in their names")
    parser.add_argument("--rounds", type=int, default=20 if ON_CPU else 7)
    minutes = np.inf if ON_CPU else 6.5
    parser.add_argument("--minutes", type=float, default=minutes, help="no section starts later")
    parser.add_argument("--torch", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    bandwidth, start = jax_steps.copy_bandwidth(BURST), time.perf_counter()
    print(f"JAX {jax.__version__}, optax {optax.__version__}, Python {platform.python_version()}")
    print(f"{jax.devices()[0].device_kind}, which copies {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as cache:  # so that PyTorch really compiles
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for section in options.sections:
            if time.perf_counter() - start > 60 * options.minutes:
                print(f"\nOut of time, so {section} is skipped. Run it with --sections.")
                continue
            measure(section, options, bandwidth)
    print(f"\nIt took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
