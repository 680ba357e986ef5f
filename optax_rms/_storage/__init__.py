"""The table of storages: which codec keeps which kind of buffer."""

from typing import Literal, NamedTuple, TypeAlias

from jax import Array

from optax_rms._retired import Log8 as Log8  # where pickles of format 1 look for it
from optax_rms._storage.codec import Codec
from optax_rms._storage.floats import Logarithmic, Signed16, Truncated, Unsigned16, Whole
from optax_rms._storage.steps import PackedSteps, StepGrid, Trends
from optax_rms._types import Tree, Trend

WHOLE: Codec[Array] = Whole()
SIGNED16: Codec[Array] = Truncated(Signed16, 16)
UNSIGNED16: Codec[Array] = Truncated(Unsigned16, 15)
GRID8: Codec[Array] = Logarithmic()
TRENDS: Codec[Trend] = Trends()
PACKED: Codec[tuple[Trend, Array]] = PackedSteps()


class AverageCodecs(NamedTuple):
    """RMSprop's codecs, for buffers that are never negative and for those that can be."""

    square: Codec[Array]
    signed: Codec[Array]


class StepCodecs(NamedTuple):
    """Rprop's codecs for a size alone and for a size with its trend, and the sizes they hold."""

    size: Codec[Array]
    packed: Codec[tuple[Trend, Array]] | None = None
    grid: StepGrid | None = None


Storage: TypeAlias = Literal["full", "16bit", "8bit"]
StepStorage: TypeAlias = Literal["full", "16bit"]
AVERAGES: dict[Storage, AverageCodecs] = {
    "full": AverageCodecs(WHOLE, WHOLE),
    "16bit": AverageCodecs(UNSIGNED16, SIGNED16),
    "8bit": AverageCodecs(GRID8, SIGNED16),
}
STEPS: dict[StepStorage, StepCodecs] = {
    "full": StepCodecs(WHOLE),
    "16bit": StepCodecs(UNSIGNED16, PACKED, StepGrid()),
}

_FLOAT_CODECS = {codec.layout.holder: codec for pair in AVERAGES.values() for codec in pair}
HOLDERS = tuple(holder for holder in (*_FLOAT_CODECS, PACKED.layout.holder) if holder)


def codec_of(held: Tree) -> Codec[Array]:
    """The codec of a buffer of floats, from what a state holds for it."""
    return _FLOAT_CODECS.get(type(held), WHOLE)
