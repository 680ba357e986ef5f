"""Rprop and RMSprop as optax gradient transformations."""

from optax_rms import interop, presets
from optax_rms._compensation import compensate_rounding
from optax_rms._rmsprop import rmsprop, scale_by_rms, scale_by_stddev
from optax_rms._rprop import rprop, scale_by_rprop, step_sizes
from optax_rms._smorms3 import smorms3

__all__ = [
    "compensate_rounding",
    "interop",
    "presets",
    "rmsprop",
    "rprop",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_stddev",
    "smorms3",
    "step_sizes",
]
