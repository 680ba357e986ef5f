"""What every codec promises, and how a state holds its codes."""

from typing import NamedTuple, NewType, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_rms._base.types import Tree

V = TypeVar("V")
Codes = NewType("Codes", Array)
# An int32, read as an unsigned fraction of 2³², which is added to a code before it is truncated.
Dither = NewType("Dither", Array)


class Layout(NamedTuple):
    """How a state holds a buffer.

    Flax and Orbax restore by name and cast silently, and Equinox restores by position and dtype.
    So no two layouts, of any format version, share a wrapper's first field or all their dtypes.

    Attributes:
      wrapper: A NamedTuple of the tree of codes and any dither, or None for the bare tree.
      codes: The dtype of the codes, or None for the parameter's working dtype.
      dither: The dtype of the dither, or None if rounding is to the nearest code.
    """

    wrapper: type[tuple] | None = None
    codes: str | None = None
    dither: str | None = None


class Codec(Protocol[V]):
    """Turns values into codes and back, element by element. The code 0 is the empty value."""

    layout: Layout

    def encode(self, value: V, dither: Dither, /) -> Codes: ...

    def decode(self, codes: Codes, /) -> V: ...


def as_dither(phase: Array | None) -> Dither:
    """A stored dither as the codecs take it. Without one it is a half, to round to the nearest."""
    return Dither(jnp.int32(-(2**31)) if phase is None else phase.view(jnp.int32))


def next_phase(phase: Array) -> Array:
    """Moves a dither on by the golden ratio, which covers [0, 1) more evenly than chance does."""
    return phase + np.uint32(0x9E3779B9).view(phase.dtype)


def wrap(layout: Layout, codes: Tree, phase: Array | None) -> Tree:
    """Puts a tree of codes and its dither into the NamedTuple that a state keeps them in."""
    if layout.wrapper is None:
        return codes
    return layout.wrapper(*([codes] if phase is None else [codes, phase]))


def unwrap(layout: Layout, wrapped: Tree) -> tuple[Tree, Array | None]:
    """Takes the tree of codes, and its dither if it has one, out of a state's buffer."""
    if layout.wrapper is None:
        return wrapped, None
    return wrapped[0], wrapped[1] if layout.dither else None


def to_bits(value: Array) -> Array:
    """A float's bits as an integer, which for positive floats is nearly a logarithm."""
    return lax.bitcast_convert_type(value, f"int{8 * value.dtype.itemsize}")


def from_bits(bits: Array) -> Array:
    """The inverse of `to_bits`."""
    return lax.bitcast_convert_type(bits, f"float{8 * bits.dtype.itemsize}")


def round_off(bits: Array, places: int, dither: Dither) -> Array:
    """Drops the lowest `places` bits of an int32, and rounds up as often as they are large."""
    return (bits + lax.shift_right_logical(dither, jnp.int32(32 - places))) >> places
