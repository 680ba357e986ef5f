"""What `from_torch` costs: its time for many groups, and its peak memory for a large state."""

import time

import jax
import numpy as np

from benchmarks.helpers.memory import peak_bytes
from optax_rms.interop import from_torch

SETTINGS = {"alpha": 0.99, "eps": 1e-8, "momentum": 0.9, "centered": False, "foreach": None}


def state_dict(groups, shape):
    """One tensor in each group, each with a rate of its own."""
    buffers = ("square_avg", "momentum_buffer")
    return {
        "state": {
            i: {"step": 1} | {b: np.ones(shape, "f") for b in buffers} for i in range(groups)
        },
        "param_groups": [
            SETTINGS | {"lr": 1 / (i + 1), "params": [i], "param_names": [f"w{i}"]}
            for i in range(groups)
        ],
    }


def transposed(weights):
    return {name: weight.T for name, weight in weights.items()}


if __name__ == "__main__":
    from_torch(state_dict(2, (4, 4)), transposed)  # compiles
    saved = state_dict(12, (2048, 2048))
    before, (_, state) = peak_bytes(), from_torch(saved, transposed)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    print(f"50M parameters: the peak grows by {(peak_bytes() - before) / size:.2f} times the state")
    for groups in (200, 400, 800, 4000):
        saved, start = state_dict(groups, (4, 4)), time.perf_counter()
        from_torch(saved, transposed)
        print(f"{groups} groups: {time.perf_counter() - start:.2f} s")
