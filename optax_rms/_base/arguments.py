"""Checks on the arguments of the factories.

`optax.inject_hyperparams` and `jax.vmap` hand the factories tracers. A tracer's type and shape
can be checked; its value cannot.
"""

import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from optax_rms._base.types import Tree

# Marks a field of an `Options` class as part of the compiled program, and not an input to it.
STATIC = {"static": True}


class Range(NamedTuple):
    """The values that a setting may take."""

    text: str
    holds: Callable[[np.ndarray], np.ndarray]


FINITE = Range("finite", np.isfinite)
NON_NEGATIVE = Range("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
LIMIT = Range("at least 0", lambda x: x >= 0)
POSITIVE = Range("finite and above 0", lambda x: (x > 0) & (x < np.inf))
SHARE = Range("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
FRACTION = Range("in [0, 1)", lambda x: (x >= 0) & (x < 1))


def concrete_or_none(value: object) -> np.ndarray | None:
    """The value of a number or an array, or None while it is traced."""
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value, np.float64)


def is_off(value: object) -> bool:
    """Whether an option is None or a plain zero.

    An array is never off, so that a state has one structure whether or not it is traced.
    """
    return value is None or (isinstance(value, numbers.Real) and value == 0)


def is_function(value: object) -> bool:
    """Whether `value` is a function, and not a callable tree such as an Equinox module."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def check_number(
    name: str,
    value: object,
    allowed: Range,
    *,
    may_be_rounded: bool = False,
    may_be_array: bool = False,
) -> None:
    """Raises unless `value` is real and in `allowed`, and by default a scalar."""
    if callable(value):
        raise TypeError(
            f"{name} must be a number, got {value!r}. "
            "To schedule it, wrap the factory in optax.inject_hyperparams."
        )
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array) or (
        np.ndim(value) and not may_be_array
    ):
        kind = "a real number or array" if may_be_array else "one real number"
        raise TypeError(f"{name} must be {kind}, got {value!r}.")
    dtype = jnp.result_type(value)
    is_rounded = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    if jnp.issubdtype(dtype, jnp.complexfloating) or (is_rounded and not may_be_rounded):
        raise ValueError(
            f"{name} is the {dtype} value {value}, but must be real and float32 or wider "
            "(in bfloat16, 0.999 is 1). optax.inject_hyperparams casts to the parameters' dtype "
            "unless you give it hyperparam_dtype=jnp.float32."
        )
    number = concrete_or_none(value)
    if number is not None and not np.all(allowed.holds(number)):
        raise ValueError(f"{name} must be {allowed.text}, got {value}.")


def check_rate(name: str, rate: object, allowed: Range = FINITE) -> None:
    """Raises unless `rate` is a schedule, or a number or an array in `allowed`."""
    if not callable(rate):
        check_number(name, rate, allowed, may_be_rounded=True, may_be_array=True)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_prefix(name: str, prefix: Tree, allowed: Range, may_be_rounded: bool) -> None:
    """Raises unless each leaf of a tree prefix is a number or an array in `allowed`."""
    for path, leaf in jax.tree.leaves_with_path(prefix):
        label = name + keystr(path)
        check_number(label, leaf, allowed, may_be_rounded=may_be_rounded, may_be_array=True)


def exceeds(first: ArrayLike, second: ArrayLike) -> bool:
    """Whether `first` is known to exceed `second` anywhere, by more than a cast explains."""
    a, b = concrete_or_none(first), concrete_or_none(second)
    if a is None or b is None:
        return False
    return bool(np.any(a - 2.0**-23 * np.abs(np.where(np.isinf(a), 0, a)) > b))


def whole_number(name: str, value: Any) -> int:
    """A count of steps as an int, however it was held."""
    if isinstance(value, bool | str) or not 0 <= value < 2**31 or value % 1:
        raise ValueError(f"{name} must be a whole number of steps taken, got {value!r}.")
    return int(value)
