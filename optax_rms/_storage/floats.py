"""Codecs for a buffer of floats: whole, in 16 bits, or in 8."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Tree
from optax_rms._storage.codec import Codes, Dither, Layout, from_bits, round_off, to_bits


class Signed16(NamedTuple):
    """The top half of each float32: sign, exponent and 7 bits of mantissa."""

    signed16: Tree
    dither: Array


class Unsigned16(NamedTuple):
    """Each float32 without its sign: exponent and 8 bits of mantissa."""

    unsigned16: Tree
    dither: Array


class Grid8(NamedTuple):
    """Each positive float32 as one of 255 places on a fixed logarithmic grid."""

    grid8: Tree
    dither: Array


class Whole:
    """The values themselves, in a bare tree as in optax."""

    layout = Layout()

    def encode(self, value: Array, dither: Dither) -> Codes:
        return Codes(value)

    def decode(self, codes: Codes) -> Array:
        return codes


class Truncated:
    """The 16 bits of a float32 that lie above its lowest `places`."""

    def __init__(self, holder: type[tuple], places: int) -> None:
        self.layout, self._places = Layout(holder, "uint16", "uint32"), places

    def encode(self, value: Array, dither: Dither) -> Codes:
        return Codes(round_off(to_bits(value), self._places, dither).astype(jnp.uint16))

    def decode(self, codes: Codes) -> Array:
        return from_bits(codes.astype(jnp.int32) << self._places)


_OCTAVE = 2**23  # what doubling a float32 adds to its bits
_SCALE = 2.0**70  # takes the least normal float32, whose code is 3, to 2⁻⁵⁶
_LEAST_CODE, _LAST_FINE_CODE = 3, 234
_COARSENESS = 6  # how many fine codes a coarse one spans
_COARSE_OFFSET = _LAST_FINE_CODE - _LAST_FINE_CODE // _COARSENESS


class Logarithmic:
    """Three codes to an octave from 2⁻⁵⁶ to 2²¹, then one for every two octaves up to 2⁶³.

    A positive value under the grid is raised to it, which makes steps smaller and never larger.
    """

    layout = Layout(Grid8, "uint8", "int32")

    def encode(self, value: Array, dither: Dither) -> Codes:
        coarse = to_bits(value * (1 / _SCALE)) >> 4  # pairs of octaves, with 20 binary places
        position = jnp.minimum(coarse * _COARSENESS, coarse + (_COARSE_OFFSET << 20))
        least = jnp.where(value > 0, jnp.int32(_LEAST_CODE), 0)
        return Codes(jnp.clip(round_off(position, 20, dither), least, 255).astype(jnp.uint8))

    def decode(self, codes: Codes) -> Array:
        code = codes.astype(jnp.int32)
        thirds = jnp.maximum(code, (code - _COARSE_OFFSET) * _COARSENESS)
        return from_bits(thirds * (_OCTAVE // 3 + 1)) * _SCALE
