"""The table of storages: which codec keeps which kind of buffer."""

from typing import Literal, NamedTuple, TypeAlias

from jax import Array

from optax_rms._base.types import Tree
from optax_rms._storage.codec import Codec
from optax_rms._storage.floats import Logarithmic, Signed16, Truncated, Unsigned16, Whole
from optax_rms._storage.step_sizes import PackedStepSizes, StepSizeGrid, Trend, Trends

WHOLE: Codec[Array] = Whole()
SIGNED16: Codec[Array] = Truncated(Signed16, 16)
UNSIGNED16: Codec[Array] = Truncated(Unsigned16, 15)
GRID8: Codec[Array] = Logarithmic()
TRENDS: Codec[Trend] = Trends()
PACKED: Codec[tuple[Trend, Array]] = PackedStepSizes()


class AverageCodecs(NamedTuple):
    """RMSprop's codecs, for buffers that are never negative and for those that can be."""

    square: Codec[Array]
    signed: Codec[Array]


class StepSizeCodecs(NamedTuple):
    """Rprop's codecs for a size alone and for a size with its trend, and the sizes they hold."""

    size: Codec[Array]
    packed: Codec[tuple[Trend, Array]] | None = None
    grid: StepSizeGrid | None = None


Storage: TypeAlias = Literal["full", "16bit", "8bit"]
RpropStorage: TypeAlias = Literal["full", "16bit"]
AVERAGES: dict[Storage, AverageCodecs] = {
    "full": AverageCodecs(WHOLE, WHOLE),
    "16bit": AverageCodecs(UNSIGNED16, SIGNED16),
    "8bit": AverageCodecs(GRID8, SIGNED16),
}
STEP_SIZES: dict[RpropStorage, StepSizeCodecs] = {
    "full": StepSizeCodecs(WHOLE),
    "16bit": StepSizeCodecs(UNSIGNED16, PACKED, StepSizeGrid()),
}

_FLOAT_CODECS = {codec.layout.wrapper: codec for pair in AVERAGES.values() for codec in pair}
WRAPPERS = tuple(kind for kind in (*_FLOAT_CODECS, PACKED.layout.wrapper) if kind)


def codec_of(wrapped: Tree) -> Codec[Array]:
    """The codec of a buffer of floats, from what a state holds for it."""
    return _FLOAT_CODECS.get(type(wrapped), WHOLE)


def codes_of(buffer: Tree) -> Tree:
    """The tree in a buffer that is shaped like the parameters, in whichever storage."""
    return buffer[0] if isinstance(buffer, WRAPPERS) else buffer
