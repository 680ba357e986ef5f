"""What the presets share: reading a pasted argument, and checking it under its own name."""

import inspect
from typing import Any

import jax
import numpy as np

from optax_rms._base.arguments import NON_NEGATIVE, Range, check_number, check_rate, is_off
from optax_rms._base.types import Rate, Scalar


def plain(value: Any) -> Any:
    """A PyTorch tensor or a Keras variable as the number that it holds; anything else as it is."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value
    if hasattr(value, "detach"):
        return value.item()
    return value.numpy().item() if hasattr(value, "numpy") else value


def number(name: str, value: Scalar, allowed: Range = NON_NEGATIVE) -> Scalar:
    """A setting, checked under the name that the framework gives it."""
    check_number(name, plain(value), allowed)
    return plain(value)


def optional(name: str, value: Scalar | None, allowed: Range = NON_NEGATIVE) -> Scalar | None:
    """A setting that the framework turns off with 0, and we with None."""
    checked = None if value is None else number(name, value, allowed)
    return None if is_off(checked) else checked


def rate(name: str, value: Any) -> Rate:
    """A rate or a schedule. A function of no arguments is called as TensorFlow and Keras do."""
    check_rate(name, plain(value))
    if callable(value):
        try:
            inspect.signature(value).bind(0)
        except TypeError:
            return lambda count: plain(value())
    return plain(value)


def refuse(name: str, value: object, instead: str) -> None:
    """Raises if an option that we lack is turned on."""
    if not is_off(value):
        raise ValueError(f"{name}={value} is not supported. Leave it out, and {instead}.")
