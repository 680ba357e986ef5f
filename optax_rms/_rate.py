"""A learning rate that is a number or a schedule, with the state that optax keeps for one."""

from typing import Any

import jax.numpy as jnp
import optax

from optax_rms import _checks
from optax_rms._settings import FINITE, Rate, Scalar, check_number


def state_kind(rate: Rate) -> Any:
    """The class of the rate's state."""
    return optax.ScaleByScheduleState if callable(rate) else optax.EmptyState


def init(rate: Rate) -> Any:
    """The rate's state before any step."""
    return optax.scale_by_learning_rate(rate).init(())


def next_count(count: Any) -> Any:
    """Checks and increments a step count."""
    _checks.assert_array("count", count, (), [jnp.int32])
    return optax.safe_increment(count)


def advance(rate: Rate, state: Any) -> tuple[Scalar, Any]:
    """This step's rate and the next state."""
    if not callable(rate):
        return rate, state
    next_state = optax.ScaleByScheduleState(next_count(state.count))
    value = rate(state.count)
    check_number("The schedule's value", value, FINITE, may_be_rounded=True)
    return value, next_state
