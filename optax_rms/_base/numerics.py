"""Arithmetic that stays in range and rounds as asked, for one array."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike


def working_dtype(array: ArrayLike | DTypeLike) -> jnp.dtype:
    """float32, or the array's own type where that is wider."""
    dtype = jnp.result_type(array)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def widen(array: ArrayLike) -> Array:
    """`array` in its working dtype."""
    return jnp.asarray(array, working_dtype(array))


def narrow(update: Array, dtype: DTypeLike) -> Array:
    """Casts an update; one too large for float16 saturates instead of becoming infinite."""
    if dtype == jnp.float16:
        largest = float(jnp.finfo(dtype).max)
        update = jnp.where(jnp.isinf(update), update, jnp.clip(update, -largest, largest))
    return update.astype(dtype)


def largest_square(dtype: DTypeLike) -> float:
    """Where mean squares saturate: 5e36 in float32, which leaves room to add and round them."""
    return float(jnp.finfo(dtype).max) / 64


def saturate(grad: Array, dtype: DTypeLike) -> Array:
    """Casts a gradient, and limits it to the root of `largest_square`."""
    if jnp.iscomplexobj(grad):
        part = jnp.finfo(dtype).dtype
        return lax.complex(saturate(grad.real, part), saturate(grad.imag, part))
    limit = jnp.asarray(largest_square(dtype) ** 0.5, dtype)
    return lax.clamp(-limit, grad.astype(dtype), limit)


def can_be_squared(x: Array) -> Array:
    """Whether the square of a real number neither underflows nor exceeds `largest_square`."""
    return (x > float(jnp.finfo(x.dtype).tiny) ** 0.5) & (x < largest_square(x.dtype) ** 0.5)


def abs_sq(x: Array) -> Array:
    """|x|², as a real array."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def sign_of(x: Array) -> Array:
    """−1, 0 or 1 as an int32, and 0 for NaN."""
    return (x > 0).astype(jnp.int32) - (x < 0).astype(jnp.int32)


def nan_where(condition: Array, x: Array) -> Array:
    """NaN where `condition` holds, and `x` elsewhere.

    The NaN is made from bits, because a constant one would trip `jax.debug_nans` at every step.
    """
    return x + lax.bitcast_convert_type(-condition.astype(jnp.int32), jnp.float32)


@jax.custom_jvp
def one_with_no_slope(x: Array) -> Array:
    """1, with a derivative of NaN in `x`, as a factor for what would have a wrong one."""
    return jnp.ones_like(x)


one_with_no_slope.defjvp(lambda xs, dots: (one_with_no_slope(*xs), jnp.nan * dots[0]))


def at_least(x: Array, low: ArrayLike) -> Array:
    """The greater of two numbers. Unlike `jnp.maximum`, it gives `x` all of the slope at a tie."""
    return jnp.where(x < low, low, x)


def at_most(x: Array, high: ArrayLike) -> Array:
    """The lesser of two numbers. Unlike `jnp.minimum`, it gives `x` all of the slope at a tie."""
    return jnp.where(x > high, high, x)


def clamp(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Clips `x`, which keeps all of its slope at a limit. If the limits cross, `high` wins."""
    return at_most(at_least(x, low), high)


@jax.custom_jvp
def root(x: Array) -> Array:
    """√x, with slope 0 at 0, where an infinite one would make every derivative NaN."""
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = root(*primals)
    return y, tangents[0] * (0.5 / jnp.where(y > 0, y, jnp.inf))


@jax.custom_jvp
def divide(numerator: Array, denominator: Array) -> Array:
    """A quotient whose derivative does not square the denominator, which may be a tiny ε."""
    return numerator / denominator


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    with jax.numpy_dtype_promotion("standard"):
        y = divide(*primals)
        return y, (tangents[0] - y * tangents[1]) / primals[1]


def real_scalar(value: ArrayLike, dtype: DTypeLike) -> Array:
    """A setting in the real type that goes with `dtype`."""
    return jnp.asarray(value, jnp.finfo(dtype).dtype)


def clamp_setting(
    value: ArrayLike, dtype: DTypeLike, low: float, high: float | None = None
) -> Array:
    """Clips a setting to its range, which a traced schedule can leave by a rounding error."""
    high = float(jnp.finfo(dtype).max) if high is None else high
    return clamp(real_scalar(value, dtype), low, high)


def at_least_tiny(value: ArrayLike, dtype: DTypeLike) -> Array:
    """Raises a setting of 0 to the least normal float, so that it can divide 0 and can grow."""
    return clamp_setting(value, dtype, float(jnp.finfo(dtype).tiny))


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded as a cast would round it. XLA may skip a cast there and back."""
    own, info = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if info.nmant >= own.nmant:
        return x
    rounded = lax.reduce_precision(x, exponent_bits=own.nexp, mantissa_bits=info.nmant)
    if info.minexp <= jnp.finfo(jnp.float32).minexp:
        return rounded
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


def next_below(x: Array, dtype: DTypeLike) -> Array:
    """The number before `x` in `dtype`. Unlike `jnp.nextafter`, it has a derivative."""
    info = jnp.finfo(dtype if jnp.finfo(dtype).nmant < jnp.finfo(x.dtype).nmant else x.dtype)
    # 0.6 of the relative spacing is between 0.6 and 1.2 places, which always rounds to one.
    gap = jnp.maximum(0.6 * float(info.eps) * jnp.abs(x), float(info.smallest_subnormal))
    return round_to(x - gap, dtype)


def round_down(x: Array, dtype: DTypeLike) -> Array:
    """The greatest number in `dtype` that is at most `x`."""
    nearest = round_to(x, dtype)
    return jnp.where(nearest > x, next_below(nearest, dtype), nearest)


def room_up_to(limit: Array, weight: Array, dtype: DTypeLike) -> Array:
    """The greatest update in `dtype` whose rounded sum with `weight` is at most `limit`."""
    room = round_to(limit - weight, dtype)
    return jnp.where(weight + room > limit, next_below(room, dtype), room)
