"""Why a fit ended, and what its check found."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from types import ModuleType

import jax
import numpy as np
from jax import Array

from optax_rms._base.types import Tree

# A saved result holds the index, so a new status goes last.
STATUSES = (
    "converged",
    "stalled",
    "out of steps",
    "unbounded",
    "non-finite start",
    "start outside bounds",
    "stalled at a kink",
    "stalled where flat",
)


class Mark:
    """What can be said of one parameter, as bits."""

    ON_BOUND = 1
    HELD = 2  # by an active bound, so that the model leaves it out
    FLAT = 4
    AT_KINK = 8
    RUNNING_OFF = 16  # if any is
    UNDETERMINED = 32


def first_code(xp: ModuleType, conditions: dict[str, Array]) -> Array:
    """The code of the first status whose condition holds."""
    codes = xp.asarray([STATUSES.index(status) for status in conditions], np.int32)
    return codes[xp.stack(list(conditions.values())).argmax()]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Status:
    """It prints as words, and compares equal to them, also under `vmap`.

    "stalled at a kink" and "stalled where flat" also equal "stalled".

    Attributes:
      marks: A tree like the fitted parameters, with the sum of the `Mark`s of each.
      inverse_root: R, where RᵀR is the inverse of the Hessian over the curved directions. It is
        NaN unless the check confirmed that Hessian, and None if it did not take all of it.
    """

    code: Array
    marks: Tree = None
    inverse_root: Array | None = None

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if isinstance(other, Status):
            return self.code == other.code
        if other not in STATUSES:
            raise ValueError(f"A status is one of {STATUSES}, and never {other!r}.")
        codes = [code for code, status in enumerate(STATUSES) if status.startswith(str(other))]
        return reduce(or_, (self.code == code for code in codes))

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~(self == other)

    @property
    def has_whole_hessian(self) -> bool:
        return self.inverse_root is not None

    @property
    def is_known(self) -> bool:
        """Whether it holds values, and not tracers or shapes."""
        is_array = isinstance(self.code, Array | np.ndarray | np.generic)
        return is_array and not isinstance(self.code, jax.core.Tracer)

    def __repr__(self) -> str:
        return (
            str(np.array(STATUSES)[np.asarray(self.code)])
            if self.is_known
            else f"Status({self.code})"
        )
