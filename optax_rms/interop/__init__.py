"""Moves a run between frameworks, layouts and format versions. It imports no other framework."""

from optax_rms.interop._config import config_of, from_config
from optax_rms.interop._convert import convert_state
from optax_rms.interop._formats import saved_layout
from optax_rms.interop._keras import from_keras, to_keras
from optax_rms.interop._torch.read import from_torch
from optax_rms.interop._torch.write import to_torch

__all__ = [
    "config_of",
    "convert_state",
    "from_config",
    "from_keras",
    "from_torch",
    "saved_layout",
    "to_keras",
    "to_torch",
]
