"""How Rprop keeps a step size and two flags in one word.

These are formats in the sense of `_storage`, and their cells hold `Step`s.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_rms._storage import from_bits, to_bits


class Step(NamedTuple):
    """What Rprop remembers about each weight.

    Attributes:
      size: The step size.
      negative: The stored sign, if there is one. If not, it is a mark that the rule is free to use.
      unsigned: There is no stored sign.
    """

    size: Array
    negative: Array
    unsigned: Array


class Steps(NamedTuple):
    """The signed step size, whose lowest bit is `unsigned`. A state holds the bare tree."""

    values: Any

    def load(self) -> Step:
        bits = to_bits(self.values)
        size = from_bits(bits & (jnp.iinfo(bits.dtype).max - 1))
        return Step(size, bits < 0, (bits & 1).astype(bool))

    def store(self, step: Step, low: Array, high: Array) -> "Steps":
        # Freeing the lowest bit rounds the size down, so the lower bound is rounded up.
        bits = lax.clamp(to_bits(low) + 1, to_bits(step.size), to_bits(high)) & ~1
        word = from_bits(bits | step.unsigned.astype(bits.dtype))
        return Steps(jnp.where(step.negative, -word, word))  # two inputs: see _buffers


class Steps16(NamedTuple):
    """Two flags under 14 bits that count down from the upper bound, logarithmically."""

    steps16: Any
    bounds: Array

    def load(self) -> Step:
        low, high, places = _grid(self.bounds)
        word = self.steps16.astype(jnp.int32)
        size = from_bits(jnp.maximum(high - ((word >> 2) << places), low))
        return Step(size, (word & 2) == 2, (word & 1) == 1)

    def store(self, step: Step, low: Array, high: Array) -> "Steps16":
        bounds = jnp.stack([low, high])
        low, high, places = _grid(bounds)
        depth = high - jnp.clip(to_bits(step.size), low, high)
        code = (depth + ((1 << places) >> 1)) >> places
        word = (code << 2 | step.negative.astype(jnp.int32) << 1).astype(jnp.uint16)
        return Steps16(word | step.unsigned.astype(jnp.uint16), bounds)  # two inputs: see _buffers


def _grid(bounds: Array) -> tuple[Array, Array, Array]:
    """The bounds' bits, and how many low bits must go for the span between them to fit in 14."""
    low, high = to_bits(bounds[0]), to_bits(bounds[1])
    return low, high, 32 - lax.clz((high - low) // (2**14 - 1))
