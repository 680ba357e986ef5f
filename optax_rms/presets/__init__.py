"""Other frameworks' optimizers, with their own argument names and defaults.

Each preset takes the same steps as its original, except where that gives NaN or stalls. Arguments
that only choose how the original runs, such as `foreach` or `name`, are accepted so that a
configuration can be pasted. Any other that a preset lacks is an error.
"""

from optax_rms.presets._keras import keras_rmsprop, legacy_keras_rmsprop
from optax_rms.presets._sb3 import sb3_rmsprop
from optax_rms.presets._tensorflow import tf1_rmsprop
from optax_rms.presets._timm import timm_rmsprop
from optax_rms.presets._torch import torch_rmsprop, torch_rprop

__all__ = [
    "keras_rmsprop",
    "legacy_keras_rmsprop",
    "sb3_rmsprop",
    "tf1_rmsprop",
    "timm_rmsprop",
    "torch_rmsprop",
    "torch_rprop",
]
