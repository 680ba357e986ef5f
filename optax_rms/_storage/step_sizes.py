"""Codecs for what Rprop remembers: a trend in one int8, or a trend and a step size in 16 bits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._storage.codec import Codes, Dither, Layout, from_bits, round_off, to_bits


class Trend(NamedTuple):
    """What the sign of a gradient just did, as Rprop remembers it. All zeros is "nothing yet".

    Attributes:
      sign: The stored sign: −1, 0 or 1.
      change: 1 if the step size is to grow, −1 if it is to shrink, and 0 if it is to stay.
      flag: One spare bit. Each of Rprop's three states reads it under a name of its own, below.
    """

    sign: Array
    change: Array
    flag: Array

    @property
    def was_nan(self) -> Array:
        """In a `ForwardState`, whether the gradient was NaN."""
        return self.flag

    @property
    def flipped(self) -> Array:
        """In an `UndoingState`, whether the sign flipped, so that the step size has to shrink."""
        return self.flag

    @property
    def has_origin(self) -> Array:
        """In a `ReturningState`, whether there is a good point to go back to."""
        return self.flag


class Packed16(NamedTuple):
    """Each weight's stored sign and step size, in one int16."""

    packed16: Tree


class Trends:
    """16·sign + 4·change + flag, with the change taken modulo 4."""

    layout = Layout(codes="int8")

    def encode(self, value: Trend, dither: Dither) -> Codes:
        return Codes(((value.sign * 4 + (value.change & 3)) * 4 + value.flag).astype(jnp.int8))

    def decode(self, codes: Codes) -> Trend:
        word = codes.astype(jnp.int32)
        return Trend(word >> 4, (word << 28) >> 30, (word & 1).astype(bool))


class StepSizeGrid:
    """The step sizes that 16 bits hold: floats with 8 bits of mantissa, over 63 octaves."""

    places = 15  # of a float32's mantissa, that are dropped
    spacing = 2.0**-8
    least, most = 2.0**-42, 2.0**21 * (1 - spacing / 2)

    def inward(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Limits moved inward onto the grid, so that rounding never takes a size past one."""
        dropped = 2**self.places - 1
        low, high = jnp.clip(low, self.least, self.most), jnp.minimum(high, self.most)
        return from_bits((to_bits(low) + dropped) & ~dropped), from_bits(to_bits(high) & ~dropped)


_SIZE_MASK, _FLAGGED = 2**14 - 1, -2
_SCALE = StepSizeGrid.least * 2.0**126  # takes the least normal float32 to the least size


class PackedStepSizes:
    """Two bits for the sign over 14 for a size on the `StepSizeGrid`.

    The fourth value of the two bits is the flag, so only a trend with no sign keeps its flag. The
    change is not kept: it has been applied to the size.
    """

    layout = Layout(Packed16, "int16")

    def encode(self, value: tuple[Trend, Array], dither: Dither) -> Codes:
        trend, size = value
        code = round_off(to_bits(size * (1 / _SCALE)), StepSizeGrid.places, dither)
        top = jnp.where(trend.flag, _FLAGGED, trend.sign)
        return Codes((top << 14 | jnp.minimum(code, _SIZE_MASK)).astype(jnp.int16))

    def decode(self, codes: Codes) -> tuple[Trend, Array]:
        word = codes.astype(jnp.int32)
        top, size = word >> 14, from_bits((word & _SIZE_MASK) << StepSizeGrid.places) * _SCALE
        flag = top == _FLAGGED
        return Trend(jnp.where(flag, 0, top), jnp.zeros_like(top), flag), size
