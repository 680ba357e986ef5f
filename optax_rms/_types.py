"""Names for the kinds of value that pass between the modules."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optax
from jax import Array

# JAX's pytrees are open to any registered class, so no closed type describes one.
Tree: TypeAlias = Any
Scalar: TypeAlias = float | Array
Schedule: TypeAlias = Callable[[Array], Scalar]
Rate: TypeAlias = Scalar | np.ndarray | Schedule
Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Trend(NamedTuple):
    """What the sign of a gradient just did, as Rprop remembers it. All zeros is "nothing yet".

    Attributes:
      sign: The stored sign: −1, 0 or 1.
      change: 1 if the step size is to grow, −1 if it is to shrink, and 0 if it is to stay.
      marked: One more fact, which each family of Rprop's recurrences defines.
    """

    sign: Array
    change: Array
    marked: Array
