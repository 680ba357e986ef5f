"""Bounds on the weights, and retreat from where the loss is not finite, for every Rprop."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from optax_rms._base.arguments import Range, check_prefix, exceeds
from optax_rms._base.numerics import clamp_setting, room_up_to, round_down, round_to, working_dtype
from optax_rms._base.trees import broadcast_prefix
from optax_rms._base.types import Tree
from optax_rms._engine import checks

Bounds: TypeAlias = tuple[Tree, Tree]
_NO_LOW, _NO_HIGH = -np.inf, np.inf
_OUR_FORM = (
    "Pass a tuple of all the lower bounds and then all the upper ones, each shaped like params. "
    "SciPy's [(0, 4), (1, 9)] and its Bounds([0, 1], [4, 9]) are both bounds=([0, 1], [4, 9]) here."
)


def check(bounds: Bounds | None) -> None:
    """Raises for what is wrong whatever the parameters are."""
    if bounds is None:
        return
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high), got {bounds!r}. {_OUR_FORM}")
    if isinstance(bounds, list):
        _refuse_two_pairs(bounds)
    below = Range("a number below infinity", lambda x: x < np.inf)
    above = Range("a number above minus infinity", lambda x: x > -np.inf)
    check_prefix("bounds[0]", bounds[0], below, True)
    check_prefix("bounds[1]", bounds[1], above, True)
    if all(isinstance(bound, int | float) for bound in bounds):
        of_each(bounds, 0.0)


def _refuse_two_pairs(bounds: Bounds) -> None:
    is_pair = (isinstance(side, tuple | list) and len(side) == 2 for side in bounds)
    if all(is_pair) and all(x is None or np.isscalar(x) for side in bounds for x in side):
        raise ValueError(
            f"bounds={bounds!r} could be (low, high), or a pair for each parameter. {_OUR_FORM}"
        )


def of_each(bounds: Bounds | None, params: Tree) -> dict[KeyPath, tuple[ArrayLike, ArrayLike]]:
    """The bounds of each parameter that has any."""
    if bounds is None:
        return {}
    if not isinstance(params, tuple) and all(isinstance(side, tuple) for side in bounds):
        _refuse_two_pairs(bounds)
    lows, highs = (broadcast_prefix(f"bounds[{i}]", bounds[i], params) for i in (0, 1))
    found = {}
    for path, low in lows.items():
        high = highs[path]
        if low is not None or high is not None:
            found[path] = _NO_LOW if low is None else low, _NO_HIGH if high is None else high
            if exceeds(*found[path]):
                raise ValueError(
                    f"The bounds of params{keystr(path)} cross: the lower is {low} and the "
                    f"upper is {high}. Pass bounds=(low, high), with low at most high."
                )
    return found


def inward(low: ArrayLike, high: ArrayLike, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Bounds moved inward onto finite numbers that a weight of `dtype` can hold."""
    wide, largest = working_dtype(dtype), float(jnp.finfo(dtype).max)
    low, high = (clamp_setting(bound, wide, -largest, largest) for bound in (low, high))
    return -round_down(-low, dtype), round_down(high, dtype)


def weights_for(grads: Tree, params: Tree, bounds: Bounds | None, retreat: bool) -> Tree:
    """The weights, if either option needs them."""
    if bounds is None and not retreat:
        return None
    return checks.weights_for(grads, params, "retreat" if retreat else "bounds")


def has_active_bound(g: Array, weight: Array, low: Array, high: Array) -> Array:
    """Whether the gradient pushes a weight against its bound. It then counts as 0."""
    return ((g > 0) & (weight <= low)) | ((g < 0) & (weight >= high))


def cut_short(move: Array, weight: Array, low: Array, high: Array, dtype: DTypeLike) -> Array:
    """Shortens a move so that, as an update in `dtype`, it leaves the weight within its bounds."""
    weight = weight.astype(move.dtype)
    return jnp.clip(move, -room_up_to(-low, -weight, dtype), room_up_to(high, weight, dtype))


def retreat(way: Array, weight: Array, eta_minus: Array) -> Array:
    """The move that leaves η⁻ of the `way` back, or none of it if less would be rounded away."""
    part = (1 - eta_minus) * way
    return jnp.where(round_to(weight + part, weight.dtype) == weight, way, part)
