"""How B adapts, whether it is one matrix or a factor for each axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_rms._base.numerics import at_least, clamp
from optax_rms._base.vectors import inverse, length


class Hyperparams(NamedTuple):
    """What a step needs besides its gradients.

    Attributes:
      retreat: 1, except in a step that goes back. Then g counts as 0, and this shrinks all of B.
      largest: The largest entries of g and of g′. The first is inf if the point is not good.
    """

    eta_minus: Array
    eta_plus: Array
    retreat: Array
    largest: Array


def normalized(gradient: Array, largest: Array) -> Array:
    """A gradient over its largest entry, or 0 if that is inf. Its products then cannot overflow."""
    tiny = float(jnp.finfo(largest.dtype).tiny)
    divided = (gradient / clamp(largest, tiny, 1 / tiny)).astype(gradient.dtype)
    return jnp.where(jnp.isfinite(largest), divided, 0)


class Gains(NamedTuple):
    """η⁺ − 1, η⁻ − 1 and log γ. They are all 0 unless both u and u′ have a direction."""

    held: Array
    flipped: Array
    log_gamma: Array


def gains_for(h: Hyperparams, c: Array, has_directions: Array) -> Gains:
    # If η⁻ is below a half, the bracket shrinks B more than γ does. γ then grows B by as much more
    # while the direction holds, so that B does not dwindle.
    shrink = at_least(h.eta_minus, 0.5)
    base = jnp.where(c > 0, h.eta_plus + shrink - h.eta_minus, shrink)
    held, flipped = (jnp.where(has_directions, eta - 1, 0) for eta in (h.eta_plus, h.eta_minus))
    return Gains(held, flipped, jnp.log(base) * jnp.abs(c) / 2)


def step_range(dtype: jnp.dtype) -> tuple[float, float]:
    """The sizes between which a step keeps all of its digits, and so can still adapt."""
    info = jnp.finfo(dtype)
    return float(info.tiny / info.eps), float(info.max * info.eps)


def into_range(sizes: Array) -> Array:
    """What to multiply each row of B by, so that one of this size cannot underflow or overflow."""
    sizes = jnp.where(sizes >= jnp.finfo(sizes.dtype).tiny, sizes, 1)
    return jnp.clip(sizes, *step_range(sizes.dtype)) / sizes


def with_row_lengths(matrices: Array, lengths: Array) -> Array:
    """Scales each row to a length. A row of zeros has no direction, so it takes its own axis."""
    old, new = length(matrices)[..., None], at_least(lengths, 0)[..., None]
    axes = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    return new * jnp.where(old > 0, matrices * inverse(old), axes)
