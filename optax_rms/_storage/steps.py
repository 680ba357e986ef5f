"""Codecs for what Rprop remembers: a trend in one int8, or a trend and a step size in 16 bits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._storage.codec import Codes, Dither, Layout, from_bits, round_off, to_bits
from optax_rms._types import Tree, Trend


class Packed16(NamedTuple):
    """Each weight's stored sign and step size, in one int16."""

    packed16: Tree


class Trends:
    """16·sign + 4·change + marked, with the change taken modulo 4."""

    layout = Layout(codes="int8")

    def encode(self, value: Trend, dither: Dither) -> Codes:
        return Codes(((value.sign * 4 + (value.change & 3)) * 4 + value.marked).astype(jnp.int8))

    def decode(self, codes: Codes) -> Trend:
        word = codes.astype(jnp.int32)
        return Trend(word >> 4, (word << 28) >> 30, (word & 1).astype(bool))


class StepGrid:
    """The step sizes that 16 bits hold: floats with 8 bits of mantissa, over 63 octaves."""

    places = 15  # of a float32's mantissa, that are dropped
    spacing = 2.0**-8
    least, most = 2.0**-42, 2.0**21 * (1 - spacing / 2)

    def inward(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Limits moved inward onto the grid, so that rounding never takes a size past one."""
        dropped = 2**self.places - 1
        low, high = jnp.clip(low, self.least, self.most), jnp.minimum(high, self.most)
        return from_bits((to_bits(low) + dropped) & ~dropped), from_bits(to_bits(high) & ~dropped)


_SIZE_MASK, _MARK = 2**14 - 1, -2
_SCALE = StepGrid.least * 2.0**126  # takes the least normal float32 to the least size


class PackedSteps:
    """Two bits for the sign over 14 for a size on the `StepGrid`.

    The fourth value of the two bits is a mark, so only a trend with no sign keeps its mark. The
    change is not kept: it has been applied to the size.
    """

    layout = Layout(Packed16, "int16")

    def encode(self, value: tuple[Trend, Array], dither: Dither) -> Codes:
        trend, size = value
        code = round_off(to_bits(size * (1 / _SCALE)), StepGrid.places, dither)
        top = jnp.where(trend.marked, _MARK, trend.sign)
        return Codes((top << 14 | jnp.minimum(code, _SIZE_MASK)).astype(jnp.int16))

    def decode(self, codes: Codes) -> tuple[Trend, Array]:
        word = codes.astype(jnp.int32)
        top, size = word >> 14, from_bits((word & _SIZE_MASK) << StepGrid.places) * _SCALE
        marked = top == _MARK
        return Trend(jnp.where(marked, 0, top), jnp.zeros_like(top), marked), size
