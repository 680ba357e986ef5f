"""Keras's own schedules, from the dictionaries that `get_config()` makes of them."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from optax_rms._base.types import Rate
from optax_rms.presets._arguments import rate

KerasRate: TypeAlias = Rate | Callable[[], float] | Mapping[str, Any]


def _periods(step: Array, c: SimpleNamespace) -> Array:
    return step // c.decay_steps if c.staircase else step / c.decay_steps


def _exponential(step: Array, c: SimpleNamespace) -> Array:
    return c.initial_learning_rate * c.decay_rate ** _periods(step, c)


def _inverse_time(step: Array, c: SimpleNamespace) -> Array:
    return c.initial_learning_rate / (1 + c.decay_rate * _periods(step, c))


def _piecewise(step: Array, c: SimpleNamespace) -> Array:
    return jnp.asarray(c.values, step.dtype)[jnp.sum(step > jnp.asarray(c.boundaries))]


def _polynomial(step: Array, c: SimpleNamespace) -> Array:
    cycles = jnp.maximum(-(-step // c.decay_steps), 1) if c.cycle else 1
    left = jnp.maximum(cycles * c.decay_steps - step, 0) / (cycles * c.decay_steps)
    return c.end_learning_rate + (c.initial_learning_rate - c.end_learning_rate) * left**c.power


def _wave(done: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * jnp.minimum(done, 1))) / 2


def _cosine(step: Array, c: SimpleNamespace) -> Array:
    first, target = c.initial_learning_rate, getattr(c, "warmup_target", None)
    peak, warmup = (first, 0) if target is None else (target, c.warmup_steps)
    falling = peak * (c.alpha + (1 - c.alpha) * _wave((step - warmup) / c.decay_steps))
    return jnp.where(step < warmup, first + (peak - first) * step / max(warmup, 1), falling)


def _restarts(step: Array, c: SimpleNamespace) -> Array:
    def start(run: Array) -> Array:
        return c.first_decay_steps * (run if c.t_mul == 1 else (c.t_mul**run - 1) / (c.t_mul - 1))

    run = step / c.first_decay_steps
    if c.t_mul != 1:
        run = jnp.log1p(run * (c.t_mul - 1)) / jnp.log(c.t_mul)
    run = jnp.round(run)
    run -= start(run) > step + 0.01  # right at a restart too, where a logarithm may fall short
    done = (step - start(run)) / (start(run + 1) - start(run))
    return c.initial_learning_rate * (c.alpha + (1 - c.alpha) * c.m_mul**run * _wave(done))


SCHEDULES = {
    "CosineDecay": _cosine,
    "CosineDecayRestarts": _restarts,
    "ExponentialDecay": _exponential,
    "InverseTimeDecay": _inverse_time,
    "PiecewiseConstantDecay": _piecewise,
    "PolynomialDecay": _polynomial,
}


def keras_rate(value: KerasRate) -> Rate:
    """A rate or a schedule, from anything that Keras takes or saves as one."""
    if not isinstance(value, Mapping):
        return rate("learning_rate", value)
    name, module = value.get("class_name"), value.get("module") or "keras"
    if name not in SCHEDULES or not module.startswith(("keras", "tf_keras")):
        raise ValueError(
            f"learning_rate is a serialised {module}.{name}, but only Keras's own "
            f"{', '.join(SCHEDULES)} can be rebuilt. Pass an equivalent optax schedule instead."
        )
    formula, config = SCHEDULES[name], SimpleNamespace(**value["config"])

    def schedule(count: Array) -> Array:
        with jax.numpy_dtype_promotion("standard"):
            return formula(jnp.asarray(count, float), config)

    return schedule
