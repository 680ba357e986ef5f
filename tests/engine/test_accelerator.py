"""An accelerator steps as a CPU does, though it divides roughly and keeps subnormal numbers."""

import jax
import numpy as np
import optax
import pytest
from support import (
    ALL,
    STORAGES,
    each,
    noise,
    on_the_cpu,
    options_of,
    steps,
)

from optax_rms import clip_by_global_norm, rmsprop, smorms3

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="there is no accelerator")

UNGUARDED = {
    **{
        f"{storage}-{'inside' if inside else 'outside'}": rmsprop(
            0.01, eps=0.0, eps_in_sqrt=inside, centered=not inside, storage=storage
        )
        for storage in STORAGES
        for inside in (True, False)
    },
    "smorms3": smorms3(0.01, eps=0.0),
    "clipped": optax.chain(clip_by_global_norm(1e-17), rmsprop(0.01, eps=0.0)),
}


def here_and_on_the_cpu(tx, least, most):
    """The steps for gradients whose scales run from 10**least to 10**most."""
    grads = np.float32((noise(60, 1024) + 0.5) * np.logspace(least, most, 1024))
    with on_the_cpu():
        expected = steps(tx, grads)
    return steps(tx, grads), expected


@each(ALL)
def test_ordinary_gradients_give_the_same_steps(make):
    actual, expected = here_and_on_the_cpu(make(0.01), -6, 3)
    differs = np.abs(actual - expected) > 1e-3 * np.abs(expected).max(0)
    # In compact storage, a last bit can tip a value over to the next code.
    assert differs.mean() <= (0.002 if "storage" in options_of(make) else 0)


@each(UNGUARDED)
@pytest.mark.parametrize("scales", [(-45, -15), (15, 37)], ids=["subnormal", "huge"])
def test_extreme_gradients_give_no_larger_steps_with_no_eps(make, scales):
    actual, expected = here_and_on_the_cpu(make, *scales)
    assert np.abs(actual).max() <= 1.5 * np.abs(expected).max()
