"""Records a run of a real optimizer, and prints it as a row for tests/data/trajectories.json."""

import argparse
import json
import os
from importlib.metadata import version

from frameworks import FRAMEWORKS, run, sample


def record(framework, settings, seed, atol):
    dtype = "float32" if framework.startswith("mxnet") else "float64"
    rates, start, grads = sample(seed, dtype)
    return {
        "framework": framework,
        "version": version(FRAMEWORKS[framework][0]),
        "kwargs": settings,
        "dtype": dtype,
        "seed": seed,
        "lrs": rates,
        "params0": start.tolist(),
        "grads": grads.tolist(),
        "params_after_each_step": run(framework, settings, rates, start, grads).tolist(),
        "atol": atol,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("settings", type=json.loads, help="its keyword arguments, as JSON")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--atol", type=float, default=1e-12, help="more if it rounds to float32")
    os.environ.update(JAX_ENABLE_X64="1", KERAS_BACKEND="jax")
    print(json.dumps(record(**vars(parser.parse_args()))))
