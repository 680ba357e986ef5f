"""One step of RMSprop, for one array.

Whatever can be done to a scalar is done once, outside the rule: each operation in the rule is
compiled again for every leaf.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms import _buffers
from optax_rms._numerics import (
    abs_sq,
    divide,
    largest_finite,
    largest_square,
    narrow,
    off_zero,
    real_scalar,
    root,
    saturate,
)
from optax_rms._settings import Scalar, known
from optax_rms._storage import round_trip


class Scalars(NamedTuple):
    """The rule's scalars for one step. None leaves an operation out."""

    decay: Array
    gain: Array  # 1 − decay
    square_gain: Array  # the weight of the new square
    least_root: Array  # the root after one gradient of size 1
    eps_inside: Array | None
    eps_outside: Array | None
    momentum: Array | None
    factor_before_momentum: Array
    factor_after_momentum: Array | None


def work_out(
    dtype: Any,
    rate: Scalar | None,
    decay: Scalar,
    eps: Scalar,
    eps_in_sqrt: bool | Array,
    momentum: Scalar | None,
    correction: Scalar,
    *,
    centered: bool,
    rate_comes_last: bool,
) -> Scalars:
    """The scalars in `dtype`. `correction` is 1 − ρᵗ, by which v is to be divided."""
    is_eps_ample = (known(eps) or 0) > 1e-20
    # In float32, 1 − 0.999 has only four good digits, so it is taken before the cast.
    factor, decay, gain, eps, correction = (
        real_scalar(x, dtype)
        for x in (1 if rate is None else -rate, decay, 1 - decay, eps, correction)
    )
    # The correction moves out of the root, where it could overflow, and into ε and the rate.
    outer = jnp.sqrt(correction)
    inside = jnp.where(eps_in_sqrt, eps * correction, 0)
    outside = off_zero(jnp.where(eps_in_sqrt, 0, eps * outer), dtype)
    return Scalars(
        decay=decay,
        gain=gain,
        # var = ρ·var + (1−ρ)/ρ·(g − m_new)² equals v − m², but cannot cancel.
        square_gain=gain / jnp.where(decay > 0, decay, jnp.inf) if centered else gain,
        least_root=root(decay * gain if centered else gain),
        eps_inside=None if eps_in_sqrt is False else inside,
        eps_outside=None if eps_in_sqrt is True and is_eps_ample else outside,
        momentum=None if momentum is None else real_scalar(momentum, dtype),
        factor_before_momentum=outer if rate_comes_last else outer * factor,
        factor_after_momentum=factor if rate_comes_last else None,
    )


@_buffers.leaf_rule
def rule(
    grad: Array, cells: dict[str, Any], s: Scalars, *, nesterov: bool
) -> tuple[Array, dict[str, Any]]:
    """The update and the new cells. The cells' names say which buffers there are."""
    centered = "mu" in cells
    square_name = "variance" if centered else "nu"
    old, new = {name: cell.load() for name, cell in cells.items()}, {}
    dtype, finite = old[square_name].dtype, jnp.isfinite(grad)

    def average(square: Array, gain: Array, sample: Array) -> Array:
        return jnp.minimum(s.decay * square.real + gain * abs_sq(sample), largest_square(dtype))

    def next_peak(peak: Array) -> Array:  # of the mean square, which bounds the variance too
        return average(peak, s.gain, largest_finite(grad).astype(peak.dtype))

    def store(name: str, value: Array) -> Array:
        new[name], value = round_trip(cells[name], value, next_peak)
        return value

    if centered:
        g = saturate(grad, dtype)
        deviation = g - store("mu", jnp.where(finite, s.decay * old["mu"] + s.gain * g, old["mu"]))
    else:
        deviation = g = grad.astype(dtype)
    square = average(old[square_name], s.square_gain, deviation)
    square = store(square_name, jnp.where(finite, square, old[square_name])).real

    scale = root(square if s.eps_inside is None else square + s.eps_inside)
    scale = jnp.maximum(scale, _floor(g, s.least_root, centered))
    step = s.factor_before_momentum * divide(
        g, scale if s.eps_outside is None else scale + s.eps_outside
    )
    if centered:  # otherwise an infinite gradient has met an infinite floor, and is NaN already
        step = jnp.where(finite, step, jnp.nan)

    if s.momentum is not None:
        # A NaN passes through the buffer, which saves reading the gradient again, and is dropped
        # from it at the next step.
        name = "trace" if "trace" in cells else "velocity"
        momentum = store(name, s.momentum * jnp.where(jnp.isnan(old[name]), 0, old[name]) + step)
        step = step + s.momentum * momentum if nesterov else momentum
    if s.factor_after_momentum is not None:
        step = s.factor_after_momentum * step
    return narrow(step, grad.dtype), new


def _floor(g: Array, least_root: Array, centered: bool) -> Array:
    """A floor under the root, in case a square overflowed, underflowed or was rounded down."""
    least = jnp.abs(least_root * g)  # sharing abs(g) with `largest_finite` would take a temporary
    if not centered:
        return least
    # A variance may truly be near 0, so this floor acts only where floats give out. Its second
    # term keeps a step with no variance and no ε finite.
    underflow = float(jnp.finfo(g.dtype).tiny) ** 0.5
    return jnp.maximum(jnp.minimum(least, underflow), 2.0**-60 * jnp.abs(g))
