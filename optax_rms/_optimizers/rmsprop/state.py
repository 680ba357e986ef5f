"""The stages of RMSprop's state that optax does not export, or does not have."""

from typing import NamedTuple

import jax
import optax

from optax_rms._base.types import Tree

# optax does not export this class, but its checkpoints and ours name it.
ScaleByRmsWithCountState = type(jax.eval_shape(optax.scale_by_rms(bias_correction=True).init, ()))


class ScaleByVarianceState(NamedTuple):
    """Centered RMSprop's running mean and variance. optax keeps the mean square instead."""

    mu: Tree
    variance: Tree


class VelocityState(NamedTuple):
    """Momentum that has not been multiplied by the learning rate, as optax's `trace` has."""

    velocity: Tree
