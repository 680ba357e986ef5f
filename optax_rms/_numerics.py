"""Arithmetic that stays in range, for one array."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def working_dtype(array: Any) -> jnp.dtype:
    """float32, or the array's own type where that is wider."""
    dtype = jnp.result_type(array)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def widen(array: Any) -> Array:
    """`array` in its working dtype."""
    return jnp.asarray(array, working_dtype(array))


def narrow(update: Array, dtype: Any) -> Array:
    """Casts an update; one too large for float16 saturates instead of becoming infinite."""
    if dtype == jnp.float16:
        largest = float(jnp.finfo(dtype).max)
        update = jnp.where(jnp.isinf(update), update, jnp.clip(update, -largest, largest))
    return update.astype(dtype)


def largest_square(dtype: Any) -> float:
    """Where mean squares saturate: 5e36 in float32, which leaves room to add and round them."""
    return float(jnp.finfo(dtype).max) / 64


def saturate(grad: Array, dtype: Any) -> Array:
    """Casts a gradient, and limits it to the root of `largest_square`."""
    if jnp.iscomplexobj(grad):
        part = jnp.finfo(dtype).dtype
        return lax.complex(saturate(grad.real, part), saturate(grad.imag, part))
    limit = largest_square(dtype) ** 0.5
    return jnp.clip(grad.astype(dtype), -limit, limit)


def abs_sq(x: Array) -> Array:
    """|x|², as a real array."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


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


def real_scalar(value: Any, dtype: Any) -> Array:
    """A setting in the real type that goes with `dtype`."""
    return jnp.asarray(value, jnp.finfo(dtype).dtype)


def off_zero(value: Any, dtype: Any) -> Array:
    """A setting that is added to a denominator, raised just enough that 0/0 is 0."""
    return jnp.maximum(real_scalar(value, dtype), jnp.finfo(dtype).tiny)


def largest_finite(array: Array) -> Array:
    """The largest magnitude in an array, leaving out NaN and infinity.

    Masking each element takes a temporary on the CPU. So a large array is reduced by rows first,
    and may lose a bad element's whole row.
    """
    if array.size <= 2**12:
        sizes = jnp.abs(array)
    elif array.dtype.itemsize >= 4:
        sizes = jnp.abs(array).max(axis=-1)
    else:  # in half precision even abs would take one
        sizes = jnp.maximum(array.max(axis=-1), -array.min(axis=-1))
    return jnp.max(jnp.where(jnp.isfinite(sizes), sizes, 0), initial=0)
