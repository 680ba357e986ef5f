"""What `minimize` returns."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_rms._base.types import Tree

_STATUSES = (
    "converged",
    "stalled",
    "out of steps",
    "unbounded",
    "non-finite start",
    "start outside bounds",
    "stalled at a kink",
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Status:
    """Why a fit ended. It prints as words, and compares equal to them, also under `vmap`.

    "stalled at a kink" also equals "stalled".
    """

    code: Array

    @classmethod
    def first_of(cls, conditions: dict[str, Array]) -> "Status":
        """The first status whose condition holds."""
        codes = [jnp.int32(_STATUSES.index(status)) for status in conditions]
        return cls(jnp.select(list(conditions.values()), codes))

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if isinstance(other, Status):
            return self.code == other.code
        if other not in _STATUSES:
            raise ValueError(f"A status is one of {_STATUSES}, and never {other!r}.")
        codes = [code for code, status in enumerate(_STATUSES) if status.startswith(str(other))]
        return reduce(or_, (self.code == code for code in codes))

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return jnp.logical_not(self == other)

    def __repr__(self) -> str:
        is_known = isinstance(self.code, Array | np.ndarray | np.generic)
        if isinstance(self.code, jax.core.Tracer) or not is_known:
            return f"Status({self.code})"
        return str(np.array(_STATUSES)[np.asarray(self.code)])


class Result(NamedTuple):
    """The docstring of `minimize` describes the fields."""

    params: Tree
    value: Array
    steps: Array
    converged: Array
    status: Status
    state: Tree
    aux: Tree
