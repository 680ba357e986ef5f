"""Names for the kinds of value that pass between the modules."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import optax
from jax import Array

# JAX's pytrees are open to any registered class, so no closed type describes one.
Tree: TypeAlias = Any
Scalar: TypeAlias = float | Array
Schedule: TypeAlias = Callable[[Array], Scalar]
Rate: TypeAlias = Scalar | np.ndarray | Schedule
Transformation: TypeAlias = optax.GradientTransformationExtraArgs
