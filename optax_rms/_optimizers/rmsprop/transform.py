"""RMSprop's options, and the transformation that joins them to its rule."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from optax_rms._base.arguments import (
    NON_NEGATIVE,
    STATIC,
    check_choice,
    check_number,
    check_rate,
    concrete_or_none,
    is_off,
)
from optax_rms._base.numerics import at_least, at_least_tiny, clamp_setting, real_scalar, root
from optax_rms._base.trees import picked
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._engine import checks, creation, schedule
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, stored
from optax_rms._engine.run import run
from optax_rms._engine.skipping import update_skipping_none
from optax_rms._optimizers.clipping import Limits
from optax_rms._optimizers.rmsprop import formulas
from optax_rms._optimizers.rmsprop.state import (
    ScaleByRmsWithCountState,
    ScaleByVarianceState,
    VelocityState,
)
from optax_rms._optimizers.weight_decay import check_mask, left_out
from optax_rms._storage import AVERAGES, Storage, codes_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Options:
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
        """Raises if the options contradict each other. The callers check each one's range."""
        check_choice("storage", self.storage, AVERAGES)
        if self.weight_decay is not None:
            check_number("weight_decay", self.weight_decay, NON_NEGATIVE)
        if self.bias_correction and concrete_or_none(self.decay) == 1:
            raise ValueError(
                "bias_correction=True divides by 1 − decayᵗ, which is 0 for decay=1. Lower the "
                "decay, or drop bias_correction."
            )
        if self.bias_correction and self.centered:
            raise ValueError(
                "bias_correction=True cannot be used with centered RMSprop: the first corrected "
                "variance is exactly 0, so the first step would be g/√eps. Drop one of the two."
            )
        if self.bias_correction and concrete_or_none(self.initial_scale):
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

    def rule(self) -> Rule[formulas.Values, formulas.Hyperparams]:
        """The recurrences that these options call for."""
        codecs, update = AVERAGES[self.storage], formulas.plain_update
        buffers = [stored("mu", formulas.mean, codecs.signed)] if self.centered else []
        buffers.append(
            stored("variance" if self.centered else "nu", formulas.square, codecs.square)
        )
        if self.momentum is not None:
            name = "trace" if self.lr_in_momentum else "velocity"
            buffers.append(stored(name, formulas.momentum, codecs.signed))
            update = formulas.nesterov_update if self.nesterov else formulas.momentum_update
        return Rule(formulas.Values, tuple(buffers), update, formulas.gradient)


def _hyperparams_for(
    options: Options,
    gain: Scalar,
    rate: ArrayLike | None,
    count: Array | None,
    dtype: jnp.dtype,
    decays: bool,
) -> formulas.Hyperparams:
    """The hyperparameters for this step. What is done here is not done again for each leaf."""
    decay, gain = clamp_setting(options.decay, dtype, 0, 1), clamp_setting(gain, dtype, 0, 1)
    eps, one = clamp_setting(options.eps, dtype, 0), real_scalar(1, dtype)
    factor = one if rate is None else -real_scalar(rate, dtype)
    weight_decay = clamp_setting(
        0 if options.weight_decay is None else options.weight_decay, dtype, 0
    )
    rate_comes_last = options.momentum is not None and not options.lr_in_momentum
    # The bias correction moves out of the root, where it could overflow, and into ε and the rate.
    correction = one if count is None else 1 - decay ** count.astype(decay.dtype)
    outer = root(correction)
    eps_outside = at_least_tiny(jnp.where(options.eps_in_sqrt, 0, eps * outer), dtype)
    variance_gain = gain * (decay > 0) / jnp.where(decay > 0, decay, 1)
    return formulas.Hyperparams(
        direction=-one if options.maximize else None,
        coupled_decay=weight_decay if decays and not options.decoupled_decay else None,
        decoupled_decay=factor * weight_decay if decays and options.decoupled_decay else None,
        decay=decay if count is None else jnp.where(count > 1, decay, 0),  # a count of 0 restarts v
        gain=gain,
        variance_gain=variance_gain if options.centered else None,
        least_root=root(at_least(decay * gain, 2.0**-40) if options.centered else gain),
        eps_inside=jnp.where(options.eps_in_sqrt, eps * correction, 0),
        eps_outside=eps_outside,
        momentum=real_scalar(0 if options.momentum is None else options.momentum, dtype),
        rate_inside=outer if rate_comes_last else outer * factor,
        rate_outside=factor if rate_comes_last else None,
    )


@compiled(static=1)
def _update(
    undecayed: frozenset[KeyPath],
    options: Options,
    gain: Scalar,
    rate: ArrayLike | None,
    grads: Tree,
    state: Tree,
    weights: Tree,
) -> tuple[Tree, Tree]:
    scaling, rate_state, momentum = state
    buffers = scaling._asdict() | momentum._asdict()
    if options.bias_correction:
        buffers["count"] = schedule.next_count(buffers["count"])
    hyperparams_for = partial(_hyperparams_for, options, gain, rate, buffers.get("count"))

    def decays(path: KeyPath, _: object) -> tuple[bool]:
        return (weights is not None and path not in undecayed,)

    schedule.check_shape(rate, grads)
    prepare = None if options.clipping is None else options.clipping.applied_to
    updates, new = run(options.rule(), grads, buffers, hyperparams_for, decays, weights, prepare)
    scaling, momentum = (
        stage._make((buffers | new)[name] for name in stage._fields)
        for stage in (scaling, momentum)
    )
    return updates, (scaling, schedule.advance(rate_state), momentum)


def build(options: Options, learning_rate: Rate | None, mask: Tree = None) -> Transformation:
    """RMSprop. With no learning rate it has no minus sign either."""
    options.check()
    if learning_rate is not None:
        check_rate("learning_rate", learning_rate)
    check_mask(mask, options.decay, options.weight_decay)
    stages, decays = options.stages(learning_rate), not is_off(options.weight_decay)
    gain = 1 - options.decay  # before any cast: in float32, 1 − 0.999 has only four good digits

    def init(params: Tree) -> Tree:
        buffers = {"count": jnp.zeros((), jnp.int32)}
        for buffer in options.rule().buffers:
            assert buffer.codec is not None
            first = jnp.maximum(options.initial_scale, 0) if "square" in buffer.fields else 0
            buffers[buffer.name] = creation.constant(buffer.codec, buffer.name, params, first)
        scaling, momentum = (stage._make(map(buffers.get, stage._fields)) for stage in stages[::2])
        return scaling, schedule.init(learning_rate), momentum

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, stages)
        rate = None if learning_rate is None else schedule.current(learning_rate, state[1])
        weights, undecayed = None, frozenset[KeyPath]()
        if decays:
            weights = checks.weights_for(updates, params, f"weight_decay={options.weight_decay}")
            if mask is not None:  # over all the parameters, so that it is the same at every step
                undecayed = left_out(mask, picked(params, codes_of(state[0][-1])))
        return update_skipping_none(
            lambda grads, weights: _update(undecayed, options, gain, rate, grads, state, weights),
            updates,
            state,
            state[0][-1],
            params,
            weights,
        )

    return Transformation(init, update)
