"""Other optimizers' saved state, mapped onto ours. Neither PyTorch nor Keras is imported."""

from optax_rms.interop._convert import convert_state
from optax_rms.interop._keras import from_keras
from optax_rms.interop._torch import from_torch

__all__ = ["convert_state", "from_keras", "from_torch"]
