"""What a rule is: an ordered list of recurrences, and an update that sees only the new values.

Each formula takes the gradient `g`, a NamedTuple `s` of one leaf's values and a NamedTuple `h` of
hyperparameters. A recurrence has the name of the field of `s` that it sets, and sees the new values
of those before it. The field `weight`, if `s` has one, is the parameter.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from jax import Array

from optax_rms._storage.codec import Codec


class Values(Protocol):
    """A NamedTuple of one leaf's values."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def _replace(self) -> Self: ...


S = TypeVar("S", bound=Values)
H = TypeVar("H")
V = TypeVar("V")
W = TypeVar("W")


class Buffer(NamedTuple, Generic[S, H]):
    """Recurrences that share a codec. Build it with `stored`, `packed` or `intermediate`."""

    name: str  # of the state's field
    recurrences: tuple[Callable[[Array, S, H], object], ...]
    fields: tuple[str, ...]  # of `s`
    codec: Codec[Any] | None  # `stored` ties its type to the recurrence's


def stored(
    name: str, recurrence: Callable[[Array, S, H], V], codec: Codec[V], field: str | None = None
) -> Buffer[S, H]:
    """A value that the state keeps under `name`. `field` stands in for the recurrence's name."""
    return Buffer(name, (recurrence,), (field or recurrence.__name__,), codec)


def packed(
    name: str,
    first: Buffer[S, H],
    second: Buffer[S, H],
    codec: Codec[tuple[V, W]],
) -> Buffer[S, H]:
    """The values of two buffers, kept together by one codec in place of their own."""
    recurrences = first.recurrences + second.recurrences
    return Buffer(name, recurrences, first.fields + second.fields, codec)


def intermediate(recurrence: Callable[[Array, S, H], Array]) -> Buffer[S, H]:
    """A value that later formulas read, and that the state does not keep."""
    return Buffer("", (recurrence,), (recurrence.__name__,), None)


class Rule(NamedTuple, Generic[S, H]):
    """A whole rule.

    Attributes:
      values: The class of `s`.
      buffers: The recurrences, in order.
      update: The step, from the new values.
      gradient: What the other formulas get as `g`, if not the gradient as it came.
      is_guarded: Whether a gradient that is not finite leaves the state alone and gives NaN.
    """

    values: type[S]
    buffers: tuple[Buffer[S, H], ...]
    update: Callable[[Array, S, H], Array]
    gradient: Callable[[Array, S, H], Array] | None = None
    is_guarded: bool = True
