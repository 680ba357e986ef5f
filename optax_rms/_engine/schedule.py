"""A learning rate that may be a schedule, with the state that optax keeps for one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_rms._base.arguments import check_rate
from optax_rms._base.trees import check_broadcasts
from optax_rms._base.types import Rate, Tree
from optax_rms._engine import checks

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


def check_shape(rate: ArrayLike | None, grads: Tree) -> None:
    """Raises if a rate that is an array would change the shape of an update."""
    if rate is not None and np.ndim(rate):
        for path, grad in jax.tree.leaves_with_path(grads):
            check_broadcasts("learning_rate", rate, path, grad.shape)


def next_count(count: Array) -> Array:
    """Checks and increments a step count."""
    checks.assert_array("count", count, (), jnp.int32)
    return jnp.asarray(optax.safe_increment(count))


def advance(state: RateState) -> RateState:
    """The rate's state after a step."""
    if isinstance(state, optax.ScaleByScheduleState):
        return optax.ScaleByScheduleState(next_count(jnp.asarray(state.count)))
    return state
