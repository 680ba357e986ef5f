"""Checks on hyperparameters.

`optax.inject_hyperparams` and `jax.vmap` hand the factories tracers. A tracer's type and shape
can be checked; its value cannot.
"""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Scalar = float | jax.Array
Rate = Scalar | Callable[[Any], Any]


class Range(NamedTuple):
    """The values that a setting may take."""

    text: str
    holds: Callable[[float], bool]


FINITE = Range("finite", math.isfinite)
NON_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = Range("finite and above 0", lambda x: 0 < x < math.inf)
FRACTION = Range("in [0, 1)", lambda x: 0 <= x < 1)


def known(value: Any) -> float | None:
    """The value of a scalar, or None while it is traced."""
    return None if isinstance(value, jax.core.Tracer) else float(value)


def is_off(value: Any) -> bool:
    """Whether an option is None or a plain zero.

    An array is never off, so that a state has one structure whether or not it is traced.
    """
    return value is None or (isinstance(value, numbers.Real) and value == 0)


def check_number(name: str, value: Any, allowed: Range, *, may_be_rounded: bool = False) -> None:
    """Raises unless `value` is a real scalar in `allowed`."""
    if callable(value):
        raise TypeError(
            f"{name} must be a number, got {value!r}. "
            "To schedule it, wrap the factory in optax.inject_hyperparams."
        )
    is_numeric = isinstance(value, numbers.Real | np.generic | np.ndarray | jax.Array)
    if not is_numeric or np.ndim(value):
        raise TypeError(f"{name} must be one real number, got {value!r}.")
    dtype = jnp.result_type(value)
    is_rounded = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    if jnp.issubdtype(dtype, jnp.complexfloating) or (is_rounded and not may_be_rounded):
        raise ValueError(
            f"{name} is the {dtype} value {value}, but must be real and float32 or wider "
            "(in bfloat16, 0.999 is 1). optax.inject_hyperparams casts to the parameters' dtype "
            "unless you give it hyperparam_dtype=jnp.float32."
        )
    number = known(value)
    if number is not None and not allowed.holds(number):
        raise ValueError(f"{name} must be {allowed.text}, got {value}.")


def check_rate(name: str, rate: Any, allowed: Range = FINITE) -> None:
    """Raises unless `rate` is a schedule or a real scalar in `allowed`."""
    if not callable(rate):
        check_number(name, rate, allowed, may_be_rounded=True)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
