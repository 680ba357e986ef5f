"""A learning rate that may be a schedule, with the state that optax keeps for one."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_rms._engine import checks
from optax_rms._settings import check_rate
from optax_rms._types import Rate

RateState = optax.ScaleByScheduleState | optax.EmptyState


def state_kind(rate: Rate | None) -> type[RateState]:
    """The class of the rate's state."""
    return optax.ScaleByScheduleState if callable(rate) else optax.EmptyState


def init(rate: Rate | None) -> RateState:
    """The rate's state before any step."""
    if callable(rate):
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
    return optax.EmptyState()


def current(rate: Rate, state: RateState) -> ArrayLike:
    """This step's rate. Call it outside the compiled step, for a schedule in plain Python."""
    if not callable(rate):
        return rate
    assert isinstance(state, optax.ScaleByScheduleState)
    value = rate(jnp.asarray(state.count))
    check_rate("The schedule's value", value)
    return value


def next_count(count: Array) -> Array:
    """Checks and increments a step count."""
    checks.assert_array("count", count, (), [jnp.int32])
    return jnp.asarray(optax.safe_increment(count))


def advance(state: RateState) -> RateState:
    """The rate's state after a step."""
    if isinstance(state, optax.ScaleByScheduleState):
        return optax.ScaleByScheduleState(next_count(jnp.asarray(state.count)))
    return state
