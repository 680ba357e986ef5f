"""How a buffer of floats is kept: in full, in 16 bits or in 8.

A format is a NamedTuple whose first field is a tree shaped like the parameters; any other field is
global. The same class with one array in the first field is a *cell*, and that is all a rule sees:
it calls `load` and `store`. No two formats share the name of their first field, so Flax and Orbax
refuse to restore one into another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Takes an upper bound on a cell's old values to one on its new values.
NextPeak = Callable[[Array], Array]


def _round_off(bits: Array, places: int, dither: Array, dtype: Any) -> Array:
    """Drops the lowest `places` bits, and rounds up if they exceed the dither."""
    rounds_up = (bits & (2**places - 1)) > (dither >> (32 - places)).astype(bits.dtype)
    return (bits >> places).astype(dtype) + rounds_up.astype(dtype)  # two inputs: see _buffers


def to_bits(value: Array) -> Array:
    """A float's bits as an integer, which for positive floats is nearly a logarithm."""
    return lax.bitcast_convert_type(value, f"int{8 * value.dtype.itemsize}")


def from_bits(bits: Array) -> Array:
    """The inverse of `to_bits`."""
    return lax.bitcast_convert_type(bits, f"float{8 * bits.dtype.itemsize}")


class Full(NamedTuple):
    """The values themselves. A state holds the bare tree, as in optax."""

    values: Any

    def load(self) -> Array:
        return self.values

    def store(self, value: Array, next_peak: NextPeak | None = None) -> "Full":
        return Full(value)


class Signed16(NamedTuple):
    """The top half of a float32: sign, exponent and 7 bits of mantissa."""

    signed16: Any
    dither: Array

    def load(self) -> Array:
        return from_bits(self.signed16.astype(jnp.int32) << 16)

    def store(self, value: Array, next_peak: NextPeak | None = None) -> "Signed16":
        value = jnp.where(jnp.isnan(value), jnp.nan, value)  # some NaNs would round up to −0
        return self._replace(signed16=_round_off(to_bits(value), 16, self.dither, jnp.uint16))


class Unsigned16(NamedTuple):
    """A float32 that is never negative: exponent and 8 bits of mantissa."""

    unsigned16: Any
    dither: Array

    def load(self) -> Array:
        return from_bits(self.unsigned16.astype(jnp.int32) << 15)

    def store(self, value: Array, next_peak: NextPeak | None = None) -> "Unsigned16":
        return self._replace(unsigned16=_round_off(to_bits(value), 15, self.dither, jnp.uint16))


_OCTAVE = 2**23  # what doubling a float32 adds to its bits
_CODES_PER_OCTAVE = 6
_FINE_OCTAVES = 38
_TAIL_OFFSET = (_CODES_PER_OCTAVE - 1) * _FINE_OCTAVES


class Log8(NamedTuple):
    """How far a positive float32 lies below its leaf's peak, on a logarithmic scale.

    There are 6 codes to an octave for 38 octaves, then one to an octave for 27 more, so that an
    outlier costs the rest of its leaf precision before it costs range. Anything smaller is raised
    to the last code, which makes steps smaller and never larger.

    `peak` has one entry for each leaf, in flattening order. It is global because Flax and
    `tree_map_params` expect whatever sits in the parameters' tree to have their shapes.
    """

    log8: Any
    dither: Array
    peak: Array

    def load(self) -> Array:
        code = self.log8.astype(jnp.int32)
        depth = jnp.maximum(code * (_OCTAVE // _CODES_PER_OCTAVE), (code - _TAIL_OFFSET) * _OCTAVE)
        return from_bits(jnp.maximum(_octave_above(self.peak) - depth, 0))

    def store(self, value: Array, next_peak: NextPeak) -> "Log8":
        peak = lax.stop_gradient(next_peak(self.peak))
        # Inside shard_map a reduction sees one shard, but the shards of a leaf share its peak.
        # JAX refuses one pmax over axes of which the leaf is split along some only.
        for axis in jax.sharding.get_abstract_mesh().manual_axes:
            peak = lax.pmax(peak, axis)
        peak = lax.optimization_barrier(peak)  # or every kernel that reads it recomputes it
        octaves = (_octave_above(peak) - to_bits(value)) >> 3  # fixed point, 20 places
        code = jnp.minimum(octaves * _CODES_PER_OCTAVE, octaves + (_TAIL_OFFSET << 20))
        code = _round_off(jnp.clip(code, 0, 255 << 20), 20, self.dither, jnp.uint8)
        return Log8(code, self.dither, peak)


def _octave_above(peak: Array) -> Array:
    """The bits of the next power of two, so that a new peak moves codes by whole octaves."""
    return (to_bits(peak) | (_OCTAVE - 1)) + 1


def round_trip(cell: Any, value: Array, next_peak: NextPeak) -> tuple[Any, Array]:
    """Stores `value`, and returns the new cell and the value as it will be read."""
    cell = cell.store(value, next_peak)
    return cell, value if isinstance(cell, Full) else _with_slope_of(value, cell.load())


@jax.custom_jvp
def _with_slope_of(exact: Array, rounded: Array) -> Array:
    """`rounded`, differentiated as if it were `exact`: integer codes have no slope."""
    return rounded


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[0]))
