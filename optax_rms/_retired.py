"""The classes of format 1 that no optimizer uses now. `interop/_format1.py` decodes them."""

from typing import NamedTuple

from jax import Array

from optax_rms._types import Tree


class RpropState(NamedTuple):
    """Rprop's state in format 1."""

    signed_steps: Tree
    shrink: Array
    last_value: Array


class Steps16(NamedTuple):
    """Rprop's 16-bit step sizes in format 1."""

    steps16: Tree
    bounds: Array


class Log8(NamedTuple):
    """An 8-bit mean square in format 1."""

    log8: Tree
    dither: Array
    peak: Array
