"""Rprop and RMSprop as optax gradient transformations."""

from optax_rms import _old_paths as _old_paths
from optax_rms import interop, presets
from optax_rms._minimize.api import minimize
from optax_rms._optimizers.clipping import clip_by_global_norm
from optax_rms._optimizers.compensation.api import compensate_rounding
from optax_rms._optimizers.kronecker_rmsprop.api import kronecker_rmsprop, scale_by_kronecker_rms
from optax_rms._optimizers.kronecker_rprop.api import kronecker_rprop
from optax_rms._optimizers.matrix_rprop.api import matrix_rprop
from optax_rms._optimizers.rmsprop.api import rmsprop, scale_by_rms, scale_by_stddev
from optax_rms._optimizers.rprop.api import rprop, scale_by_rprop
from optax_rms._optimizers.smorms3.api import smorms3
from optax_rms._state.api import read_state, step_sizes, write_state
from optax_rms._state.reset import reset_state

__all__ = [
    "clip_by_global_norm",
    "compensate_rounding",
    "interop",
    "kronecker_rmsprop",
    "kronecker_rprop",
    "matrix_rprop",
    "minimize",
    "presets",
    "read_state",
    "reset_state",
    "rmsprop",
    "rprop",
    "scale_by_kronecker_rms",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_stddev",
    "smorms3",
    "step_sizes",
    "write_state",
]
