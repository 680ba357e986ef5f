"""RMSprop's settings and states, and the transformation that joins them to its rule."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._clipping import Limits
from optax_rms._engine import checks, creation, schedule, trees
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, kept
from optax_rms._numerics import at_least, off_zero, real_scalar, root, within
from optax_rms._paths import check_broadcasts, spread
from optax_rms._rules import rmsprop as formulas
from optax_rms._settings import (
    NON_NEGATIVE,
    STATIC,
    check_choice,
    check_number,
    check_rate,
    is_function,
    is_off,
    known,
)
from optax_rms._storage import AVERAGES, Storage
from optax_rms._types import Rate, Scalar, Transformation, Tree

# optax does not export this class, but its checkpoints and ours name it.
ScaleByRmsWithCountState = type(optax.scale_by_rms(bias_correction=True).init(()))


class ScaleByVarianceState(NamedTuple):
    """Centered RMSprop's running mean and variance. optax keeps the mean square instead."""

    mu: Tree
    variance: Tree


class VelocityState(NamedTuple):
    """Momentum that has not been multiplied by the learning rate, as optax's `trace` has."""

    velocity: Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """The arguments of `rmsprop` but for the rate and the mask, and two that only presets have."""

    decay: Scalar
    eps: Scalar
    initial_scale: Scalar = 0.0
    eps_in_sqrt: bool | Array = True
    bias_correction: bool = field(default=False, metadata=STATIC)
    storage: Storage = field(default="full", metadata=STATIC)
    centered: bool = field(default=False, metadata=STATIC)
    momentum: Scalar | None = None
    nesterov: bool = field(default=False, metadata=STATIC)
    lr_in_momentum: bool = field(default=True, metadata=STATIC)
    weight_decay: Scalar | None = None
    decoupled_decay: bool = field(default=True, metadata=STATIC)
    maximize: bool = field(default=False, metadata=STATIC)
    clipping: Limits | None = None

    def check(self) -> None:
        """Raises if the settings contradict each other. The callers check each one's range."""
        check_choice("storage", self.storage, AVERAGES)
        if self.weight_decay is not None:
            check_number("weight_decay", self.weight_decay, NON_NEGATIVE)
        if self.nesterov and self.momentum is None:
            raise ValueError(
                "nesterov=True looks ahead along the momentum, but momentum is None. "
                "Set momentum (0.9 is usual), or drop nesterov."
            )
        if self.bias_correction and self.centered:
            raise ValueError(
                "bias_correction=True cannot be used with centered RMSprop: the first corrected "
                "variance is exactly 0, so the first step would be g/√eps. Drop one of the two."
            )
        if self.bias_correction and known(self.initial_scale):
            raise ValueError(
                "bias_correction=True assumes an average that starts at 0, and would inflate "
                f"initial_scale={self.initial_scale}. Drop one of the two."
            )

    def stages(self, rate: Rate | None) -> list[Tree]:
        """The classes in the state. They are optax's three, though one rule runs them all."""
        scaling = ScaleByRmsWithCountState if self.bias_correction else optax.ScaleByRmsState
        momentum = optax.TraceState if self.lr_in_momentum else VelocityState
        return [
            ScaleByVarianceState if self.centered else scaling,
            schedule.state_kind(rate),
            optax.EmptyState if self.momentum is None else momentum,
        ]

    def rule(self) -> Rule[formulas.Values, formulas.Settings]:
        """The recurrences that these settings call for."""
        codecs, update = AVERAGES[self.storage], formulas.plain_update
        buffers = [kept("mu", formulas.mean, codecs.signed)] if self.centered else []
        buffers.append(kept("variance" if self.centered else "nu", formulas.square, codecs.square))
        if self.momentum is not None:
            name = "trace" if self.lr_in_momentum else "velocity"
            buffers.append(kept(name, formulas.momentum, codecs.signed))
            update = formulas.nesterov_update if self.nesterov else formulas.momentum_update
        shows = update is not formulas.momentum_update  # in `scaled`, infinity meets its own floor
        return Rule(formulas.Values, tuple(buffers), update, formulas.gradient, passes_nan_on=shows)


def _work_out(
    settings: Settings,
    is_eps_ample: bool,
    gain: Scalar,
    rate: ArrayLike | None,
    count: Array | None,
    dtype: jnp.dtype,
    decays: bool,
) -> formulas.Settings:
    """The rule's settings for this step. What is done here is not done again for each leaf."""
    decay, gain = within(settings.decay, dtype, 0, 1), within(gain, dtype, 0, 1)
    eps, one = within(settings.eps, dtype, 0), real_scalar(1, dtype)
    factor = one if rate is None else -real_scalar(rate, dtype)
    weight_decay = within(0 if settings.weight_decay is None else settings.weight_decay, dtype, 0)
    rate_comes_last = settings.momentum is not None and not settings.lr_in_momentum
    # The bias correction moves out of the root, where it could overflow, and into ε and the rate.
    correction = one if count is None else 1 - decay ** count.astype(decay.dtype)
    outer = root(correction)
    eps_outside = off_zero(jnp.where(settings.eps_in_sqrt, 0, eps * outer), dtype)
    spread_gain = gain * (decay > 0) / jnp.where(decay > 0, decay, 1)
    return formulas.Settings(
        direction=-one if settings.maximize else None,
        coupled_decay=weight_decay if decays and not settings.decoupled_decay else None,
        decoupled_decay=factor * weight_decay if decays and settings.decoupled_decay else None,
        decay=decay,
        gain=gain,
        spread_gain=spread_gain if settings.centered else None,
        least_root=root(at_least(decay * gain, 2.0**-40) if settings.centered else gain),
        eps_inside=jnp.where(settings.eps_in_sqrt, eps * correction, 0),
        eps_outside=None if is_eps_ample else eps_outside,
        momentum=real_scalar(0 if settings.momentum is None else settings.momentum, dtype),
        rate_inside=outer if rate_comes_last else outer * factor,
        rate_outside=factor if rate_comes_last else None,
    )


@compiled(static=2)
def _step(
    decaying: frozenset[KeyPath] | None,
    is_eps_ample: bool,
    settings: Settings,
    gain: Scalar,
    rate: ArrayLike | None,
    grads: Tree,
    state: Tree,
    weights: Tree,
) -> tuple[Tree, Tree]:
    scaling, rate_state, momentum = state
    held = scaling._asdict() | momentum._asdict()
    if settings.bias_correction:
        held["count"] = schedule.next_count(held["count"])
    work_out = cache(partial(_work_out, settings, is_eps_ample, gain, rate, held.get("count")))

    def settings_for(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> formulas.Settings:
        check_broadcasts("learning_rate", 1 if rate is None else rate, path, leaf.shape)
        return work_out(leaf.dtype, weights is not None and (decaying is None or path in decaying))

    prepare = None if settings.clipping is None else settings.clipping.applied_to
    updates, new = trees.run(settings.rule(), grads, held, settings_for, weights, prepare)
    scaling, momentum = (
        stage._make((held | new)[name] for name in stage._fields) for stage in (scaling, momentum)
    )
    return updates, (scaling, schedule.advance(rate_state), momentum)


def _decaying(mask: Tree, weights: Tree) -> frozenset[KeyPath]:
    """The paths of the weights that `mask` selects."""
    flags = spread("weight_decay_mask", mask(weights) if is_function(mask) else mask, weights)
    for path, flag in flags.items():
        if flag is None or np.ndim(flag) or isinstance(flag, jax.core.Tracer):
            raise TypeError(
                f"weight_decay_mask has {flag!r} for params{keystr(path)}, but needs one True or "
                "False that is known before the step is traced."
            )
    return frozenset(path for path, flag in flags.items() if flag)


def build(settings: Settings, learning_rate: Rate | None, mask: Tree = None) -> Transformation:
    """RMSprop. With no learning rate it has no minus sign either."""
    settings.check()
    if learning_rate is not None:
        check_rate("learning_rate", learning_rate)
    stages, decays = settings.stages(learning_rate), not is_off(settings.weight_decay)
    gain = 1 - settings.decay  # before any cast: in float32, 1 − 0.999 has only four good digits
    # An ample ε under the root keeps it off zero, which saves an addition for each leaf.
    eps = settings.eps
    is_eps_ample = settings.eps_in_sqrt is True and isinstance(eps, float) and bool(eps > 1e-20)

    def init(params: Tree) -> Tree:
        held = {"count": jnp.zeros((), jnp.int32)}
        for buffer in settings.rule().buffers:
            assert buffer.codec is not None
            first = jnp.maximum(settings.initial_scale, 0) if "square" in buffer.fields else 0
            held[buffer.name] = creation.constant(buffer.codec, buffer.name, params, first)
        scaling, momentum = (stage._make(map(held.get, stage._fields)) for stage in stages[::2])
        return scaling, schedule.init(learning_rate), momentum

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, stages)
        rate = None if learning_rate is None else schedule.current(learning_rate, state[1])
        weights = decaying = None
        if decays:
            weights = checks.weights_for(updates, params, f"weight_decay={settings.weight_decay}")
            decaying = None if mask is None else _decaying(mask, weights)
        return _step(decaying, is_eps_ample, settings, gain, rate, updates, state, weights)

    return Transformation(init, update)
